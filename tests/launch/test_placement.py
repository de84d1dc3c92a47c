"""Hosts as users and schedulers name them, and who goes where."""

import subprocess

import pytest
from support import command

from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.launch.cluster.hosts import allocation, parse_hosts, take_hosts
from mpiunlearn.launch.cluster.launchers import Launcher
from mpiunlearn.launch.cluster.placement import place
from mpiunlearn.launch.cluster.processes import environment


def experiment(clients, ranks=None, kind="ring"):
    return Experiment(load_config({"ranks": ranks, "graph": {"kind": kind, "clients": clients}}))


def placements(*arguments, **more):
    return [(placement.host, placement.clients) for placement in place(*arguments, **more)]


def test_hosts_share_the_ranks_in_proportion():
    assert [host for host, _ in placements(experiment(8), {"a": 3, "b": 1})] == [*"aaaaaabb"]
    assert placements(experiment(5, 2), {"a": 4, "b": 4}) == [("a", [0, 1, 2]), ("b", [3, 4])]


def test_clients_stay_on_their_host_while_it_is_left():
    slots = {"a": 2, "b": 2, "c": 2}
    assert placements(experiment(6), slots, dead={0, 3}) == [("a", [1]), ("b", [2]), ("c", [4]), ("c", [5])]
    moved = place(experiment(6), slots, lost={"b"})
    assert [(placement.host, *placement.clients) for placement in moved] == list(
        zip("aaaccc", [0, 1, 2, 4, 5, 3], strict=True)
    )
    assert {placement.crowd for placement in moved} == {2}


def test_most_edges_of_a_random_graph_stay_inside_a_rank():
    run = experiment(200, 4, "regular")
    rank_of = {client: rank for rank, placement in enumerate(place(run, {"": 1})) for client in placement.clients}
    assert sorted(rank_of.values()) == sorted([0, 1, 2, 3] * 50)
    # A quarter would by chance.
    assert sum(rank_of[a] == rank_of[b] for a, b in run.graph.edges) > len(run.graph.edges) / 2


def test_hosts_from_a_flag_a_launcher_a_file_and_slurm(tmp_path, monkeypatch):
    assert parse_hosts("a:4, b ,a") == {"a": 5, "b": 1}
    assert take_hosts(["-v", "-hosts", "a,b", "-ppn", "2"]) == ({"a": 1, "b": 1}, ["-v"])
    (tmp_path / "hosts").write_text("# mine\r\na slots=4 max_slots=8\r\nb:2\r\n\r\nc\r\nc\r\nd 3 all.q@d UNDEFINED\r\n")
    assert take_hosts(["--hostfile", str(tmp_path / "hosts")])[0] == {"a": 4, "b": 2, "c": 2, "d": 3}
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-3]")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "4(x2),1")
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "n1\nn2\nn3\n")
    assert allocation() == {"n1": 4, "n2": 4, "n3": 1}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["transport=mpi", "--hosts", "a:0"], "'a:0' is no host"),
        (["transport=mpi", "--hosts", "a:2 b:2"], "as in a:4,b:4"),
        (["--hosts", "a"], "transport: memory"),
        (["ranks=5"], "more than the 4 clients"),
    ],
)
def test_what_cannot_be_placed_is_refused(config_file, tmp_path, words, message):
    outcome = command("run", config_file(), *words, "--out", tmp_path / "out")
    assert (outcome.exit_code, message in outcome.output, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("banner", "ulfm"), [("(OpenRTE) 4.1.4", False), ("(Open MPI) 4.1.4", False), ("(Open MPI) 5.0.11", True)]
)
def test_open_mpis_flags_follow_its_version(tmp_path, banner, ulfm):
    words = Launcher("mpirun", [], {}, f"mpirun {banner}").command({"": (2, ["true"])}, tmp_path, live=True)
    assert ("--with-ft" in words, "--prtemca" in words, "--enable-recovery" in words) == (ulfm, ulfm, not ulfm)


def test_the_first_hosts_gpus_are_not_announced_to_the_others(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert [environment(remote).get("CUDA_VISIBLE_DEVICES") for remote in (False, True)] == ["2,3", None]
