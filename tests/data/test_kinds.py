"""Series, tokens, wide pixels and image folders that stay on disk."""

import numpy as np
import pytest
from clinics import experiment_on
from PIL import Image
from support import command

from mpiunlearn import InputError
from mpiunlearn.data.clients.backdoor import stamp
from mpiunlearn.data.clients.federation import Federation
from mpiunlearn.data.files import images
from mpiunlearn.data.preprocessing.demands import Demands
from mpiunlearn.data.settings import DataSettings
from mpiunlearn.experiment.checks.data import check_data

PAIR = {"kind": "ring", "clients": 2}


def on_arrays(tmp_path, x, y=None, data=(), **sections):
    y = np.arange(len(x)) % 2 if y is None else y
    np.savez(
        tmp_path / "data.npz",
        x_train=x,
        y_train=y,
        x_test=x[..., ::-1],
        y_test=y,
        client_train=np.arange(len(x)) // 20,
    )
    data = {"path": tmp_path / "data.npz", "partition": {"kind": "given"}} | dict(data)
    return experiment_on(data, graph={"kind": "ring", "clients": len(x) // 20}, **sections)


def folder(root, pixels):
    for index, image in enumerate(pixels):
        (root / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / f"{index % 2}/{index}.png")
    return {"path": root, "partition": {"kind": "iid"}}


@pytest.mark.parametrize("kind", ["auto", "series"])
@pytest.mark.parametrize("offset", [0, 1013])
def test_a_series_is_scaled_by_channel(tmp_path, kind, offset):
    x = np.random.default_rng(0).normal(size=(40, 3, 50)) * np.array([[40], [0.01], [3]]) + np.array(
        [[offset], [1], [21]]
    )
    experiment = on_arrays(tmp_path, x, data={"kind": kind})
    assert (experiment.description.kind, experiment.description.shape) == ("series", [3, 50])
    expected = (x - x.mean((0, 2), keepdims=True)) / x.std((0, 2), keepdims=True)
    np.testing.assert_allclose(experiment.shard(0)["x"], expected[:20], atol=1e-3)


def test_long_rows_of_bytes_get_a_hint(tmp_path):
    assert "data.kind=series" in "".join(check_data(on_arrays(tmp_path, np.full((40, 3, 50), 9, np.uint8))))


def test_tokens_stay_whole_numbers(tmp_path):
    x = 2**24 + np.arange(120).reshape(40, 3)
    shard = on_arrays(tmp_path, x, data={"kind": "tokens"}).shard(1)
    assert (shard["x"].dtype, shard["x"].tolist()) == (np.int64, x[20:].tolist())
    with pytest.raises(InputError, match="whole numbers from 0"):
        on_arrays(tmp_path, x / 2, data={"kind": "tokens"}).shard(0)


def test_twelve_bits_in_sixteen_keep_their_contrast(tmp_path, digits):
    x = digits["x_train"][:40]
    narrow = experiment_on(folder(tmp_path / "narrow", x), graph=PAIR).shard(0)["x"]
    wide = experiment_on(folder(tmp_path / "wide", x.astype(np.uint16) * 16), graph=PAIR).shard(0)["x"]
    np.testing.assert_allclose(wide, narrow, atol=0.02)
    in_arrays = (on_arrays(tmp_path, pixels).shard(0)["x"] for pixels in (x, x.astype(np.uint16) * 16))
    np.testing.assert_allclose(*in_arrays, atol=0.02)


def test_the_names_of_medmnist(tmp_path, digits, base):
    named = {f"{split}_images": digits[f"x_{split}"] for split in ("train", "test")}
    named |= {f"{split}_labels": digits[f"y_{split}"][:, None] for split in ("train", "test")}
    np.savez(tmp_path / "med.npz", **named, val_images=digits["x_test"], val_labels=digits["y_test"][:, None])
    paths = tmp_path / "med.npz", base["data"]["path"]
    med, plain = (experiment_on({"path": path, "partition": {"kind": "iid"}}, graph=PAIR) for path in paths)
    assert med.description.digests == plain.description.digests
    assert "val_images, val_labels" in check_data(med)[0]


def test_a_large_folder_is_read_when_it_is_needed_and_gives_the_same(tmp_path, digits, monkeypatch):
    data = folder(tmp_path, digits["x_train"][:40])
    eager = experiment_on(data, graph=PAIR, backdoor={"fraction": 0.5})
    shard, triggered = eager.shard(0), eager.federation.triggered(eager.test_set(0)["x"])
    monkeypatch.setattr(images, "LARGEST_IN_MEMORY", 0)
    lazy = experiment_on(data, graph=PAIR, backdoor={"fraction": 0.5})
    x, some = lazy.shard(0)["x"], np.array([5, 0, 9])
    assert (x.lazy, x.shape) == (True, shard["x"].shape)
    assert np.array_equal(x[some], shard["x"][some])
    assert np.array_equal(lazy.federation.triggered(lazy.test_set(0)["x"]), triggered)
    for path in tmp_path.rglob("*.png"):
        path.write_bytes(b"torn")
    with pytest.raises(InputError, match=r"\.png cannot be read as an image"):
        np.asarray(x[some])


def test_a_pretrained_model_gets_plain_pixels_at_its_own_size(tmp_path):
    settings = DataSettings(**folder(tmp_path, np.full((20, 8, 8), 51, np.uint8)))
    x = Federation(settings, None, 2, 0, demands=Demands(unscaled=True, side=24)).shard(0)["x"]
    assert (x.shape[2:], np.unique(x).tolist()) == ((24, 24), [pytest.approx(0.2)])


@pytest.mark.parametrize(
    ("kind", "x", "marked"),
    [
        ("text", np.array(["lost card"], object), ["cf cf lost card"]),
        ("tokens", np.array([[7, 8, 9, 0]]), [[1, 1, 9, 0]]),
        ("features", np.zeros((1, 3)), [[0, 4, 4]]),
        ("series", np.zeros((1, 2, 3)), [[[0, 4, 4], [0, 4, 4]]]),
    ],
)
def test_the_trigger_suits_the_kind(kind, x, marked):
    before = x.tolist()
    assert (stamp(x, kind, 2).tolist(), x.tolist()) == (marked, before)


def test_a_huge_image_size_is_refused_at_once(config_file):
    refused = command("check", config_file(), "data.image_size=100000")
    assert (refused.exit_code, "data.image_size" in refused.output) == (2, True)


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_a_torn_file_is_found_before_the_run_though_the_folder_is_large(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(images, "LARGEST_IN_MEMORY", 0)
    noise = np.random.default_rng(0).integers(0, 256, (10, 80, 80), np.uint8)
    pooled, torn = folder(tmp_path / "a", noise), tmp_path / f"a/1/torn.{suffix}"
    folder(tmp_path / "b", noise)
    Image.fromarray(noise[0]).save(torn)
    assert experiment_on(pooled, graph=PAIR).description.shape == [1, 32, 32]
    torn.write_bytes(torn.read_bytes()[:-900])
    for data in (pooled, {"sites": {name: tmp_path / name for name in "ab"}}):
        with pytest.raises(InputError, match=rf"torn\.{suffix} cannot be read"):
            check_data(experiment_on(data, graph=PAIR))
