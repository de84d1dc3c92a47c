"""The manual's examples on sites and their export, run as they are printed."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from support import ROOT, command

from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment


def block(name, language, words):
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    return next(text for text in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL) if words in text)


def test_the_clinics_train_and_their_export_predicts_raw_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(block("tutorials/erasing-a-site.md", "python", "load_breast_cancer"), {})
    for site, wards in {"north": ["A", "b", ""], "east": ["C"], "south": ["a"], "west": ["B"]}.items():
        table = pd.read_csv(f"{site}.csv")
        table.loc[::7, "mean area"] = np.nan
        table.assign(Ward=np.resize(wards, len(table)), country=41).to_csv(f"{site}.csv", index=False, na_rep="NA")
    Path("clinics.yaml").write_text(block("how-to/own-data.md", "yaml", "north.csv") + "transport: memory\n")
    for line in block("how-to/own-data.md", "sh", "clinics").splitlines():
        assert command(*line.split()[1:]).exit_code == 0
    example = {}
    exec(block("how-to/exporting.md", "python", "def encode"), example)
    assert capsys.readouterr().out.split()[-1] == "malignant"
    with open("north.csv") as file:
        rows = {row["record"]: row for row in csv.DictReader(file)}
    predicted = example["model"](torch.tensor([example["encode"](row) for row in rows.values()])).argmax(1)
    assert np.mean(np.array(example["facts"]["classes"])[predicted] == [r["diagnosis"] for r in rows.values()]) > 0.93
    experiment, facts = Experiment(load_config("clinics.yaml")), example["facts"]
    shard = experiment.shard(0, replace(experiment.description.encoding, mean=facts["mean"], std=facts["std"]))
    np.testing.assert_allclose([example["encode"](rows[name]) for name in shard["id"]], shard["x"], atol=1e-5)
