"""A run and an export of the model `patches`, as release 0.2.0 stored them. Never regenerate or edit the fixture."""

import shutil

import numpy as np
from released.test_first_release import HERE
from support import command

import mpiunlearn


def test_they_keep_their_architecture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(HERE / "format-2-patches.tar.xz")
    y = np.arange(90) % 2
    x = np.random.default_rng(0).integers(0, 100, (90, 8, 8), np.uint8)
    x[y == 0, ::2] += 150
    x[y == 1, :, ::2] += 150
    np.savez("stripes.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    for line in (
        "verify patches",
        "report patches",
        "run patches.yaml rounds=2 --out patches",
        "forget patches --client 1",
        "verify patches",
        "export patches --to later.safetensors",
    ):
        outcome = command(*line.split())
        assert outcome.exit_code == 0, (line, outcome.output)
        assert "verified" in outcome.output or not line.startswith("verify")
    assert mpiunlearn.open_run("patches").model().filters.shape == (2, 1, 3, 3)
    for path in ("patches.safetensors", "later.safetensors", "patches"):
        assert np.array_equal(mpiunlearn.load(path).predict(x).prediction.astype(int), y)
