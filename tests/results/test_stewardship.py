"""A data steward's work: sites keep their own files, and a site or a record is erased afterwards."""

import gc
import hashlib
import json
import os
import re
import weakref

import numpy as np
import pandas as pd
import pytest
from data.clinics import SITES, patients, write_sites
from results.stewards import SMALL, contents, delete_rows, forget, ids_file, places_of, verified
from sklearn.metrics import balanced_accuracy_score, recall_score, roc_auc_score
from support import ENVIRONMENT, command, cut_back, finish, hashes, leave, spawn

import mpiunlearn
from mpiunlearn.client import training
from mpiunlearn.learning.tasks.classification import by_class
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder

REBUILD = {"unlearning": {"method": "rebuild", "steps": 10}, "traces.sketch": {"scale": 0.2, "steps": 1}}


def test_a_site_and_then_records_are_erased_from_a_finished_run(clinics):
    run, records = clinics(), ["north-001", "north-002", "south-003"]
    (run.path.parent / "east.csv").unlink()
    forget(run, "--client", "east", "--by", "A <steward>", "--reason", "consent & more")
    assert verified(run) == 1
    forget(run, "--ids", ids_file(run, *records))
    for site in ("north", "south"):
        delete_rows(run, site, *records)
    assert verified(run, "--with-data") == 2
    assert [(r["client_name"], r["exact"]) for r in run.receipts] == [("east", True), ("north", True), ("south", True)]
    longer = mpiunlearn.run(run.path.parent / "config.yaml", run.path, {"rounds": 6}, quiet=True).status
    assert (longer["round"], [c["state"] for c in longer["clients"]]) == (6, ["active", "active", "left"])
    assert command("report", run.path).exit_code == 0
    page = (run.path / "receipts/leave-2-0.html").read_text()
    assert all(words in page for words in ("A &lt;steward&gt;", "consent &amp; more", "Forgotten exactly", "Remains:"))
    assert hashlib.sha256((run.path / "receipts/leave-2-0.json").read_bytes()).hexdigest() in page


ANY_UNITS = {"data.may_differ": ["age", "dose"]}


def hostile(rng):
    table = patients("east", int(rng.integers(5, 120)))
    table["age"] = table.age * 10.0 ** rng.integers(-3, 9) + rng.normal(0, 100)
    table["dose"] = table.dose.where(rng.random(len(table)) < rng.random())
    table["disease"] = rng.choice(["yes", "no"][: rng.integers(1, 3)], len(table))
    return table[rng.permutation(table.columns)]


@pytest.mark.parametrize(
    "settings",
    [{}, REBUILD, {"mixing": "fedavg", "train": {"optimizer": "adamw", "class_weights": "balanced", "lr": 0.01}},
     {"model": {"name": "support:normed"}, "train.batch_size": 64}],
)  # fmt: skip
def test_nothing_of_a_leaver_is_left_in_any_stayers_state(clinics, settings):
    states = []
    for draw in range(3):
        frames = {"east": hostile(np.random.default_rng(draw))} if draw else {}
        run = clinics(f"draw-{draw}", settings | ANY_UNITS | {"events": [leave(2, "east")]}, **frames)
        saved = checkpoints.read(RunFolder(run.path), run.status["tick"], 0)
        states.append(({name: array.tobytes() for name, array in saved.arrays.items()}, saved.facts.worker))
        assert run.receipts[0]["exact"]
    assert states[0] == states[1] == states[2]
    assert verified(run, "--with-data") == 1


@pytest.mark.parametrize("column", ["ward", "disease"])
def test_a_level_or_class_that_only_the_leaver_had_goes_with_it(clinics, column):
    east = patients("east")
    east.loc[:9, column] = "seldom seen"
    run = clinics(east=east)
    assert "run.json" in places_of(run, "seldom seen")
    forget(run, "--client", "east")
    assert (run.receipts[0]["exact"], verified(run), places_of(run, "seldom seen")) == (True, 1, set())


def test_forgetting_records_later_equals_never_having_had_them(clinics):
    north = patients("north")
    run, without = clinics(), clinics("b", north=north.drop([1, 2, 3]))
    forget(run, "--ids", ids_file(run, *north.record[1:4]))
    assert hashes(run) == hashes(without)


def test_a_returning_site_gets_the_new_scaling(clinics):
    run = clinics(overrides={"events": [leave(1, "east"), leave(3, "east", "rejoin")]})
    scalings = [checkpoints.read(RunFolder(run.path), run.status["tick"], c).facts.worker.encoding for c in range(3)]
    assert scalings[0] == scalings[1] == scalings[2] != {}
    assert "has since joined again" in (run.path / "receipts/leave-2-0.html").read_text()


def test_a_stopped_run_serves_the_request_and_stays_stopped(clinics, tmp_path):
    settings = {"checkpoints": {"every": 1, "keep": 99}}
    run = mpiunlearn.open_run(cut_back(clinics("a", settings), 2, tmp_path / "a/cut"))
    forget(run, "--client", "east")
    assert (run.status["state"], run.status["round"], verified(run)) == ("stopped", 2, 1)
    resumed = mpiunlearn.run(tmp_path / "a/config.yaml", run.path, settings, quiet=True)
    assert hashes(resumed) == hashes(clinics("b", {"events": [leave(2, "east")]}))


def test_a_class_is_forgotten_by_all_or_by_one(run, digits):
    result = run()
    forget(result, "--class", "3", "--client", "1")
    forget(result, "--class", "4", "--class", "5", "--no-purge")
    y, owners = digits["y_train"], digits["client_train"]
    kept = ~np.isin(y, [4, 5]) & ((y != 3) | (owners != 1))
    assert [client["samples"] for client in result.status["clients"]] == np.bincount(owners[kept]).tolist()
    assert verified(result) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--client", "west"], "no client west"), (["--ids", "IDS"], "north-999"), (["--class", "maybe"], "maybe"),
     (["--class", "yes", "--class", "no"], "no sample would be left"), ([], "say what to forget")],
)  # fmt: skip
def test_a_bad_request_changes_nothing(clinics, words, message):
    run = clinics()
    before, file = contents(run.path), ids_file(run, "north-001", "north-999")
    assert message in forget(run, *(file if word == "IDS" else word for word in words), code=2)
    assert contents(run.path) == before


def test_the_last_site_cannot_be_forgotten(clinics):
    run = clinics(overrides={"events": [leave(1, "north")]})
    forget(run, "--client", "south")
    assert "no client would be left" in forget(run, "--client", "east", code=2)
    assert mpiunlearn.run(run.config, run.path, {"rounds": 5}, quiet=True).status["round"] == 5


def test_a_request_that_cannot_be_served_yet_is_kept(clinics):
    run = clinics()
    file = ids_file(run, "north-001")
    os.rename(run.path.parent / "south.csv", away := run.path.parent / "away")
    assert "NOT served" in forget(run, "--ids", file, code=1)
    assert "has not been served" in command("verify", run.path).output
    away.rename(run.path.parent / "south.csv")
    delete_rows(run, "north", "north-001")
    assert mpiunlearn.run(run.config, run.path, quiet=True).requests.outcome.tolist() == ["served"]
    assert verified(run) == 1


def test_any_other_change_of_a_stayers_file_stops_a_resume(clinics):
    run = clinics()
    delete_rows(run, "north", *patients("north").record[:9])
    with pytest.raises(mpiunlearn.InputError, match="north has other rows"):
        mpiunlearn.run(run.config, run.path, {"rounds": 6}, quiet=True)


def test_after_a_purge_the_folder_is_the_same_whatever_the_leaver_held(clinics):
    found = []
    for name, frames in (("a", {}), ("b", {"east": hostile(np.random.default_rng(0))})):
        run = clinics(name, ANY_UNITS, **frames)
        forget(run, "--client", "east", "--purge")
        manifest, folder = json.loads((run.path / "run.json").read_text()), RunFolder(run.path)
        found.append((manifest["data"], manifest["departed"]["2"]["latest"], run.status["clients"][2] | {"pid": 0}))
        assert (len(checkpoints.ticks(folder)), set(run.metrics.client), verified(run)) == (1, {0, 1}, 1)
        assert "Remains:</b> counts" not in (run.path / "receipts/leave-2-0.html").read_text()
    assert found[0] == found[1]
    forget(run, "--ids", ids_file(run, "north-001"))
    assert mpiunlearn.run(run.config, run.path, {"rounds": 6}, quiet=True).status["round"] == 6


def test_a_leavers_samples_are_dropped_from_memory(clinics, monkeypatch):
    samples, held_at_the_end, train = {}, [], training.train

    def watching(client, step):
        samples.setdefault(client.id, weakref.ref(client.state.data.x))
        if (client.id, step.round) == (0, 3):
            gc.collect()
            held_at_the_end.extend(number for number, x in samples.items() if x() is not None)
        train(client, step)

    monkeypatch.setattr(training, "train", watching)
    clinics(overrides={"events": [leave(2, "east")], "data.normalise": "none", "train.lr": 1e-4})
    assert sorted(held_at_the_end) == [0, 1]


def test_the_measures_by_class_are_scikit_learns():
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(3, size=200), rng.integers(1, 5, (200, 3))
    scores = scores / scores.sum(1, keepdims=True)
    found, predicted = by_class(scores, labels), scores.argmax(1)
    assert found["auroc"] == pytest.approx(roc_auc_score(labels, scores, multi_class="ovr"))
    assert found["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predicted))
    assert [found[f"recall/{k}"] for k in range(3)] == pytest.approx(recall_score(labels, predicted, average=None))


def test_each_site_is_measured_before_and_after(clinics):
    run = clinics()
    output, [request] = forget(run, "--client", "east", "--no-purge"), run.status["requests"]
    auroc = run.metrics.query("metric == 'auroc'")
    assert set(auroc[auroc.tick == request["first_tick"]].client) == {0, 1, 2}
    assert set(auroc[auroc.tick == request["end_tick"]].client) == {0, 1}
    assert re.search(r"AUROC.*north", output, re.S)


SPY = """
import os, sys
def note(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".csv"):
        with open(os.environ["OPENED"], "a") as log:
            print(os.getpid(), os.path.basename(arguments[0]), file=log)
sys.addaudithook(note)
"""


def test_no_process_opens_two_sites(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    config = SMALL | {"data": write_sites(tmp_path), "transport": "mpi", "events": [leave(2, "east")]}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    spying = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}", "OPENED": str(tmp_path / "opened")}
    job = spawn("run", tmp_path / "config.yaml", "--out", tmp_path / "run", env=ENVIRONMENT | spying)
    code, output = finish(job)
    assert code == 0, output
    opened = pd.read_csv(tmp_path / "opened", sep=" ", names=["pid", "file"]).groupby("pid").file.agg(set)
    assert all(len(files) == 1 for files in opened) and job.pid not in opened
    clients = mpiunlearn.open_run(tmp_path / "run").status["clients"]
    assert [opened[client["pid"]] for client in clients] == [{f"{site}.csv"} for site in SITES]
