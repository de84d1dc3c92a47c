"""Ids of records and of groups: reading a list of them, and finding whose they are.

An id is text. What a request names is a record's id or a group's value. `id=7` and `group=7` say which of the
two is meant, and that it is spelled just so.
"""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from decimal import ROUND_DOWN, Context, Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.files.columns import DELIMITERS, LONGEST_TITLE, plain
from mpiunlearn.data.names import listed

RecordId = int | str
Meaning = int | str | tuple[str, Decimal]
AS_ID, AS_GROUP = "id=", "group="
NUMERIC = re.compile(r"[-+]?[0-9]{1,99}(\.[0-9]{0,99})?([eE][-+]?[0-9]{1,3})?")
# A spreadsheet keeps 15 digits of a number.
SPREADSHEET = Context(prec=15, rounding=ROUND_DOWN)


class ListedId(str):
    """An id from a file, which a spreadsheet may have respelt: its 7 may once have been 007."""


def _as_written(name: Any) -> Any:
    if isinstance(name, bool) or not isinstance(name, int | str):
        raise ValueError(f"an id is text, not {name}; put it in quotes")
    return name.strip() if isinstance(name, str) else name


WrittenId = Annotated[RecordId, BeforeValidator(_as_written)]
"""An id in a config."""


def matching(asked: Iterable[RecordId], held: Iterable[str]) -> list[str]:
    """Those of the `held` ids that may be meant: the asked ones, and any that a parser could have turned into them."""
    wanted = set(map(_meaning, asked))
    respelt = not all(isinstance(each, str) for each in wanted)
    return [name for name in held if name in wanted or (respelt and not wanted.isdisjoint(_readings(name)))]


def _readings(name: str) -> list[Meaning]:
    """What may stand for an id of the data: its text, a whole number in a config, or a spreadsheet's number."""
    if not NUMERIC.fullmatch(name):
        return [name]
    return [name, ("spreadsheet", SPREADSHEET.create_decimal(name)), *([int(name)] if name.isdecimal() else [])]


def _meaning(name: RecordId) -> Meaning:
    """An asked id, as one of the `_readings`. No spreadsheet writes 007, or a 16th digit other than 0."""
    if isinstance(name, ListedId) and NUMERIC.fullmatch(name) and not re.match("0[0-9]", name):
        number = SPREADSHEET.create_decimal(name)
        return ("spreadsheet", number) if number == Decimal(name) else name
    return name if isinstance(name, str) or name >= 0 else str(name)


def owners_of(asked: Iterable[RecordId], held: Mapping[str, Iterable[str]], key: str, whole: bool = True) -> list[str]:
    """Which clients, by name, have these records or groups. An id that could mean two is refused.

    So is an unknown one, if `held` tells of the `whole` of the clients that might have it.
    """
    index = defaultdict[Meaning, list[tuple[str, str]]](list)
    for client, names in held.items():
        for name in names:
            for reading in _readings(name):
                index[reading].append((name, client))
    meanings = {name: index[_meaning(name)] for name in asked}
    if whole and (unknown := [name for name, found in meanings.items() if not found]):
        who = f"client {next(iter(held))} holds no" if len(held) == 1 else "no client holds a"
        raise InputError(f"{key}: {who} record with the id {listed(unknown)}; compare it with the column of ids")
    for spelling, found in meanings.items():
        _refuse_doubt(spelling, found, key)
    owners = {client for found in meanings.values() for _, client in found}
    return [client for client in held if client in owners]


def _refuse_doubt(spelling: RecordId, found: list[tuple[str, str]], key: str) -> None:
    """`found` are the ids, each with its client, that `spelling` may mean."""
    names = {name for name, _ in found}
    if len(found) <= 1 and (names <= {spelling} or isinstance(spelling, int)):
        return
    if len(found) > 1 and len(names) == 1:
        mend = "name the client"
    elif isinstance(spelling, int):
        mend = "put the id in quotes"
    else:
        mend = "a spreadsheet may have respelt it, so write it as the data has it"
        mend += f", or as {AS_ID}{spelling} if that is the one" if spelling in names else ""
    records = " or ".join(f"{name!r} of client {client}" for name, client in found[:4])
    raise InputError(f"{key}: {spelling} could mean the record {records}; {mend}")


def read_ids(
    path: Path,
    column: str | None,
    group: str | None = None,
    is_an_id: Callable[[str], bool] = lambda _: False,
    whole: bool = True,
) -> list[str]:
    """The ids in a file: one a line, or a table with the `column` of `data.id` or that of `data.group`.

    Only a table's header and title are passed over, and only if they hold no id of the data. `is_an_id` tells that,
    for the `whole` of the data or for a part.
    """
    wanted = {prefix: plain(name) for prefix, name in ((AS_ID, column), (AS_GROUP, group)) if name}
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        if header := _find_header(lines, wanted.values()):
            _refuse_ids_in_the_heading(lines[: header[0] + 1], is_an_id, whole)
            ids = list(_in_table(lines, *header, wanted))
        else:
            ids = list(map(_unquoted, lines))
    except FileNotFoundError as error:
        raise InputError(f"--ids: the file {path} does not exist; put the ids into a file, one a line") from error
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"--ids: {path} cannot be read as UTF-8 text ({error})") from error
    except InputError as error:
        raise InputError(f"--ids: {path}: {error}") from error
    if not any(ids):
        raise InputError(f"--ids: {path} holds no ids")
    return [ListedId(name) for name in dict.fromkeys(ids) if name]


def _unquoted(text: str) -> str:
    return text.strip().strip('"').strip()


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(lines: list[str], columns: Collection[str]) -> tuple[int, str] | None:
    """The position and the delimiter of the first line that has one of these columns."""
    for (position, line), delimiter in itertools.product(enumerate(lines[:LONGEST_TITLE]), DELIMITERS):
        if any(plain(cell) in columns for cell in _cells(line, delimiter)):
            return position, delimiter
    return None


def _refuse_ids_in_the_heading(lines: list[str], is_an_id: Callable[[str], bool], whole: bool) -> None:
    """`lines` end with the header. Where two lists were joined, what looks like a title is the first of them."""
    *title, header = lines
    if is_an_id(_unquoted(header)):
        raise InputError(
            f"line {len(lines)} is both a column's name and an id; delete it, or write {AS_ID}{_unquoted(header)}"
        )
    for number, line in enumerate(title, 1):
        cells = [_unquoted(line), *(cell for delimiter in DELIMITERS for cell in _cells(line, delimiter))]
        for cell in filter(None, dict.fromkeys(cells)):
            if is_an_id(ListedId(cell)):
                raise InputError(
                    f"line {number} has the id {cell}, but stands above the header in line {len(lines)};"
                    " put the header first"
                )
        if not whole and line.strip(f'{DELIMITERS} "'):
            raise InputError(
                f"line {number} stands above the header in line {len(lines)}, and could be an id of a site that"
                " cannot be searched here; put the header first, and delete any title"
            )


def _in_table(lines: list[str], start: int, delimiter: str, wanted: Mapping[str, str]) -> Iterator[str]:
    """The id in each row below the header. A row that has both an id and a group names that record alone."""
    header = [plain(name) for name in _cells(lines[start], delimiter)]
    places = {prefix: header.index(name) for prefix, name in wanted.items() if name in header}
    for number, row in _rows(lines, start + 1, delimiter):
        if not any(row) or [plain(cell) for cell in row] == header:
            continue
        # A line of a list is one id, whatever is in it.
        cells = [delimiter.join(row)] if len(header) == 1 else row + [""] * len(header)
        prefix = next((prefix for prefix, place in places.items() if cells[place]), None)
        if prefix is None:
            columns = " or ".join(header[place] for place in places.values())
            raise InputError(f"line {number} has nothing under {columns}; put its id there, or delete the line")
        name = cells[places[prefix]]
        # Records and groups may both be numbered, so a number keeps the meaning that its column gave it.
        yield prefix + name if len(wanted) == 2 and name.isdecimal() else name


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row from this position on, with the number of its first line. A stray quote would swallow the next ones."""
    reader = csv.reader(
        (line.rstrip(" ") + "\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = start + 1
    try:
        for row in reader:
            yield number, [cell.strip() for cell in row]
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {number} has a quote that is not closed, or not at the end of its cell") from error
