"""Invariant 8, receipts, `verify` and erasure."""

import numpy as np
import pytest
from support import command, editing, hashes, leave, stored

from mpiunlearn.common.arrays import unpack
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder


@pytest.fixture
def altered(digits, tmp_path):
    """The digits, with the samples under a mask replaced by others."""

    def write(mask, keep_labels=False):
        x, y = digits["x_train"].copy(), digits["y_train"].copy()
        x[mask], y[mask] = 255 - x[mask], y[mask] if keep_labels else 7
        np.savez(tmp_path / "altered.npz", **digits | {"x_train": x, "y_train": y})
        return {"data.path": tmp_path / "altered.npz"}

    return write


@pytest.mark.parametrize("action", ["leave", "kill"])
@pytest.mark.parametrize(
    ("changes", "exact"),
    [({}, True), ({"mixing": "fedavg", "unlearning.refine_rounds": 1}, True), ({"unlearning.method": "retrain"}, True),
     ({"unlearning.method": "quickdrop"}, False)],
)  # fmt: skip
def test_the_result_does_not_depend_on_the_leavers_data(run, altered, digits, action, changes, exact):
    config = changes | {"rounds": 8, "events": [leave(2, 0, action)], "failures.timeout": 1.5}
    one, other = hashes(run(config)), hashes(run(config | altered(digits["client_train"] == 0)))
    assert [one[client] == other[client] for client in (1, 2, 3)] == [exact] * 3


@pytest.mark.parametrize("method", ["rebuild", "retrain"])
def test_class_and_sample_requests_are_exact(run, altered, digits, method):
    events = [
        {"round": 0, "action": "forget", "client": 1, "samples": [0, 2]},
        {"round": 3, "action": "forget", "classes": [4]},
    ]
    config = {"unlearning.method": method, "events": events}
    mask = (digits["y_train"] == 4) | np.isin(np.arange(480), [1, 9])
    one = run(config)
    assert hashes(one) == hashes(run(config | altered(mask, keep_labels=True)))
    assert command("verify", one.path, "--with-data").output.count("verified") == 2


def test_verify_needs_no_data_and_catches_changes(run, altered, tmp_path):
    result = run(altered(np.zeros(480, bool)), model={"name": "convnet", "width": 4}, events=[leave(4, 0)])
    (tmp_path / "altered.npz").unlink()
    [receipt] = result.receipts
    assert (receipt["client"], receipt["method"], receipt["exact"], receipt["round"]) == (0, "rebuild", True, 4)
    assert list(receipt["sketches"]) == ["1", "2", "3"]
    assert receipt["models"] == {str(client): sha for client, sha in hashes(result).items()}
    assert "verified" in command("verify", result.path).output
    path = result.path / "checkpoints/tick-000005/rank-0000.h5"
    whole = path.read_bytes()
    # The stayers hold equal weights, which are stored once.
    for name, cause in (("traces/sketch/x", "2's stored sketch"), ("weights", "1's stored weights")):
        with editing(result.path, 5, 2, name) as array:
            array[0] += 1e-3
        outcome = command("verify", result.path)
        assert (outcome.exit_code, f"client {cause}" in outcome.output) == (1, True)
        path.write_bytes(whole)


def test_verify_recomputes_rather_than_trusts_the_receipt(run):
    result = run(events=[leave(4, 0)])
    manifest = result.path / "run.json"
    manifest.write_text(manifest.read_text().replace('"steps": 10', '"steps": 11'))
    outcome = command("verify", result.path)
    assert outcome.exit_code == 1
    assert "recomputed model differs" in outcome.output


@pytest.mark.parametrize("changes", [{"unlearning.method": "retrain"}, {"unlearning.refine_rounds": 2}])
def test_verify_from_the_stayers_data_alone(run, altered, digits, tmp_path, changes):
    result = run(changes | altered(np.zeros(480, bool)), events=[leave(3, 3)])
    kept = {name: array[digits["client_train"] != 3] if "train" in name else array for name, array in digits.items()}
    np.savez(tmp_path / "altered.npz", **kept)
    assert "verified" in command("verify", result.path).output


@pytest.mark.parametrize(("method", "words"), [("negation", "nothing to prove"), ("hdus", "no stayer holds")])
def test_verify_on_other_methods(run, method, words):
    config = {"unlearning.method": method, "data.reference": 20, "events": [leave(2, 0)]}
    outcome = command("verify", run(config | {"data.partition.kind": "iid"}).path)
    assert (outcome.exit_code, words in outcome.output) == (0, True)
    # Here the reference samples are taken from the owners, the leaver included.
    assert "NOT exact" in command("verify", run(config).path).output


def test_cached_traces_are_dropped_once_a_request_is_served(run):
    result = run({"unlearning.method": "quickdrop", "checkpoints": {"every": 1, "keep": 99}}, events=[leave(3, 1)])
    folder, end = RunFolder(result.path), result.requests.end_tick[0]
    during, after = (checkpoints.read(folder, tick, 0).memory for tick in (end - 1, end))
    assert (set(during.cache), set(after.cache)) == (
        {
            1,
            3,
        },
        {3},
    )
    assert during.notices[0].payload
    assert not after.notices[0].payload


def test_purge_deletes_what_came_before(run):
    config = {"unlearning.purge": True, "checkpoints": {"every": 1, "keep": 99}, "events": [leave(2, 1), leave(3, 2)]}
    result = run(config)
    folder = RunFolder(result.path)
    assert checkpoints.ticks(folder) == [5, 6]
    assert [checkpoints.clients_at(folder, tick) for tick in (5, 6)] == [[0, 3]] * 2
    outcome = command("verify", result.path)
    assert (outcome.exit_code, "covers it" in outcome.output, "verified" in outcome.output) == (0, True, True)
    assert stored(result, 0)["weights"].any()


def test_named_owners_without_a_test_split(run, digits, tmp_path):
    owners = np.array(["site2", "site10", "site1", "site3"])[digits["client_train"]]
    x, y, leaver = digits["x_train"], digits["y_train"], owners == "site3"
    results = []
    for name, labels in (("one", y), ("other", np.where(leaver, 7, y))):
        np.savez(tmp_path / name, x_train=x, y_train=labels, client_train=owners)
        results.append(run({"data.path": tmp_path / f"{name}.npz"}, events=[leave(2, 2)]))
    assert hashes(results[0]) == hashes(results[1])
    assert results[0].receipts[0]["client_name"] == "site3"
    assert "client 2 (site3)" in command("status", results[0].path).output
    np.savez(tmp_path / "one", x_train=x[~leaver], y_train=y[~leaver], client_train=owners[~leaver])
    assert "verified" in command("verify", results[0].path, "--with-data").output
    assert command("report", results[0].path).exit_code == 0


def test_features_are_standardised_again_without_the_leavers_samples(run, digits, tmp_path):
    x, owners, results = digits["x_train"].reshape(480, -1).astype(float), digits["client_train"], []
    for name, factor in (("one", 1), ("other", 1000)):
        inputs = x * np.where(owners == 2, factor, 1)[:, None]
        np.savez(tmp_path / name, x_train=inputs, y_train=digits["y_train"], client_train=owners)
        results.append(run({"data.path": tmp_path / f"{name}.npz"}, events=[leave(2, 2)]))
    assert (hashes(results[0]), results[0].receipts[0]["exact"]) == (hashes(results[1]), True)


def test_a_forgotten_class_leaves_the_neighbours_caches(run):
    config = {"unlearning.method": "quickdrop", "traces.cache_every": 10, "checkpoints": {"every": 1, "keep": 99}}
    folder = RunFolder(run(config, events=[{"round": 3, "action": "forget", "classes": [1]}]).path)
    before, after, later = (checkpoints.read(folder, tick, 0).memory.cache for tick in (3, 8, 9))
    assert after == {}
    assert [1 in unpack(cache[1].payload)["synthetic/y"] for cache in (before, later)] == [True, False]
