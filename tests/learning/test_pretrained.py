"""Pretrained models, against what transformers itself makes of the same files."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import command
from tiny_models import IMAGE_FAMILIES, client_for, learnt, sentences, take_steps

from mpiunlearn import InputError
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.experiment.pinning import pinned
from mpiunlearn.learning.last_layer import LastLayer
from mpiunlearn.store.migrations.manifest import upgraded_model

TEXTS = sentences(12)
PICTURES = {"x": np.random.default_rng(0).random((6, 3, 8, 8), np.float32), "y": np.arange(6) % 3}


@pytest.mark.parametrize("trainable", ["all", "head", "lora"])
@pytest.mark.parametrize("name", ["bert", "sentence", "distilbert", "gpt2", "vit", "timm"])
def test_each_kind_of_model_learns_and_is_whole_afterwards(pretrained, name, trainable):
    arrays, kind = (PICTURES, "images") if name in ("vit", "timm") else (TEXTS, "text")
    model = {"pretrained": pretrained(name), "trainable": trainable}
    client = client_for(arrays, model, kind, optimizer="adamw", lr=0.003)
    assert client.task.on_features == (trainable == "head")
    initial, data = learnt(client), client.data
    start = client.network.gradient(data.x, data.y, training=False)[0]
    torch.manual_seed(0)
    for round in range(4):
        take_steps(client, data, round, client.rng("train", round))
    assert client.network.gradient(data.x, data.y, training=False)[0] < start
    raw = list(arrays["x"]) if kind == "text" else torch.tensor(arrays["x"])
    torch.testing.assert_close(client.whole_model()(raw).detach(), client.network.logits(data.x), atol=1e-4, rtol=1e-4)
    client.restart()
    np.testing.assert_equal(learnt(client), initial)


def test_a_sentence_model_keeps_its_pooling_and_no_text_affects_another(pretrained):
    from transformers import AutoModel, AutoTokenizer

    folder = pretrained("sentence")
    tokens = AutoTokenizer.from_pretrained(folder)(TEXTS["x"][3], return_tensors="pt")
    mean = AutoModel.from_pretrained(folder)(**tokens).last_hidden_state[0].mean(0).detach()
    client = client_for(TEXTS, {"pretrained": folder, "trainable": "head"}, "text")
    torch.testing.assert_close(client.data.x[3], mean / mean.norm())
    client.task.body._features.clear()
    assert torch.equal(client.samples({"x": ["plum " * 99, TEXTS["x"][3], ""], "y": [0] * 3}).x[1], client.data.x[3])


@pytest.mark.parametrize("name", ["vit", "timm"])
def test_images_are_prepared_as_the_models_own_processor_does(pretrained, name):
    from transformers import AutoImageProcessor

    client, seen = client_for(PICTURES, {"pretrained": pretrained(name)}), []
    module, pixels = client.whole_model(), (PICTURES["x"][0] * 255).astype(np.uint8)
    module.model.register_forward_pre_hook(lambda _, __, named: seen.append(named["pixel_values"]), with_kwargs=True)
    module(torch.tensor(pixels[None] / np.float32(255)))
    own = AutoImageProcessor.from_pretrained(pretrained(name))(Image.fromarray(pixels.transpose(1, 2, 0)))
    torch.testing.assert_close(seen[0][0], torch.as_tensor(own["pixel_values"][0]), atol=0.05, rtol=0)


def pixels_that_enter(module, image):
    """What the transformers model inside one of ours gets for an image."""
    seen, pixels = [], np.atleast_3d(image).transpose(2, 0, 1)
    module.model.register_forward_pre_hook(lambda _, __, named: seen.append(named["pixel_values"]), with_kwargs=True)
    logits = module(torch.tensor(pixels[None] / np.float32(255)))
    return seen[0], logits


def ramps(mode):
    """An oblong image whose channels and corners all differ."""
    rows, columns = np.mgrid[:40, :56]
    return Image.fromarray(np.dstack([30 + 5 * rows, 220 - 3 * columns, rows + columns]).astype(np.uint8)).convert(mode)


@pytest.mark.parametrize(
    ("name", "image_size"),
    [
        *((name, None) for name in ("vit", "timm", *IMAGE_FAMILIES)),
        ("mobilevit", 64),
        ("efficientnet", 24),
        ("timm", 24),
    ],
)
def test_a_saved_folder_prepares_images_as_training_did(pretrained, tmp_path, name, image_size):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    image = ramps("L" if name == "grey" else "RGB")
    arrays = PICTURES | {"x": PICTURES["x"][:, : len(image.getbands())]}
    module = client_for(arrays, {"pretrained": pretrained(name), "image_size": image_size}).whole_model()
    module.save(tmp_path, ["a", "b", "c"])
    pixels, logits = pixels_that_enter(module, image)
    theirs = AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt")["pixel_values"]
    # The processor rounds to whole bytes when it resizes.
    torch.testing.assert_close(pixels, theirs, atol=1.5 / 255 / min(module.framing.std), rtol=0)
    torch.testing.assert_close(AutoModelForImageClassification.from_pretrained(tmp_path)(pixels).logits, logits)


@pytest.mark.parametrize("name", IMAGE_FAMILIES)
def test_colours_reach_a_model_as_its_own_processor_gives_them(pretrained, name):
    from transformers import AutoImageProcessor

    image = Image.new("RGB", (40, 40), (200, 90, 20)).convert("L" if name == "grey" else "RGB")
    arrays = PICTURES | {"x": PICTURES["x"][:, : len(image.getbands())]}
    pixels, _ = pixels_that_enter(client_for(arrays, {"pretrained": pretrained(name)}).whole_model(), image)
    own = AutoImageProcessor.from_pretrained(pretrained(name))(image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(pixels, own, atol=1e-4, rtol=1e-4)


def test_a_run_that_began_with_plain_colours_keeps_them(pretrained):
    config = load_config({"model": {"pretrained": pretrained("mobilevit")}})
    earlier = pinned(config, None).plain()
    del earlier["model"]["colours"]
    model = pinned(config, earlier | {"model": upgraded_model(earlier["model"])}).plain()["model"]
    pixels, _ = pixels_that_enter(client_for(PICTURES, model).whole_model(), Image.new("RGB", (40, 40), (255, 51, 0)))
    assert pixels[0, :, 0, 0].tolist() == pytest.approx([1, 0.2, 0], abs=1e-5)


def test_the_head_is_fresh_even_if_its_size_fits_and_the_image_size_can_change(pretrained):
    from safetensors.torch import load_file

    model = {"pretrained": pretrained("vit"), "trainable": "head", "image_size": 8}
    client = client_for(PICTURES, model, classes=10)
    assert not torch.equal(
        client.network.weights[LastLayer(client).weight_place].view(10, -1),
        load_file(f"{pretrained('vit')}/model.safetensors")["classifier.weight"],
    )
    assert client.data.x.shape == (6, 16)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("vit", {}, "does not take text"),
        ("bert", {"max_tokens": 99}, "16 tokens at most"),
        ("bert", {"trainable": ["decoder"]}, "no name in the model matches 'decoder'"),
        ("bert", {"revision": "sha256:0"}, "no longer those of"),
        ("bert", {"pretrained": "nobody/nothing"}, "mpiunlearn fetch nobody/nothing"),
        ("bert", {"pretrained": "./nothing"}, "not a folder with a config.json"),
    ],
)
def test_what_cannot_be_built_is_refused(pretrained, name, changes, words):
    with pytest.raises(InputError, match=words):
        client_for(TEXTS, {"pretrained": pretrained(name)} | changes, "text")


def test_oblong_files_are_cropped_as_the_models_own_processor_does(pretrained, tmp_path):
    from transformers import AutoImageProcessor

    image = Image.fromarray(np.tile(np.arange(0, 240, 2, dtype=np.uint8), (40, 1))).convert("RGB")
    for number in range(20):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        image.save(tmp_path / f"{number % 2}/{number}.png")
    config = {"data": {"path": tmp_path}, "model": {"pretrained": pretrained("timm")}}
    ours = Experiment(load_config(config)).federation.test()["x"][0, 0]
    own = AutoImageProcessor.from_pretrained(pretrained("timm"))(image)["pixel_values"][0, 0]
    np.testing.assert_allclose(ours, own * 0.3 + 0.4, atol=0.01)


def test_a_fetched_model_is_found_offline_and_a_run_stays_with_its_revision(pretrained, tmp_path, monkeypatch):
    repository, asked = tmp_path / "models--tiny--bert", []

    def download(name, revision, allow_patterns):
        asked.append(allow_patterns)
        commit = str(len(asked)) * 40
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return shutil.copytree(pretrained("bert"), repository / "snapshots" / commit)

    files = ["config.json", "model.safetensors", "pytorch_model.bin", "onnx/model.onnx"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name, revision: files)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    config = load_config({"model": {"pretrained": "tiny/bert"}})
    assert "1" * 40 in command("fetch", "tiny/bert").output
    recorded = pinned(config, None)
    command("fetch", "tiny/bert")
    assert [pinned(config, run).model.revision[0] for run in (recorded.plain(), None)] == ["1", "2"]
    assert "model.safetensors" in asked[0] and "pytorch_model.bin" not in asked[0]
    assert len(client_for(TEXTS, recorded.plain()["model"], "text").data) == 12
