import json

import pandas as pd
import pytest
from support import command, finish, leave, spawn, status_when

import mpiunlearn
from mpiunlearn.study.design import load_study


@pytest.fixture
def study_file(config_file, tmp_path):
    def write(changes=(), **keys):
        config_file(
            {"events": [leave(3, 1)], "backdoor": {"client": 1}, "evaluation.audit_samples": 100} | dict(changes)
        )
        (tmp_path / "study.yaml").write_text(json.dumps({"base": "config.yaml", "noise_floor": False} | keys))
        return tmp_path / "study.yaml"

    return write


def results(out):
    frame = pd.read_csv(out / "report/results.csv")
    return frame.drop(columns=[name for name in frame if "seconds" in name or name in ("speed_up", "bytes_sent")])


def test_a_study_trains_once_per_setting_and_survives_a_kill(study_file, tmp_path):
    study = study_file(
        grid={"graph.kind": ["ring", "star"]}, seeds=[0, 1], methods=["retrain", "continue", "quickdrop"]
    )
    assert command("study", study, "--out", tmp_path / "whole").exit_code == 0
    parents = [json.loads(path.read_text())["parent"] for path in (tmp_path / "whole").rglob("run.json")]
    assert (parents.count(None), len(parents)) == (4, 4 + 12)
    job = spawn("study", study, "--out", tmp_path / "cut")
    status_when(tmp_path / "cut" / load_study(study, {}).tasks[1].path("continue"), lambda status: True)
    job.kill()
    finish(job)
    finished = {path: path.stat().st_mtime for path in (tmp_path / "cut").glob("runs/*ring*/seed-0/*/run.json")}
    assert command("study", study, "--out", tmp_path / "cut").exit_code == 0
    assert len(finished) == 4
    assert finished == {path: path.stat().st_mtime for path in finished}
    pd.testing.assert_frame_equal(results(tmp_path / "cut"), results(tmp_path / "whole"))
    assert "$\\pm$" in (tmp_path / "cut/report/results.tex").read_text()


def test_a_failed_cell_is_shown_and_the_rest_go_on(study_file, tmp_path):
    methods = [
        {"method": "support:Broken", "label": "broken"},
        {"method": "hdus", "set": {"data.reference": 20}},
        "negation",
    ]
    outcome = command(
        "study",
        study_file({"events": [leave(3, 0)]}, methods=methods, seeds=[0, 1]),
        "--jobs",
        2,
        "--out",
        tmp_path / "out",
    )
    page = (tmp_path / "out/report/index.html").read_text()
    assert outcome.exit_code == 1
    assert (page.count("0, 2 failed"), "ZeroDivisionError" in page) == (1, True)
    assert set(results(tmp_path / "out").method) == {"retrain", "continue", "hdus", "negation"}
    [hdus] = (tmp_path / "out").glob("runs/*/seed-0/hdus")
    assert mpiunlearn.open_run(hdus).status["state"] == "finished"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"methods": ["pga"], "grid": {"train.lrr": [1]}}, "did you mean 'lr'"),
        ({"methods": ["kd"]}, "data.reference"),
        ({"methods": ["pga"], "set": {"events.0.client": 99}}, "no client 99"),
        ({"methods": ["pga"], "grid": {"unlearning.lr": [1, 2]}}, "go under `methods`"),
        ({"methods": ["pga", "PGA"]}, "another `label:`"),
        ({"methods": ["pga"], "seed": [1]}, "did you mean 'seeds'"),
        ({"methods": ["pga"], "set": {"events": []}}, "needs a request"),
        ({"methods": ["pga"], "grid": {key: list(range(100)) for key in "abcdef"}}, "it may have 1 to 10,000"),
    ],
)
def test_a_bad_study_is_refused(study_file, tmp_path, keys, words):
    outcome = command("study", study_file(**keys), "--out", tmp_path / "out")
    assert (outcome.exit_code, words in outcome.output) == (2, True), outcome.output
    assert not (tmp_path / "out").exists()
