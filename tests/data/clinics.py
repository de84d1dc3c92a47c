"""Small tables of patients at three sites, and experiments on them."""

import numpy as np
import pandas as pd

from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.events import EventSettings
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.plan import ALL_CLIENTS, Request

SITES = ("north", "south", "east")
EAST_LEAVES = Request(EventType.LEAVE, 2, 0)


def patients(site, rows=40):
    rng = np.random.default_rng(list(site.encode()))
    ill = rng.random(rows) < 0.5
    return pd.DataFrame(
        {
            "record": [f"{site}-{row:03}" for row in range(rows)],
            "age": rng.integers(30, 60, rows) + 20 * ill,
            "dose": np.round(rng.normal(2 * ill, 1, rows), 2),
            "ward": rng.choice(["zürich", "upper east"], rows),
            "disease": np.where(ill, "yes", "no"),
        }
    )


def write_sites(folder, **frames):
    """The `data` section. A site that is named gets that frame, or that text, in place of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    for site in SITES:
        table = frames.get(site, patients(site))
        text = table if isinstance(table, str) else table.to_csv(index=False)
        (folder / f"{site}.csv").write_bytes(text.encode())
    return {"sites": {site: str(folder / f"{site}.csv") for site in SITES}, "label": "disease", "id": "record"}


def experiment_on(data, **sections):
    return Experiment(load_config({"data": data, "transport": "memory"} | sections))


def reopened(experiment):
    """As a later launch has it: with the stored description, and no file read yet."""
    return Experiment(experiment.config, experiment.graph, experiment.description)


def forget(experiment, **what):
    serial = experiment.asked(EventSettings(round=0, action="forget", **what))
    return Request(EventType.FORGET, experiment.number_of(what["client"]) if "client" in what else ALL_CLIENTS, serial)


def restart(experiment, requests):
    """All that an exact restart takes from the data."""
    stayers = sorted(set(range(experiment.clients)) - {request.client for request in requests if request.departs})
    encoding = experiment.description.encoding
    if experiment.description.from_clients:
        encoding = experiment.derive([experiment.survey_after(client, requests) for client in stayers])
    shards = [experiment.remaining(client, requests, encoding) for client in stayers]
    return [np.asarray(shard[key]).tobytes() for shard in shards for key in ("x", "y")], encoding.preprocessing()
