"""A site that cannot come back stops the run, and the command that the error gives lets it go on."""

import json
import os
import shlex
import shutil
import signal

import pytest
from data.clinics import write_sites
from results.stewards import SMALL
from support import ROOT, Slow, command

import mpiunlearn
from mpiunlearn.store.folder import RunFolder


def advice_in(output):
    return [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  mpiunlearn forget")]


def outcomes(out):
    status = mpiunlearn.open_run(out).status
    return status["state"], [(r["client"], r["cause"], r["method"], r["outcome"]) for r in status["requests"]]


@pytest.fixture
def sites(tmp_path):
    """The words that run three sites, and the run's folder."""
    config, out = tmp_path / "config.yaml", tmp_path / "Anna's run"
    config.write_text(json.dumps(SMALL | {"data": write_sites(tmp_path), "device": "cpu"}))
    return ("run", config, "--out", out), out


def test_a_missing_file_stops_the_ranks_and_the_advice_works(sites, tmp_path):
    words, out = sites
    assert command(*words).exit_code == 0
    (tmp_path / "east.csv").unlink()
    words += ("rounds=6", "transport=mpi", "ranks=2")
    stopped = command(*words)
    assert (stopped.exit_code, "east.csv cannot be read" in stopped.output) == (1, True), stopped.output
    assert advice_in(stopped.output) == [["forget", str(out), "--client", "east"]]
    assert outcomes(out) == ("failed", [])
    assert command(*advice_in(stopped.output)[0]).exit_code == 0
    assert command(*words, "transport=memory").exit_code == 0
    assert outcomes(out) == ("finished", [(2, "leave", "retrain", "served")])


def test_a_method_that_needs_the_leaver_falls_back_if_its_file_is_gone(sites, tmp_path):
    words, out = sites
    words += ("unlearning.method=pga", "unlearning.fallback=retrain")
    assert command(*words).exit_code == 0
    (tmp_path / "east.csv").unlink()
    [advice] = advice_in(command(*words, "rounds=6").output)
    forgotten = command(*advice, "--reason", "Closed down")
    assert (forgotten.exit_code, "receipts/crash-2-0.html" in forgotten.output) == (0, True), forgotten.output
    assert outcomes(out) == ("finished", [(2, "crash", "retrain", "served")])
    assert "Closed down" in (out / "receipts/crash-2-0.html").read_text()


def test_a_stored_run_does_not_unlearn_the_dead_only_because_that_was_the_default(tmp_path):
    shutil.unpack_archive(ROOT / "tests/released/format-2-run.tar.xz", tmp_path)
    assert "on_crash: unlearn" in (tmp_path / "packed/config.yaml").read_text()
    assert RunFolder(tmp_path / "packed").manifest.config["failures"]["on_crash"] == "restart"


class RunsOutOfMemory(Slow):
    def forward(self, x):
        if self.training and os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "2":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)


@pytest.mark.failure
def test_a_client_that_dies_again_and_again_is_named_and_can_be_forgotten(config_file, tmp_path):
    model = {"name": f"{__name__}:RunsOutOfMemory", "options": {"seconds": 0}}
    config = {"graph.clients": 3, "data.partition.kind": "iid", "unlearning.method": "pga", "failures.relaunches": 1}
    out = tmp_path / "out"
    words = ("run", config_file(config, model=model, transport="mpi"), "--out", out)
    stopped = command(*words)
    assert (stopped.exit_code, outcomes(out)) == (1, ("failed", [])), stopped.output
    assert advice_in(stopped.output) == [["forget", str(out), "--client", "2"]]
    assert command(*advice_in(stopped.output)[0]).exit_code == 0
    assert outcomes(out)[1] == [(2, "crash", "rebuild", "served")]
    command(*words, "transport=memory")
    assert outcomes(out) == ("finished", [(2, "crash", "rebuild", "served")])
