"""How useful synthetic sets and sketches are, and how near they come to real samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mpiunlearn.audit.fid import FeatureNetwork, fid
from mpiunlearn.audit.subject import MOST_STAYERS, AuditedRun
from mpiunlearn.common.arrays import digest_of, under
from mpiunlearn.common.console import say
from mpiunlearn.common.seeds import generator
from mpiunlearn.data.files.images import joined
from mpiunlearn.learning.device import CPU, choose_device
from mpiunlearn.learning.executors.plain import Executor
from mpiunlearn.learning.samples import LazySamples, Samples
from mpiunlearn.methods.rebuild import Rebuild, fit
from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.plan import Request
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder, read_json, write_json

FITTING = Rebuild.Options(steps=200)
MOST_FID_IMAGES = 1000
MOST_FILES = 256


@dataclass(frozen=True)
class Quality:
    """`synthetic` and `nearest` pair images with the real ones closest to them, with white at 1."""

    figures: dict[str, Any]
    synthetic: np.ndarray | None
    nearest: np.ndarray | None
    labels: np.ndarray


def assess(folder: RunFolder, name: str, features: FeatureNetwork | None) -> Quality | None:
    """Of the trace `name`, as the clients of the last checkpoint hold it. Nothing that was forgotten is shown."""
    subject, tick = AuditedRun(folder), checkpoints.latest_whole(folder)
    if tick is None:
        return None
    holders = checkpoints.clients_at(folder, tick)[:MOST_STAYERS]
    stored = {client: under(f"traces/{name}", checkpoints.read(folder, tick, client).arrays) for client in holders}
    owners = [client for client, trace in stored.items() if len(trace.get("y", ())) and trace["x"].dtype.kind == "f"]
    if not owners or not (owners := subject.reach.among(owners)):
        return None
    experiment, encoding = subject.experiment, subject.encoding(tick)
    reader, size = experiment.client(owners[0], encoding=encoding), experiment.config.evaluation.audit_samples
    forgets = [Request(*row.key) for row in subject.status.requests if row.cause == EventType.FORGET]
    parts = [
        experiment.test_set(c, size, forgets, encoding) for c in (owners[:1] if experiment.has_public_test else owners)
    ]
    test = _in_memory(reader.samples({key: joined([part[key] for part in parts]) for key in ("x", "y")}))
    made, subsets, nearest, distances, held_out = [], [], [], [], []
    for client in owners:
        rows = experiment.planted(experiment.remaining(client, forgets, encoding), [client], encoding)
        own, real = Samples.from_arrays(stored[client], CPU), _in_memory(reader.samples(rows))
        rng = generator(0, client, "audit synthetic")
        if not len(real):
            continue
        closest = torch.cdist(own.x.flatten(1), real.x.flatten(1)).min(1)
        made.append(own)
        nearest.append(real.x[closest.indices])
        distances.append(closest.values)
        for label, part in own.by_class():
            subsets.append(real[real.labels == label].draw(len(part), rng))
            unseen = test[test.labels == label].draw(len(part), rng)
            held_out.append(torch.cdist(unseen.x.flatten(1), real.x.flatten(1)).min(1).values)
    if not made or not len(test):
        return None
    pool, subset, images = Samples.join(made), Samples.join(subsets), reader.task.input_kind == "images"
    cache = folder.path / f"audit-{name}.json"
    basis = digest_of(pool.arrays())
    figures = (
        known if cache.exists() and (known := read_json(cache))["basis"] == basis else folder.stamp(basis=basis, fid={})
    )
    if "accuracy" not in figures:
        device = choose_device("cpu" if experiment.config.device == "cpu" else "auto", 0)
        for key, samples in (("accuracy", pool), ("real_accuracy", subset)):
            fitted = experiment.client(0, Executor(device), encoding=encoding)
            fit(fitted, Samples(samples.x.to(device), samples.labels), FITTING)
            figures[key] = float((fitted.network.logits(test.x.to(device)).argmax(1).cpu() == test.y).float().mean())
        figures |= {
            "size": len(pool),
            "distance": float(torch.cat(distances).median()),
            "held_out_distance": float(torch.cat(held_out).median()),
        }
    if features and images and len(pool) > 1 and str(features) not in figures["fid"]:
        say(f"Measuring the {name} sets' FID with {features}; on a CPU this takes minutes.")
        sets = (encoding.scaling.undo(s.draw(MOST_FID_IMAGES, rng).x.numpy()) for s in (test, pool, subset))
        figures["fid"][str(features)] = fid(features.build(), *sets)
    write_json(cache, figures)
    if not images:
        return Quality(figures, None, None, pool.labels)
    return Quality(
        figures, encoding.scaling.undo(pool.x.numpy()), encoding.scaling.undo(torch.cat(nearest).numpy()), pool.labels
    )


def _in_memory(samples: Samples) -> Samples:
    """Of images that stay in their files, some."""
    if isinstance(samples, LazySamples):
        samples = samples.draw(MOST_FILES, generator(0, 0, "audit files"))
    return Samples(samples.x, samples.labels)
