"""Every command works on the runs that earlier releases stored. Never regenerate or edit the fixtures."""

import hashlib
import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
from results.stewards import contents, forget, ids_file, places_of
from support import command, stored

import mpiunlearn
from mpiunlearn.store.folder import RunFolder

HERE = Path(__file__).parent
ARCHIVES = {"finished": "format-1-runs", "packed": "format-2-run"}
RECEIPT_KEYS = (
    "id",
    "method",
    "exact",
    "not_exact",
    "start_tick",
    "end_tick",
    "served_at",
    "sketches",
    "sums",
    "models",
)
# What release 0.2.0 reads of each run, by `fingerprints`.
AS_RELEASED = {
    "finished": ["22b14c3d847b", "facde5096dd8", "6882a9d74b74"],
    "packed": ["623b57582c1e", "39f102321763", "4e00fc1ab6e4"],
    "tallied": ["16b045e1d079", "a7fc0b1fe6b1", "359bd39cb8c6"],
    "ensemble": ["d04db632bacc", "e19e30161af9", "60dff0047c22"],
}


def fingerprints(path):
    """Of a run's metrics, its receipts and client 1's model."""
    run = mpiunlearn.open_run(path)
    rows = sorted(map(tuple, run.metrics.values.tolist()))
    receipts = [{key: receipt[key] for key in RECEIPT_KEYS} for receipt in run.receipts]
    weights = [tensor.tolist() for tensor in run.model(1).state_dict().values()]
    return [hashlib.sha256(json.dumps(part).encode()).hexdigest()[:12] for part in (rows, receipts, weights)]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(name):
        shutil.unpack_archive(HERE / f"{ARCHIVES.get(name, 'format-2-client-files')}.tar.xz")
        if name in ARCHIVES:
            runpy.run_path(str(HERE / "manual" / ("make_sites.py" if name == "packed" else "make_table.py")))
        return mpiunlearn.open_run(name)

    monkeypatch.chdir(tmp_path)
    return unpack


def succeeds(line):
    outcome = command(*line.split())
    assert outcome.exit_code == 0, outcome.output
    return outcome.output


@pytest.mark.parametrize("name", AS_RELEASED)
def test_reading_gives_what_the_release_read_and_changes_nothing(unpack, name):
    run = unpack(name)
    before = contents(run.path)
    assert fingerprints(name) == AS_RELEASED[name]
    if name == "finished":
        assert len(mpiunlearn.load(name).predict([[0.0] * 30])) == 1
    else:
        succeeds(f"verify {name}")
        succeeds(f"predict {name} north.csv --client 1 --to predicted.csv")
        assert len(pd.read_csv("predicted.csv")) == len(pd.read_csv("north.csv"))
    succeeds(f"export {name} --client 1 --to model.safetensors")
    assert contents(run.path) == before


def test_a_run_whose_events_wrote_ids_as_numbers_resumes_from_its_yaml_and_forgets(unpack):
    run = unpack("tallied")
    samples = [client["samples"] for client in run.status["clients"]]
    for rounds in (3, 4):
        succeeds(f"run tallied.yaml rounds={rounds} --out tallied")
    assert fingerprints("tallied")[1] == AS_RELEASED["tallied"][1]
    assert [client["samples"] for client in run.status["clients"]] == samples
    succeeds("report tallied")
    forget(run, "--ids", ids_file(run, "south-3"))
    assert places_of(run, "south-3") == {"receipts/forget-2-1000.html", "excluded/client-0002.json"}
    forget(run, "--client", "west")
    assert succeeds("verify tallied --with-data").count("verified.") == 1
    assert set(run.metrics.client) == {0, 1, 2}


def test_an_ensemble_keeps_its_neighbours_models_and_forgets_one(unpack):
    run = unpack("ensemble")

    def neighbours():
        return {name for name in stored(run, 0) if name.startswith(("algorithm/", "learner/"))}

    before = neighbours()
    assert {"algorithm/1", "algorithm/2"} <= before
    succeeds("run ensemble.yaml rounds=4 --out ensemble")
    forget(run, "--client", "south")
    assert before - neighbours() == {"algorithm/2"}
    assert "verified." in succeeds("verify ensemble")


@pytest.mark.parametrize(
    ("name", "words"), [("finished", "--client 3"), ("tallied", "--client 3"), ("tallied", "--purge")]
)
def test_a_forget_as_the_first_write_purges_the_older_files(unpack, name, words):
    run = unpack(name)
    first = next(iter(run.receipts[0]["models"].values()))
    forget(run, *words.split())
    assert (set(run.requests.outcome), places_of(run, first)) == ({"served"}, set())
    succeeds(f"verify {name}")


def test_a_run_without_digests_notices_other_counts(unpack):
    run = unpack("finished")
    manifest = json.loads((run.path / "run.json").read_text())
    manifest["data"]["class_counts"][3][0] += 1
    (run.path / "run.json").write_text(json.dumps(manifest))
    assert "client 3 has other rows" in forget(run, "--client", "1", code=1)


def test_many_clients_that_talked_all_to_all_get_a_hub(tmp_path):
    manifest = json.loads((HERE / "format-1/run.json").read_text()) | {"clients": 65}
    manifest["config"]["mixing"] = "fedavg"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    assert RunFolder(tmp_path).manifest.edges == [[0, client] for client in range(1, 65)]


@pytest.mark.parametrize("method", ["shrink:Shrink", "centroids:Centroids"])
def test_the_second_manuals_plugins_run_unchanged(run, monkeypatch, method):
    monkeypatch.syspath_prepend(HERE / "manual")
    config = {"model": {"name": "linear"}, "unlearning": {"method": method}}
    result = run(config, events=[{"round": 2, "client": 1}])
    assert result.requests[["outcome", "exact"]].values.tolist() == [["served", "Centroids" in method]]
    succeeds(f"verify {result.path}")
