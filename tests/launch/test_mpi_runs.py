"""Real ranks, real signals."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import (
    ENVIRONMENT,
    MPIEXEC,
    PACED,
    ROOT,
    UNPACED,
    command,
    finish,
    hashes,
    leave,
    spawn,
    status_when,
    stored,
)

import mpiunlearn
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder

MPI = {"transport": "mpi", "failures.timeout": 10}


def assert_nothing_is_left(status):
    pids = {client["pid"] for client in status["clients"]}
    # A killed process takes a moment to go.
    _, left = psutil.wait_procs([process for process in psutil.process_iter() if process.pid in pids], 5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_the_transport_on_real_ranks():
    line = [
        MPIEXEC,
        "-n",
        "4",
        sys.executable,
        "-m",
        "mpi4py",
        "-m",
        "pytest",
        "-x",
        "--with-mpi",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "tests/transport/ranks",
    ]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout.count("5 passed"), "skipped" in done.stdout) == (0, 4, False), done.stdout


def test_mpi_gives_the_memory_transports_bits_and_a_round_is_a_matrix_product(run):
    config = {
        "graph": {"kind": "star", "clients": 4},
        "model": {"name": "convnet", "width": 4},
        "checkpoints": {"every": 1, "keep": 99},
    }
    config |= {"unlearning.method": "quickdrop", "events": [leave(2, 0), leave(3, 0, "rejoin")]}
    over_mpi = run(config | MPI)
    assert hashes(over_mpi) == hashes(run(config))
    # Under hdus nobody mixes weights, which lays the local models bare.
    apart = {"unlearning.method": "hdus", "data.reference": 8, "events": [], "rounds": 1}
    mixed = run(config | apart | MPI | {"unlearning.method": "continue"})
    local, result = ([stored(r, client)["weights"] for client in range(4)] for r in (run(config | apart), mixed))
    matrix = np.array([[1, 1, 1, 1], [1, 3, 0, 0], [1, 0, 3, 0], [1, 0, 0, 3]]) / 4
    np.testing.assert_allclose(result, matrix @ np.array(local), atol=1e-6)


@pytest.mark.parametrize(
    ("victim", "blow", "wakes"), [(0, signal.SIGKILL, False), (2, signal.SIGSTOP, False), (1, signal.SIGSTOP, True)]
)
@pytest.mark.failure
def test_a_rank_lost_from_outside_is_unlearned(config_file, tmp_path, victim, blow, wakes):
    out = tmp_path / "out"
    job = spawn("run", config_file(PACED), "failures.on_crash=unlearn", "--out", out)
    pid = status_when(out, lambda status: status["round"] > 0)["clients"][victim]["pid"]
    segments = {
        m.path.removesuffix(" (deleted)") for m in psutil.Process(pid).memory_maps() if m.path.startswith("/dev/shm")
    }
    os.kill(pid, blow)
    if wakes:
        status_when(out, lambda status: status["clients"][victim]["state"] == "crashed")
        os.kill(pid, signal.SIGCONT)
    code, output = finish(job)
    status = mpiunlearn.open_run(out).status
    assert (code, status["state"], status["clients"][victim]["state"]) == (3, "finished", "crashed"), output
    assert [(r["client"], r["outcome"], r["served_by"]) for r in status["requests"]] == [
        (victim, "served", sorted({0, 1, 2, 3} - {victim}))
    ]
    assert_nothing_is_left(status)
    assert not any(map(os.path.exists, segments))
    assert status["relaunches"] == 0


def test_a_scripted_kill_is_exact_and_exits_0(run, config_file, tmp_path):
    config = {"rounds": 8, "events": [leave(2, 0, "kill")]}
    assert command("run", config_file(config, transport="mpi"), "--out", tmp_path / "out").exit_code == 0
    result = mpiunlearn.open_run(tmp_path / "out")
    assert (hashes(result), result.status["relaunches"]) == (hashes(run(config)), 0)


@pytest.mark.failure
def test_a_rank_slower_than_the_timeout_is_not_taken_for_dead(run):
    model = {"name": "support:Slow", "options": {"seconds": 5, "rank": 1}}
    result = run({"failures.timeout": 2, "train.local_steps": 1}, transport="mpi", rounds=1, model=model)
    assert result.status["requests"] == []
    assert result.metrics.query("metric == 'seconds_wall' and client == 0").value.sum() > 4


@pytest.mark.failure
def test_signals_and_kills_lose_nothing(run, config_file, tmp_path):
    out, config = (
        tmp_path / "out",
        {"rounds": 90, "failures.timeout": 10, "unlearning.method": "quickdrop", "events": [leave(30, 3)]},
    )
    words = ("run", config_file(PACED | config), "--out", out)
    job = spawn(*words)
    status_when(out, lambda status: status["round"] > 0)
    refused = command(*words)
    assert (refused.exit_code, f"process {job.pid}" in refused.output) == (2, True)
    assert len(mpiunlearn.open_run(out).metrics.columns) == 6
    job.send_signal(signal.SIGINT)
    assert finish(job)[0] == 75
    stopped = mpiunlearn.open_run(out).status
    assert stopped["state"] == "stopped"
    job = spawn(*words)
    status_when(out, lambda status: status["state"] == "running" and status["round"] > max(25, stopped["round"]))
    assert json.loads((out / "run.json").read_text())["resume_tick"] == stopped["tick"]
    for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()
    assert status_when(out, lambda status: status["state"] != "running")["state"] == "failed"
    assert command(*words).exit_code == 0
    assert hashes(mpiunlearn.open_run(out)) == hashes(run(UNPACED | config))


@pytest.mark.failure
def test_a_stop_waits_for_the_slowest_client(config_file, tmp_path):
    out, model = tmp_path / "out", {"name": "support:Slow", "options": {"seconds": 1, "rank": 0}}
    job = spawn("run", config_file(MPI, model=model, rounds=50, graph={"kind": "line", "clients": 4}), "--out", out)
    status_when(out, lambda status: status["round"] > 0)
    job.terminate()
    assert finish(job)[0] == 75
    assert checkpoints.latest_whole(RunFolder(out)) == mpiunlearn.open_run(out).status["tick"] > 1


def test_forget_in_a_live_run(config_file, tmp_path):
    out = tmp_path / "out"
    job = spawn("run", config_file(PACED | MPI), "unlearning.method=pga", "--out", out)
    status_when(out, lambda status: True)
    assert command("forget", out, "--client", 9).exit_code == 2
    assert command("forget", out, "--client", 2).exit_code == 0
    code, output = finish(job)
    status = json.loads(command("status", out, "--json").output)
    assert code == 0, output
    assert [(r["client"], r["cause"], r["method"], r["outcome"]) for r in status["requests"]] == [
        (2, "leave", "pga", "served")
    ]
    assert status["clients"][2]["state"] == "left"
    assert re.search(r"round \d+/60", output)
    assert "\x1b" not in output
    assert command("forget", out, "--client", 1).exit_code == 0
    assert mpiunlearn.open_run(out).requests.outcome.tolist() == ["served"] * 2


@pytest.mark.parametrize("launcher", [(), (MPIEXEC, "-n", 3)])
def test_an_exception_on_one_rank_ends_the_job(config_file, tmp_path, launcher):
    config = MPI | {
        "graph.clients": 3,
        "data.partition.kind": "iid",
        "unlearning.method": "support:Broken",
        "events": [leave(1, 0)],
    }
    code, output = finish(spawn("run", config_file(config), "--out", tmp_path / "out", launcher=launcher))
    assert code != 0
    assert (output.count("Traceback"), output.count("ZeroDivisionError"), "client 1" in output) == (1, 1, True), output
    assert_nothing_is_left(mpiunlearn.open_run(tmp_path / "out").status)


@pytest.mark.failure
def test_under_a_plain_launcher_a_death_ends_the_job_and_the_same_command_resumes(run, config_file, tmp_path):
    config = {"graph.clients": 3, "data.partition.kind": "iid", "events": [leave(2, 0, "kill")]}
    words, launcher = ("run", config_file(config, transport="mpi"), "--out", tmp_path / "out"), (MPIEXEC, "-n", 3)
    assert finish(spawn(*words, launcher=launcher))[0] != 0
    code, output = finish(spawn(*words, launcher=launcher))
    assert (code, output.count("Finished")) == (0, 1), output
    assert hashes(mpiunlearn.open_run(tmp_path / "out")) == hashes(run(config))


@pytest.mark.failure
def test_under_a_plain_launcher_a_paused_rank_is_not_unlearned(run, config_file, tmp_path):
    out, config = tmp_path / "out", {"graph.clients": 3, "data.partition.kind": "iid", "rounds": 30}
    job = spawn("run", config_file(PACED | config), "--out", out, launcher=(MPIEXEC, "-n", 3))
    os.kill(status_when(out, lambda status: status["round"] > 3)["clients"][1]["pid"], signal.SIGSTOP)
    code, output = finish(job)
    assert (code != 0, f"mpiunlearn forget {out} --client 1\n" in output) == (True, True), output
    assert_nothing_is_left(mpiunlearn.open_run(out).status)
    resumed = run(PACED | config, out=out, transport="memory")
    assert (resumed.status["requests"], hashes(resumed)) == ([], hashes(run(UNPACED | config)))


def test_a_world_of_the_wrong_size_is_refused(config_file, tmp_path):
    code, output = finish(spawn("run", config_file(MPI), "--out", tmp_path / "out", launcher=(MPIEXEC, "-n", 1)))
    assert (code, "size 1" in output, "4 clients" in output, "Traceback" in output) == (2, True, True, False)
    assert not (tmp_path / "out").exists()


def test_without_mpi_one_line_says_what_to_install(config_file, tmp_path, monkeypatch):
    monkeypatch.setenv("MPIUNLEARN_MPIEXEC", "no-such-launcher")
    outcome = command("run", config_file(MPI), "--out", tmp_path / "out")
    assert (outcome.exit_code, outcome.output.count("\n"), "pip install mpich" in outcome.output) == (2, 1, True)


def test_reading_results_imports_no_mpi(run):
    code = f"""if True:
        import sys, mpiunlearn
        run = mpiunlearn.open_run({str(run().path)!r})
        assert len(run.metrics) and "torch" not in sys.modules
        run.model(0)
        assert "mpi4py" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, timeout=100).returncode == 0


def test_status_imports_no_heavy_library(run):
    command = [sys.executable, "-X", "importtime", "-m", "mpiunlearn", "status", run().path]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=100, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert imported & {"rich", "numpy", "pydantic", "networkx", "h5py"} == {"rich"}


def test_no_collective_runs_between_start_up_and_shutdown():
    transport = Path(ROOT, "mpiunlearn/transport/mpi.py").read_text().partition("class MpiTransport")[2]
    assert set(re.findall(r"comm\.([A-Z]\w+)", transport)) == {"Set_errhandler", "Isend", "Improbe"}
