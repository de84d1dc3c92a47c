"""Print a table of docs/results.md, running whatever it needs that OUT does not hold yet.

DATA=folder python benchmarks/paper_tables.py OUT TABLE...
"""

import subprocess
import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import mpiunlearn
from mpiunlearn.report.curves import client_curves

STUDIES = Path(__file__).parent / "studies"
CIFAR = {"data.path": "$DATA/cifar10-subset.npz", "data.flip": True}
MOMENTS = ["before", "after", "later", "returned"]


def results(out, *studies):
    frames = []
    for study in studies:
        table = out / study / "report/results.csv"
        if not table.exists():
            line = [sys.executable, "-m", "mpiunlearn", "study", STUDIES / f"{study}.yaml", "--out", out / study]
            subprocess.run([*line, "--jobs", "2"], check=True)
        frames.append(pd.read_csv(table).assign(study=study))
    return pd.concat(frames)


def mean_and_deviation(values):
    return f"{values.mean():.1f}" + (f" ± {values.std():.1f}" if values.count() > 1 else "")


def dinu_overhead(out):
    """One step on each client at the published size. The subset's scale gives CIFAR-10's set sizes."""
    short = {"transport": "memory", "rounds": 1, "events": [], "train.local_steps": 1, "evaluation.samples": 10}
    for name, data in (("mnist", {"data.root": "$DATA"}), ("cifar10", CIFAR | {"traces.synthetic.scale": 0.1})):
        spent = mpiunlearn.run("dinu", out / f"overhead-{name}", short | data).metrics.groupby("metric").value.sum()
        print(name, f"{spent.seconds_distil / (spent.seconds_distil + spent.seconds_train):.0%} distillation")


def dinu(out):
    frame = results(out, "dinu", "dinu-more").replace({"setting": {"base": "mnist-3-regular"}})
    frame[["forget_accuracy", "test_accuracy"]] *= 100
    columns = ["forget_accuracy", "test_accuracy", "speed_up", "gap"]
    frame.loc[frame.moment == "before", "method"] = "before"
    frame = frame[frame.moment.isin(["before", "after"])].drop_duplicates(["setting", "method", "seed"])
    print(frame.groupby(["setting", "method"], sort=False)[columns].agg(mean_and_deviation).to_string())
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = dict(zip(("mnist", "cifar10"), figure.subplots(1, 2), strict=True))
    for path in [out / "dinu/runs/base/seed-0/quickdrop", *sorted(out.glob("dinu-more/runs/*/seed-0/quickdrop"))]:
        data, _, graph = path.parts[-3].replace("base", "mnist-3-regular").partition("-")
        curve = mpiunlearn.open_run(path).metrics.query("metric == 'test_accuracy'").groupby("tick").value.mean()
        colour = f"C{['3-regular', '4-regular', 'complete'].index(graph)}"
        panels[data].plot(100 * curve, marker=".", label=graph, color=colour)
    for data, axes in panels.items():
        axes.axvspan(30, 32, color="#f0e442", alpha=0.3, lw=0, label="ascent")
        axes.axvspan(32, 35, color="#cc79a7", alpha=0.3, lw=0, label="recovery")
        axes.set(title=data, xlabel="rounds", ylabel="test accuracy, %")
    figure.legend(*panels["mnist"].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(out / "dinu-graphs.png", dpi=110)


def dinu_churn(out):
    scaled = {"data.root": "$DATA", "data.train_size": 3200, "model.width": 16, "train": {"lr": 0.1, "batch_size": 32}}
    scaled |= {"traces.synthetic.every": 8, "evaluation": {"every": 2, "samples": 200}, "failures.timeout": 8}
    run = mpiunlearn.run("dinu-churn", out / "churn", scaled)
    print(run.requests[["client", "method", "fallback", "outcome"]].to_string())
    print(pd.DataFrame(run.status["clients"]).query("state == 'active'").test_accuracy.describe().to_string())
    client_curves(run.metrics).savefig(out / "dinu-churn.png", dpi=110)


def nguyen(out):
    frame = results(out, "nguyen", "nguyen-others", "nguyen-cifar", "nguyen-early", "nguyen-brief")
    keys, shares = ["study", "setting", "method"], ["test_accuracy", "backdoor_success", "backdoor_accuracy"]
    frame[shares] *= 100
    means = frame.groupby([*keys, "moment"], sort=False)[shares].mean()
    table = means.map("{:.1f}".format).agg(" / ".join, axis="columns").unstack(sort=False)[MOMENTS]
    costs = frame[frame.moment == "after"].groupby(keys)[["speed_up", "relearning_rounds"]].mean()
    print("test / backdoor success / Nguyen's backdoor accuracy, %", table.join(costs.round(1)).to_string(), sep="\n")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (dinu_overhead, dinu, dinu_churn, nguyen)}
    for name in sys.argv[2:] or tables:
        tables[name](Path(sys.argv[1]))
