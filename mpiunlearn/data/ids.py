"""Record ids: reading a list of them, and finding whose they are."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.columns import plain
from mpiunlearn.data.names import listed

# Ids are text. YAML reads 007 as 7, so a whole number stands for the id that has this value.
RecordId = int | str


def _as_written(name: Any) -> Any:
    if type(name) not in (int, str):
        raise ValueError(f"YAML has read an id as {name}; put it in quotes")
    return name.strip() if isinstance(name, str) else name


WrittenId = Annotated[RecordId, BeforeValidator(_as_written)]
"""An id in a config."""


def matching(asked: Iterable[RecordId], held: Iterable[str]) -> list[str]:
    """Those of the `held` ids that are asked for."""
    wanted = set(asked)
    return [name for name in held if not wanted.isdisjoint(_spellings(name))]


def owners_of(asked: Iterable[RecordId], held: Mapping[str, Iterable[str]], key: str, whole: bool = True) -> list[str]:
    """Which clients, by name, have these records. An id that could mean two is refused.

    So is an unknown one, if `held` tells of the `whole` of the clients that might have it.
    """
    meanings: dict[RecordId, list[tuple[str, str]]] = {name: [] for name in asked}
    for client, names in held.items():
        for name in names:
            for spelling in meanings.keys() & _spellings(name):
                meanings[spelling].append((name, client))
    if whole and (unknown := [name for name, found in meanings.items() if not found]):
        who = f"client {next(iter(held))} holds no" if len(held) == 1 else "no client holds a"
        raise InputError(f"{key}: {who} record with the id {listed(unknown)}; compare it with the column of ids")
    for spelling, found in meanings.items():
        if len(found) > 1:
            records = " or ".join(f"{name!r} of client {client}" for name, client in found[:4])
            mend = "name the client" if len({name for name, _ in found}) == 1 else "put the id in quotes"
            raise InputError(f"{key}: {spelling} could mean the record {records}; {mend}")
    owners = {client for found in meanings.values() for _, client in found}
    return [client for client in held if client in owners]


def read_ids(path: Path, column: str | None) -> list[str]:
    """A file with one id a line, or a table whose header has the `column` of ids."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        ids = _in_column(text, plain(column)) if column else None
    except FileNotFoundError as error:
        raise InputError(f"--ids: the file {path} does not exist; put the ids into a file, one a line") from error
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"--ids: {path} cannot be read as UTF-8 text ({error})") from error
    names = (name.strip() for name in ([line.strip().strip('"') for line in text.split("\n")] if ids is None else ids))
    if not (found := list(dict.fromkeys(filter(None, names)))):
        raise InputError(f"--ids: {path} holds no ids")
    return found


def _in_column(text: str, column: str) -> list[str] | None:
    for delimiter in ",;\t":
        rows = filter(None, csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        if column in (header := [plain(name) for name in next(rows, [])]):
            position = header.index(column)
            # A line of a list is one id, whatever is in it.
            return [delimiter.join(row) if len(header) == 1 else "".join(row[position : position + 1]) for row in rows]
    return None


def _spellings(name: str) -> tuple[RecordId, ...]:
    return (name, int(name)) if name.isdecimal() and len(name) < 100 else (name,)
