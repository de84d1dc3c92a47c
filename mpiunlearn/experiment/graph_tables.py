"""Read a graph from text with an edge list or a matrix, and refuse any graph that is too large."""

import io
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any, BinaryIO, TextIO

import networkx as nx
import numpy as np

from mpiunlearn.common.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_CLIENTS = 16_384
MOST_IN_A_MATRIX = 4096
MOST_EDGES = 1_000_000
ADJACENCY_HINT = "the name of an adjacency list ends in .adjlist"
HEADINGS = re.compile(
    r"(source|target|from|to|src|dst|u|v)(\W?_?(id|node))?|(node|client|site|vertex|id)\W?_?[12ab]", re.I
)


def check_size(nodes: int = 0, edges: int = 0) -> None:
    if nodes > MOST_CLIENTS:
        raise InputError(f"it has {nodes:,} nodes, and a run may have {MOST_CLIENTS:,} clients")
    if edges > MOST_EDGES:
        raise InputError(f"it has more than {MOST_EDGES:,} edges, which is the limit")


def read_table(file: BinaryIO) -> nx.Graph:
    """An edge list or a matrix, perhaps after a line that counts the clients."""
    text = file.read()
    lines = _lines(io.TextIOWrapper(io.BytesIO(text), "utf-8-sig"))
    count = whole_number(lines[min(lines)].strip(",;")) if len(lines) > 1 else None
    if count is not None:
        check_size(nodes=count)
        del lines[min(lines)]
    cells = _cells(list(lines.values())).set_axis(list(lines))
    matrix = _matrix(cells) if count is None else None
    graph = matrix or _edge_list(cells)
    graph.graph["counted"] = count
    graph.graph["weighted"] = b"'weight':" in text or "weight" in map(str.lower, cells.iloc[0])
    return graph


def _lines(file: TextIO) -> dict[int, str]:
    """The lines by their number, without comments, and without the attributes that networkx writes in braces."""
    cleaned: dict[str, str] = {}
    kept: dict[int, str] = {}
    for number, line in enumerate(file, 1):
        if line not in cleaned:
            text = re.split(r"[#%]|[\s,;]\{", line.strip(), maxsplit=1)[0].strip()
            cleaned[line] = text if text.strip(",;") else ""
            check_size(edges=len(cleaned))
        elif len(kept) > MOST_IN_A_MATRIX:
            continue  # too long for a matrix, whose rows may repeat, so this is a repeated edge
        if cleaned[line]:
            kept[number] = cleaned[line]
    if not kept:
        raise InputError("it has no edges")
    return kept


def _cells(lines: list[str]) -> "DataFrame":
    """The lines split into cells. Names may hold spaces, so the first line sets the separator."""
    import pandas as pd  # slow, and no rank needs it

    mark = next((mark for mark in "\t;,|" if mark in re.sub('".*?"', "", lines[0])), " ")
    if not any(re.search(r"""[^-+.eE\d\s,;|"'(){}]""", line) for line in lines):
        to_spaces = str.maketrans(dict.fromkeys("""\t,;|"'(){}""", " "))
        mark, lines = " ", [line.translate(to_spaces).strip() for line in lines]
    rows = [line if mark in line else re.sub(r"[\s,;|]+", mark, line) for line in lines]
    width = max(len(row.split(None if mark == " " else mark)) for row in rows)
    if width > MOST_IN_A_MATRIX + 1 or width * len(rows) > (MOST_IN_A_MATRIX + 1) ** 2:
        raise InputError(f"it has a line of {width:,} cells, and a matrix may have {MOST_IN_A_MATRIX:,} clients")
    as_text: Any = {"dtype": object, "na_filter": False, "skipinitialspace": True, "skip_blank_lines": False}
    text = io.BytesIO("\n".join(rows).encode())
    cells = pd.read_csv(text, sep=r"\s+" if mark == " " else mark, names=range(width), low_memory=False, **as_text)
    return cells.loc[:, cells.ne("").any()]


def _matrix(cells: "DataFrame") -> nx.Graph | None:
    """The graph in a square table, perhaps with names above and beside it; else None. The diagonal is ignored."""
    rows, columns = cells.shape
    top, side = ([cell.strip() for cell in edge if cell] for edge in (cells.iloc[0], cells.iloc[1:, 0]))
    names = None
    if rows == columns > 3 and top[-len(side) :] == side and not any(map(_is_number, top[: -len(side)])):
        names, cells = side, cells.iloc[1:, 1:]
    elif rows - 1 == columns > 3:
        names, cells = top, cells.iloc[1:]
    elif rows != columns or rows < 3:
        return None
    different = set(cells.to_numpy().ravel("K"))
    if not all(_is_number(cell.strip()) for cell in different) or (names and len(set(names)) < len(cells)):
        return None
    values = cells.to_numpy(float, copy=True)
    # Three edges with a weight each are square too.
    if len(values) == 3 and not (values == values.T).all():
        return None
    np.fill_diagonal(values, 0)
    check_size(edges=int(np.count_nonzero(values)) // 2)
    return nx.from_numpy_array(values, create_using=nx.DiGraph, nodelist=names)


def _edge_list(cells: "DataFrame") -> nx.Graph:
    """The graph in a table with two clients on each line, with or without a header and weights."""
    cells = cells.map(str.strip)
    headings = cells.iloc[0].str.fullmatch(HEADINGS)
    if headings.sum() == 2:
        cells = cells.loc[:, headings]
    numbered = any(map(_is_number, cells.to_numpy()[:, :2].flat))
    if headings.sum() == 2 or (numbered and not any(map(_is_number, cells.iloc[0]))):
        cells = cells[1:]
    graph, width = nx.Graph(), 0
    for number, *row in cells.itertuples(name=None):
        row = list(filter(None, row))
        width = width or len(row)  # the first line says whether there are weights
        graph.add_edge(*_ends(row, width, numbered, number), weight=float(row[2]) if width == 3 else 1)
    if width == 3 and _lists_neighbours(cells.to_numpy()):
        raise InputError(f"its third column may hold weights or neighbours; {ADJACENCY_HINT}")
    return graph


def _ends(row: list[str], width: int, numbered: bool, line: int) -> list[Any]:
    """The two clients on a line of an edge list, as numbers or as names."""
    if len(row) != width or width not in (2, 3) or not all(map(_is_number, row[2:])):
        expected = "two clients, and a weight on every line or none"
        raise InputError(f"line {line}: expected {expected}, not {' '.join(row)!r:.60}; {ADJACENCY_HINT}")
    ends: list[Any] = [whole_number(cell) if numbered else cell for cell in row[:2]]
    if None in ends:
        raise InputError(f"line {line}: expected two client numbers, not {' '.join(row)!r:.60}")
    if ends[0] == ends[1]:
        raise InputError(f"line {line}: client {ends[0]} is linked to itself")
    if numbered and min(ends) < 0:
        raise InputError(f"line {line}: clients are numbered from 0 or 1")
    return ends


def _lists_neighbours(rows: np.ndarray) -> bool:
    links = {(row[0], other) for row in rows for other in row[1:]}
    return len(links) == 2 * len(rows) and all((b, a) in links and a != b for a, b in links)


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text))


@lru_cache(maxsize=MOST_CLIENTS)
def whole_number(text: str) -> int | None:
    """The whole number that the text spells, or None. numpy.savetxt writes 1 as 1.0e+00."""
    return int(float(text)) if _is_number(text) and float(text).is_integer() else None
