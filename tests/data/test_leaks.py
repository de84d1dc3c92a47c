"""Whatever a leaver's data is, an exact restart takes the same from the data."""

import numpy as np
import pytest
from clinics import EAST_LEAVES, experiment_on, forget, patients, restart, write_sites
from PIL import Image

RING = {"kind": "ring", "clients": 3}
GIVEN = {"partition": {"kind": "given"}}
PUBLIC = {"classes": ["no", "yes", "unsure"], "columns": ["age", "dose", "ward"]}
PUBLIC |= {"levels": {"ward": ["zürich", "upper east", "annex"]}}
# What the leaver does to its table.
HOSTILE = [
    lambda rows: rows.assign(age=rows.age * 1.1),
    lambda rows: rows.assign(dose="?"),
    lambda rows: rows.assign(dose=1.5, disease="no"),
    lambda rows: rows.drop(columns="age", errors="ignore").assign(age=70),
    lambda rows: rows.iloc[:25, ::-1],
    lambda rows: rows.assign(name=rows.record + "x"),
    lambda rows: rows.assign(ward="annex"),
    lambda rows: rows.assign(disease=rows.disease.replace("yes", "unsure")),
    lambda rows: rows.assign(weight=np.arange(len(rows)) % 7),
    lambda rows: rows.assign(smoker="often"),
]


@pytest.mark.parametrize("change", HOSTILE)
def test_a_leavers_table(tmp_path, change):
    plain = restart(experiment_on(write_sites(tmp_path)), [EAST_LEAVES])
    assert restart(experiment_on(write_sites(tmp_path, east=change(patients("east")))), [EAST_LEAVES]) == plain


@pytest.mark.parametrize("public", ["nothing", "keys", "test"])
def test_any_mixture_of_changes_gives_the_same_bits(tmp_path, public):
    patients("west").to_csv(tmp_path / "test.csv", index=False)
    more = {"nothing": {}, "keys": PUBLIC, "test": {"test": tmp_path / "test.csv"}}[public]
    plain, rng = restart(experiment_on(write_sites(tmp_path) | more), [EAST_LEAVES]), np.random.default_rng(0)
    for _ in range(8):
        east = patients("east")
        for index in rng.permutation(len(HOSTILE))[:3]:
            east = HOSTILE[index](east)
        assert restart(experiment_on(write_sites(tmp_path, east=east) | more), [EAST_LEAVES]) == plain


@pytest.mark.parametrize("cells", [{"age": 150}, {"ward": "annex"}, {"disease": "unsure"}])
def test_a_forgotten_record(tmp_path, cells):
    results = []
    for change in ({}, cells):
        north = patients("north")
        north.loc[:2, list(change)] = list(change.values())
        experiment = experiment_on(write_sites(tmp_path, north=north))
        results.append(restart(experiment, [forget(experiment, ids=north.record[:3].tolist())]))
    assert results[0] == results[1]


def arrays(tmp_path, digits, layout, change):
    x, y, owners = digits["x_train"] / np.float32(255), digits["y_train"].copy(), np.arange(480) % 3
    x[owners == 2], y[owners == 2] = change(x[owners == 2], y[owners == 2])
    if layout == "sites":
        for client in range(3):
            np.savez(tmp_path / f"{client}.npz", x=x[owners == client], y=y[owners == client])
        return {"sites": str(tmp_path / "{client}.npz")}
    test = {"x_test": digits["x_test"] / np.float32(255), "y_test": digits["y_test"]} if layout == "tested" else {}
    np.savez(tmp_path / "all.npz", x_train=x, y_train=y, client_train=owners, **test)
    return {"path": tmp_path / "all.npz"} | GIVEN


@pytest.mark.parametrize("kind", ["images", "features", "series"])
@pytest.mark.parametrize("layout", ["tested", "untested", "sites"])
def test_a_leavers_arrays(tmp_path, digits, layout, kind):
    def outcome(change, **more):
        data = arrays(tmp_path, digits, layout, change) | {"kind": kind} | more
        return restart(experiment_on(data, graph=RING), [EAST_LEAVES])

    def own_class(x, y):
        return x, np.where(y, y, 10)

    plain = outcome(lambda x, y: (x, y))
    assert outcome(lambda x, y: (x * 200, y)) == outcome(lambda x, y: (x - 5, y * 0)) == plain
    assert outcome(own_class) == plain


def folders(root, digits, layout, changes):
    """`changes` says what some clients do to their images."""
    for index in range(64 if layout == "tested" else 54):
        owner = index % 3 if index < 54 else None
        path = root / ("test" if owner is None else f"train/site{owner}") / str(index % 2) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        changes.get(owner, Image.fromarray)(digits["x_train"][index]).save(path)
    sites = {f"site{client}": root / f"train/site{client}" for client in range(3)}
    return {"sites": sites} if layout == "sites" else {"path": root} | GIVEN


def larger(x):
    return Image.fromarray(x).resize((12, 12))


def coloured(x):
    return Image.fromarray(np.stack([x, x // 2, x * 0], -1))


@pytest.mark.parametrize("layout", ["tested", "untested", "sites"])
def test_a_leavers_image_files(tmp_path, digits, layout):
    def outcome(changes, **more):
        return restart(experiment_on(folders(tmp_path, digits, layout, changes) | more, graph=RING), [EAST_LEAVES])

    assert outcome({2: larger}) == outcome({2: coloured}) == outcome({})
    if layout != "tested":
        # The leaver's is the casting vote.
        assert outcome({1: larger, 2: larger}) == outcome({1: larger})


def test_a_subset_of_all_owners_rows_is_not_exact(tmp_path, digits):
    data = arrays(tmp_path, digits, "tested", lambda x, y: (x, y)) | {"train_size": 300}
    [job] = experiment_on(data, graph=RING).policy.plan([EAST_LEAVES], 1)
    assert "data.train_size" in job.not_exact


def test_a_shared_test_split_loses_the_leavers_samples(tmp_path, digits):
    tests = []
    for change in (lambda x, y: (x, y), lambda x, y: (1 - x, y * 0)):
        experiment = experiment_on(arrays(tmp_path, digits, "untested", change), graph=RING)
        tests.append(experiment.test_set(0, None, [EAST_LEAVES])["x"])
    assert np.array_equal(*tests)
    assert len(tests[0]) == len(experiment.test_set(0)["x"]) - 160 // 5


def test_a_forgotten_record_does_not_set_its_sites_white(tmp_path, digits):
    x, y = digits["x_train"][:60] / 255, digits["y_train"][:60]
    np.savez(tmp_path / "test.npz", x=digits["x_test"] / 255, y=digits["y_test"])
    results = []
    for brightest in (1, 200):
        x[0, 0, 0] = brightest
        for client in range(3):
            np.savez(tmp_path / f"{client}.npz", x=x[client::3], y=y[client::3], record=np.arange(60)[client::3])
        data = {"sites": str(tmp_path / "{client}.npz"), "test": tmp_path / "test.npz", "id": "record"}
        experiment = experiment_on(data, graph=RING)
        results.append(restart(experiment, [forget(experiment, ids=["0"])]))
    assert results[0] == results[1]
