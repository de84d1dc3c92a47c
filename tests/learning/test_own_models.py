"""Models and weights as users write and save them."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from tiny_models import Habits, client_for, layers, take_steps, tied

from mpiunlearn import InputError
from mpiunlearn.learning.last_layer import LastLayer
from mpiunlearn.learning.samples import Samples


@pytest.fixture
def images(digits):
    return {"x": digits["x_train"][:40, None] / np.float32(255), "y": digits["y_train"][:40] % 3}


def trained(arrays, rounds=2, classes=3, **model):
    client = client_for(arrays, model, classes=classes, lr=0.3, batch_size=8)
    for round in range(rounds):
        take_steps(client, client.data, round, client.rng("train", round))
        client.network.logits(client.data.x)
    return client


@pytest.mark.parametrize("habit", ["in place", "tuple", "dict", "object", "map"])
def test_a_models_habits_change_no_bit(images, habit):
    plain, other = (trained(images, name="tiny_models:Habits", options={"habit": h}) for h in (None, habit))
    assert torch.equal(plain.network.weights, other.network.weights)
    assert torch.equal(LastLayer(plain).features(plain.data), LastLayer(other).features(other.data))
    assert np.array_equal(other.data.x, images["x"])


def test_lazy_layers_train_as_plain_ones(images):
    plain, lazy = (trained(images, name=f"tiny_models:{name}") for name in ("layers", "lazy"))
    assert torch.equal(plain.network.weights, lazy.network.weights)


def test_one_logit_makes_a_binary_classifier(images):
    bright = images | {"y": (images["x"][:, 0, 4, 4] > 0.5).astype(int)}
    client = trained(bright, 20, 2, name="tiny_models:layers", options={"outputs": 1})
    x, y = client.data.x, client.data.y
    logit = client.whole_model()(x)[:, 0]
    assert ((logit > 0) == y).float().mean() > 0.9
    binary = torch.nn.functional.binary_cross_entropy_with_logits(logit, y.float())
    torch.testing.assert_close(client.network.gradient(x, y)[0], binary.detach())


@pytest.mark.parametrize(
    "model", [{"width": 4}, {"name": "tiny_models:Habits"}, {"name": "tiny_models:counting", "trainable": "head"}]
)
def test_features_and_the_heads_place_give_the_logits(images, model):
    client = trained(images, **model)
    layer = LastLayer(client)
    weight, bias = layer.weight_place, layer.bias_place
    features, flat = layer.features(client.data), client.network.weights
    logits = features @ flat[weight].view(3, -1).T + flat[bias]
    torch.testing.assert_close(logits, client.whole_model()(torch.tensor(images["x"])).detach())
    assert torch.equal(layer.features(client.data[np.array([7, 3])]), features[[7, 3]])


@pytest.mark.parametrize(
    ("model", "words"),
    [({"options": {"habit": "squashed"}}, "does not end in a linear layer"), ({"trainable": ["body"]}, "head, frozen")],
)
def test_a_model_without_a_head_that_trains_says_so(images, model, words):
    with pytest.raises(InputError, match=words):
        LastLayer(trained(images, name="tiny_models:Habits", **model))


def test_a_frozen_body_sees_each_sample_once(images):
    client = trained(images | {"x": images["x"] + 1}, 0, name="tiny_models:Habits", trainable="head")
    assert len(client.network.weights) == 3 * 13
    before = Habits.passes
    for x in (images["x"] + 1, images["x"][:9] + 1):
        trained({"x": x, "y": images["y"][: len(x)]}, name="tiny_models:Habits", trainable="head").restart()
    assert Habits.passes - before == 40


def test_public_features_are_computed_once_among_processes(images, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    client = trained(images, 0, name="tiny_models:Habits", trainable="head")
    private = client.samples(images)
    assert not list(tmp_path.iterdir())
    assert torch.equal(client.samples(images, public=True).x, private.x)
    max(tmp_path.rglob("*.npy"), key=lambda file: file.stat().st_size).write_bytes(b"")
    client.task.body._features.clear()
    before = Habits.passes
    assert torch.equal(client.samples(images, public=True).x, private.x)
    assert Habits.passes - before == 1 + 16


@pytest.mark.parametrize(("trainable", "sent"), [(["4"], 39), (["2", "4.bias"], 51), ("lora", 39 + 8 * (64 + 12))])
def test_only_what_trains_is_sent_and_the_rest_stands_still(images, trainable, sent):
    start, client = (trained(images, rounds, name="tiny_models:counting", trainable=trainable) for rounds in (0, 2))
    before, after = (each.whole_model().state_dict() for each in (start, client))
    changed = {name for name in before if before[name].is_floating_point() and not before[name].equal(after[name])}
    assert changed == {name for name, _ in client.network.layout}
    assert len(client.network.weights) == sent


def test_lazy_images_train_as_those_in_memory(images):
    class Lazy:
        lazy, shape, largest = True, images["x"].shape, 0

        def __len__(self):
            return self.shape[0]

        def __getitem__(self, rows):
            Lazy.largest = max(Lazy.largest, len(rows))
            return images["x"][rows]

    clients = [client_for(images | {"x": x}, {"width": 4}, batch_size=8) for x in (images["x"], Lazy())]
    for client in clients:
        take_steps(client, Samples.join([client.data, client.data[images["y"] == 1]]), 0, client.rng("train"))
    assert torch.equal(*(client.network.weights for client in clients))
    assert Lazy.largest == 8


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "model.backbone."])
@pytest.mark.parametrize("save", [save_file, torch.save, lambda own, path: torch.save({"state_dict": own}, path)])
def test_foreign_weights_load_but_for_their_head(images, tmp_path, prefix, save):
    theirs = layers((64,), 1000).state_dict()
    save({prefix + name: tensor for name, tensor in theirs.items()}, tmp_path / "weights")
    module = trained(images, 0, name="tiny_models:layers", weights=tmp_path / "weights").network.module
    assert torch.equal(module[1].weight, theirs["1.weight"])
    assert module.left_fresh == ["3.weight", "3.bias"]


def test_tied_tensors_load_from_one_name(images, tmp_path):
    save_model(theirs := tied((64,), 3), tmp_path / "weights")
    module = trained(images, 0, name="tiny_models:tied", weights=tmp_path / "weights").network.module
    assert (module.left_fresh, torch.equal(module[4].weight, theirs[3].weight)) == ([], True)


@pytest.mark.parametrize(
    ("saved", "words"), [(layers((64,), 3), "save `model.state_dict"), (layers((9,), 7).state_dict(), "of this model")]
)
def test_a_pickled_or_other_model_is_refused(images, tmp_path, saved, words):
    torch.save(saved, tmp_path / "weights.pth")
    with pytest.raises(InputError, match=words):
        trained(images, 0, name="tiny_models:layers", weights=tmp_path / "weights.pth").arrays()


def test_a_state_is_refused_once_its_frozen_body_is_another(images, tmp_path):
    model = {"name": "tiny_models:layers", "trainable": "head", "weights": tmp_path / "weights"}
    save_file(layers((64,), 3).state_dict(), model["weights"])
    state = trained(images, **model).arrays()
    save_file(layers((64,), 4).state_dict(), model["weights"])
    with pytest.raises(InputError, match="no longer gives the frozen weights"):
        trained(images, 0, **model).load(state)


def test_a_frozen_parameter_that_learns_is_refused(run):
    with pytest.raises(InputError, match="training changes the frozen parameter mean"):
        run(model={"name": "tiny_models:Codebook", "trainable": ["1", "3"]})
