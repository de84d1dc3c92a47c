"""`forget --ids` erases every record that the file names, and no other, and stores no more of them than an id."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from data.clinics import SITES, patients
from PIL import Image
from results.stewards import SMALL, contents, forget, ids_file, places_of, verified
from support import command

import mpiunlearn
from mpiunlearn.data.checks.id_forms import evidently_of
from mpiunlearn.data.files.ids import read_ids
from mpiunlearn.launch.new_requests import ask
from mpiunlearn.protocol.plan import Request
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.requests import on_record, write_request
from mpiunlearn.store.stored import stored_experiment

QUICK = {"rounds": 1, "train.local_steps": 1}


def refused(run, *words):
    before = contents(run.path)
    said = forget(run, *words, code=2)
    assert contents(run.path) == before
    return said


def asked(run, *ids, client=None, twins=None):
    """Put a request on record without serving it. Returns each owner with its ids."""
    requests = ask(RunFolder(run.path), client, ids_file(run, *ids), (), "me", "", twins=twins)
    return [(request.client, request.ids) for request in requests]


def move_away(run, *sites):
    for site in sites:
        (run.path.parent / f"{site}.csv").rename(run.path.parent / f"{site}.away")


def page(run, name):
    return (run.path / f"receipts/{name}.html").read_text(encoding="utf-8")


def test_no_line_with_an_id_is_passed_over(clinics):
    run = clinics(overrides=QUICK)
    for lines, words in [
        (["north-010", "north-011", "record", "north-012"], "line 1 has the id north-010"),
        (["May", "asked;east-003", "why;record", "asked;north-012"], "line 2 has the id east-003"),
        (["why;record", "asked;north-012", "", "north-010"], "line 4 has nothing under record"),
        (["record;why", 'north-012;"moved', "north-010;died"], "line 2 has a quote"),
    ]:
        assert words in refused(run, "--ids", ids_file(run, *lines))
    assert asked(run, "Requests in May", "record", "north-001", "record", "north-002") == [
        (0, ["north-001", "north-002"])
    ]
    move_away(run, "east")
    assert "line 1 stands above" in refused(run, "--ids", ids_file(run, "east-003", "record", "north-012"))


def test_a_header_that_is_an_id_too_is_refused(tmp_path):
    (tmp_path / "ids.txt").write_text("ID\nOR\n")
    with pytest.raises(mpiunlearn.InputError, match=r"line 1 .* id=ID"):
        read_ids(tmp_path / "ids.txt", "id", is_an_id={"ID", "OR"}.__contains__)


@pytest.mark.parametrize("north", ["has left", "is out of reach"])
def test_a_number_that_may_be_another_sites_needs_its_client(clinics, north):
    numbered = {site: patients(site).assign(record=range(1, 41)) for site in ("north", "east")}
    run = clinics(overrides=QUICK, **numbered)
    if north == "has left":
        forget(run, "--client", "north")
    else:
        move_away(run, "north")
    assert "17 is an id of east, but could also be one of north" in refused(run, "--ids", ids_file(run, "17"))
    assert asked(run, "south-017") == [(1, ["south-017"])]
    assert asked(run, "17", client="east") == [(2, ["17"])]
    assert "--client" in refused(run, "--ids", ids_file(run, "17", "south-018"))


@pytest.mark.parametrize(
    ("own", "others", "evident"),
    [
        (["17", "18"], [], False),
        (["17", "18"], ["south-1"], False),
        (["P017", "P018"], [], False),
        (["P017", "P018"], ["P900"], False),
        (["meier", "huber"], ["rossi"], False),
        (["northeast-1", "northeast-2"], [], False),
        (["north-1", "north-2"], ["north-3"], False),
        (["17_North", "x"], [], True),
        (["CLE17", "CLE18"], ["HUN17"], True),
        (["0-17", "0-18"], ["1-17"], True),
        (["3f2504e0-4f89-41d3-9a0c-0305e82c3301", "x"], [], True),
    ],
)
def test_which_ids_show_whose_they_are(own, others, evident):
    assert evidently_of("north", own, others)(own[0]) == evident


def test_a_twin_at_another_site_is_found_or_the_certificate_says_who_was_not_searched(clinics):
    copy = patients("north")[3:4].assign(record="east-900")
    run = clinics(overrides=QUICK, east=pd.concat([patients("east"), copy]))
    assert "east-900 of east" in refused(run, "--ids", ids_file(run, "north-003"), "--client", "north")
    assert asked(run, "north-003", client="north", twins="erase") == [(2, ["east-900"]), (0, ["north-003"])]
    move_away(run, "east")
    said = forget(run, "--ids", ids_file(run, "north-004"), "--client", "north", code=1)
    assert "east could not be searched for twins" in said
    (run.path.parent / "east.away").rename(run.path.parent / "east.csv")
    forget(run, "--ids", ids_file(run, "north-004"), "--client", "north")
    assert "The records of east could not be searched" in page(run, "forget-0-1002")
    assert "could not be searched" not in page(run, "forget-0-1001")


@pytest.fixture
def images(tmp_path):
    """Trains on folders of images. North has the only kaposi, and a 0.png in each of its classes."""

    def train(**more):
        rng = np.random.default_rng(0)
        paths = [
            f"{site}/{name}/{site}-{name[0]}{n}.png" for site in SITES for name in ("benign", "mole") for n in range(6)
        ]
        for path in (
            *paths,
            "north/kaposi/anna.png",
            *(f"north/{name}/0.png" for name in ("benign", "mole", "kaposi")),
        ):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 255, (8, 8), dtype=np.uint8)).save(tmp_path / path)
        data = {"sites": {site: str(tmp_path / site) for site in SITES}}
        config = SMALL | {"data": data, "unlearning": {"method": "retrain"}}
        return mpiunlearn.run(config, tmp_path / "run", QUICK | more, quiet=True)

    return train


def images_left(run):
    folder = RunFolder(run.path)
    requests = [Request(*each.key) for each in on_record(folder)]
    rest = stored_experiment(folder).coverage(0, requests).remaining()
    return {name for rows in rest.parts for name in rows.ids}


def test_an_image_is_erased_without_its_class_being_stored(images, tmp_path):
    run = images()
    before = images_left(run)
    assert "give its whole path" in refused(run, "--ids", ids_file(run, "0.png"))
    assert "no client holds" in refused(run, "--ids", ids_file(run, "mole/anna.png"))
    file = ids_file(run, "kaposi/anna.png", "kaposi/0.png", "north-b1.png")
    forget(run, "--ids", file)
    assert before - images_left(run) == {"kaposi/anna.png", "kaposi/0.png", "benign/north-b1.png"}
    assert re.fullmatch(r"0\.png#\w{1,3} anna\.png north-b1\.png", " ".join(sorted(run.receipts[0]["ids"])))
    assert places_of(run, "kaposi", "benign/") == set()
    assert "forgotten already" in refused(run, "--ids", file)
    for name in ("anna.png", "0.png"):
        (tmp_path / "north/kaposi" / name).unlink()
    assert verified(run, "--with-data") == 1
    assert asked(run, "kaposi/anna.png", "mole/0.png")[0][1][0].startswith("0.png#")
    assert before - images_left(run) == {"kaposi/anna.png", "kaposi/0.png", "benign/north-b1.png", "mole/0.png"}


def test_a_whole_path_in_an_event_or_an_older_request_still_erases_and_is_not_certified(images):
    event = {"round": 1, "action": "forget", "client": "north", "ids": ["kaposi/0.png"]}
    run = images(events=[event])
    assert "0.png" in page(run, "forget-0-0") and "kaposi" not in page(run, "forget-0-0")
    asked(run, "kaposi/anna.png")
    [request] = on_record(RunFolder(run.path))
    request.event["ids"] = ["kaposi/anna.png"]  # as release 0.2.0 stored it
    write_request(RunFolder(run.path), request)
    forget(run, "--ids", ids_file(run, "anna.png"))
    assert json.loads((run.path / "excluded/client-0000.json").read_text())["ids"] == {"1000": ["kaposi/anna.png"]}
    assert "kaposi/anna.png" not in images_left(run) and "kaposi" not in page(run, "forget-0-1000")
    assert (run.classes, verified(run, "--with-data")) == (["benign", "mole"], 1)


def test_a_model_says_which_sites_it_leaves_out_and_is_refused_without_any(clinics, tmp_path):
    private = {"unlearning.method": "tally", "train.optimizer": "tally", "rounds": 1, "privacy.epsilon": 8}
    public = {"data.classes": ["no", "yes"], "data.columns": ["age", "dose"], "data.normalise": "none"}
    run, model = clinics(overrides=private | public), tmp_path / "model.safetensors"
    predict = [run.path.parent / "north.csv", "--to", tmp_path / "predictions.csv"]
    commands = [["export", run.path, "--to", model], ["predict", run.path, *predict], ["predict", model, *predict]]
    assert [command(*words).stderr for words in commands] == [""] * 3
    forget(run, "--ids", ids_file(run, "north-000"))
    for outcome in (command(*words) for words in commands):
        assert (outcome.exit_code, "leaves out all rows of north, whose" in outcome.stderr) == (0, True)
    forget(run, "--ids", ids_file(run, "south-000", "east-000"))
    model.unlink()
    for outcome in (command(*words) for words in commands[:2]):
        assert (outcome.exit_code, "no client's rows are in the model" in outcome.stderr) == (2, True)
    assert not model.exists()


def test_a_branchs_event_needs_its_client_too_and_a_damaged_file_holds_up_no_other_site(clinics, tmp_path):
    run = clinics(overrides=QUICK, east=patients("east").assign(record=range(1, 41)))
    forget(run, "--client", "north")
    move_away(run, "north")
    branch = {"rounds": 2, "events": [{"round": 2, "action": "forget", "ids": ["17"]}]}
    with pytest.raises(mpiunlearn.InputError, match=r"could also be one of north.*name the event's client"):
        mpiunlearn.run(run.config, tmp_path / "branch", branch, start_from=run.path, quiet=True)
    (run.path.parent / "south.csv").write_text("torn")
    assert asked(run, "17", client="east") == [(2, ["17"])]
    assert [request.unsearched for request in on_record(RunFolder(run.path)) if request.ids] == [[1]]
