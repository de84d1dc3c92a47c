"""`predict` and `load`: the same as training evaluated, from a run or an export, and plain about what does not fit."""

import shutil

import numpy as np
import pandas as pd
import pytest
from data.clinics import SITES, patients
from PIL import Image
from results.stewards import SMALL, contents, forget
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import command
from tiny_models import sentences

import mpiunlearn
from mpiunlearn import InputError
from mpiunlearn.store.checkpoints import clients_at
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.stored import last_tick, stored_client, stored_encoding, stored_experiment

PLAIN = SMALL | {"rounds": 2, "unlearning": {"method": "retrain"}}
SINCE_FORMAT_3 = ("encoding", "reading", "origin", "seed")
ADAMW = {"optimizer": "adamw", "lr": 0.02, "local_steps": 2}


def evaluated(run, site=0, client=None):
    """The probabilities that training's own model gives for a site's held-out rows, by their ids."""
    folder = RunFolder(run.path)
    experiment, tick = stored_experiment(folder), last_tick(folder)
    model = stored_client(experiment, folder, tick, clients_at(folder, tick) if client is None else [client])
    encoding = stored_encoding(experiment, folder, tick)
    rows = experiment.test_set(site, None, (), encoding)
    probabilities = model.outputs(model.samples(rows)).softmax(1).numpy()
    assert len(probabilities) > 1 and np.ptp(probabilities, axis=0).max() > 1e-4
    return pd.DataFrame(probabilities, rows.get("id"), encoding.classes)


def predicted(model, source, target, *flags, code=0):
    outcome = command("predict", model, source, "--to", target, *flags)
    assert outcome.exit_code == code, outcome.output
    return pd.read_csv(target, index_col=0, dtype={0: str}) if code == 0 else outcome.output


def exported(run, target):
    assert command("export", run.path, "--to", target).exit_code == 0
    return target


def assert_as_evaluated(run, source, folder, exports=("model.safetensors",)):
    expected = evaluated(run)
    for model in (run.path, *(exported(run, folder / name) for name in exports)):
        found = predicted(model, source, folder / "out.csv").loc[expected.index]
        np.testing.assert_allclose(found[expected.columns], expected, atol=1e-5)
        assert found.prediction.astype(str).tolist() == expected.idxmax(axis=1).tolist()


def train_on(folder, suffix, data=(), **sections):
    sites = {site: str(folder / f"{site}{suffix}") for site in SITES}
    return mpiunlearn.run(PLAIN | sections | {"data": {"sites": sites} | dict(data)}, folder / "run", quiet=True)


@pytest.fixture(scope="module")
def table_model(tmp_path_factory):
    """An export whose run and sites are gone."""
    folder = tmp_path_factory.mktemp("table")
    for site in SITES:
        patients(site).to_csv(folder / f"{site}.csv", index=False)
    run = train_on(folder, ".csv", {"label": "disease", "id": "record"})
    target = exported(run, tmp_path_factory.mktemp("export") / "model.safetensors")
    shutil.rmtree(folder)
    return target


def test_a_table_with_semicolons_and_missing_codes_before_and_after_a_request(clinics, tmp_path):
    north = patients("north").assign(age=lambda table: table.age.mask(table.index % 3 == 0, -9))
    east = patients("east").assign(ward="annexe")
    run = clinics("a", {"data.missing": [-9]}, north=north.to_csv(index=False, sep=";", decimal=","), east=east)
    assert_as_evaluated(run, tmp_path / "a/north.csv", tmp_path)
    forget(run, "--client", "east")
    assert_as_evaluated(run, tmp_path / "a/north.csv", tmp_path)
    assert b"annexe" not in (tmp_path / "model.safetensors").read_bytes()
    for site in SITES:
        (tmp_path / f"a/{site}.csv").unlink()
    in_python = mpiunlearn.load(run.path).predict(north).set_index("record")
    pd.testing.assert_frame_equal(in_python, pd.read_csv(tmp_path / "out.csv", index_col=0), check_dtype=False)


@pytest.mark.parametrize(
    ("name", "trainable"), [(None, "all"), ("vit", "lora"), ("convnext", "head"), ("mobilevit", "head")]
)
def test_a_folder_of_images(pretrained, tmp_path, name, trainable):
    rng = np.random.default_rng(0)
    for site, number in np.ndindex(3, 16):
        (folder := tmp_path / SITES[site] / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 100, (12, 16, 3)) + rng.integers(0, 150, 3)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    model = {"pretrained": pretrained(name), "trainable": trainable} if name else {"name": "convnet", "width": 4}
    run = train_on(tmp_path, "", model=model, train=ADAMW)
    assert_as_evaluated(run, tmp_path / "north", tmp_path, ["model.safetensors", *["export"] * bool(name)])


@pytest.mark.parametrize(("kind", "shape"), [("series", (2, 9)), ("images", (6, 6, 3)), ("features", (5,))])
def test_arrays_in_a_file_or_in_memory(tmp_path, kind, shape):
    rng = np.random.default_rng(0)
    for site, white in zip(SITES, (1 if kind == "images" else 255, 255, 255), strict=True):
        ids = [f"{site}{row}" for row in range(30)]
        np.savez(tmp_path / site, x=rng.random((30, *shape)) * white, y=np.arange(30) % 2, case=ids)
    run = train_on(tmp_path, ".npz", {"kind": kind, "id": "case"})
    assert_as_evaluated(run, tmp_path / "north.npz", tmp_path)
    model, x = mpiunlearn.load(run.path), np.load(tmp_path / "north.npz")["x"]
    pd.testing.assert_frame_equal(model.predict(x), model.predict(tmp_path / "north.npz").drop(columns="case"))
    with pytest.raises(InputError, match="but the model takes"):
        model.predict(x[:, 1:])


@pytest.mark.parametrize(("name", "trainable"), [("sentence", "head"), ("bert", "lora"), ("gpt2", "all")])
def test_texts_in_a_table_or_a_list(pretrained, tmp_path, name, trainable):
    for number, site in enumerate(SITES):
        rows = sentences(24, number)
        table = pd.DataFrame({"words": rows["x"], "topic": rows["y"]}, [f"{site}{row}" for row in range(24)])
        table.to_csv(tmp_path / f"{site}.csv", index_label="note")
    model = {"pretrained": pretrained(name), "trainable": trainable, "max_tokens": 7}
    run = train_on(tmp_path, ".csv", {"text": "words", "label": "topic", "id": "note"}, model=model, train=ADAMW)
    assert_as_evaluated(run, tmp_path / "north.csv", tmp_path, ["model.safetensors", "export"])
    from_a_list = mpiunlearn.load(tmp_path / "export").predict(list(sentences(24)["x"]))
    np.testing.assert_allclose(from_a_list["1"], pd.read_csv(tmp_path / "out.csv")["1"], atol=1e-6)


def test_what_a_module_draws_and_does_not_store_is_drawn_again(clinics, tmp_path):
    run = clinics("a", {"model": {"name": "tiny_models:Projected"}, "seed": 5})
    assert_as_evaluated(run, tmp_path / "a/north.csv", tmp_path)


def test_an_ensemble_needs_a_client_and_predicts_with_its_neighbours(run, base, tmp_path):
    result = run({"unlearning": {"method": "hdus"}, "data.reference": 40})
    words = result.path, base["data"]["path"], tmp_path / "out.csv"
    assert "name a client with --client" in predicted(*words, code=2)
    found = mpiunlearn.load(result.path, client=2).predict(base["data"]["path"])
    # Evaluation shuffles a public test set.
    np.testing.assert_allclose(
        *(np.sort(p[result.classes], 0) for p in (found, evaluated(result, client=2))), atol=1e-5
    )
    np.testing.assert_allclose(predicted(*words, "--client", 2), found[result.classes], atol=1e-8)


def test_rows_keep_their_order_and_ids_stay_text(table_model, tmp_path):
    table = patients("new", 5).assign(record=["007", "1e3", "=1+1", "007", "-5"]).iloc[:, ::-1]
    table.drop(columns="disease").to_csv(tmp_path / "new.csv", index=False)
    found = predicted(table_model, tmp_path / "new.csv", tmp_path / "out.csv")
    assert (found.index.name, *found.columns) == ("record", "prediction", "no", "yes")
    assert found.index.tolist() == ["007", "1e3", "'=1+1", "007", "-5"]
    model = mpiunlearn.load(table_model)
    backwards = model.predict(table[::-1].drop(columns="record"))
    assert (list(backwards), backwards.index.tolist()) == (["prediction", "no", "yes"], [4, 3, 2, 1, 0])
    np.testing.assert_allclose(backwards.yes[::-1], found.yes, atol=1e-6)
    assert model.predict(table.rename(columns={"record": "mrn"}), id="mrn").mrn.tolist() == table.record.tolist()
    assert model.predict(table[:0]).shape == (0, 4)


def test_classes_that_are_named_like_columns_or_formulas(clinics, tmp_path):
    classes = np.resize(["prediction", "record", "P(record)", "=yes"], 40)
    run = clinics(**{site: patients(site).assign(disease=classes) for site in SITES})
    for _ in range(2):
        found = predicted(run.path, tmp_path / "a/north.csv", tmp_path / "out.csv")
    assert list(found) == ["prediction", "'=yes", "P(record)", "P(prediction)", "P(P(record))"]
    assert set(found.prediction) <= {"prediction", "record", "P(record)", "'=yes"}


def test_what_does_not_fit_is_refused_and_unseen_levels_are_counted(table_model, tmp_path):
    table, source, target = patients("new", 6), tmp_path / "new.csv", tmp_path / "out.csv"
    for wrong, words in [
        (table.drop(columns="dose"), "lack the column dose"),
        (table.assign(age=[1, 2, "old", 4, 5, 6]), "line 4 has 'old' under age"),
        (table.assign(age=[1, 1e99, 3, 4, 5, 6]), "no number for record 2"),
        (table[:0], "has no records"),
    ]:
        wrong.to_csv(source, index=False)
        assert words in predicted(table_model, source, target, code=2)
    assert "neither a run's folder nor an export" in predicted(source, source, target, code=2)
    assert "is an export" in predicted(table_model, source, target, "--client", "north", code=2)
    assert not target.exists()
    table.assign(ward=["moon", "ZÜRICH", "mars", "", "moon", "zürich"]).to_csv(source, index=False)
    output = command("predict", table_model, source, "--to", target).output
    assert output.count("warning:") == 1 and "3 under ward" in output
    with pytest.warns(UserWarning, match="3 under ward"):
        mpiunlearn.load(table_model).predict(source)


def test_no_file_but_earlier_predictions_is_overwritten(clinics, table_model, tmp_path):
    run, source = clinics(), tmp_path / "a/north.csv"
    found = predicted(table_model, source, tmp_path / "out.csv")
    found.assign(note="called").to_csv(tmp_path / "annotated.csv", float_format="%.9f")
    found.round(2).to_csv(tmp_path / "foreign.csv")
    (tmp_path / "link.csv").symlink_to(tmp_path / "a/east.csv")
    before = contents(tmp_path)
    for target in ("a/north.csv", "a/south.csv", "annotated.csv", "foreign.csv", "link.csv", "a/run/new.csv", "o.xlsx"):
        assert "--to: " in predicted(run.path, source, tmp_path / target, code=2)
    assert "is INPUT" in predicted(run.path, tmp_path / "out.csv", tmp_path / "out.csv", code=2)
    assert contents(tmp_path) == before
    assert predicted(run.path, tmp_path / "a/south.csv", tmp_path / "out.csv").index[0] == "south-000"


def test_a_run_with_an_unserved_request_does_not_predict(clinics, monkeypatch, tmp_path):
    run = clinics()
    monkeypatch.setattr("mpiunlearn.launch.runner.run_in_process", lambda *_: None)
    forget(run, "--client", "east", code=1)
    assert "mpiunlearn forget" in predicted(run.path, tmp_path / "a/north.csv", tmp_path / "out.csv", code=2)
    with pytest.raises(InputError, match="has not forgotten"):
        mpiunlearn.load(run.path)


def test_a_large_input_goes_in_batches_and_shows_progress(table_model, tmp_path, monkeypatch):
    patients("new", 2100).to_csv(tmp_path / "new.csv", index=False)
    monkeypatch.setattr("mpiunlearn.terminal.model_commands.SECONDS_BETWEEN_LINES", 0)
    output = command("predict", table_model, tmp_path / "new.csv", "--to", tmp_path / "out.csv").output
    assert "1,024/2,100 records\n2,048/2,100 records" in output
    alone = mpiunlearn.load(table_model).predict(patients("new", 2100)[-1:])
    assert pd.read_csv(tmp_path / "out.csv").yes.iloc[-1] == pytest.approx(alone.yes.item(), abs=1e-6)


def test_an_export_with_only_the_keys_of_format_2(table_model, tmp_path):
    with safe_open(table_model, "pt") as file:
        facts = {key: value for key, value in file.metadata().items() if key not in SINCE_FORMAT_3}
    save_file(load_file(table_model), tmp_path / "old.safetensors", facts | {"format_version": "2"})
    old, new = (mpiunlearn.load(path) for path in (tmp_path / "old.safetensors", table_model))
    pd.testing.assert_frame_equal(old.predict(patients("new"), id="record"), new.predict(patients("new")))
    save_file(load_file(table_model), tmp_path / "later.safetensors", facts | {"format_version": "99"})
    with pytest.raises(InputError, match="format version 99"):
        mpiunlearn.load(tmp_path / "later.safetensors")
