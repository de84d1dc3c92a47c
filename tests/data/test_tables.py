"""Tables as people save them."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from clinics import experiment_on, patients, restart, write_sites

from mpiunlearn import InputError
from mpiunlearn.data.preprocessing.scaling import Scaling, pooled, sums_of
from mpiunlearn.experiment.checks.data import check_data

NORTH = patients("north")
CLEAN = NORTH.to_csv(index=False)
FORMS = {
    "semicolons and decimal commas": NORTH.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": NORTH.to_csv(index=False, decimal=","),
    "tabs": NORTH.to_csv(index=False, sep="\t"),
    "a byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n", 3),
    "quoted line breaks": CLEAN.replace("upper east", '"upper\neast"'),
    "a title": "Patients by disease, 2024\n\n" + CLEAN,
    "other order and case": NORTH.iloc[::-1, ::-1].rename(columns=str.upper).to_csv(index=False),
    "63.0 for 63": NORTH.astype({"age": float}).to_csv(index=False),
    "the index of pandas": NORTH.to_csv(),
    "spaces": CLEAN.replace(",", " , "),
    "other Unicode": unicodedata.normalize(
        "NFD", CLEAN.replace(",-", ",\N{MINUS SIGN}").replace("upper ", "Upper\xa0")
    ),
}


def changed(column, row, value, frame=NORTH):
    frame = frame.astype({column: object})
    frame.loc[row, column] = value
    return frame


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return restart(experiment_on(write_sites(tmp_path_factory.mktemp("clean"))), [])


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_gives_the_clean_result(tmp_path, clean, form):
    assert restart(experiment_on(write_sites(tmp_path, north=FORMS[form])), []) == clean


def test_parquet_gives_the_same_as_csv(tmp_path, clean):
    data = write_sites(tmp_path)
    NORTH.astype({"ward": "category"}).set_index("record").to_parquet(tmp_path / "north.parquet")
    data["sites"]["north"] = tmp_path / "north.parquet"
    assert restart(experiment_on(data), []) == clean


def test_the_encoding_against_pandas(tmp_path):
    north = changed("ward", slice(0, 3), "annex", NORTH.assign(dose=["", "?", "NA", "nan"] * 10))
    experiment = experiment_on(write_sites(tmp_path, north=north))
    shards = [experiment.shard(client) for client in range(3)]
    frame = pd.concat([north.assign(dose=np.nan), patients("south"), patients("east")]).set_index("record")
    frame = frame.loc[np.concatenate([shard["id"] for shard in shards])]
    numbers = frame[["age", "dose"]]
    deviations = 2 ** np.log2(numbers.std(ddof=0)).round()
    means = (4 * numbers.mean() / deviations).round() * deviations / 4
    expected = np.hstack([((numbers - means) / deviations).fillna(0), pd.get_dummies(frame.ward)])
    np.testing.assert_allclose(np.concatenate([shard["x"] for shard in shards]), expected, atol=1e-6)
    facts = experiment.description.preprocessing()
    assert (facts["numbers"], facts["levels"]) == (["age", "dose"], {"ward": ["annex", "upper east", "zürich"]})
    assert facts["fill"] == means.tolist()


@pytest.mark.parametrize(
    ("north", "words"),
    [
        (NORTH.drop(columns="disease"), "no column 'disease'"),
        (NORTH.drop(columns="record"), "no column 'record'"),
        (changed("record", 5, "north-004"), "'north-004' is repeated"),
        (changed("record", 5, ""), "line 7 has no value for record"),
        (changed("disease", 0, "?"), "line 2 has no value for disease"),
        (changed("age", 3, "about 50"), "line 5 has 'about 50' among the numbers of age"),
        (changed("age", 3, "1,234"), "line 5: 1,234 under age could be read in two ways"),
        (changed("age", 3, "1.234").drop(columns="dose").to_csv(index=False, sep=";"), "1.234 under age could be"),
        (CLEAN + CLEAN, "line 42 repeats the header"),
        (CLEAN[:-20], "line 41 has . cells, but the header has 5"),
        (CLEAN.replace("dose", "AGE"), "two columns are named 'age'"),
        (NORTH[:0], "no rows"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_site_the_file_and_the_cause(tmp_path, north, words):
    with pytest.raises(InputError, match=rf"data\.sites\.north: .*north\.csv: .*{words}"):
        check_data(experiment_on(write_sites(tmp_path, north=north)))


@pytest.mark.parametrize(
    ("north", "words"),
    [
        (NORTH.assign(ward=1), "ward holds numbers at north but words at east"),
        (NORTH.assign(disease=NORTH.disease.str.title()), "north has No, Yes, but south has no, yes"),
    ],
)
def test_sites_that_contradict_each_other_are_refused(tmp_path, north, words):
    with pytest.raises(InputError, match=words):
        check_data(experiment_on(write_sites(tmp_path, north=north)))


@pytest.mark.parametrize(
    ("north", "words"),
    [
        (NORTH.assign(name=NORTH.record + " Smith"), "the column name holds words that seldom repeat"),
        (NORTH.drop(columns="dose"), "no column dose at north"),
        (changed("ward", 0, "annex"), "values of ward that one person alone has count as missing"),
        (changed("ward", slice(0, 1), "zürich."), "'zürich' and 'zürich.' count as two levels"),
        (NORTH.assign(disease=["mild", "grave", "fatal", "mild"] * 10), "no other site has the classes of north"),
        (patients("east"), "north and east hold the same rows"),
    ],
)
def test_what_is_odd_gets_a_warning(tmp_path, north, words):
    assert words in "\n".join(check_data(experiment_on(write_sites(tmp_path, north=north))))


def test_numbers_may_be_declared_as_levels(tmp_path):
    data = write_sites(tmp_path, north=NORTH.assign(stage=["01", "1.0", "2", "3a"] * 10))
    experiment = experiment_on(data | {"levels": {"Stage": ["01", 2, "3A"]}, "columns": ["stage"]})
    shard = experiment.shard(0)
    assert shard["x"].tolist() == [np.eye(3)[max(0, int(name[-3:]) % 4 - 1)].tolist() for name in shard["id"]]


def test_one_table_with_a_column_of_owners_is_like_sites(tmp_path, clean):
    frames = [patients(site).assign(clinic=f"c{n}") for n, site in enumerate(("north", "south", "east"))]
    pd.concat(frames).to_csv(tmp_path / "all.tsv", sep="\t", index=False)
    data = {"path": tmp_path / "all.tsv", "label": "disease", "id": "record", "partition": {"column": "clinic"}}
    assert restart(experiment_on(data, graph={"kind": "ring", "clients": 3}), []) == clean


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_a_column_that_is_constant_in_the_test_set_and_huge_in_training_counts_for_nothing(tmp_path, suffix):
    for name, frame in {"train": NORTH.assign(z=NORTH.age * 1e6), "test": patients("south").assign(z=0)}.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        np.savez(tmp_path / f"{name}.npz", x=frame[["age", "dose", "z"]], y=frame.disease.to_numpy(str))
    data = {"path": tmp_path / f"train.{suffix}", "test": tmp_path / f"test.{suffix}", "label": "disease"}
    x = experiment_on(data | {"partition": {"kind": "iid"}}, graph={"kind": "ring", "clients": 2}).shard(0)["x"]
    assert x[:, :3].any(0).tolist() == [True, True, False]


def test_text_stays_as_it_was_written(tmp_path):
    texts = [f'Where is "card" {row},\nplease? NA' for row in range(30)] + ["NA", "007"]
    pd.DataFrame({"Text": texts, "intent": ["card", "cash"] * 16}).to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "test.csv").write_text("intent,text\ncash,How much?\n")
    data = {"path": tmp_path / "train.csv", "test": tmp_path / "test.csv", "text": "text", "label": "intent"}
    experiment = experiment_on(data | {"partition": {"kind": "iid"}}, graph={"kind": "ring", "clients": 2})
    assert sorted([*experiment.shard(0)["x"], *experiment.shard(1)["x"]]) == sorted(texts)
    test, data = experiment.test_set(0), experiment.description
    assert (data.kind, data.shape, test["x"].tolist(), test["y"].tolist()) == ("text", [], ["How much?"], [1])


def test_sums_add_up_to_the_same_bits_in_any_order():
    parts = [sums_of(np.array([[value, 1e-12 * n]])) for n, value in enumerate((1e17, 1.0, -1e17, -4.0))]
    fits = [Scaling.fit(pooled(order)) for order in (parts, parts[::-1])]
    assert fits[0] == fits[1]
    assert (fits[0].mean[0], fits[0].std[1]) == (-0.75, pytest.approx(1e-12 * np.std(range(4)), rel=1e-9, abs=0))


def test_a_coarse_scaling_tells_nothing_of_a_rare_flag_or_of_a_column_that_few_have():
    ages, flags, few = np.arange(40.0, 80), np.zeros(40), np.full(40, np.nan)
    without = Scaling.coarse(sums_of(np.column_stack([ages, flags, few])))
    flags[3], few[:2] = 1, (7.25, 7.5)
    assert Scaling.coarse(sums_of(np.column_stack([ages, flags, few]))) == without
    assert without == Scaling([60.0, 0.0, 0.0], [16.0, 1.0, 1.0], [2])
