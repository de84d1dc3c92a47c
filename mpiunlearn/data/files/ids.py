"""Ids of records and of groups: reading a list of them, and finding whose they are.

An id is text. What a request names is a record's id or a group's value. `id=7` and `group=7` say which of the
two is meant, and that it is spelled just so.
"""

import csv
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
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


def read_ids(path: Path, column: str | None, group: str | None = None) -> list[str]:
    """The ids in a file: one a line, or a table with the `column` of `data.id` or that of `data.group`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        ids = _in_table(text, {AS_ID: column, AS_GROUP: group})
    except FileNotFoundError as error:
        raise InputError(f"--ids: the file {path} does not exist; put the ids into a file, one a line") from error
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"--ids: {path} cannot be read as UTF-8 text ({error})") from error
    except InputError as error:
        raise InputError(f"--ids: {path}: {error}") from error
    if ids is None:
        ids = [line.strip().strip('"').strip() for line in text.split("\n")]
    if not any(ids):
        raise InputError(f"--ids: {path} holds no ids")
    return [ListedId(name) for name in dict.fromkeys(ids) if name]


def _in_table(text: str, columns: Mapping[str, str | None]) -> list[str] | None:
    """The ids below a header with one of these columns, or None without such a header.

    A row that has both an id and a group names that record alone.
    """
    wanted = {prefix: plain(name) for prefix, name in columns.items() if name}
    lines = io.StringIO(text).readlines()
    for title, delimiter in itertools.product(range(min(len(lines), LONGEST_TITLE)), DELIMITERS):
        rows = csv.reader(lines[title:], delimiter=delimiter, skipinitialspace=True)
        header = [plain(name) for name in next(csv.reader([lines[title]], rows.dialect), [])]
        places = {prefix: header.index(name) for prefix, name in wanted.items() if name in header}
        if not places:
            continue
        ids = []
        for row in itertools.islice(rows, 1, None):
            # A line of a list is one id, whatever is in it.
            cells = [delimiter.join(row)] if len(header) == 1 else row + [""] * len(header)
            named = [(prefix, cells[place].strip()) for prefix, place in places.items() if cells[place].strip()]
            for prefix, name in named[:1]:
                # Records and groups may both be numbered, so a number keeps the meaning that its column gave it.
                ids.append(prefix + name if len(wanted) == 2 and name.isdecimal() else name)
        return ids
    return None
