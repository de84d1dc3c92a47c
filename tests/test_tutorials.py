"""The tutorials, followed as they are printed."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import ENVIRONMENT, ROOT

import mpiunlearn

STEP = re.compile(r"(?:[Ss]ave\s+(?:this|it)\s+as\s+`([^`]+)`:\s+)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def follow(page, folder):
    """Save each block that the page says to save, run each `sh` block in one shell, and return what that printed."""
    script = []
    for name, language, text in STEP.findall(next((ROOT / "docs").rglob(page)).read_text(encoding="utf-8")):
        assert name or language in ("sh", "text"), f"nothing would try this block:\n{text}"
        if name or language == "sh":
            script.append(f"printf %s {shlex.quote(text)} >{shlex.quote(name)}" if name else text)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    line = ["timeout", "600", "bash", "-exc", "\n".join(script)]
    done = subprocess.run(line, cwd=folder, env=ENVIRONMENT | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.tutorial
def test_the_stewards_tutorial(tmp_path):
    printed = follow("erasing-a-site.md", tmp_path)
    requests = mpiunlearn.open_run(tmp_path / "runs/clinics").requests
    assert requests[["client", "outcome", "exact"]].values.tolist() == [[c, "served", True] for c in (3, 0, 2)]
    assert "verified" in printed
    assert (tmp_path / "runs/clinics/receipts/leave-3-0.html").exists() and (tmp_path / "clinics.safetensors").exists()
    predictions = pd.read_csv(tmp_path / "predictions.csv", index_col="record")
    assert list(predictions) == ["prediction", "benign", "malignant"]
    assert predictions.prediction[["new-0", "new-3", "new-4"]].tolist() == ["malignant", "malignant", "benign"]


@pytest.mark.tutorial
def test_the_researchers_tutorial(tmp_path):
    printed = follow("comparing-methods.md", tmp_path)
    verdicts = mpiunlearn.open_study(tmp_path / "runs/compared").verdicts.groupby("method").verdict.agg(set)
    assert (verdicts["retrain"], verdicts["continue"]) == ({"passes"}, {"not forgotten"})
    assert "shrink" in printed and "shrink" in (tmp_path / "runs/compared/report/results.tex").read_text()


@pytest.mark.cluster
def test_the_cluster_users_tutorial(tmp_path):
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    printed = follow("on-a-cluster.md", tmp_path)
    one, two = (mpiunlearn.open_run(tmp_path / "runs" / name) for name in ("one-node", "two-nodes"))
    assert (one.status["state"], two.status["state"]) == ("finished", "finished")
    assert {client["host"] for client in two.status["clients"]} == {"first", "second"}
    assert two.requests[["client", "cause", "outcome"]].values.tolist() == [[2, "crash", "served"]]
    assert "verified" in printed
