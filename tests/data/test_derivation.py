"""The encoding after an erasure is the one that a new run on the remaining rows begins with."""

import numpy as np
import pandas as pd
import pytest
from clinics import EAST_LEAVES, SITES, experiment_on, forget, patients, restart, write_sites

from mpiunlearn import InputError
from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.plan import Request


def with_people(column, count):
    """Each site's 40 rows are about `count` people of its own."""
    return {site: patients(site).assign(**{column: [f"{site}{row % count:02}" for row in range(40)]}) for site in SITES}


@pytest.mark.parametrize("column", ["patient", "Last Name"])
def test_the_last_few_people_do_not_become_levels(tmp_path, column):
    frames = with_people(column, 10)
    experiment = experiment_on(write_sites(tmp_path, **frames))
    everyone = pd.concat(frames.values())
    others = everyone.record[~everyone[column].str.endswith(("00", "01"))]
    _, published = restart(experiment, [forget(experiment, ids=others.tolist()), EAST_LEAVES])
    assert list(published["levels"]) == ["ward"]


@pytest.mark.parametrize(("column", "count"), [("who", 10), ("who", 30), ("animal_id", 20)])
def test_people_whom_only_their_number_gives_away_must_be_named(tmp_path, column, count):
    data = write_sites(tmp_path, **with_people(column, count))
    with pytest.raises(InputError, match=f"the column {column} seems to identify people.*data.group"):
        _ = experiment_on(data).description
    for mend in ({"group": column}, {"columns": ["age", "dose", "ward"]}):
        assert list(experiment_on(data | mend).description.columns) == ["age", "dose", "ward"]


def test_serials_that_never_repeat_are_left_out_and_answers_stay(tmp_path):
    frames = {site: rows.assign(student=["yes", "no"] * 20) for site, rows in with_people("who", 40).items()}
    columns = experiment_on(write_sites(tmp_path, **frames)).description.columns
    assert list(columns) == ["age", "dose", "student", "ward"]


def random_table(rng, site):
    """Small, with gaps, rare values and absent columns, so that single rows decide much."""
    rows = rng.integers(1, 20)
    columns = {
        "age": rng.normal(50, 10, rows).round(1),
        "flag": (rng.random(rows) < 0.1).astype(int),
        "ward": rng.choice(["east", "west", "annex"], rows, p=[0.6, 0.3, 0.1]),
        "note": rng.choice(list("abcdefgh"), rows),
        "patient": rng.choice([f"{site}-{letter}" for letter in "abcdef"], rows),
    }
    table = pd.DataFrame({name: cells for name, cells in columns.items() if rng.random() < 0.85}, range(rows))
    return table.mask(rng.random(table.shape) < rng.choice([0, 0.2, 0.8])).assign(
        record=[f"{site}-{row}" for row in range(rows)],
        family=[f"{site}/{number}" for number in rng.integers(8, size=rows)],
        disease=rng.choice(["no", "yes", "unsure"], rows, p=[0.5, 0.4, 0.1]),
    )


def new_run(folder, tables, keys):
    folder.mkdir()
    if "partition" in keys:
        pd.concat(rows.assign(site=site) for site, rows in tables.items()).to_csv(folder / "all.csv", index=False)
        files = {"path": folder / "all.csv"}
    else:
        files = {"sites": {site: folder / f"{site}.csv" for site in tables}}
        for site, rows in tables.items():
            rows.to_csv(files["sites"][site], index=False)
    data = files | {"label": "disease", "id": "record"} | keys
    return experiment_on(data, graph={"kind": "line", "clients": len(tables)})


def random_erasure(rng, experiment, tables):
    """Some requests, and the tables that they leave."""
    everyone = pd.concat(tables.values())
    goes = rng.random(len(everyone)) < rng.choice([0.1, 0.5, 0.9, 1], p=[0.3, 0.4, 0.2, 0.1])
    requests = [forget(experiment, ids=everyone.record[goes].tolist())] if goes.any() else []
    if rng.random() < 0.3:
        name = str(rng.choice(experiment.description.classes))
        requests.append(forget(experiment, classes=[name]))
        goes |= (everyone.disease == name).to_numpy()
    left = {site: rows[rows.record.isin(everyone.record[~goes])] for site, rows in tables.items()}
    if rng.random() < 0.5:
        leaver = str(rng.choice(SITES))
        requests.append(Request(EventType.LEAVE, experiment.number_of(leaver), -1))
        del left[leaver]
    return requests, left


def random_keys(rng, folder):
    random_table(rng, "public").to_csv(folder / "test.csv", index=False)
    choices = {
        "group": "family",
        "test": folder / "test.csv",
        "partition": {"column": "site"},
        "classes": ["no", "yes", "unsure"],
        "columns": ["age", "flag", "ward"],
        "levels": {"ward": ["east", "west"]},
        "normalise": [{"mean": [1], "std": [2]}, {"mean": [50, 0], "std": [10, 1]}, "none"][rng.integers(3)],
    }
    return {key: value for key, value in choices.items() if rng.random() < 0.3}


def compare(seed, folder):
    """Whether both runs were accepted, and so compared."""
    rng = np.random.default_rng(seed)
    folder.mkdir()
    tables, keys = {site: random_table(rng, site) for site in SITES}, random_keys(rng, folder)
    try:
        experiment = new_run(folder / "before", tables, keys)
        _ = experiment.description
    except InputError:
        return False
    requests, left = random_erasure(rng, experiment, tables)
    derived = restart(experiment, requests)[1]
    try:
        fresh = new_run(folder / "after", left, keys).description.preprocessing()
    except InputError:
        return False
    assert derived == fresh, f"seed {seed}"
    return True


def test_random_erasures_from_random_tables(tmp_path):
    assert sum(compare(seed, tmp_path / str(seed)) for seed in range(12)) >= 6
