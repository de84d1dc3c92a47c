"""An exact request derives the model's inputs and outputs again, and what is published of them tells no record."""

import json

import pandas as pd
import pytest
from data.clinics import patients
from results.stewards import delete_rows, forget, ids_file, verified
from safetensors import safe_open
from support import command, hashes, leave, stored

import mpiunlearn
from mpiunlearn import InputError
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder

ODD = ["north-000", "north-001", "north-002"]
METHODS = {
    "retrain": {},
    "tally": {"unlearning.method": "tally"},
    "solved": {"train.optimizer": "tally", "rounds": 1},
    "rebuild": {"unlearning": {"method": "rebuild", "steps": 5}, "traces.sketch.steps": 1},
    "together": {"train.together": 3, "mixing": "fedavg", "canary": {"client": "south"}},
    "ranks": {"transport": "mpi", "ranks": 2},
}


def odd_north():
    """Three patients alone have a class, a level and a column."""
    north = patients("north")
    north.loc[:2, ["disease", "ward", "viral load"]] = "maybe", "annex", 3.5
    return north


def exported(run):
    target = run.path.parent / "model.safetensors"
    assert command("export", run.path, "--to", target).exit_code == 0
    with safe_open(target, "pt") as file:
        return {key: json.loads(value) for key, value in file.metadata().items()}


@pytest.mark.parametrize("settings", METHODS.values(), ids=METHODS)
def test_a_class_a_level_and_a_column_go_with_the_only_records_that_had_them(clinics, settings):
    odd, plain = clinics("odd", settings, north=odd_north()), clinics("plain", settings)
    assert (odd.classes, exported(odd)["levels"]["ward"][0]) == (["maybe", "no", "yes"], "annex")
    for run in (odd, plain):
        forget(run, "--ids", ids_file(run, *ODD), "--purge")
    assert (hashes(odd), odd.classes, odd.receipts[0]["exact"]) == (hashes(plain), ["no", "yes"], True)
    for told in (json.dumps(exported(odd)), (odd.path / "run.json").read_text()):
        assert [word for word in ("maybe", "annex", "viral") if word in told] == []
    assert verified(odd, "--with-data") == 1


def test_a_run_goes_on_under_its_new_encoding_whether_or_not_the_rows_are_deleted(clinics):
    weighted = {"train.class_weights": [5, 1, 2]}
    runs = [clinics(name, weighted, north=odd_north()) for name in ("kept", "deleted")]
    runs.append(clinics("plain", {"train.class_weights": [1, 2]}))
    for run in runs:
        forget(run, "--ids", ids_file(run, *ODD), "--purge")
    delete_rows(runs[1], "north", *ODD)
    for run in runs:
        mpiunlearn.run(run.path / "config.yaml", run.path, {"rounds": 6}, quiet=True)
        forget(run, "--client", "east")
    assert hashes(runs[0]) == hashes(runs[1]) == hashes(runs[2])
    assert (verified(runs[0]) > 0, command("report", runs[0].path).exit_code) == (True, 0)


def test_a_class_that_an_event_names_by_position_stays_that_class_after_a_purge(clinics):
    events = [{"round": 2, "action": "forget", "classes": [0]}]
    run = clinics("a", {"events": events, "unlearning.purge": True}, north=odd_north())
    before = [client["samples"] for client in run.status["clients"]]
    run = mpiunlearn.run(run.path / "config.yaml", run.path, {"rounds": 6}, quiet=True)
    assert (run.classes, [client["samples"] for client in run.status["clients"]]) == (["no", "yes"], before)


def test_a_report_measures_models_of_two_shapes(clinics):
    east = patients("east").assign(ward="annex", disease=["maybe", "no"] * 20)
    run = clinics("a", {"events": [leave(4, "east")], "canary": {"client": "east"}}, east=east)
    results = mpiunlearn.open_study(run.path).results.set_index("moment")
    assert results.forget_accuracy["after"] <= 0.6
    assert (run.model(0, 4)[-1].out_features, run.model(0)[-1].out_features) == (3, 2)


def test_a_client_cannot_be_scripted_to_bring_back_a_class_that_went_with_it(clinics):
    events = [leave(1, "north"), leave(3, "north", "rejoin")]
    with pytest.raises(InputError, match=r"north brings the class maybe.*data\.classes"):
        clinics("a", {"events": events}, north=odd_north())
    run = clinics("b", {"events": events}, north=patients("north").assign(ward="annex"))
    assert len({run.model(client)[1].in_features for client in range(3)}) == 1


def test_two_exports_do_not_give_the_record_that_was_erased_between_them(clinics):
    north = patients("north", 200)
    north.loc[7, "ward"] = "isolation"
    run = clinics("a", north=north)
    before = exported(run)
    forget(run, "--ids", ids_file(run, "north-007"))
    after = exported(run)
    assert "isolation" not in json.dumps(before)
    assert pd.Series({key: before[key] == after[key] for key in ("mean", "std", "fill", "levels")}).all()


def test_no_checkpoint_keeps_the_stayers_exact_sums(clinics):
    """With any precise mean from before a request, they would give the erased record."""
    run = clinics(overrides={"events": [leave(1, "east")], "checkpoints.every": 1, "unlearning.purge": False})
    assert "survey" in run.receipts[0]["sums"]["0"]
    for tick in checkpoints.ticks(RunFolder(run.path)):
        assert not any(b"squares" in array.tobytes() for array in stored(run, 0, tick).values())
