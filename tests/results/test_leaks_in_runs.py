"""Two runs whose leavers' data differ end with the same bits."""

import numpy as np
import pytest
from PIL import Image
from results.stewards import verified
from support import hashes, leave

EVENTS = [leave(2, 2)]
GIVEN = {"partition": {"kind": "given"}}


def test_a_leavers_bright_pixel_rescales_nothing(run, digits, tmp_path):
    arrays = digits | {key: digits[key] / np.float32(255) for key in ("x_train", "x_test")}
    results = []
    for name in "ab":
        np.savez(tmp_path / f"{name}.npz", **arrays)
        results.append(run({"data.path": tmp_path / f"{name}.npz"}, events=EVENTS))
        arrays["x_train"][2, 0, 0] = 200
    assert (hashes(results[0]), verified(results[1], "--with-data")) == (hashes(results[1]), 1)


def test_a_leavers_large_image_resizes_nothing(run, digits, tmp_path):
    results = []
    for side in (8, 12):
        for n, pixels in enumerate(digits["x_train"][:60]):
            path = tmp_path / str(side) / (f"train/site{n % 4}" if n < 48 else "test") / str(n // 4 % 2) / f"{n}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((side if n == 2 else 8,) * 2).save(path)
        results.append(run(data={"path": tmp_path / str(side)} | GIVEN, events=EVENTS))
    assert (hashes(results[0]), verified(results[1], "--with-data")) == (hashes(results[1]), 1)


@pytest.mark.parametrize("classes", [None, list(range(11))])
def test_a_leavers_own_class_goes_with_it_unless_it_is_listed(run, digits, tmp_path, classes):
    labels = digits["y_train"].copy()
    labels[2:80:4] = 10
    np.savez(tmp_path / "own.npz", **digits | {"y_train": labels})
    result = run({"data.path": tmp_path / "own.npz", "data.classes": classes}, events=EVENTS)
    [receipt] = result.receipts
    assert (receipt["exact"], hashes(result)) == (True, hashes(run({"data.classes": classes}, events=EVENTS)))
    assert (len(result.classes), verified(result), verified(result, "--with-data")) == (len(classes or range(10)), 1, 1)
