"""Dinu's config on one GPU: the resident executor against the plain one, and 400 rounds of retraining.

It takes under ten minutes, and needs no data: the images are noise of MNIST's size, which costs the same to learn from.
`--tiny-on-cpu` only shows that the script works.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import mpiunlearn
from mpiunlearn.client import resuming
from mpiunlearn.learning.device import NOTES
from mpiunlearn.learning.executors.plain import Executor
from mpiunlearn.learning.executors.resident import ResidentExecutor

ROUNDS, TARGET_SECONDS, TARGET_RATIO, MOST_SECONDS = 400, 180, 5, 300
TINY = {"device": "cpu", "model.width": 4, "train.batch_size": 8, "train.local_steps": 1, "evaluation.samples": 10}
RETRAINING = {"unlearning": "retrain"}
"""A retraining's rounds are training rounds without a synthetic set."""


def write_noise(path, count):
    rng, arrays = np.random.default_rng(0), {}
    for split, size in (("train", count), ("test", count // 6)):
        arrays[f"x_{split}"] = rng.integers(256, size=(size, 28, 28), dtype=np.uint8)
        arrays[f"y_{split}"] = rng.integers(10, size=size)
    np.savez(path, **arrays)


def measure(executor, changes, rounds):
    """The seconds of the whole run, and the median of a round after the first, in which most graphs are captured."""
    forced = patch.object(resuming, "choose_executor", lambda _, device, clients: executor(device))
    with tempfile.TemporaryDirectory() as folder, forced:
        start = time.perf_counter()
        result = mpiunlearn.run("dinu", Path(folder) / "run", changes | {"rounds": rounds}, quiet=True)
        whole = time.perf_counter() - start
        walls = result.metrics.query("metric == 'seconds_wall' and phase == 'train'").groupby("tick").value.mean()
    if NOTES:
        sys.exit(f"nothing to measure: {NOTES[0]}")
    return whole, walls.iloc[1:].median()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny-on-cpu", action="store_true")
    tiny = parser.parse_args().tiny_on_cpu
    if not (tiny or torch.cuda.is_available()):
        sys.exit("this benchmark needs a GPU, and PyTorch sees none")
    print("a tiny trial on the CPU" if tiny else torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "noise.npz"
        write_noise(data, 1200 if tiny else 60_000)
        common = {"data.path": str(data), "transport": "memory", "device": "cuda", "events": []} | (
            TINY if tiny else {}
        )

        _, plain = measure(Executor, common, 3)
        _, resident = measure(ResidentExecutor, common, 3 if tiny else 8)
        print(f"a round of 16 clients with gradient matching: plain {plain:.2f} s, resident {resident:.2f} s")
        print(f"  {plain / resident:.1f} times as fast (target: {TARGET_RATIO})", flush=True)

        _, each = measure(ResidentExecutor, common | RETRAINING, 3 if tiny else 12)
        if tiny or ROUNDS * each > MOST_SECONDS:
            seconds, how = ROUNDS * each, "estimated from a few"
        else:
            seconds, how = measure(ResidentExecutor, common | RETRAINING, ROUNDS)[0], "with start-up and evaluation"
        print(f"{ROUNDS} rounds of retraining, {how}: {seconds:.0f} s (target on an H100: {TARGET_SECONDS})")


if __name__ == "__main__":
    main()
