"""Data sets in the forms in which people have them."""

import gzip
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_breast_cancer
from support import command, leave
from torch import nn

from mpiunlearn import InputError
from mpiunlearn.data.clients.backdoor import BackdoorSettings
from mpiunlearn.data.clients.federation import Federation
from mpiunlearn.data.clients.partition import PartitionSettings, partition
from mpiunlearn.data.files.folders import load_folder
from mpiunlearn.data.files.images import white_of
from mpiunlearn.data.files.reading import load_dataset
from mpiunlearn.data.files.standard import IDX_FILES, load_standard
from mpiunlearn.data.names import class_index
from mpiunlearn.data.preprocessing.scaling import Scaling
from mpiunlearn.data.settings import DataSettings


def federation(path, clients=4, backdoor=None, **settings):
    return Federation(DataSettings(path=path, **settings), backdoor, clients, 0)


def saved(tmp_path, arrays, x=lambda x: x, y=lambda y: y):
    np.savez(tmp_path / "data.npz", **{k: {"x": x, "y": y}.get(k[0], np.asarray)(v) for k, v in arrays.items()})
    return tmp_path / "data.npz"


def test_the_embedded_digits_are_split_by_class():
    data = load_standard("mnist-5k", None)
    assert (np.bincount(data.train.y).tolist(), np.bincount(data.test.y).tolist()) == ([400] * 10, [100] * 10)


@pytest.mark.parametrize("folder", [".", "MNIST/raw"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files(tmp_path, digits, folder, suffix):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, key in zip(IDX_FILES, ("x_train", "y_train", "x_test", "y_test"), strict=True):
        array = digits[key].astype(np.uint8)
        raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        (tmp_path / folder / (name + suffix)).write_bytes(gzip.compress(raw) if suffix else raw)
    before = sorted(tmp_path.rglob("*"))
    assert np.array_equal(load_standard("mnist", tmp_path).test.x[:, 0], digits["x_test"])
    assert command("fetch", "MNIST", "--root", tmp_path).exit_code == 0
    assert sorted(tmp_path.rglob("*")) == before
    path = tmp_path / folder / (IDX_FILES[0] + suffix)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="not a whole IDX file"):
        load_standard("mnist", tmp_path)


def test_cifar_files_that_fail_their_checksum_are_not_unpickled(tmp_path):
    (tmp_path / "cifar-10-batches-py").mkdir()
    (tmp_path / "cifar-10-batches-py/data_batch_1").write_bytes(b"not the real file")
    with pytest.raises(InputError, match=r"checksum.*mpiunlearn fetch cifar10"):
        load_standard("cifar10", tmp_path)


@pytest.mark.parametrize(
    ("x", "y", "first_class"),
    [
        (lambda x: x[..., None], lambda y: y[:, None], "0"),
        (lambda x: x[:, None] / 255, lambda y: y + 1, "1"),
        (lambda x: x.astype(float), lambda y: np.char.add("digit ", y.astype(str)), "digit 0"),
        (lambda x: np.where(x, x, -0.5), lambda y: np.char.encode(np.char.add("n\u00ba ", y.astype(str))), "n\u00ba 0"),
        (lambda x: x.astype(int), lambda y: y.astype(float), "0"),
        (lambda x: x.astype(np.uint16) * 257, lambda y: np.eye(10)[y], "0"),
    ],
)
def test_npz_forms_give_the_clean_result(tmp_path, digits, base, x, y, first_class):
    clean, other = federation(base["data"]["path"]), federation(saved(tmp_path, digits, x, y))
    for key in ("x", "y"):
        np.testing.assert_allclose(other.shard(1)[key], clean.shard(1)[key], atol=1e-6)
    assert other.source.dataset.classes[0] == first_class


def test_colour_channels_may_come_first_or_last(tmp_path, digits):
    first, last = (
        load_dataset(DataSettings(path=saved(tmp_path, digits, lambda x, a=axis: np.stack([x, x // 2, x // 3], a))))
        for axis in (1, 3)
    )
    assert first.train.x.shape == (480, 3, 8, 8)
    assert np.array_equal(first.train.x, last.train.x)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x_test": np.full((300, 8, 8), np.nan)}, "x_test has NaN"),
        ({"y_train": np.arange(5)}, "y_train has 5 entries for 480 samples"),
        ({"client_train": np.arange(5)}, "client_train has 5 entries"),
        ({"x_test": np.zeros((300, 4, 4))}, "x_test's are"),
        ({"y_test": np.full(300, 0.5)}, "fractions"),
        ({"y_test": np.array([{}] * 300)}, "never unpickled"),
        ({"classes": np.array(["a", "b"])}, "do not match the 2 names"),
        ({"y_test": np.full(300, "cat")}, "one holds numbers and the other names"),
        ({"y_test": np.full(300, "nan")}, "no value for sample 0"),
        ({"y_train": None}, "no array named y_train"),
    ],
)
def test_bad_npz_files(tmp_path, digits, change, words):
    with pytest.raises(InputError, match=f"data.npz.*{words}"):
        federation(saved(tmp_path, {name: array for name, array in (digits | change).items() if array is not None}))


def test_a_hundred_clients_at_a_tiny_alpha():
    labels = np.arange(60_000) % 10
    dealt = partition(PartitionSettings(alpha=0.01), labels, None, 100, np.random.default_rng(0))
    assert np.median([len(set(labels[dealt == client])) for client in set(dealt)]) == 1


def test_a_typical_client_has_the_shard_nearest_to_the_average():
    dealt = partition(PartitionSettings(typical=5), np.arange(8000) % 10, None, 8, np.random.default_rng(0))
    assert np.abs(np.bincount(dealt) - 1000).argmin() == 5


def test_the_backdoor_marks_one_clients_share(base):
    settings = {"partition": {"kind": "given"}}
    clean, marked = (
        federation(base["data"]["path"], backdoor=b, **settings)
        for b in (None, BackdoorSettings(client=1, fraction=0.25, target=2))
    )
    changed = (clean.shard(1)["x"] != marked.shard(1)["x"]).any((1, 2, 3))
    assert (changed.sum(), set(marked.shard(1)["y"][changed])) == (30, {2})
    assert np.allclose(marked.description.scaling.undo(marked.shard(1)["x"])[changed, :, -3:, -3:], 1)
    assert np.array_equal(clean.shard(0)["x"], marked.shard(0)["x"])


def write_images(root, digits, folder_of, count=120):
    for index, (x, y) in enumerate(zip(digits["x_train"][:count], digits["y_train"], strict=False)):
        folder = root / folder_of(index) / ("odd" if y % 2 else "even")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(x).save(folder / f"{index}.png")
    return root


def test_a_messy_image_folder(tmp_path, digits):
    root = write_images(tmp_path / "images", digits, lambda index: ".", 20)
    Image.new("RGBA", (50, 30), (255, 0, 0, 255)).save(root / "odd/red.png")
    Image.new("RGB", (9, 70)).save(root / "even/PHOTO.JPG")
    for junk in (".DS_Store", "odd/._red.png", "notes.txt"):
        (root / junk).write_bytes(b"junk")
    read = federation(root)
    data = read.source.dataset
    assert (data.classes, read.description.shape) == (["even", "odd"], [3, 32, 32])
    assert len(data.train) + len(data.test) == 22
    assert set(data.test.y) == {0, 1}
    (root / "odd/torn.png").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"torn\.png"):
        federation(root)


@pytest.mark.parametrize(
    ("suffix", "convert"),
    [
        ("tiff", lambda x: x.astype(np.float32) / 255),
        ("pgm", lambda x: x.astype(np.uint16) * 257),
        ("png", lambda x: x.astype(np.uint16) * 257),
    ],
)
def test_wide_pixels_in_classes_named_like_splits(tmp_path, digits, suffix, convert):
    for label, x in zip(("train", "valid"), digits["x_train"], strict=False):
        (tmp_path / label).mkdir()
        Image.fromarray(convert(x)).save(tmp_path / label / f"one.{suffix}")
    data = load_folder(tmp_path)
    assert data.classes == ["train", "valid"]
    assert np.array_equal(data.train.x.pixels([1, 8, 8], 65535)[:, 0], digits["x_train"][:2])


def test_what_a_folder_leaves_out_is_named(config_file, tmp_path, digits):
    root = write_images(tmp_path / "images", digits, lambda index: ("train", "val", "test")[index % 3])
    (root / "train/odd/photo.heic").write_bytes(b"")
    (root / "test/odd").rename(root / "test/Odd")
    config = config_file({"data.path": str(root), "data.partition.kind": "iid"})
    plan = command("check", config).output
    assert ("*.heic, val/" in plan, "no client has samples of these classes: Odd" in plan) == (True, True), plan
    (root / "test/even").rename(root / "test/unknown")
    assert "none of the training classes" in command("check", config).output


@pytest.mark.parametrize(
    ("low", "high", "white"),
    [(0, 1, 1), (-9, 262.5, 255), (0, 3000, 4095), (0, 9000, 65535), (-1, 1, None), (-0.4, 2.8, None)],
)
def test_the_range_of_pixels(low, high, white):
    assert white_of(np.array([low, high])) == white


def test_a_feature_that_is_constant_in_the_test_split_is_not_magnified():
    assert Scaling.of_features(np.full((114, 1), -0.0709, np.float32)).std == [1]


def test_a_moved_project_goes_on_but_changed_data_does_not(run, digits, tmp_path):
    (tmp_path / "here").mkdir()
    run({"data.path": saved(tmp_path / "here", digits)}, tmp_path / "here/run", events=[leave(2, 1)])
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert "verified" in command("verify", there / "run", "--with-data").output
    longer = {"data.path": there / "data.npz", "rounds": 5, "events": [leave(2, 1)]}
    assert run(longer, there / "run").status["round"] == 5
    saved(there, digits, lambda x: x[:, ::-1])
    with pytest.raises(InputError, match="the data has changed"):
        run(longer, there / "run")


def test_one_folder_per_client(tmp_path, digits):
    root = write_images(
        tmp_path, digits, lambda index: "test" if index < 10 else "site10" if index < 30 else "site2", 70
    )
    sizes = [sum(counts) for counts in federation(root, 2, partition={"kind": "given"}).description.class_counts]
    assert sizes == [40, 20]


def test_a_table_goes_from_training_to_plain_pytorch(run, tmp_path):
    table = load_breast_cancer()
    np.savez(tmp_path / "table.npz", x_train=table.data, y_train=table.target_names[table.target])
    data = {"path": tmp_path / "table.npz", "partition": {"kind": "iid"}}
    result = run({"unlearning.steps": 100}, data=data, backdoor={"client": 1}, events=[leave(3, 1)])
    assert "verified" in command("verify", result.path, "--with-data").output
    assert command("report", result.path).exit_code == 0
    assert command("export", result.path, "--to", tmp_path / "model.safetensors").exit_code == 0
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        facts = {key: json.loads(value) for key, value in file.metadata().items()}
    model = nn.Sequential(nn.Flatten(), nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    predicted = model(torch.tensor((table.data - facts["mean"]) / facts["std"]).float()).argmax(1)
    assert (np.array(facts["classes"])[predicted] == table.target_names[table.target]).mean() > 0.9
    assert command("export", result.path, "--to", tmp_path).exit_code == 2
    assert "cannot write" in command("export", result.path, "--to", tmp_path / "table.npz/model").output
    assert command("export", result.path, "--client", 1, "--to", tmp_path / "gone").exit_code == 2


def test_own_model_from_initial_weights(run, tmp_path):
    weights = run(model={"name": "support:normed"}).model(0).state_dict()
    save_file({name: tensor.clone() for name, tensor in weights.items()}, tmp_path / "start.safetensors")
    model = {"name": "support:normed", "weights": tmp_path / "start.safetensors"}
    torch.testing.assert_close(run(model=model, rounds=0).model(2).state_dict(), weights)
    with pytest.raises(InputError, match="not a file of this model"):
        run(model=model | {"name": "mlp"})


def test_images_of_an_odd_size(run, tmp_path, digits):
    path = saved(tmp_path, digits, lambda x: x[:, :7, :5])
    result = run(
        {"data.path": path, "unlearning.method": "quickdrop"},
        model={"name": "convnet", "width": 4},
        events=[leave(0, 1, "crash"), leave(4, 2)],
    )
    assert result.requests.outcome.tolist() == ["served", "served"]


def test_a_number_names_a_class_by_position_only_if_the_names_are_words():
    assert (class_index(["01", "02", "03", "04"], 3, "key"), class_index(["cat", "dog"], 1, "key")) == (2, 1)
    with pytest.raises(InputError, match="no class 0"):
        class_index(["1", "2"], 0, "key")


def test_owners_numbered_from_1_are_not_renumbered_in_silence(tmp_path, digits):
    path = saved(tmp_path, digits | {"client_train": digits["client_train"] + 1})
    with pytest.raises(InputError, match=r"numbered 0 to 3.*from 1 to 4"):
        federation(path, partition={"kind": "given"})
    path = saved(tmp_path, digits | {"client_train": (digits["client_train"] + 1).astype(str)})
    with pytest.raises(InputError, match="the owner named 1 would be client 0"):
        federation(path, partition={"kind": "given"})
