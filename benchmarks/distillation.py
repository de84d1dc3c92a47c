"""Amortised distillation against the paper's every-step schedule: its cost, and how well unlearning goes."""

import tempfile

import pandas as pd

import mpiunlearn

CONFIG = {
    "rounds": 40,
    "transport": "memory",
    "data": {"train_size": 1600, "partition": {"alpha": 0.5, "typical": 1}},
    "graph": {"kind": "ring", "clients": 4},
    "model": {"width": 16},
    "train": {"lr": 0.1, "batch_size": 128, "momentum": 0.5},
    "backdoor": {"client": 1, "fraction": 0.5, "size": 5},
    "traces": {"synthetic": {"start": "real"}},
    "unlearning": {"method": "quickdrop", "ascent_steps": 20, "ascent_lr": 0.05, "recovery_steps": 15},
    "evaluation": {"every": 100},
    "events": [{"round": 40, "client": 1}],
}
SEEDS = 8
SCHEDULES = {"default": {}, "every step": {"traces.synthetic.every": 1}}


def measure(schedule, seed):
    with tempfile.TemporaryDirectory() as out:
        metrics = mpiunlearn.run(CONFIG, out, SCHEDULES[schedule] | {"seed": seed}, quiet=True).metrics
    spent = metrics[metrics.phase == "train"].groupby("metric").value.sum()
    means = 100 * metrics[metrics.client != 1].groupby(["tick", "metric"]).value.mean()
    row = {"schedule": schedule, "distil %": 100 * spent.seconds_distil / (spent.seconds_distil + spent.seconds_train)}
    row |= {"backdoor before": means[40, "backdoor_success"]}
    row |= {name: means[metrics.tick.max(), name] for name in ("test_accuracy", "forget_accuracy", "backdoor_success")}
    print(pd.Series(row).to_frame().T.to_string(header=False), flush=True)
    return row


if __name__ == "__main__":
    rows = pd.DataFrame(measure(schedule, seed) for seed in range(SEEDS) for schedule in SCHEDULES)
    print(rows.groupby("schedule").agg(["mean", "std"]).round(1).to_string())
