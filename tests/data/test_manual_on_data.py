"""The manual's examples on sites and their export, run as they are printed."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from support import ROOT, command

import mpiunlearn


def block(name, language, words):
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    return next(text for text in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL) if words in text)


def test_the_clinics_train_and_their_export_predicts_raw_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block("tutorials/erasing-a-site.md", "python", "load_breast_cancer"), {})
    for site, wards in {"north": ["A", "b", ""], "east": ["C"], "south": ["a"], "west": ["B"]}.items():
        table = pd.read_csv(f"{site}.csv")
        table.loc[::7, "mean area"] = np.nan
        table.assign(Ward=np.resize(wards, len(table)), country=41).to_csv(f"{site}.csv", index=False, na_rep="NA")
    Path("clinics.yaml").write_text(block("how-to/own-data.md", "yaml", "north.csv") + "transport: memory\n")
    for line in block("how-to/own-data.md", "sh", "clinics").splitlines():
        assert command(*line.split()[1:]).exit_code == 0
    predicted = mpiunlearn.load("clinics.safetensors").predict("north.csv")
    assert (predicted.prediction == pd.read_csv("north.csv").diagnosis).mean() > 0.93
