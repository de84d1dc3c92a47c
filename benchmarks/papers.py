"""Run both papers' experiments at the published size, and print our figures beside theirs.

python benchmarks/papers.py DATA OUT [KEY=VALUE ...] [--only PATTERN ...]

DATA holds MNIST, CIFAR-10 and CIFAR-100, from `mpiunlearn fetch`. Each experiment gets a folder in OUT, and the same
command goes on where it stopped. Each KEY=VALUE overrides a key of every study or config.
"""

import argparse
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import pandas as pd
import yaml

import mpiunlearn
from mpiunlearn.common.documents import locate, parse_overrides, read_mapping
from mpiunlearn.common.errors import Exit, InputError, RunError
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.study.conduct import conduct
from mpiunlearn.study.design import StudyFile, load_study
from mpiunlearn.terminal.progress import progress

DINU = "Client-Level Unlearning in Decentralized Learning"
NGUYEN = "An Empirical Study of Federated Unlearning: Efficiency and Effectiveness"
CHURN = "dinu-churn"

# For each paper, the figures to show: a heading, and the moment and column of a study's results.
FIGURES = {
    "dinu": {
        "forget %": ("after", "forget_accuracy"),
        "test %": ("after", "test_accuracy"),
        "speed-up": ("after", "speed_up"),
    },
    "nguyen": {
        "speed-up": ("after", "speed_up"),
        "test % after": ("after", "test_accuracy"),
        "backdoor % after": ("after", "backdoor_accuracy"),
        "test % later": ("later", "test_accuracy"),
        "backdoor % later": ("later", "backdoor_accuracy"),
        "test % returned": ("returned", "test_accuracy"),
        "backdoor % returned": ("returned", "backdoor_accuracy"),
    },
}
SOURCES = {"dinu": f'Table III of "{DINU}"', "nguyen": f'Tables 2 and 3 of "{NGUYEN}"'}
# By experiment and method, the published values in the order of FIGURES. Nguyen gives accuracies for late
# unlearning only, and no CIFAR-100 outside the supplement.
PUBLISHED = yaml.safe_load("""
dinu-mnist-3-regular: {retrain: [94.2, 97.2, 1], sga: [3.2, 40.7, 31.6], quickdrop: [5.4, 73.5, 25.6]}
dinu-mnist-4-regular: {retrain: [94.8, 97.9, 1], sga: [4.0, 60.0, 33.8], quickdrop: [5.6, 74.6, 25.1]}
dinu-mnist-complete: {retrain: [93.7, 98.5, 1], sga: [8.9, 77.6, 37.2], quickdrop: [9.1, 79.1, 31.0]}
dinu-cifar10-3-regular: {retrain: [54.6, 54.9, 1], sga: [5.7, 30.8, 34.6], quickdrop: [8.4, 28.2, 24.3]}
dinu-cifar10-4-regular: {retrain: [60.0, 57.8, 1], sga: [3.4, 33.5, 30.3], quickdrop: [8.0, 29.1, 24.0]}
dinu-cifar10-complete: {retrain: [62.1, 68.6, 1], sga: [3.3, 33.4, 35.4], quickdrop: [10.6, 37.7, 21.4]}
nguyen-mnist-late:
  retrain: [1, 99.1, 10.2, 99.1, 10.1, 99.1, 94.0]
  continue: [7.48, 99.3, 97.9, 99.2, 95.7, 99.1, 99.7]
  pga: [54.29, 39.5, 0.0, 99.0, 11.6, 99.1, 98.1]
  federaser: [6.16, 92.4, 10.2, 98.8, 10.1, 99.0, 91.9]
  flipping: [4.00, 98.1, 13.4, 99.2, 14.2, 99.2, 99.2]
nguyen-cifar10-late:
  retrain: [1, 79.6, 9.5, 79.6, 10.1, 74.8, 97.9]
  continue: [6.73, 79.9, 84.5, 80.0, 48.8, 76.3, 98.4]
  pga: [32.95, 56.7, 0.0, 80.5, 10.0, 75.8, 98.4]
  federaser: [7.29, 40.1, 5.9, 80.3, 10.2, 75.2, 97.8]
  flipping: [5.52, 70.3, 12.7, 80.6, 9.3, 76.8, 98.1]
nguyen-mnist-early: {continue: [2.40], pga: [10.94], federaser: [1.40], flipping: [0.77]}
nguyen-cifar10-early: {continue: [1.11], pga: [13.32], federaser: [1.10], flipping: [1.68]}
nguyen-mnist-brief: {continue: [16.95], pga: [23.59], federaser: [21.06], flipping: [3.30]}
nguyen-cifar10-brief: {continue: [6.84], pga: [32.82], federaser: [18.16], flipping: [8.20]}
""")


def shipped(name):
    return read_mapping(locate(name)[0])


def study_files():
    """By name, a study for each setting of `dinu-study` and each of Nguyen's configs."""
    dinu, nguyen = shipped("dinu-study"), shipped("nguyen-study")
    studies = {f"dinu-{name}": dinu | {"settings": {}, "set": changes} for name, changes in dinu["settings"].items()}
    for data in ("mnist", "cifar10", "cifar100"):
        for scenario, interval in (("late", 10), ("early", 2), ("brief", 10)):
            name = f"nguyen-{data}-{scenario}"
            rounds = shipped(name)["unlearning"]["rounds"]
            methods = [{"method": method, "rounds": rounds} for method in ("continue", "pga", "flipping")]
            methods.append({"method": "federaser", "interval": interval})
            studies[name] = {"base": name, "methods": methods, "seeds": nguyen["seeds"]}
    return studies | {nguyen["base"]: nguyen}


def design_of(name, study, overrides):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"{name}.yaml")).write_text(yaml.safe_dump(study, sort_keys=False))
        return load_study(str(file), overrides)


def beside_published(name, results):
    """Prints a study's results, as mean ± standard deviation over seeds, with the published value in brackets."""
    paper, rows = name.split("-")[0], {}
    for method, own in results.groupby("method", sort=False):
        published = dict(zip(FIGURES[paper], PUBLISHED.get(name, {}).get(method, ()), strict=False))
        rows[method] = {}
        for heading, (moment, column) in FIGURES[paper].items():
            values = own[own.moment == moment].reindex(columns=[column])[column].dropna()
            values *= 100 if "%" in heading else 1
            text = f"{values.mean():.1f}" if len(values) else "-"
            text += f" ± {values.std():.1f}" if len(values) > 1 else ""
            rows[method][heading] = text + (f" ({published[heading]:.1f})" if heading in published else "")
    source = f"; in brackets, {SOURCES[paper]}" if name in PUBLISHED else "; the paper has no such table"
    print(f"\n{name}{source}", pd.DataFrame(rows).T.to_string(), sep="\n")


def show_churn(run):
    clients = pd.DataFrame(run.status["clients"])
    accuracy = 100 * clients.test_accuracy[clients.state == "active"]
    print(f'\n{CHURN}; compare with Figure 4 of "{DINU}", which gives curves only')
    print(f"{len(accuracy)} survivors end at {accuracy.mean():.1f}% ({accuracy.min():.1f} to {accuracy.max():.1f})")


def run_all(data, out, overrides, patterns):
    """Returns the exit code. An experiment that fails does not hold up the others."""
    files = study_files()
    names = [name for name in (*files, CHURN) if any(fnmatch(name, pattern) for pattern in patterns)]
    if not names:
        raise InputError(f"--only: choose from {', '.join((*files, CHURN))}")
    overrides = {"data.root": str(data)} | overrides
    for_churn = {key: value for key, value in overrides.items() if key.split(".")[0] not in StudyFile.model_fields}
    designs = {name: design_of(name, files[name], overrides) for name in names if name != CHURN}
    # A missing data set should be refused now, not after days of other experiments.
    for name in names:
        _ = Experiment(load_config(name, for_churn) if name == CHURN else designs[name].trainings[0].shared).description
    codes = []
    for name, design in designs.items():
        codes.append(conduct(design, out / name, jobs=1, only=None, progress=progress))
        if codes[-1] == Exit.STOPPED:
            return Exit.STOPPED
    try:
        churn = mpiunlearn.run(CHURN, out / CHURN, for_churn) if CHURN in names else None
    finally:
        for name in designs:
            beside_published(name, mpiunlearn.open_study(out / name).results)
    if churn and churn.status["state"] == "stopped":
        return Exit.STOPPED
    if churn:
        show_churn(churn)
    return Exit.FAILED if any(codes) else Exit.FINISHED


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'nguyen-mnist-*'")
    given = parser.parse_args()
    data, out = (path.expanduser().absolute() for path in (given.data, given.out))
    try:
        return run_all(data, out, parse_overrides(given.overrides), given.only)
    except (InputError, RunError) as error:
        print(f"mpiunlearn: {error}", file=sys.stderr)
        return Exit.BAD_INPUT if isinstance(error, InputError) else Exit.FAILED


if __name__ == "__main__":
    sys.exit(main())
