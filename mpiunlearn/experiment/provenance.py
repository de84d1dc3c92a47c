"""Whose data is in what a run starts from.

An exact method starts again from the initial weights and the same shards, so it cannot take out what went into those.
"""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec

from mpiunlearn.data.files.columns import plain
from mpiunlearn.data.names import listed
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.experiment.exports import export_facts
from mpiunlearn.learning.models.hub import locate
from mpiunlearn.protocol.plan import ALL_CLIENTS, Request


class DataSource(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where some training data came from. It holds names only, and nothing that was computed from records."""

    site: str | None = None
    file: str | None = None
    dataset: str | None = None

    def __str__(self) -> str:
        return self.site or self.dataset or self.file or ""


class Provenance(msgspec.Struct, frozen=True):
    """The data that some weights were `trained_on`, and the `unknown_weights` that they began as, by name or path."""

    trained_on: tuple[DataSource, ...] = ()
    unknown_weights: tuple[str, ...] = ()

    def __add__(self, other: "Provenance") -> "Provenance":
        return Provenance(
            tuple(dict.fromkeys(self.trained_on + other.trained_on)),
            tuple(dict.fromkeys(self.unknown_weights + other.unknown_weights)),
        )


def initial_origin(experiment: Experiment) -> Provenance:
    """What the files of `model.pretrained` and `model.weights` say of themselves, or said at an earlier launch."""
    model, origin = experiment.config.model, msgspec.convert(experiment.recorded_origin, Provenance)
    if model.pretrained:
        origin += _origin_of(locate(model)[0], model.pretrained)
    if model.weights and (model.weights.exists() or not experiment.recorded_origin):
        origin += _origin_of(model.weights, str(model.weights))
    return origin


def _origin_of(path: Path, name: str) -> Provenance:
    try:
        return msgspec.convert((export_facts(path) or {}).get("origin"), Provenance)
    except msgspec.ValidationError:
        return Provenance(unknown_weights=(name,))


def origin_after_training(experiment: Experiment, clients: Iterable[int]) -> Provenance:
    """The provenance of a model that has learnt from these clients."""
    data = experiment.config.data
    sources = [_source_of(experiment, client) for client in clients]
    if data.reference and data.test:
        sources.append(DataSource(file=os.path.realpath(data.test)))
    return initial_origin(experiment) + Provenance(tuple(sources))


def _source_of(experiment: Experiment, client: int) -> DataSource:
    data = experiment.config.data
    if data.sites:
        return DataSource(site=experiment.name_of(client), file=os.path.realpath(data.site(client)[1]))
    if data.path:
        site = experiment.name_of(client) if experiment.names else None
        return DataSource(site=site, file=os.path.realpath(data.path))
    return DataSource(dataset=data.name)


def limits_of_exactness(experiment: Experiment, requests: Iterable[Request]) -> tuple[list[str], list[str]]:
    """Why the deal or the initial weights keep these requests from being exact, and what must be assumed otherwise."""
    requests = list(requests)
    origin, owners = initial_origin(experiment), {request.client for request in requests}
    clients = range(experiment.clients) if ALL_CLIENTS in owners else sorted(owners)
    shared = _shared_with(experiment, clients)
    reasons, assumptions = [], []
    limits = experiment.config.data.limits_of_the_deal
    if limits and any(experiment.event_of(request.serial).ids for request in requests if not request.departs):
        reasons += limits
    if shared:
        reasons.append(
            f"the run started from an export that was trained on {_listed(shared)}, and no restart takes that out;"
            " start a new run from weights that have never seen this data"
        )
    elif origin.trained_on:
        assumptions.append(
            f"the run started from an export that was trained on {_listed(origin.trained_on)};"
            " it is assumed that none of the forgotten data was there too"
        )
    if origin.unknown_weights:
        assumptions.append(
            f"the initial weights go back to {listed(origin.unknown_weights)}, of unknown origin;"
            " it is assumed that they were not trained on the forgotten data"
        )
    return reasons, assumptions


def check_origin(experiment: Experiment) -> list[str]:
    """A warning, if the initial weights have learnt from data of this run."""
    shared = _shared_with(experiment, range(experiment.clients))
    if not shared:
        return []
    key = "model.weights" if experiment.config.model.weights else "model.pretrained"
    return [f"{key}: this export was trained on {_listed(shared)}, so no request to forget that data can be exact"]


def _shared_with(experiment: Experiment, clients: Iterable[int]) -> list[DataSource]:
    """The sources in the initial weights that may be these clients' data. A doubt counts as a match."""
    theirs = initial_origin(experiment).trained_on
    if not theirs:
        return []
    ours = [_source_of(experiment, client) for client in range(experiment.clients)]
    vague = _vague_names(ours) | _vague_names(theirs)
    marks = {mark for client in clients for mark in _marks(ours[client], vague)}
    return [source for source in theirs if marks & _marks(source, vague)]


def _marks(source: DataSource, vague: set[str]) -> set[str]:
    """The names by which another run might know the same data, after a move, a renaming or a change of format."""
    marks = {plain(source.site or ""), source.file or ""}
    if source.dataset:
        marks.add(source.dataset.removesuffix("-5k"))  # mnist-5k is a part of mnist
    if source.file and _stem(source.file) not in vague:
        marks.add(_stem(source.file))
    return marks - {""}


def _vague_names(sources: Iterable[DataSource]) -> set[str]:
    """The names that several files have, as in north/data.csv and south/data.csv, and that so identify none."""
    files = {source.file for source in sources if source.file}
    return {name for name, count in Counter(map(_stem, files)).items() if count > 1}


def _stem(file: str) -> str:
    return plain(Path(file).stem)


def _listed(sources: Iterable[DataSource]) -> str:
    return listed(dict.fromkeys(map(str, sources)))
