"""`rebuild` beside its controls, on all of MNIST and on a CIFAR-10 subset.

DATA=folder python benchmarks/rebuild.py OUT [PART ...]

Finished runs in OUT are reused, so running it again only prints the table.
"""

import sys
from pathlib import Path

import pandas as pd
import torch

import mpiunlearn
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment

BASE = {
    "rounds": 1,
    "transport": "memory",
    "data": {"name": "mnist", "root": "$DATA", "partition": {"alpha": 0.1, "typical": 8}},
    "graph": {"clients": 16, "degree": 3},
    "model": {"width": 32},
    "backdoor": {"client": 8, "fraction": 0.5, "target": 9},
    "evaluation": {"every": 100, "samples": 100},
}
LEAVE = {"events": [{"round": 1, "client": 8}]}
RAW = {"traces.sketch.start": "real", "traces.sketch.steps": 0}
REFINED = {"unlearning.refine_rounds": 1}


def retrain(rounds, **train):
    return {"unlearning": {"method": "retrain", "rounds": rounds}, "train": train}


MNIST = {
    "rebuild": {},
    "raw subset": RAW,
    "retrain, equal work": retrain(5, lr=0.1, batch_size=64, local_steps=10),
}
SHORT = {"unlearning.steps": 200}
FEDAVG = {"lr": 0.05, "momentum": 0.9, "batch_size": 64}
PARTS = {
    **{f"mnist-{seed}": ("MNIST, gossip", {"seed": seed}, MNIST) for seed in (0, 1, 2)},
    "fedavg": (
        "MNIST, IID FedAvg",
        {"mixing": "fedavg", "data.partition": {"kind": "iid"}},
        {
            "rebuild": {},
            "rebuild, refined": REFINED,
            "retrain, equal work": retrain(1, **FEDAVG),
            "retrain, 4 rounds": retrain(4, **FEDAVG),
        },
    ),
    "cifar": (
        "CIFAR-10 subset, gossip",
        {"data.path": "$DATA/cifar10-subset.npz", "data.flip": True},
        {
            "rebuild": SHORT,
            "rebuild, refined": SHORT | REFINED,
            "rebuild, from noise": SHORT | {"traces.sketch.start": "noise"},
            "raw subset": SHORT | RAW,
            "retrain, equal work": retrain(2, lr=0.05, batch_size=64, local_steps=8),
            "retrain, 60 rounds": retrain(60, lr=0.05, batch_size=64),
        },
    ),
}


@torch.no_grad()
def on_the_whole_test_split(run):
    """Test accuracy and backdoor success: the mean over five stayers, unless all hold one model."""
    federation = Experiment(load_config(run.config)).federation
    test = federation.test()
    triggered = federation.triggered(test["x"][test["y"] != federation.target()])
    stayers = {c["weights_sha256"]: c["id"] for c in run.status["clients"] if c["state"] == "active"}
    rows = []
    for model in map(run.model, list(stayers.values())[::3]):
        clean, marked = (
            torch.cat([model(x).argmax(1) for x in torch.tensor(xs).split(256)]).numpy()
            for xs in (test["x"], triggered)
        )
        rows.append(
            {"test %": 100 * (clean == test["y"]).mean(), "backdoor %": 100 * (marked == federation.target()).mean()}
        )
    return pd.DataFrame(rows).mean().to_dict()


def measure(out, part):
    setting, changes, methods = PARTS[part]
    training = mpiunlearn.run(BASE, out / part / "training", changes)
    spent = training.metrics.groupby(["phase", "metric"]).value.sum()
    sketching, one_round = spent["setup", "seconds_distil"], spent["train", "seconds_train"]
    print(
        f"{part}: sketching {sketching:.0f} s, one round {one_round:.1f} s: {sketching / one_round:.1f}% of 100 rounds"
    )
    for label, overrides in methods.items():
        run = mpiunlearn.run(
            BASE, out / part / label, changes | LEAVE | overrides, start_from=training.path, quiet=True
        )
        scores = run.path / "whole-test.json"
        if not scores.exists():
            pd.Series(on_the_whole_test_split(run)).to_json(scores)
        cost = run.requests.iloc[0][["samples_processed", "seconds"]].to_dict()
        yield {"setting": setting, "method": label} | pd.read_json(scores, typ="series").to_dict() | cost


def main(out, *parts):
    torch.set_num_threads(1)
    rows = pd.DataFrame([row for part in parts or PARTS for row in measure(Path(out), part)])
    print(
        rows.round(2).to_string(),
        rows.groupby(["setting", "method"], sort=False).mean().round(2).to_string(),
        sep="\n\n",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
