"""Commands on one folder take turns, and one that is killed is finished by the same command."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from data.clinics import patients
from results.stewards import forget, ids_file, verified
from support import command, finish, leave, spawn

import mpiunlearn
from mpiunlearn.results.verify import verify
from mpiunlearn.store import checkpoints, liveness
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.lock import locked, locked_if_free


def forked(work):
    (process := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
    return process


def is_free(folder):
    with locked_if_free(folder) as free:
        return free


def test_no_two_processes_have_their_turn_at_once(tmp_path):
    def count():
        for _ in range(10):
            with locked(RunFolder(tmp_path)), locked(RunFolder(tmp_path)):
                so_far = int(counter.read_text())
                time.sleep(0.002)
                counter.write_text(str(so_far + 1))

    (counter := tmp_path / "count").write_text("0")
    for process in [forked(count) for _ in range(4)]:
        process.join(60)
    assert (counter.read_text(), list(tmp_path.iterdir())) == ("40", [counter])


def test_a_turn_ends_with_its_process_and_status_does_not_wait(clinics):
    def hold():
        with locked(folder):
            held.set()
            time.sleep(60)

    folder, held = RunFolder(clinics().path), multiprocessing.get_context("fork").Event()
    holder = forked(hold)
    assert held.wait(30) and not is_free(folder)
    assert "finished" in command("status", folder.path).output
    threading.Timer(0.5, holder.kill).start()
    assert f"Waiting for process {holder.pid}" in command("verify", folder.path).output


def test_a_turn_on_another_host_ends_when_its_ticket_is_no_longer_touched(tmp_path, monkeypatch):
    (tmp_path / ".turn 1 1 1.0 elsewhere").touch()
    assert not is_free(RunFolder(tmp_path))
    monkeypatch.setattr(liveness, "STALE_AFTER", 0.05)
    with locked(RunFolder(tmp_path)):
        assert not list(tmp_path.glob("*elsewhere"))


def test_of_commands_that_would_forget_every_site_the_last_is_refused(clinics):
    run = clinics()
    jobs = [spawn("forget", run.path, "--client", site) for site in ("north", "south", "east")]
    outcomes = sorted(map(finish, jobs))
    assert [code for code, _ in outcomes] == [0, 0, 2], outcomes
    assert "no client would be left" in outcomes[2][1]
    assert (run.requests.outcome.tolist(), verified(run)) == (["served"] * 2, 1)


def test_readers_wait_for_a_purge(clinics):
    run = clinics(overrides={"events": [leave(2, "east")]})
    study = mpiunlearn.open_study(run.path)
    with ThreadPoolExecutor() as pool:
        with locked(RunFolder(run.path)):
            results = pool.submit(lambda: study.results)
            findings = pool.submit(lambda: list(verify(RunFolder(run.path))))
            time.sleep(0.5)
            forget(run, "--purge")
            assert not results.done() and not findings.done()
        assert set(results.result().moment) == {"after", "later"}
        assert [finding.holds for finding in findings.result()] == [True]


@pytest.mark.parametrize(
    ("what", "last_file"),
    [("--client", "leave-2-0.json"), ("--ids", "forget-2-1000.json"), ("--class", "forget-2-1000.html"),
     ("--ids", "forget-2-1000.salt"), ("--client", "leave-2-0.html")],
)  # fmt: skip
def test_the_same_command_finishes_a_forget_that_was_killed(clinics, what, last_file):
    def forget_until_killed():
        def rename_and_die(source, target):
            rename(source, target)
            if target.name == last_file and target.parent.name != "requests":
                os.kill(os.getpid(), signal.SIGKILL)

        rename, type(run.path).replace = os.replace, rename_and_die
        forget(run, *words)

    east = patients("east")
    east.loc[:9, "disease"] = "rare"
    run = clinics(east=east)
    words = ["--client", "east", *{"--ids": [what, ids_file(run, "east-011")], "--class": [what, "rare"]}.get(what, [])]
    (process := forked(forget_until_killed)).join(60)
    assert (process.exitcode, run.requests.outcome.tolist()) == (-signal.SIGKILL, ["pending"])
    assert command("verify", run.path).exit_code == 1
    assert "The certificate is" in forget(run, *words)
    assert (run.requests.outcome.tolist(), verified(run)) == (["served"], 1)
    assert len(checkpoints.ticks(RunFolder(run.path))) == 1
