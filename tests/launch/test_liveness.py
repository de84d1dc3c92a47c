"""Whether a run on another host is alive, when the file server's clock is wrong."""

import json
import os
import threading
import time

import pytest

from mpiunlearn import InputError
from mpiunlearn.store import control, liveness
from mpiunlearn.store.control import Control
from mpiunlearn.store.folder import FORMAT_VERSION, RunFolder
from mpiunlearn.store.status import read_status

SKEWS = pytest.mark.parametrize("skew", [-3600, 0, 3600])


@pytest.fixture(autouse=True)
def brief_waits(monkeypatch):
    monkeypatch.setattr(liveness, "STALE_AFTER", 0.6)
    monkeypatch.setattr(control, "OWNER_INTERVAL", 0.02)


def touch(path, skew):
    os.utime(path, (time.time() + skew,) * 2)


def owned_elsewhere(path, skew):
    (owner := path / "control/owner.json").parent.mkdir()
    process = {"host": "elsewhere", "pid": 1, "born": 0.0}
    owner.write_text(json.dumps({"format_version": FORMAT_VERSION, "supervises": True} | process))
    touch(owner, skew)
    return owner


@SKEWS
def test_a_live_owner_keeps_its_folder(tmp_path, skew):
    owner, done = owned_elsewhere(tmp_path, skew), threading.Event()

    def live():
        while not done.wait(0.02):
            touch(owner, skew)

    threading.Thread(target=live).start()
    try:
        with pytest.raises(InputError, match="another process"):
            Control(RunFolder(tmp_path)).claim(supervises=True)
    finally:
        done.set()


@SKEWS
def test_a_dead_owner_does_not(tmp_path, skew):
    owned_elsewhere(tmp_path, skew)
    heir = Control(RunFolder(tmp_path))
    heir.claim(supervises=True)
    assert heir.owner().pid == os.getpid()
    heir.release()


def test_an_owner_shows_life_whatever_it_is_busy_with(tmp_path, monkeypatch):
    owner = Control(RunFolder(tmp_path))
    owner.claim(supervises=False)
    monkeypatch.setattr("socket.gethostname", lambda: "login-node")
    assert owner.owner().pid == os.getpid()
    owner.release()


def test_status_waits_once_for_all_dead_clients_and_writes_nothing(run, monkeypatch):
    folder = RunFolder(run().path)
    document = json.loads(folder.rank_file(0).read_text())
    for rank, record in enumerate(document["clients"]):
        record |= {"host": "elsewhere", "state": "running", "rank": rank, "pid": rank}
        folder.rank_file(rank).write_text(json.dumps(document | {"clients": [record]}))
        touch(folder.rank_file(rank), 3600)
    before = {path: path.stat().st_mtime_ns for path in [folder.path, *folder.path.rglob("*")]}
    pauses, sleep = [], time.sleep
    monkeypatch.setattr(liveness, "POLL", 0.125)
    monkeypatch.setattr(time, "sleep", lambda seconds: pauses.append(seconds) or sleep(seconds))
    assert read_status(folder).state == "failed"
    assert pauses.count(0.125) <= 6
    assert before == {path: path.stat().st_mtime_ns for path in before}
