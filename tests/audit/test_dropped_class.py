"""A request that drops a class moves the other classes' positions among the model's outputs."""

import re

import numpy as np
import pandas as pd
from support import command

import mpiunlearn


def test_each_recall_keeps_its_class_name(tmp_path):
    # Only east has "a". The dose tells "b" from "c", and "d" is a rare look-alike of "c", so its recall is 0.
    kinds = [("b", 0)] * 40 + [("c", 9)] * 40 + [("d", 9)] * 10
    rng = np.random.default_rng(0)
    for site in ("north", "south", "east"):
        rows = kinds + [("a", -9)] * 40 * (site == "east")
        table = pd.DataFrame(rows, columns=["kind", "dose"])
        table.assign(dose=table.dose + rng.normal(0, 0.1, len(table))).to_csv(tmp_path / f"{site}.csv", index=False)
    data = {"sites": {site: tmp_path / f"{site}.csv" for site in ("north", "south", "east")}, "label": "kind"}
    config = {"data": data, "transport": "memory", "rounds": 15, "train": {"lr": 0.2, "batch_size": 16}}
    run = mpiunlearn.run(config, tmp_path / "run", quiet=True)
    printed = command("forget", run.path, "--client", "east", "--no-purge").output
    assert mpiunlearn.open_run(run.path).classes == ["b", "c", "d"]

    north = mpiunlearn.open_study(run.path).sites.query("name == 'north'")
    assert north[["recall of b", "recall of c", "recall of d"]].values.tolist() == [[1, 1, 0]] * 2
    assert north["recall of a"].isna().all()
    row = next(line for line in printed.splitlines() if "north" in line)
    assert re.findall(r"(\S+) to (\S+)", row)[2:] == [("-", "-"), *[("100.0%", "100.0%")] * 2, ("0.0%", "0.0%")]
    assert command("report", run.path).exit_code == 0
