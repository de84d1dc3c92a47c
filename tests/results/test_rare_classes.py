"""A class that is too rare for any sketch survives a request."""

import numpy as np
import pytest
from support import command, cut_back, hashes, leave

from mpiunlearn.results.run import Run

RETRAIN = {"unlearning.method": "retrain"}


@pytest.fixture
def rare(tmp_path):
    """Clients 0, 1 and 3 have four samples of class 1, and client 2 has five, which is enough for a sketch."""
    x, y = np.random.default_rng(0).normal(size=(200, 8)), np.zeros(200, int)
    y[:16] = y[18] = y[-8:] = 1
    x[y == 1] += 4
    arrays = {"x_train": x[:160], "y_train": y[:160], "x_test": x[160:], "y_test": y[160:]}
    np.savez(tmp_path / "rare.npz", **arrays, client_train=np.arange(160) % 4)
    config = {"data.path": str(tmp_path / "rare.npz"), "train": {"lr": 0.3, "batch_size": 8, "local_steps": 5}}
    return config | {"rounds": 6, "checkpoints": {"every": 1, "keep": 99}}


def recall(result):
    return result.metrics.query("metric == 'recall/1'").sort_values("tick").value.iloc[-1]


def verified(result, *flags):
    outcome = command("verify", result.path, *flags)
    return outcome.exit_code == 0 and "verified" in outcome.output


@pytest.mark.parametrize("event", [leave(6, 2), leave(6, 2, "forget") | {"samples": [0]}, leave(6, 2, "crash")])
def test_the_stayers_retrain_and_the_receipt_says_so(run, rare, event):
    result = run(rare, events=[event])
    [receipt] = result.receipts
    assert (receipt["method"], receipt["exact"], receipt["sketches"]) == ("retrain", True, {})
    assert hashes(result) == hashes(run(rare | RETRAIN, events=[event]))
    assert recall(result) == 1
    assert verified(result) and verified(result, "--with-data")
    [certificate] = (result.path / "receipts").glob("*.html")
    assert "<b>retrain</b>" in certificate.read_text() and "too rare for any sketch" in certificate.read_text()


def test_one_sketch_with_the_class_is_enough_and_costs_no_tick(run, rare):
    [request] = run(rare, events=[leave(6, 1)]).status["requests"]
    assert (request["method"], request["first_tick"], request["end_tick"], request["caveats"]) == ("rebuild", 6, 7, [])


def test_the_choice_does_not_rest_on_the_counts_that_a_purge_blanks(run, rare):
    out = run(rare).path
    assert command("forget", out, "--client", 2, "--purge").exit_code == 0
    assert (recall(Run(out)), verified(Run(out))) == (1, True)
    assert command("forget", out, "--class", 1, "--purge").exit_code == 0
    assert [receipt["method"] for receipt in Run(out).receipts] == ["retrain", "rebuild"]
    assert verified(Run(out))


@pytest.mark.parametrize("tick", [3, 4, 5])
def test_a_resume_makes_the_same_choice(run, rare, tmp_path, tick):
    config = rare | {"events": [leave(3, 2)]}
    whole = run(config)
    resumed = run(config, out=cut_back(whole, tick, tmp_path / "cut"))
    assert (hashes(resumed), resumed.receipts[0]["end_tick"]) == (hashes(whole), whole.receipts[0]["end_tick"])
    assert verified(resumed)


def test_real_ranks_retrain_when_all_of_a_fallbacks_sketches_are_empty(run, rare):
    config = rare | {"unlearning.method": "pga", "traces.sketch.smallest_cluster": 100, "failures.timeout": 2}
    config["events"] = [leave(6, 0, "crash")]
    result = run(config, transport="mpi")
    assert (result.receipts[0]["method"], hashes(result)) == ("retrain", hashes(run(config | RETRAIN)))


def test_the_scaling_is_fitted_again_for_the_retraining(clinics):
    config = {"traces.sketch.smallest_cluster": 1000, "events": [leave(2, "east")]}
    result = clinics("a", config | {"unlearning": {"method": "rebuild"}})
    assert (result.receipts[0]["method"], verified(result)) == ("retrain", True)
    assert hashes(result) == hashes(clinics("b", config | RETRAIN))


@pytest.mark.parametrize("smallest", [5, 100])
def test_a_tally_keeps_the_class_whatever_its_body_was_rebuilt_from(run, rare, smallest):
    config = rare | {"unlearning.method": "tally", "unlearning.body": "rebuilt", "unlearning.rebuild.steps": 10}
    result = run(config | {"traces.sketch.smallest_cluster": smallest}, events=[leave(6, 2)])
    assert (result.receipts[0]["method"], recall(result), verified(result)) == ("tally", 1, True)
