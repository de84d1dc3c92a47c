"""Print a table of docs/measurements/results-dinu.md or results-nguyen.md, running whatever OUT does not hold yet.

These are scaled down for two cores; papers.py runs the published size.

DATA=folder python benchmarks/paper_tables.py OUT [TABLE ...]

The tables are dinu_overhead, dinu, dinu_curves, dinu_synthetic, dinu_churn and nguyen. Figures go into OUT.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from papers import beside_published

import mpiunlearn
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.report.curves import client_curves, phase_curves
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder

STUDIES = Path(__file__).parent / "studies"
CIFAR = {"data.path": "$DATA/cifar10-subset.npz", "data.flip": True}
GRAPHS = ["3-regular", "4-regular", "complete"]
DPI = 110


def results(out, *studies):
    frames = []
    for study in studies:
        table = out / study / "report/results.csv"
        if not table.exists():
            line = [sys.executable, "-m", "mpiunlearn", "study", STUDIES / f"{study}.yaml", "--out", out / study]
            subprocess.run([*line, "--jobs", "2"], check=True)
        frames.append(pd.read_csv(table).assign(study=study))
    return pd.concat(frames, ignore_index=True)


def accuracy_curve(run):
    return 100 * run.metrics.query("metric == 'test_accuracy'").groupby("tick").value.mean()


def dinu_overhead(out):
    """Table II, from two steps on each client at the published size. The subset's scale gives CIFAR-10's set sizes."""
    short = {"transport": "memory", "rounds": 1, "events": [], "train.local_steps": 2, "evaluation.samples": 10}
    for name, data in (("mnist", {"data.root": "$DATA"}), ("cifar10", CIFAR | {"traces.synthetic.scale": 0.1})):
        spent = mpiunlearn.run("dinu", out / f"overhead-{name}", short | data).metrics.groupby("metric").value.sum()
        print(name, f"{spent.seconds_distil / (spent.seconds_distil + spent.seconds_train):.0%} distillation")


def dinu(out):
    """Table III and Figure 3."""
    frame = results(out, "dinu", "dinu-more").replace({"setting": {"base": "mnist-3-regular"}})
    for setting, own in frame.groupby("setting", sort=False):
        beside_published(f"dinu-{setting}", own)
    print(frame[frame.moment == "after"].groupby(["setting", "method"], sort=False).gap.agg(["mean", "std"]).round(1))
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = dict(zip(("mnist", "cifar10"), figure.subplots(1, 2), strict=True))
    for path in sorted(out.glob("dinu*/runs/*/seed-0/quickdrop*")):
        data, _, graph = path.parts[-3].replace("base", "mnist-3-regular").partition("-")
        run = mpiunlearn.open_run(path)
        curve = accuracy_curve(run)
        curve.index -= run.requests.start_tick[0]
        style, label = (":", None) if path.name == "quickdrop" else (".-", graph)
        panels[data].plot(curve.loc[-10:], style, label=label, color=f"C{GRAPHS.index(graph)}")
    for axes, title in zip(panels.values(), ("MNIST", "CIFAR-10"), strict=True):
        axes.axvspan(0, 2, color="#f0e442", alpha=0.3, lw=0, label="ascent")
        axes.axvspan(2, 5, color="#cc79a7", alpha=0.3, lw=0, label="recovery")
        axes.set(title=title, xlabel="rounds since the request", ylabel="test accuracy, %", ylim=(0, None))
    panels["cifar10"].plot([], "k:", label="no ceiling")
    figure.legend(*panels["cifar10"].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(out / "dinu-graphs.png", dpi=DPI)


def dinu_curves(out):
    """Figure 1, with 25 more rounds of training after each unlearning."""
    results(out, "dinu")
    runs = {}
    for method in ("continue", "retrain", "sga", "quickdrop"):
        cell = mpiunlearn.open_run(out / "dinu/runs/base/seed-0" / method)
        longer = {"rounds": cell.config["rounds"] + 25}
        runs[method] = mpiunlearn.run(cell.config, out / "curves" / method, longer, start_from=cell.path).metrics
        print(method, runs[method].query("tick == tick.max()").groupby("metric").value.mean().filter(like="accuracy"))
    phase_curves(runs).savefig(out / "dinu-curves.png", dpi=DPI)


def dinu_synthetic(out):
    """Figure 2. Each client repeats its synthetic set to the length of its shard, so both runs take the same steps."""
    results(out, "dinu")
    real = mpiunlearn.open_run(out / "dinu/runs/base/seed-0/_training")
    experiment = Experiment(load_config(real.config))
    parts = []
    folder = RunFolder(real.path)
    for client in range(experiment.clients):
        arrays = checkpoints.read(folder, checkpoints.ticks(folder)[-1], client).arrays
        x, y = (arrays[f"traces/synthetic/{name}"] for name in "xy")
        rows = np.resize(np.arange(len(y)), len(experiment.shard(client)["y"]))
        parts.append((x[rows], y[rows], np.full(len(rows), client)))
    x, y, owners = map(np.concatenate, zip(*parts, strict=True))
    test, arrays = experiment.federation.test(), out / "synthetic.npz"
    np.savez(arrays, x_train=x, y_train=y, client_train=owners, x_test=test["x"], y_test=test["y"])
    alone = {"data": {"path": str(arrays), "partition": {"kind": "given"}}, "events": [], "traces": {}}
    synthetic = mpiunlearn.run(real.config | alone | {"unlearning": {"method": "continue"}}, out / "synthetic")
    curves = pd.DataFrame({"real": accuracy_curve(real), "synthetic": accuracy_curve(synthetic)})
    print(curves.tail(1).round(1).to_string())
    figure = Figure(figsize=(5.5, 2.6), layout="constrained")
    curves.plot(ax=figure.subplots(), xlabel="rounds", ylabel="test accuracy, %", ylim=(0, 100))
    figure.savefig(out / "dinu-synthetic.png", dpi=DPI)


def dinu_churn(out):
    """Figure 4, on real ranks."""
    scaled = {"data.root": "$DATA", "data.train_size": 8000, "model.width": 16, "traces.synthetic.every": 16}
    scaled |= {"train": {"lr": 0.1, "batch_size": 32, "augment": False, "by_class": False}}
    scaled |= {"evaluation": {"every": 2, "samples": 300}, "failures.timeout": 8}
    for name, ceiling in (("churn", None), ("churn-ceiling", 5)):
        run = mpiunlearn.run("dinu-churn", out / name, scaled | {"unlearning.loss_ceiling": ceiling})
        print(run.requests[["client", "method", "fallback", "outcome"]].to_string())
        print(pd.DataFrame(run.status["clients"]).query("state == 'active'").test_accuracy.describe().to_string())
        client_curves(run.metrics).savefig(out / f"dinu-{name}.png", dpi=DPI)


def nguyen(out):
    """Tables 2 and 3, and what Table 4 judges by."""
    frame = results(out, *(f"nguyen-{data}-{time}" for data in ("mnist", "cifar10") for time in ("late", "early")))
    for study, own in frame.groupby("study", sort=False):
        beside_published(study, own)
    print(frame[frame.moment == "after"].groupby(["study", "method"], sort=False).relearning_rounds.mean().round(1))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (dinu_overhead, dinu, dinu_curves, dinu_synthetic, dinu_churn, nguyen)}
    for name in sys.argv[2:] or tables:
        tables[name](Path(sys.argv[1]).absolute())
