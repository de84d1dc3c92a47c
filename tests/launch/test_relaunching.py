"""Real ranks that share clients, die, and are launched again."""

import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import PACED, UNPACED, Slow, finish, hashes, leave, spawn, status_when

import mpiunlearn
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.requests import on_record

BRIEF = {"rounds": 25}
UNLEARN = {"failures.on_crash": "unlearn"}
DOZEN = {"graph.clients": 12, "data.partition.kind": "iid", "train.local_steps": 1, "rounds": 20}


@pytest.fixture
def running(run, tmp_path):
    """Starts a run in a thread, which saves a process the import of PyTorch."""
    with ThreadPoolExecutor() as pool:
        yield lambda config: (pool.submit(run, config, out=tmp_path / "out"), tmp_path / "out")


def after_relaunch(out, number):
    return status_when(out, lambda status: status["relaunches"] == number and status["round"] > 0)["clients"]


def test_packing_clients_into_ranks_changes_no_bit_even_across_a_resume(run):
    events = [leave(1, 5), leave(2, 5, "rejoin"), leave(3, 2, "kill")]
    config = {"graph.clients": 6, "data.partition.kind": "iid", "failures.timeout": 1, "events": events}
    packed, alone = run(config, transport="mpi", ranks=1), run(config)
    assert (hashes(packed), packed.status["relaunches"]) == (hashes(alone), 0)
    grown = run(config, out=packed.path, rounds=7, transport="mpi", ranks=3)
    assert hashes(grown) == hashes(run(config, out=alone.path, rounds=7))
    assert [client["rank"] for client in grown.status["clients"]] == [0, 0, 1, 1, 2, 2]
    assert {client["device"] for client in grown.status["clients"]} == {"cpu"}


@pytest.mark.failure
def test_the_clients_of_a_killed_rank_are_unlearned_in_one_request(running):
    job, out = running(PACED | DOZEN | UNLEARN | {"ranks": 2, "rounds": 12})
    os.kill(after_relaunch(out, 0)[0]["pid"], signal.SIGKILL)
    status = job.result().status
    assert [(r["client"], r["served_by"]) for r in status["requests"]] == [(c, list(range(6, 12))) for c in range(6)]
    assert len({(r["start_tick"], r["end_tick"]) for r in status["requests"]}) == 1
    assert status["relaunch_reasons"][0].startswith("rank 0 was killed; the others unlearn clients 0, 1, 2, 3, 4 and 5")


@pytest.mark.parametrize(
    ("blow", "event"),
    [(signal.SIGKILL, leave(4, 1)), (signal.SIGSTOP, leave(4, 1)), (signal.SIGKILL, leave(22, 2, "kill"))],
    ids=["killed", "paused", "killed before its scripted kill"],
)
@pytest.mark.failure
def test_by_default_the_dead_come_back_and_no_bit_changes(run, running, blow, event):
    config = BRIEF | {"events": [event]}
    job, out = running(PACED | config)
    os.kill(after_relaunch(out, 0)[2]["pid"], blow)
    assert (hashes(job.result()), job.result().status["relaunches"]) == (hashes(run(UNPACED | config)), 1)
    assert on_record(RunFolder(out)) == []


@pytest.mark.failure
def test_nobody_is_unlearned_when_all_ranks_die_or_only_their_monitor(run, running):
    job, out = running(PACED | BRIEF | UNLEARN)
    for client in after_relaunch(out, 0):
        os.kill(client["pid"], signal.SIGKILL)
    psutil.Process(after_relaunch(out, 1)[0]["pid"]).parent().kill()
    assert (hashes(job.result()), job.result().status["relaunches"]) == (hashes(run(UNPACED | BRIEF)), 2)


class Segfaults(Slow):
    def forward(self, x):
        if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
            ctypes.string_at(0)
        return super().forward(x)


@pytest.mark.failure
def test_a_segfault_of_the_users_code_is_an_error_and_no_crash(run, tmp_path, monkeypatch):
    monkeypatch.setattr("mpiunlearn.launch.supervision.supervisor.TRIES_PER_CHECKPOINT", 2)
    model = {"name": f"{__name__}:Segfaults", "options": {"seconds": 0}}
    with pytest.raises(mpiunlearn.RunError, match="rank 1 ended with SIGSEGV, in the last of 2 tries"):
        run(UNLEARN, transport="mpi", model=model, out=tmp_path / "out")
    assert (on_record(RunFolder(tmp_path / "out")), mpiunlearn.open_run(tmp_path / "out").status["requests"]) == (
        [],
        [],
    )


@pytest.mark.failure
def test_two_deaths_on_a_ring_outlast_a_stop(run, config_file, tmp_path):
    out = tmp_path / "out"
    job = spawn("run", config_file(PACED | DOZEN | UNLEARN), "--out", out)
    clients = after_relaunch(out, 0)
    for victim in (2, 8):
        os.kill(clients[victim]["pid"], signal.SIGKILL)
    job.terminate()
    code, output = finish(job)
    assert code == 75, output
    requests = run(PACED | DOZEN, out=out, transport="memory").status["requests"]
    # Either death may have been noticed first.
    assert sorted((r["client"], r["outcome"], len(r["served_by"])) for r in requests) == [
        (2, "served", 10),
        (8, "served", 10),
    ]
