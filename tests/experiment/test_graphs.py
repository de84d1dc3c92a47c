"""Graphs, as they are generated and as other tools save them."""

import bz2
import gzip
import json

import networkx as nx
import numpy as np
import pytest
from support import command

from mpiunlearn import InputError
from mpiunlearn.experiment.graph_files import read_graph
from mpiunlearn.experiment.graphs import GraphSettings, build_graph
from mpiunlearn.protocol.topology import diameter

KITE = [[0, 1], [0, 2], [1, 2], [2, 3], [3, 4]]
TOWNS = ["Aarau", "Basel", "site2", "site10", "zug"]


def edges(path, sites=()):
    return sorted(map(sorted, read_graph(path, sites).edges))


def as_json(convert):
    return lambda graph, path: path.write_text(json.dumps(convert(graph)))


WRITERS = {
    "g.edges": nx.write_edgelist,
    "g.edges.gz": nx.write_edgelist,
    "weighted.txt": nx.write_weighted_edgelist,
    "g.adjlist": nx.write_adjlist,
    "multiline.adjlist": nx.write_multiline_adjlist,
    "g.GraphML": nx.write_graphml,
    "g.gml": nx.write_gml,
    "g.gexf": nx.write_gexf,
    "g.net": nx.write_pajek,
    "links.json": as_json(lambda graph: nx.node_link_data(graph, edges="links")),
    "edges.json": as_json(lambda graph: nx.node_link_data(graph, edges="edges")),
    "adjacency.json": as_json(nx.adjacency_data),
    "cytoscape.json": as_json(nx.cytoscape_data),
    "lists.json": as_json(nx.to_dict_of_lists),
    "matrix.csv": lambda graph, path: nx.to_pandas_adjacency(graph).to_csv(path),
    "headed.csv": lambda graph, path: nx.to_pandas_adjacency(graph).to_csv(path, index=False),
    "edges.csv": lambda graph, path: nx.to_pandas_edgelist(graph).to_csv(path, index=False),
}


@pytest.mark.parametrize("nodes", [range(5), range(1, 6), TOWNS])
@pytest.mark.parametrize("name", WRITERS)
def test_whatever_networkx_saves_is_the_same_graph(tmp_path, name, nodes):
    graph = nx.Graph((nodes[a], nodes[b], {"weight": 0.5}) for a, b in reversed(KITE))
    WRITERS[name](graph, tmp_path / name)
    assert edges(tmp_path / name) == KITE
    assert read_graph(tmp_path / name).graph["names"] == ([] if nodes[0] == 0 else list(map(str, nodes)))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("g.g6", nx.write_graph6),
        ("g.s6", nx.write_sparse6),
        ("mixing.txt", lambda graph, path: np.savetxt(path, (nx.to_numpy_array(graph) + np.eye(5)) / 4)),
    ],
)
def test_formats_without_names(tmp_path, name, write):
    write(nx.Graph(KITE), tmp_path / name)
    assert edges(tmp_path / name) == KITE


@pytest.mark.parametrize(
    "text",
    [
        "3\n0 1\n1 2\n",
        "3\n1 2\n2 3\n",
        "0 1\n1 0\n1 2\n2 1",
        "\ufeffsource,target\r\n0,1\r\n\r\n1,2\r\n",
        "# a line\n3\n0\t1  # first\n 1 ; 2\n",
        '"0","1"\n"1","2"\n,\n',
        "0 1 {}\n1 2 {'weight': 2}\n",
        "(0, 1)\n{1, 2}\n",
        "0.000000000000000000e+00 1.000000000000000000e+00\n1.0 2.0\n",
        "0 1 0\n1 0 1\n0 1 0\n",
        "source target\n0,1\n1,2\n",
        "one end,other end\n0,1\n1,2\n",
        '"Bern, CH" NA\nNA  "Zug"\n',
        "0 1 1\n1 2 1\n2 1 1\n",
        ",weight,target,source,note\n0,,1,0,x y\n1,2,2,1,\n",
        "Source;Target;Weight\na;b;0,5\nb;c;1\n",
        "From;To\nLong Beach;New York\nNew York; Zurich\n",
    ],
)
def test_a_line_of_three_as_typed(tmp_path, text):
    (tmp_path / "graph.txt").write_bytes(text.encode())
    assert edges(tmp_path / "graph.txt") == [[0, 1], [1, 2]]


def test_nodes_that_are_sites_get_the_sites_numbers(tmp_path):
    (tmp_path / "graph.txt").write_text("b a\na c\n")
    graph = build_graph(GraphSettings(path=tmp_path / "graph.txt"), False, 0, ["c", "b", "a"])
    assert sorted(graph[2]) == [0, 1]
    with pytest.raises(InputError, match="either a node or a site, but not both: c, d"):
        edges(tmp_path / "graph.txt", ["a", "b", "d"])


def test_check_shows_the_numbering_and_what_is_not_used(config_file, tmp_path):
    (tmp_path / "graph.txt").write_text("b a 0.5\na c 1\nc d 2\n")
    plan = command("check", config_file({"graph.path": str(tmp_path / "graph.txt")})).output
    assert all(words in plan for words in ("a is client 0, b is client 1", "weights are not used", "diameter 3"))


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("g.txt", "0 1\n1 1", "line 2: client 1 is linked to itself"),
        ("g.txt", "0 1\n-1 0", "line 2: clients are numbered from 0"),
        ("g.txt", "2\n0 1\n1 2", "3 nodes, but the first line counts 2"),
        ("g.txt", "4\n0 1\n1 2", "client 3 has no edge; the first line counts 4"),
        ("g.txt", "3\n1 2", "client 0 has no edge"),
        ("g.txt", "0 1\n1 3", "client 2 has no edge"),
        ("g.txt", "0 1\n2 3", "disconnected"),
        ("g.txt", "0 1\n1 two", "line 2: expected two client numbers"),
        ("g.txt", "source,target\nn/a,1\n0,1", "line 2: expected two client numbers"),
        ("g.txt", "0 1 3\n1 2\n2 3\n3", r"line 2: .* \.adjlist"),
        ("g.txt", "0 1 3\n1 0 2\n2 1 3\n3 0 2", "weights or neighbours"),
        ("g.csv", "nan,1,0,1\n1,0,1,0\n0,1,0,1\n1,0,1,0", "line 1: expected two clients"),
        ("g.txt", "", "no edges"),
        ("g.csv", "source,target", "no edges"),
        ("g.txt", "99999999999\n0 1", "99,999,999,999 nodes"),
        ("g.s6", ":~~~~~~~~", "68,719,476,735 nodes"),
        pytest.param("g.txt", "0 " * 5000, "a line of 5,000 cells", id="wide"),
        ("g.graphml", "0 1", "is not a .graphml graph"),
    ],
)
def test_bad_graph_files(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        read_graph(tmp_path / name)


@pytest.mark.parametrize(("name", "most"), [("g.txt", 100), ("g.txt.gz", 100), ("g.graphml.bz2", 25)])
def test_a_file_past_the_limit_is_refused(tmp_path, name, most):
    if name == "g.txt":
        with (tmp_path / name).open("wb") as file:
            file.truncate(50 * 10**9)  # all of it a hole, which takes no disk
    else:
        pack = gzip.compress if name.endswith(".gz") else bz2.compress
        (tmp_path / name).write_bytes(pack(b"0" * 10**6) * 5000)
    with pytest.raises(InputError, match=f"{name}: it holds more than {most} MB"):
        read_graph(tmp_path / name)


def test_only_different_edges_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("mpiunlearn.experiment.graph_tables.MOST_EDGES", 3)
    (tmp_path / "graph.txt").write_text("0 1\n" * 2_500_000 + "1 2\n")
    assert edges(tmp_path / "graph.txt") == [[0, 1], [1, 2]]
    nx.write_edgelist(nx.Graph(KITE), tmp_path / "list.txt")
    np.savetxt(tmp_path / "matrix.txt", nx.to_numpy_array(nx.complete_graph(3)).repeat(2, 0).repeat(2, 1))
    for name in ("list.txt", "matrix.txt"):
        with pytest.raises(InputError, match="more than 3 edges"):
            read_graph(tmp_path / name)


def test_a_matrix_may_repeat_its_rows(tmp_path):
    np.savetxt(tmp_path / "star.csv", nx.to_numpy_array(nx.star_graph(4)), "%d", ",")
    assert edges(tmp_path / "star.csv") == [[0, 1], [0, 2], [0, 3], [0, 4]]


@pytest.mark.parametrize("kind", ["regular", "ring", "complete", "star", "small-world", "line"])
def test_generated_graphs_are_connected(kind):
    graph = build_graph(GraphSettings(kind=kind, clients=10), False, 0)
    assert (sorted(graph), diameter(graph)) == (list(range(10)), nx.diameter(graph))
