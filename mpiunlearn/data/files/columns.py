"""A table's cells, what each column holds, and its encoding as features."""

import re
import unicodedata
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from mpiunlearn.data.preprocessing.scaling import Scaling

DELIMITERS = ",;\t|"
LONGEST_TITLE = 20
MOST_LEVELS = 64
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e-[0-9]+|e\+?0*[0-9]{1,2})?"
MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null")

Holds = Literal["numbers", "levels", "free text", "people", "nothing", "a mixture"]
# The model's columns: None for one of numbers, else its levels.
Columns = dict[str, list[str] | None]


def plain(name: object) -> str:
    """A name or word in lower case, with single spaces and in one Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).lower().split())


def spelled(number: float) -> str:
    return str(int(number)) if number.is_integer() else repr(number)


@dataclass(frozen=True)
class Table:
    """A cell is a number (else NaN), a word (else empty) or missing. `places` says where each row is in its file."""

    names: list[str]
    numbers: np.ndarray
    words: np.ndarray
    places: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, which: Any) -> "Table":
        return replace(self, numbers=self.numbers[which], words=self.words[which], places=self.places[which])

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        """The rows of several parts of one table."""
        fields = ("numbers", "words", "places")
        return cls(tables[0].names, *(np.concatenate([getattr(table, field) for table in tables]) for field in fields))

    def contents(self) -> Iterator[bytes]:
        """Each row as bytes, whatever the order of the columns, the spelling of numbers and the other rows."""
        order = np.argsort(self.names)
        codes = np.array([zlib.crc32(self.names[column].encode()) for column in order], dtype="<u4")
        # NA counts the same here, whether or not data.levels lists it.
        spoken = ~np.isin(self.words[:, order], MISSING)
        for numbers, words, said in zip(self.numbers[:, order], self.words[:, order], spoken, strict=True):
            counted = ~np.isnan(numbers)
            yield codes[counted | said].tobytes() + numbers[counted].tobytes() + "\0".join(words[said]).encode()

    def numeric(self, names: list[str]) -> np.ndarray:
        """These columns side by side. One that this table lacks is missing throughout."""
        values = np.full((len(self), len(names)), np.nan)
        for column, name in enumerate(names):
            if name in self.names:
                values[:, column] = self.numbers[:, self.names.index(name)]
        return values

    def cells(self, name: str) -> np.ndarray:
        """A column as text, in which a missing cell is empty."""
        if name not in self.names:
            return np.full(len(self), "", dtype=object)
        column = self.names.index(name)
        cells, counted = self.words[:, column].copy(), ~np.isnan(self.numbers[:, column])
        cells[counted] = [spelled(number) for number in self.numbers[counted, column].tolist()]
        return cells

    def words_of(self, name: str) -> np.ndarray:
        return self.words[:, self.names.index(name)]

    def first_word(self, name: str) -> str:
        """For a message: where a column's first word is, and what it is, as `line 7 has 'high'`."""
        row = (self.words_of(name) != "").argmax()
        return f"{self.places[row]} has {self.words_of(name)[row]!r:.40}"

    def levels(self, name: str) -> list[str]:
        return sorted(set(self.cells(name)) - {""})

    def holds(self, name: str) -> Holds:
        """What kind of values a column has."""
        column = self.names.index(name)
        numbers, words = np.count_nonzero(~np.isnan(self.numbers[:, column])), np.sum(self.words[:, column] != "")
        if not words:
            return "numbers" if numbers else "nothing"
        if numbers >= words:
            return "a mixture"
        # Values that seldom repeat are names or notes, and must not be recorded as levels.
        return "levels" if len(self.levels(name)) <= min(MOST_LEVELS, (numbers + words) / 2) else "free text"

    def encoded(self, columns: Columns, scaling: Scaling) -> np.ndarray:
        """The scaled numbers, and then a 0 or 1 for each level. An unknown level is all 0."""
        parts = [scaling.apply(self.numeric(numeric_columns(columns)))]
        for name, levels in sorted(columns.items()):
            if levels:
                parts.append(self.cells(name)[:, None] == np.array(levels, dtype=object))
        return np.concatenate(parts, axis=1, dtype=np.float32)


def numeric_columns(columns: Mapping[str, list[str] | None]) -> list[str]:
    return sorted(name for name, levels in columns.items() if levels is None)


def declared_levels(levels: Mapping[str, Sequence[int | str]]) -> dict[str, list[str]]:
    return {plain(name): list(dict.fromkeys(map(as_cell, values))) for name, values in levels.items()}


def as_cell(value: float | str) -> str:
    """A value from a config, as `Table.cells` spells it."""
    return spelled(float(word)) if re.fullmatch(NUMBER, word := plain(value)) else word


def look_alike(levels: list[str]) -> list[str]:
    """Two levels that differ only in spaces, full stops or underscores, if there are such."""
    seen: dict[str, str] = {}
    for level in levels:
        if (twin := seen.setdefault(re.sub(r"[ _]|\.(?!\d)", "", level), level)) != level:
            return [twin, level]
    return []
