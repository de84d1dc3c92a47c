"""Read a graph as networkx, NumPy, pandas or a person saves it, and number its nodes."""

import io
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import networkx as nx
import numpy as np

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.names import client_names, listed
from mpiunlearn.experiment.graph_tables import check_size, read_table, whole_number

# Unpacked. A matrix of 4,096 clients takes 67 MB as pandas writes it, and networkx's own formats are slow to read.
MOST_MB_OF_A_TABLE, MOST_MB = 100, 25


def read_graph(path: Path, sites: Sequence[str] = ()) -> nx.Graph:
    """The graph in a file, with its nodes numbered from 0.

    Its `graph` attribute has `names`, if the file calls the nodes otherwise, and `unused`, what was ignored.
    """
    where = f"graph.path: {path}"
    suffix = Path(re.sub(r"\.(gz|bz2)$", "", path.name.lower())).suffix
    try:
        file = _unpacked(path, MOST_MB if suffix in READERS else MOST_MB_OF_A_TABLE)
        return _numbered(READERS.get(suffix, read_table)(file), sites)
    except InputError as error:
        raise InputError(f"{where}{', ' if str(error).startswith('line') else ': '}{error}") from error
    except OSError as error:
        raise InputError(f"{where} cannot be read: {error.strerror or error}") from error
    except UnicodeError as error:
        raise InputError(f"{where} is not UTF-8 text, nor named as one of {', '.join(READERS)}") from error
    except Exception as error:
        raise InputError(f"{where} is not a {suffix} graph: {type(error).__name__}: {error!s:.200}") from error


@nx.utils.open_file(0, "rb")
def _unpacked(file: Any, most_mb: int) -> BinaryIO:
    data = file.read(most_mb * 10**6 + 1)
    if len(data) > most_mb * 10**6:
        raise InputError(f"it holds more than {most_mb} MB, which is the limit for such a file")
    return io.BytesIO(data)


def _numbered(found: nx.Graph, sites: Sequence[str]) -> nx.Graph:
    if not found.number_of_edges():
        raise InputError("it has no edges")
    check_size(len(found))
    for node in nx.nodes_with_selfloops(found):
        raise InputError(f"client {node} is linked to itself")
    own = {node: str(node) if (number := whole_number(str(node))) is None else str(number) for node in found}
    names = _order(set(own.values()), sites, found.graph.get("counted"))
    numbers = {name: number for number, name in enumerate(names)}
    graph = nx.empty_graph(len(names))
    graph.add_edges_from((numbers[own[a]], numbers[own[b]]) for a, b in found.edges())
    if not nx.is_connected(graph):
        raise InputError(f"the graph is disconnected, in {nx.number_connected_components(graph)} parts")
    unused = {
        "weights": found.graph.get("weighted")
        or any(weight != 1 for _, _, weight in found.edges(data="weight", default=1)),
        "directions": found.is_directed() and not all(found.has_edge(b, a) for a, b in found.edges()),
    }
    graph.graph["unused"] = [what for what, there in unused.items() if there]
    graph.graph["names"] = [] if names == list(map(str, graph)) else names
    return graph


def _order(names: set[str], sites: Sequence[str], counted: int | None) -> list[str]:
    """The names in the order of their client numbers."""
    if names == set(sites):
        return list(sites)
    if all(whole_number(name) is not None for name in names):
        first = 0 if "0" in names else 1
        if counted and max(map(int, names)) < counted:
            first = 0
        order = [str(first + number) for number in range(counted or len(names))]
        if absent := [name for name in order if name not in names]:
            rule = f"the first line counts {counted} clients" if counted else "numbers run from 0 or 1 without a gap"
            raise InputError(f"client {absent[0]} has no edge; {rule}")
    elif sites:
        raise InputError(f"these are either a node or a site, but not both: {listed(sorted(names ^ set(sites)))}")
    else:
        order = client_names(np.array(list(names)))
    if len(names) != (counted or len(names)):
        raise InputError(f"it has {len(names)} nodes, but the first line counts {counted}")
    return order


def _adjacency_list(file: BinaryIO) -> nx.Graph:
    lines = [line for line in file.read().decode("utf-8-sig").splitlines() if line.partition("#")[0].strip()]
    return nx.parse_multiline_adjlist(iter(lines)) if any("{" in line for line in lines) else nx.parse_adjlist(lines)


def _json(file: BinaryIO) -> nx.Graph:
    document = json.load(file)
    if "elements" in document:
        return nx.cytoscape_graph(document)
    if "adjacency" in document:
        return nx.adjacency_graph(document)
    if "nodes" in document:
        return nx.node_link_graph(document, edges="links" if "links" in document else "edges")
    if isinstance(document, dict):  # JSON's keys are text
        return nx.Graph((node, str(other)) for node, others in document.items() for other in others)
    return nx.Graph(map(tuple, document))


def _graph6(file: BinaryIO) -> nx.Graph:
    """Or sparse6. The nodes are counted first, since a few bytes can declare billions."""
    code = file.read().strip().rpartition(b"<<")[2]
    check_size(nodes=nx.readwrite.graph6.data_to_n([byte - 63 for byte in code.lstrip(b":")[:8]])[0])
    return nx.from_sparse6_bytes(code) if code.startswith(b":") else nx.from_graph6_bytes(code)


READERS: dict[str, Callable[[BinaryIO], nx.Graph]] = {
    ".adjlist": _adjacency_list,
    ".json": _json,
    ".graphml": nx.read_graphml,
    ".gml": nx.read_gml,
    ".gexf": nx.read_gexf,
    ".net": nx.read_pajek,
    ".pajek": nx.read_pajek,
    ".g6": _graph6,
    ".s6": _graph6,
}
