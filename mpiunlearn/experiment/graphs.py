"""The `graph` section: who talks to whom."""

from collections.abc import Sequence
from itertools import combinations
from typing import Literal

import networkx as nx
from pydantic import Field, PositiveInt

from mpiunlearn.common.errors import InputError
from mpiunlearn.common.settings import Settings, UserPath
from mpiunlearn.data.names import listed
from mpiunlearn.experiment.graph_files import read_graph
from mpiunlearn.experiment.graph_tables import MOST_CLIENTS, MOST_IN_A_MATRIX

DEFAULT_CLIENTS = 16
DRAWS = 100
MOST_WITHOUT_A_HUB = 64


class GraphSettings(Settings):
    kind: Literal["regular", "ring", "complete", "star", "small-world", "line"] = "regular"
    """The shape of the graph; a star's hub is client 0."""
    clients: int | None = Field(default=None, ge=2, le=MOST_CLIENTS)
    """How many clients there are; by default 16, or as many as there are sites, owners or nodes in `path`."""
    degree: PositiveInt = 3
    """Each client's neighbours in a `regular` graph; rounded up to an even number for `small-world`."""
    rewire: float = Field(default=0.2, ge=0, le=1)
    """The share of a `small-world` graph's edges that are moved."""
    path: UserPath | None = None
    """A file with the graph, instead of `kind`: an edge list, a matrix, or a format that networkx writes."""


def count_clients(settings: GraphSettings, sites: Sequence[str] = ()) -> int:
    return settings.clients or (len(read_graph(settings.path, sites)) if settings.path else DEFAULT_CLIENTS)


def build_graph(
    settings: GraphSettings, fedavg: bool, seed: int, sites: Sequence[str] = (), hubs: bool = True
) -> nx.Graph:
    """The clients' graph. Under FedAvg all talk to all or, if they are many and `hubs` are allowed, to a hub."""
    if settings.path is None:
        graph = nx.empty_graph(settings.clients or DEFAULT_CLIENTS) if fedavg else _generate(settings, seed)
    else:
        graph = read_graph(settings.path, sites)
    if settings.clients not in (None, len(graph)):
        raise InputError(f"graph.clients is {settings.clients}, but {settings.path} has {len(graph)} clients")
    if fedavg:
        graph.clear_edges()
        star = hubs and len(graph) > MOST_WITHOUT_A_HUB
        _check_edges(len(graph), 1 if star else len(graph) - 1)
        graph.add_edges_from(nx.star_graph(len(graph) - 1).edges if star else combinations(sorted(graph), 2))
    return graph


def _generate(settings: GraphSettings, seed: int) -> nx.Graph:
    kind, clients, degree = settings.kind, settings.clients or DEFAULT_CLIENTS, settings.degree
    _check_edges(clients, clients - 1 if kind == "complete" else min(degree, clients - 1))
    fixed = {"ring": nx.cycle_graph, "complete": nx.complete_graph, "line": nx.path_graph}
    if kind in fixed:
        return fixed[kind](clients)
    if kind == "star":
        return nx.star_graph(clients - 1)
    if degree >= clients:
        mend = "lower it, or set graph.kind=complete"
        raise InputError(f"graph.degree: {clients} clients cannot have {degree} neighbours each; {mend}")
    if kind == "small-world":
        return nx.connected_watts_strogatz_graph(clients, max(2, degree + degree % 2), settings.rewire, DRAWS, seed)
    if clients * degree % 2:
        raise InputError(f"graph.degree: no {degree}-regular graph has {clients} clients; one of the two must be even")
    if degree == 2:
        return nx.cycle_graph(clients)
    for draw in range(DRAWS):
        graph = nx.random_regular_graph(degree, clients, seed * DRAWS + draw)
        if nx.is_connected(graph):
            return graph
    raise InputError(f"graph.degree: a {degree}-regular graph of {clients} clients is disconnected")


def _check_edges(clients: int, degree: int) -> None:
    if clients * degree > MOST_IN_A_MATRIX**2:
        raise InputError(f"graph: {clients:,} clients with {degree:,} neighbours each have too many edges")


def check_graph(graph: nx.Graph, owners: Sequence[str]) -> list[str]:
    """Warnings about a graph from a file. `owners` are the clients' names in the data, if it has any."""
    names, unused = graph.graph.get("names"), graph.graph.get("unused")
    if owners and names and names != list(owners) and not all(name.isdecimal() for name in names):
        raise InputError(f"graph.path: its nodes are {listed(names)}, but the data's owners are {listed(owners)}")
    warnings = []
    if unused:
        warnings.append(
            f"the edges' {' and '.join(unused)} are not used; `mixing` weighs each link, in both directions"
        )
    if names and names[0] == "1" and owners != names:
        warnings.append("its nodes are numbered from 1 and clients from 0, so its node 1 is client 0")
    return [f"graph.path: {warning}" for warning in warnings]
