"""FedAvg through a hub, and rounds in which only some clients train."""

import networkx as nx
import numpy as np
import pytest
from support import command, hashes, leave, stored

from mpiunlearn.client.local_host import LocalHost
from mpiunlearn.experiment import graphs
from mpiunlearn.protocol.messages import Frame
from mpiunlearn.protocol.topology import diameter

FEDAVG = {"mixing": "fedavg", "data.partition.kind": "iid", "graph.clients": 6}


@pytest.fixture
def with_hub(monkeypatch):
    return lambda: monkeypatch.setattr(graphs, "MOST_WITHOUT_A_HUB", 3)


@pytest.mark.parametrize(
    "changes",
    [{"events": [leave(1, 0), leave(3, 0, "rejoin")]}, {"unlearning.method": "pga", "events": [leave(3, 2)]},
     {"unlearning.method": "retrain", "participation": 0.5, "events": [leave(3, 0)]}],
)  # fmt: skip
def test_a_hub_gives_the_bits_of_all_talking_to_all(run, with_hub, changes):
    expected = hashes(run(FEDAVG | changes))
    with_hub()
    assert hashes(run(FEDAVG | changes)) == expected


def test_another_hub_takes_over_from_a_dead_one(run, with_hub):
    with_hub()
    result = run(FEDAVG, rounds=8, events=[leave(2, 0, "kill")])
    assert (result.status["requests"][0]["served_by"], len(set(hashes(result).values()))) == ([1, 2, 3, 4, 5], 1)
    assert "verified" in command("verify", result.path).output


def test_fedavg_sends_two_frames_a_client_and_only_participants_send_weights(run, monkeypatch):
    frames, deliver = [], LocalHost.deliver

    def tapped(host, sender, receiver, message):
        if isinstance(message.body, Frame) and message.body.tick == 0:
            frames.append((sender, bool(len(message.body.tensors))))
        deliver(host, sender, receiver, message)

    monkeypatch.setattr(LocalHost, "deliver", tapped)
    result = run(FEDAVG | {"graph.clients": 70, "unlearning.method": "continue"}, rounds=1, participation=0.1)
    trained = set(result.metrics.query("metric == 'loss'").client)
    assert (len(frames), len(trained)) == (2 * 69, 7)
    assert {sender for sender, weights in frames if weights} == trained | {0}


def test_fedavg_averages_the_participants_alone(run):
    config = {"participation": 0.5, "rounds": 1}
    result = run(config | {"mixing": "fedavg"})
    # Under hdus nobody mixes weights, which lays the local models bare.
    apart = run(config | {"unlearning.method": "hdus", "data.reference": 4})
    mixed = run(config | {"mixing": "fedavg", "data.reference": 4})
    trained = sorted(result.metrics.query("metric == 'loss'").client)
    sizes = [apart.status["clients"][client]["samples"] for client in trained]
    expected = np.average([stored(apart, client)["weights"] for client in trained], 0, sizes)
    assert len(trained) == 2
    assert all(stored(mixed, client)["weights"] == pytest.approx(expected, abs=1e-6) for client in range(4))


@pytest.mark.parametrize("method", ["retrain", "federaser", "pga", "kd", "quickdrop"])
def test_methods_cope_with_clients_that_sat_rounds_out(run, method):
    config = {"unlearning.method": method, "participation": 0.25, "data.reference": 20, "events": [leave(2, 1)]}
    assert run(config).requests.outcome.tolist() == ["served"]


def test_the_diameter_is_networkxs():
    shapes = [nx.path_graph(1), nx.path_graph(6), nx.cycle_graph(7), nx.star_graph(4), nx.complete_graph(5)]
    for graph in [*shapes, *(nx.connected_watts_strogatz_graph(30, 4, 0.1, seed=seed) for seed in range(5))]:
        assert diameter(graph) == nx.diameter(graph)


def test_many_that_crash_together_take_one_row(run):
    crashes = [leave(1, client, "crash") for client in range(1, 6)]
    result = run(FEDAVG | {"graph.clients": 8, "unlearning.method": "retrain"}, events=crashes)
    shown = " ".join(command("status", result.path).output.split())
    assert len(result.requests) == 5 and shown.count("retrain") == 1 and "5 clients (1, 2, 3 and 2 more)" in shown
