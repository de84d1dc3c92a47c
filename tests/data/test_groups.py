"""Groups of records, copies of records, and new records to predict for."""

import numpy as np
import pandas as pd
import pytest
from clinics import SITES, experiment_on, forget, patients, write_sites
from PIL import Image

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.files.ids import read_ids
from mpiunlearn.data.files.reading import read_inputs
from mpiunlearn.data.settings import DataSettings


def visits(site):
    return patients(site, 60).assign(patient=[f"{site}-p{row // 3}" for row in range(60)])


def with_visits(folder, **frames):
    return write_sites(folder, **{site: visits(site) for site in SITES} | frames) | {"group": "patient"}


def left(experiment, client, requests):
    return {*experiment.remaining(client, requests)["id"], *experiment.test_set(client, None, requests)["id"]}


def test_a_group_is_held_out_and_erased_as_a_whole(tmp_path):
    experiment = experiment_on(with_visits(tmp_path))
    own, north = experiment.federation.own(0), visits("north")
    assert list(experiment.description.columns) == ["age", "dose", "ward"]
    assert len(own.test) and not set(own.train.groups) & set(own.test.groups)
    asked = [own.train.groups[0], own.test.groups[0], own.train.ids[-1]]
    assert sorted(experiment.holds(0, [*asked, "south-p1"])) == sorted(asked)
    gone = set(north.record) - left(experiment, 0, [forget(experiment, ids=asked)])
    assert gone == {*north.record[north.patient.isin(asked)], asked[2]} and len(gone) == 7


def test_groups_need_no_record_ids(tmp_path):
    frames = {site: visits(site).drop(columns="record") for site in SITES}
    experiment = experiment_on(with_visits(tmp_path, **frames) | {"id": None})
    requests = [forget(experiment, ids=["north-p3"])]
    assert experiment.description.has_ids
    assert len(experiment.remaining(0, requests)["y"]) + len(experiment.test_set(0, None, requests)["y"]) == 57


def test_a_value_that_is_a_record_and_a_group_must_say_which(tmp_path):
    north = visits("north").assign(record=range(60), patient=np.arange(60) // 3)
    experiment = experiment_on(with_visits(tmp_path, north=north))
    with pytest.raises(InputError, match="write id=4 or group=4"):
        experiment.holds(0, ["4"])
    for column, gone in (("patient", {"12", "13", "14"}), ("record", {"4"})):
        (tmp_path / "ids.csv").write_text(f"asked;{column}\nMarch;4\n")
        held = experiment.holds(0, read_ids(tmp_path / "ids.csv", "record", "patient"))
        assert set(map(str, range(60))) - left(experiment, 0, [forget(experiment, ids=held)]) == gone


def test_a_group_at_two_sites_needs_its_client(tmp_path):
    data = with_visits(tmp_path, south=visits("south").assign(patient=visits("north").patient))
    event = {"round": 1, "action": "forget", "ids": ["north-p3"]}
    with pytest.raises(InputError, match="name the client"):
        _ = experiment_on(data, events=[event]).description
    assert experiment_on(data, events=[event | {"client": "south"}]).description.has_ids


@pytest.mark.parametrize("kind", ["iid", "dirichlet"])
def test_a_group_is_dealt_to_one_client(tmp_path, kind):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "all.npz", x=rng.normal(size=(200, 3)), y=np.arange(200) % 2, person=np.arange(200) // 5)
    data = {"path": tmp_path / "all.npz", "group": "person", "partition": {"kind": kind}}
    experiment = experiment_on(data, graph={"clients": 4, "degree": 2})
    groups = [experiment.federation.own(client).train.groups for client in range(4)]
    assert all((np.unique(each, return_counts=True)[1] == 5).all() for each in groups)
    assert 25 < sum(len(set(each)) for each in groups) < 40


def test_twins_are_found_at_any_site_until_they_are_erased(tmp_path):
    copies = patients("north")[:2].assign(record=["copy-0", "copy-1"])
    experiment = experiment_on(write_sites(tmp_path, east=pd.concat([patients("east"), copies])))
    asked = ["north-000", "north-001", "north-002"]
    assert experiment.twins(range(3), {0: asked}) == {2: ["copy-0", "copy-1"]}
    assert experiment.twins(range(3), [*asked, "copy-0"]) == {2: ["copy-1"]}
    assert experiment.twins(range(3), asked, [forget(experiment, ids=["copy-0", "copy-1"])]) == {}


def test_people_who_coincide_in_a_coarse_table_are_no_twins(tmp_path):
    frames = {site: patients(site).drop(columns="dose").assign(age=lambda t: t.age // 10) for site in SITES}
    experiment = experiment_on(write_sites(tmp_path, **frames))
    assert experiment.twins(range(3), list(frames["north"].record)) == {}


def test_new_records_are_read_as_training_reads_them(tmp_path):
    settings, columns = DataSettings(id="record", missing=[-9]), {"age": None, "dose": None, "ward": ["a", "na"]}
    (tmp_path / "new.csv").write_text("Age\n\nrecord;Dose;AGE;ward;note\nz;1,5;-9;NA;x\na;2;40;A;y\n")
    frame = pd.DataFrame({"record": ["z", "a"], "ward": ["NA", "a"], "age": [None, 40], "dose": [1.5, 2]})
    frame.to_parquet(tmp_path / "new.parquet")
    for source in (tmp_path / "new.csv", tmp_path / "new.parquet", frame):
        table, ids = read_inputs(source, settings, columns)
        np.testing.assert_array_equal(table.numeric(["age", "dose"]), [[np.nan, 1.5], [40, 2]])
        assert (list(ids), list(table.cells("ward"))) == (["z", "a"], ["na", "a"])
    with pytest.raises(InputError, match="row 1 has '<1' under dose"):
        read_inputs(frame.assign(dose=["<1", "2"]), settings, columns)


def test_new_arrays_and_images_need_no_labels(tmp_path):
    np.savez(tmp_path / "new.npz", x=[[1.0, 2.0], [3.0, 4.0]], record=["b", "a"])
    x, ids = read_inputs(tmp_path / "new.npz", DataSettings(id="record"))
    assert (x.tolist(), list(ids)) == ([[1, 2], [3, 4]], ["b", "a"])
    (tmp_path / "images" / "cat").mkdir(parents=True)
    for name in ("loose.png", "cat/1.png"):
        Image.new("L", (4, 4)).save(tmp_path / "images" / name)
    assert list(read_inputs(tmp_path / "images", DataSettings())[1]) == ["cat/1.png", "loose.png"]
