"""Ids stay as they were written, and what is almost surely a mistake is refused unless it is meant."""

import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import yaml
from clinics import SITES, experiment_on, forget, patients, reopened, restart, write_sites

from mpiunlearn import InputError
from mpiunlearn.common.documents import parse, parse_overrides
from mpiunlearn.data.files.ids import read_ids
from mpiunlearn.data.files.images import ImageFiles
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment

NORTH = patients("north")
PAIR = {"kind": "ring", "clients": 2}
SPELLINGS = ["12_1", "0x1F", "1e3", "1.10", "007", "1:30", "2024-03-05", "no", "+5"]


def test_ids_and_names_in_yaml_are_the_text_that_was_written(tmp_path):
    written = f"[{', '.join(SPELLINGS)}]"
    (tmp_path / "run.yaml").write_text(
        f"data: {{sites: {{1_0: a.csv, no: b.csv}}, classes: [no, 1.10], levels: {{on: [off, 01]}}}}\n"
        f"seed: 1_0\nevents: [{{round: 1, action: forget, client: 1_0, ids: {written}}}]"
    )
    config = load_config(tmp_path / "run.yaml")
    assert (config.events[0].ids, config.events[0].client, config.seed) == (SPELLINGS, "1_0", 10)
    assert (config.data.site_names, config.data.classes) == (["1_0", "no"], ["no", "1.10"])
    assert config.data.levels == {"on": ["off", "01"]}
    (tmp_path / "stored.yaml").write_text(yaml.safe_dump(config.plain(), sort_keys=False))
    assert load_config(tmp_path / "stored.yaml") == config
    assert parse_overrides([f"events.0.ids={written}"]) == {"events.0.ids": SPELLINGS}
    study = parse(f"x: &a {written}\ngrid: {{events.0.ids: [*a]}}\nset: {{events: [{{<<: {{ids: *a}}}}]}}", "study")
    assert (study["grid"]["events.0.ids"], study["set"]["events"]) == ([SPELLINGS], [{"ids": SPELLINGS}])


def owners(tmp_path, line, north, south):
    frames = {
        site: patients(site).replace({f"{site}-000": name}) for site, name in (("north", north), ("south", south))
    }
    experiment = experiment_on(write_sites(tmp_path, **frames))
    (tmp_path / "ids.txt").write_text(line)
    ids = read_ids(tmp_path / "ids.txt", "record")
    return experiment.owners_of(ids, {client: experiment.holds(client, ids) for client in range(3)})


@pytest.mark.parametrize(
    ("respelt", "original"), [("7", "007"), ("1.1", "1.10"), ("1000", "1e3"), ("1234567890123450", "1234567890123456")]
)
def test_an_id_that_a_spreadsheet_may_have_respelt_is_refused(tmp_path, respelt, original):
    for north in (respelt, "other"):
        with pytest.raises(InputError, match=f"'{original}' of client south; a spreadsheet"):
            owners(tmp_path, respelt, north, original)
    assert owners(tmp_path, f"id={respelt}", respelt, original) == [0]


def test_ids_that_were_rounded_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"north.csv: 1.23E\+11 \(data.id\) is a number that has been rounded"):
        owners(tmp_path, "x", "1.23E+11", "y")
    ids = np.float32(2**25) + 4 * np.arange(40, dtype=np.float32)
    np.savez(tmp_path / "all.npz", x=NORTH[["age", "dose"]], y=NORTH.disease.to_numpy(str), record=ids)
    with pytest.raises(InputError, match="too large to be exact"):
        _ = experiment_on({"path": tmp_path / "all.npz", "id": "record"}, graph=PAIR).description


def test_a_table_of_ids_may_have_a_title(tmp_path):
    (tmp_path / "ids.csv").write_text("Requests in May;\n;\nasked;Record\n3 May;north-003\n;\n4 May;east-021\n")
    assert read_ids(tmp_path / "ids.csv", "record") == ["north-003", "east-021"]


def test_a_listed_class_or_level_may_be_named_na(tmp_path):
    frames = {site: patients(site).replace({"yes": "NA", "zürich": "NA"}) for site in SITES}
    data = write_sites(tmp_path, **frames)
    with pytest.raises(InputError, match=r"if NA is a class, list the classes under data\.classes"):
        _ = experiment_on(data).description
    shard = experiment_on(data | {"classes": ["no", "NA"], "levels": {"ward": ["NA", "upper east"]}}).shard(0)
    rows = frames["north"].set_index("record").loc[shard["id"]]
    assert (shard["y"] == (rows.disease == "NA")).all() and (shard["x"][:, 2] == (rows.ward == "NA")).all()


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("patient", lambda site, n: f"{site}-{'abcdefghijklmnopqrst'[n % 6]}"),
        ("code", lambda site, n: f"p{n:02}"),
        ("who", lambda site, n: f"{'abcdefghijklmnopqrst'[n]} of {site}"),
    ],
)
def test_a_column_that_identifies_people_is_no_input_unless_it_is_asked_for(tmp_path, column, value):
    frames = {site: patients(site).assign(**{column: [value(site, row // 2) for row in range(40)]}) for site in SITES}
    data = write_sites(tmp_path, **frames)
    if column == "patient":
        found = experiment_on(data).description
        assert list(found.columns) == ["age", "dose", "ward"] and value("north", 3) not in repr(found)
        assert f"the column {column} holds words that seldom repeat or that identify people" in found.notes[0]
    else:
        with pytest.raises(InputError, match=f"the column {column} seems to identify people"):
            _ = experiment_on(data).description
    assert value("north", 3) in experiment_on(data | {"columns": [column]}).description.columns[column]


def sometimes(column, value):
    return lambda rows: rows.assign(**{column: rows[column].astype(object).mask(rows.index % 10 == 3, value)})


def below_limit(rows):
    return rows.assign(age=rows.age.astype(str).mask(rows.age < 58, "<58"))


ALONE = [
    (sometimes("dose", -9999), r"line 5 has -9999 under dose.*data\.missing", {"missing": {"dose": []}}),
    (sometimes("age", 999), "999 under age", {"missing": []}),
    (below_limit, "'<58' among the numbers of age", {"levels": {"age": ["<58", 60]}}),
    (lambda rows: rows.assign(dose=rows.dose.astype(str) + " mg"), "mg' under dose", {"columns": ["age"]}),
    (lambda rows: rows.assign(fee=(rows.dose * 99 + 5000).map("{:,.2f}".format)), "under fee", {"columns": ["age"]}),
    (lambda rows: rows.assign(row=range(500, 540)), "row seems to number records", {"columns": ["row"]}),
    (lambda rows: rows.assign(patient_no=rows.index // 2 + 100), "patient_no seems to number", {"group": "patient_no"}),
    (lambda rows: rows.assign(disease=rows.index % 20 + 40), "20 different numbers", {"classes": [*range(40, 60)]}),
    (lambda rows: rows.assign(disease=["no", "yes", 0, 1] * 10), "0/1 and no/yes", {"classes": ["no", "yes", 0, 1]}),
]
BETWEEN = [
    (lambda rows: rows.assign(age=rows.age * 12), "age is about .* but about", {"may_differ": ["age"]}),
    (lambda rows: rows.assign(ward=rows.ward.str[0]), "u, z at .* but upper east, zürich", {"may_differ": ["ward"]}),
    (lambda rows: rows.replace({"no": 0, "yes": 1}), "no, yes, but .* has 0, 1", {"classes": ["no", "yes", 0, 1]}),
    (lambda rows: rows.replace({"no": "B", "yes": "M"}), "B, M", {"classes": ["no", "yes", "B", "M"]}),
]


def refused_unless_meant(data, words, meant, **sections):
    with pytest.raises(InputError, match=words):
        _ = experiment_on(data, **sections).description
    assert experiment_on(data | meant, **sections).description.columns


@pytest.mark.parametrize(("change", "words", "meant"), ALONE)
def test_a_mistake_in_one_file(tmp_path, change, words, meant):
    data = write_sites(tmp_path, **{site: change(patients(site)) for site in SITES})
    refused_unless_meant(data, words, meant)
    refused_unless_meant(data | {"sites": None, "path": data["sites"]["north"]}, words, meant, graph=PAIR)


@pytest.mark.parametrize(("change", "words", "meant"), BETWEEN)
def test_a_mistake_between_sites_or_owners(tmp_path, change, words, meant):
    refused_unless_meant(write_sites(tmp_path, north=change(NORTH)), words, meant)
    pd.concat([change(NORTH).assign(at="a"), patients("south").assign(at="b")]).to_csv(tmp_path / "all.csv")
    data = {"path": tmp_path / "all.csv", "label": "disease", "id": "record", "partition": {"column": "at"}}
    refused_unless_meant(data, words, meant, graph=PAIR)


def test_a_shift_on_a_scale_with_both_signs_is_no_other_unit(tmp_path):
    assert "dose" in experiment_on(write_sites(tmp_path, north=NORTH.assign(dose=NORTH.dose + 6))).description.columns


def test_a_test_split_that_sets_the_scaling_must_not_hold_the_owners_samples(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
    np.savez(tmp_path / "all.npz", x_train=x, y_train=y, x_test=x[:9], y_test=y[:9], client_train=np.arange(40) // 20)
    data = {"path": tmp_path / "all.npz", "partition": {"kind": "given"}}
    with pytest.raises(InputError, match="shares records with its own test split"):
        _ = experiment_on(data, graph=PAIR).description
    assert experiment_on(data | {"normalise": "none"}, graph=PAIR).description.shape == [3]


def test_a_test_set_in_other_units(tmp_path):
    change, words, meant = BETWEEN[0]
    change(patients("west")).to_csv(tmp_path / "test.csv")
    data = write_sites(tmp_path) | {"test": tmp_path / "test.csv"}
    refused_unless_meant(data, f"{words} .* at data.test", meant)
    refused_unless_meant(data | {"sites": None, "path": data["sites"]["north"]}, words, meant, graph=PAIR)


def test_a_described_run_is_not_screened_again(tmp_path):
    data = write_sites(tmp_path, north=sometimes("dose", -9999)(NORTH))
    first = experiment_on(data | {"missing": []})
    later = Experiment(experiment_on(data).config, first.graph, first.description)
    requests = [forget(each, ids=["north-003"]) for each in (first, later)]
    assert restart(later, requests[1:]) == restart(first, requests[:1])


@pytest.mark.parametrize("missing", [[-9999, "n.d."], {"Dose": ["-9999.0"], "age": ["N.D."]}])
def test_codes_for_missing_cells_give_the_bits_of_empty_ones(tmp_path, missing):
    def gaps(number, word):
        return write_sites(tmp_path, north=sometimes("age", word)(sometimes("dose", number)(NORTH)))

    clean = restart(experiment_on(gaps("", "")), [])
    assert restart(experiment_on(gaps(-9999, "n.d.") | {"missing": missing}), []) == clean


def test_a_private_survey_has_no_deciles(tmp_path):
    data = write_sites(tmp_path) | {"classes": ["no", "yes"], "columns": ["age"], "normalise": "none"}
    assert list(experiment_on(data).survey(0).deciles) == ["age"]
    assert experiment_on(data, privacy={"epsilon": 8}, train={"optimizer": "tally"}).survey(0).deciles == {}


def coarse(rows):
    return rows.drop(columns="dose").assign(age=rows.age // 20)


@pytest.mark.parametrize(
    ("test", "words"),
    [
        (pd.concat([patients("west"), NORTH[:1].assign(dose=7)]), "'north-000' under data.id"),
        (pd.concat([patients("west"), NORTH[:10]]).drop(columns="record"), "10 with the same inputs and label"),
    ],
)
def test_a_test_set_that_shares_records_with_an_owner_is_refused(tmp_path, test, words):
    test.to_csv(tmp_path / "test.csv")
    data = write_sites(tmp_path) | {"test": tmp_path / "test.csv"}
    with pytest.raises(InputError, match=rf"north\.csv: it shares records with data\.test .*{words}"):
        experiment_on(data).survey(0)
    NORTH.assign(at=NORTH.index % 2).to_csv(tmp_path / "all.csv")
    pooled = data | {"sites": None, "path": tmp_path / "all.csv", "partition": {"column": "at"}}
    with pytest.raises(InputError, match=words):
        _ = experiment_on(pooled, graph=PAIR).description


def test_rows_and_row_numbers_that_coincide_are_no_overlap(tmp_path):
    frames = {site: coarse(patients(site)).assign(record=range(40)) for site in (*SITES, "west")}
    frames.pop("west").to_csv(tmp_path / "test.csv")
    data = write_sites(tmp_path, **frames) | {"test": tmp_path / "test.csv"}
    assert experiment_on(data).description.test_digest
    frames["north"][::2].to_csv(tmp_path / "test.csv")
    with pytest.raises(InputError, match="shares records"):
        _ = experiment_on(data).description


def animal_sites(folder, first, holdings):
    """The first feature of each sample is its true class."""
    rng, names = np.random.default_rng(0), ["cat", "dog", "eel"]
    for client, has in enumerate(holdings):
        y = np.resize(has, 30)
        np.savez(folder / f"{client}.npz", x=np.stack([y, rng.normal(size=30)], 1), y=y + first, classes=names)
    data = {"sites": str(folder / "{client}.npz"), "normalise": "none"}
    return experiment_on(data, graph={"kind": "ring", "clients": len(holdings)})


@pytest.mark.parametrize(("first", "holdings"), [(0, [[0, 1, 2], [0, 1], [1, 2]]), (1, [[0, 1, 2], [0, 2], [1, 2]])])
def test_a_label_in_arrays_means_the_same_at_every_site(tmp_path, first, holdings):
    experiment = reopened(animal_sites(tmp_path, first, holdings))
    for client in range(3):
        shard = experiment.shard(client)
        assert (shard["x"][:, 0] == shard["y"]).all() and experiment.federation.intact(client)


@pytest.mark.parametrize("others", [[[0, 1, 2]], [[1, 2], [-1, 0, 1]]])
def test_no_other_site_decides_that_labels_count_from_one(tmp_path, others):
    with pytest.raises(InputError, match=r"labels of client 0 could count from 0 or from 1.*count all labels from 0"):
        _ = animal_sites(tmp_path, 1, [[0, 1], *others]).description


def test_stated_means_follow_the_order_of_data_columns(tmp_path):
    data = write_sites(tmp_path) | {"columns": ["dose", "ward", "age"], "normalise": {"mean": [1, 50], "std": [2, 10]}}
    shard = experiment_on(data).shard(0)
    rows = NORTH.set_index("record").loc[shard["id"]]
    np.testing.assert_allclose(shard["x"][:, :2], np.stack([(rows.age - 50) / 10, (rows.dose - 1) / 2], 1), atol=1e-6)


def wide_png(path, pixels, colour_type):
    """Pillow cannot write 16-bit colour."""
    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, colour_type, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = (b"IHDR" + header, b"IDAT" + lines, b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return ImageFiles(np.array([str(path)], dtype=object))


@pytest.mark.parametrize(("colour_type", "colours", "alpha"), [(2, 3, 0), (6, 3, 1), (4, 1, 1)])
def test_twelve_bits_in_a_colour_png_keep_their_contrast(tmp_path, colour_type, colours, alpha):
    values = np.random.default_rng(0).integers(0, 4096, (4, 4, colours))
    files = wide_png(tmp_path / "a.png", np.dstack([values, np.full((4, 4, alpha), 65535)]), colour_type)
    assert files.traits() == {"size": [4, 4], "channels": colours, "wide_white": 4095}
    assert (files.pixels([colours, 4, 4], 4095)[0] == np.round(values * 255 / 4095).transpose(2, 0, 1)).all()
