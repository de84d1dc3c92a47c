import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import PACED, command, hashes, leave

import mpiunlearn
from mpiunlearn.protocol.events import EventType
from mpiunlearn.store import checkpoints, hdf5
from mpiunlearn.store.control import Control
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.requests import Asked, put_on_record

WRITER = """if True:
    import itertools, pathlib, sys, numpy
    from mpiunlearn.store import hdf5
    for n in itertools.count():
        hdf5.write(pathlib.Path(sys.argv[1]), {"a": numpy.full(200_000, n)}, {"format_version": 1, "n": n})
        print(flush=True)"""


def test_a_kill_at_any_instant_leaves_the_file_whole(tmp_path):
    for _ in range(5):
        with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "file.h5"], stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            time.sleep(random.random() / 20)
            writer.kill()
        arrays, attributes = hdf5.read(tmp_path / "file.h5")
        assert (arrays["a"] == attributes["n"]).all()


def test_every_file_describes_itself_and_opens_with_plain_h5py(run):
    result = run(events=[leave(2, 1)], backdoor={"client": 1})
    for path in result.path.rglob("*.h5"):
        with h5py.File(path) as file:
            assert (file.attrs["format_version"], file.attrs["seed"]) == (3, 0)
            assert "torch" in json.loads(file.attrs["versions"])
            assert "units" in file.attrs or file["weights"].dtype == np.float32
    assert all(json.loads(path.read_text())["format_version"] == 3 for path in result.path.rglob("*.json"))
    wanted = {"loss", "test_accuracy", "forget_accuracy", "backdoor_success", "samples_processed", "bytes_sent"}
    wanted |= {f"seconds_{name}" for name in ("train", "distil", "exchange", "evaluate", "unlearn")}
    assert wanted <= set(result.metrics.metric)
    assert hashes(mpiunlearn.run(result.path / "config.yaml", result.path.with_name("again"), quiet=True)) == hashes(
        result
    )


def test_retention_and_metric_files_are_bounded(run):
    config = {"train.local_steps": 1, "checkpoints.every": 5, "graph": {"kind": "complete", "clients": 4}}
    result = run(config, rounds=400, events=[leave(15, 1)])
    assert checkpoints.ticks(RunFolder(result.path)) == [15, 16, 400, 401]
    rows = [len(hdf5.read(path)[0]["metrics"]) for path in sorted(result.path.glob("metrics/*"))]
    assert (len(rows), sum(rows)) == (2, len(result.metrics)) and rows[0] < 11_000
    assert result.metrics.query("metric == 'loss' and client == 0")["round"].tolist() == list(range(1, 401))


def test_a_full_disk_leaves_the_last_checkpoint_whole(run, tmp_path, monkeypatch):
    config, replace = {"rounds": 8, "checkpoints.every": 2}, Path.replace

    def until_full(source, target):
        if "tick-000006" in str(target):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(mpiunlearn.RunError, match=r"tick-000006.*No space left"):
        patch.setattr(Path, "replace", until_full)
        run(config, out=tmp_path / "out")
    assert checkpoints.latest_whole(RunFolder(tmp_path / "out")) == 4
    assert hashes(run(config, out=tmp_path / "out")) == hashes(run(config))


def prune_under_writers(monkeypatch, doomed):
    """Delete a checkpoint while it is being written, as clients that have gone on without the writer do."""
    replace = Path.replace

    def pruned_first(scratch, target):
        if doomed(target):
            shutil.rmtree(target.parent, ignore_errors=True)
        return replace(scratch, target)

    monkeypatch.setattr(Path, "replace", pruned_first)


def test_a_checkpoint_pruned_under_its_writer_does_not_end_the_run(run, monkeypatch):
    config = {"checkpoints": {"every": 1, "keep": 99}}
    undisturbed = run(config)
    prune_under_writers(monkeypatch, lambda path: path.parent.name == "tick-000002")
    result = run(config)
    assert hashes(result) == hashes(undisturbed)
    assert checkpoints.clients_at(RunFolder(result.path), 2) == []


def test_a_stop_does_not_wait_for_a_checkpoint_that_was_pruned(config_file, tmp_path, monkeypatch):
    folder = RunFolder(tmp_path / "out")
    control = Control(folder)

    def doomed(path):
        if path.parent.name == "tick-000003":
            control.request_stop()
        return path.parent.name.startswith("tick-") and path.parent.name > "tick-000003"

    prune_under_writers(monkeypatch, doomed)
    assert command("run", config_file(PACED, transport="memory"), "--out", folder.path).exit_code == 75
    assert checkpoints.latest_whole(folder) == 3


def test_a_forget_that_came_too_late_is_recorded(run):
    result = run()
    put_on_record(RunFolder(result.path), Asked(cause=EventType.LEAVE, client=2, serial=0))
    assert result.requests[["client", "outcome"]].values.tolist() == [[2, "unserved"]]


def test_an_empty_file_of_records_does_not_block_a_resume(run):
    result = run()
    (result.path / "clients/rank-0000.json").write_text("")
    assert run(rounds=5, out=result.path).status["round"] == 5


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 4}')
    outcome = command("status", tmp_path)
    assert (outcome.exit_code, "format version 4" in outcome.output) == (2, True)
