"""One FedAvg job from command to exit, here, in pfl and in Flower: versus_peers.py PFL_PYTHON FLOWER_PYTHON"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from commands import HERE, MNIST, main, measure, run

import mpiunlearn
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment

REPEATS = 2
JOB = {"clients": 1000, "participation": 0.1, "rounds": 30, "batch_size": 10, "lr": 0.1}
CONFIG = {
    "rounds": JOB["rounds"],
    "participation": JOB["participation"],
    "data": MNIST,
    "graph": {"clients": JOB["clients"]},
    "mixing": "fedavg",
    "model": {"name": "textbook:small_cnn"},
    "train": {"batch_size": JOB["batch_size"], "lr": JOB["lr"]},
    "unlearning": {"method": "continue"},
    "evaluation": {"every": 1000, "samples": None},
}


def save_data(folder):
    """The peers get the same shards, scaled already, in files that they can map."""
    federation = Experiment(load_config(CONFIG)).federation
    shards = [federation.shard(client) for client in range(JOB["clients"])]
    for key in "xy":
        np.save(folder / f"{key}.npy", np.stack([shard[key] for shard in shards]))
        np.save(folder / f"{key}_test.npy", federation.test()[key])


def ours(root):
    out = Path(tempfile.mkdtemp(dir=root), "run")
    spent = run(CONFIG, out)
    return spent, mpiunlearn.open_run(out).status["clients"][0]["test_accuracy"]


def theirs(*command, **options):
    spent = measure(*command, json.dumps(JOB | options))
    return spent, float(re.search(r"final accuracy ([\d.]+)", spent.output)[1])


def compare(root):
    pfl, flower = map(os.path.abspath, sys.argv[1:3])
    save_data(root)
    two = pfl, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", HERE / "pfl_job.py", root
    entrants = {
        "mpiunlearn": lambda: ours(root),
        "pfl, two processes": lambda: theirs(*two),
        "pfl, two processes, channels last": lambda: theirs(*two, channels_last=True),
        "Flower": lambda: theirs(flower, HERE / "flower_job.py", root),
    }
    results = {name: [] for name in entrants}
    # They take turns, since a machine's speed drifts. Flower takes minutes, and runs once.
    for name in [*[name for name in entrants if name != "Flower"] * REPEATS, "Flower"]:
        spent, accuracy = entrants[name]()
        results[name].append(spent.seconds)
        print(f"{name}: {spent.seconds:.1f} s, accuracy {accuracy:.1%}", flush=True)
    first = np.median(next(iter(results.values())))
    for name, seconds in results.items():
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"{name}: median {np.median(seconds):.1f} s ({spread}), {np.median(seconds) / first:.2f} times the first")


if __name__ == "__main__":
    main(compare)
