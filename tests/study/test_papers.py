"""`make papers`, at a tiny scale."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import mpiunlearn

ROOT = Path(__file__).parents[2]
TINY = """transport=memory device=cpu threads=1 rounds=2 model.name=mlp model.width=8 train.local_steps=1
'events=[{round: 1, client: 0, action: leave}]' data.partition.kind=iid data.reference=0 traces.synthetic.every=100
'seeds=[0]' noise_floor=false 'methods=[retrain]'"""


def make_papers(data, out, only, overrides):
    variables = {"BIN": Path(sys.executable).parent, "DATA": data, "OUT": out, "ONLY": only, "SET": overrides}
    words = [f"{name}={value}".replace("\n", " ") for name, value in variables.items()]
    line = ["make", "--directory", ROOT, "--assume-old", "setup", "papers", *words]
    return subprocess.run(line, capture_output=True, text=True, timeout=240, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_our_figures_stand_beside_the_published_ones(base, tmp_path):
    only = "dinu-cifar10-complete dinu-ch*"
    done = make_papers(tmp_path, tmp_path / "out", only, f"{TINY} data.path={base['data']['path']}")
    assert done.returncode == 0, done.stderr
    results = mpiunlearn.open_study(tmp_path / "out/dinu-cifar10-complete").results
    ours = results.query("method == 'retrain' and moment == 'after'").iloc[0]
    row = rf"retrain +{100 * ours.forget_accuracy:.1f} \(62.1\) +{100 * ours.test_accuracy:.1f} \(68.6\) +1.0 \(1.0\)"
    assert re.search(row, done.stdout), done.stdout
    assert "Client-Level Unlearning in Decentralized Learning" in done.stdout and "15 survivors" in done.stdout


def test_a_missing_data_set_is_refused_before_anything_runs(tmp_path):
    run_all = runpy.run_path(str(ROOT / "benchmarks/papers.py"))["run_all"]
    with pytest.raises(mpiunlearn.InputError, match="mpiunlearn fetch mnist"):
        run_all(tmp_path, tmp_path / "out", {"seeds": [0]}, ["*"])
    assert not (tmp_path / "out").exists()
