"""The samples that an audit shows a model, and the model's answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpiunlearn.audit.reach import Reach
from mpiunlearn.audit.scores import Predictions, Truth
from mpiunlearn.common.arrays import Arrays
from mpiunlearn.common.seeds import EVERYONE, generator
from mpiunlearn.data.files.images import joined
from mpiunlearn.data.preprocessing.encoding import Encoding
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.state import ClientState
from mpiunlearn.protocol.plan import ALL_CLIENTS, Request

NO_OUTPUT = -1e4
"""The log-probability of a class for which a model has no output."""


@dataclass(frozen=True)
class Scope:
    """`requests` were served together. `gone` holds every request in force; what they spare is retained."""

    requests: tuple[Request, ...]
    gone: tuple[Request, ...]
    stayers: tuple[int, ...]


class Probe:
    """The same rows under any encoding. Labels and answers go by the classes that the run began with.

    Without a public test set, each stayer is tested on its own held-out rows, and the non-members of an attack are
    the held-out rows of those who owned the forgotten ones.
    """

    def __init__(self, experiment: Experiment, reach: Reach, scope: Scope, encoding: Encoding) -> None:
        gone, stayers = scope.gone, scope.stayers
        self._outputs = experiment.description.outputs_for(encoding.classes)
        self._canaries = experiment.canaries(encoding)
        encoding = replace(encoding, classes=experiment.description.classes)
        self._experiment, self._encoding = experiment, encoding
        sizes, readable = experiment.config.evaluation, reach.among(stayers)
        retained = [self._rows(client, gone, covered=False) for client in readable]
        self._sets = {"retain": self._subset(retained, sizes.samples)}
        if experiment.has_public_test:
            self._add_held_out("test", experiment.test_set(stayers[0], sizes.audit_samples, gone, encoding))
        else:
            self._add_held_out("test", self._held_out(readable, gone))
        self._forgotten: dict[Request, Arrays] = {}
        for request in scope.requests:
            owners = reach.among(self.owners(request))
            forgotten = [self._rows(owner, [request], covered=True) for owner in owners]
            self._forgotten[request] = self._subset(forgotten, sizes.samples)
            if not experiment.has_public_test:
                had_some = [owner for owner, rows in zip(owners, forgotten, strict=True) if len(rows["y"])]
                self._add_held_out(f"unseen {request.name}", self._held_out(had_some, []))
        # One pass serves all of the requests, which may be hundreds of small ones.
        parts = list(self._forgotten.values())
        self._sets["forget"] = {key: joined([part[key] for part in parts]) for key in ("x", "y")}
        ends = np.cumsum([0, *(len(part["y"]) for part in parts)])
        self._places = dict(zip(scope.requests, map(slice, ends, ends[1:]), strict=True))
        if self._canaries:
            self._sets["canaries"] = {"x": self._canaries.x, "y": self._outputs[self._canaries.y]}
        self._samples: dict[str, Samples] = {}
        self._known: dict[str, Predictions] = {}

    def owners(self, request: Request) -> Sequence[int]:
        return range(self._experiment.clients) if request.client == ALL_CLIENTS else [request.client]

    def predict(self, client: ClientState) -> Predictions:
        """The model's log-probabilities for each set. They are cached, since clients often hold the same model."""
        key = client.predictions_digest()
        if key not in self._known:
            self._known[key] = {name: self._log_probabilities(client, name) for name in self._sets}
        return self._known[key]

    def truth(self, request: Request, client: int | None = None) -> Truth:
        """What `view` is scored against."""
        experiment, sets = self._experiment, self._sets
        forget, canaries, classes = self._forgotten[request], self._canaries, experiment.description.classes
        size = max(1, len(forget["y"]))
        truth = Truth(
            {"test": sets["test"]["y"][self._tested_on(client)], "retain": sets["retain"]["y"], "forget": forget["y"]},
            sets[self._unseen(request)]["y"],
            np.bincount(forget["true"], minlength=len(classes)) / size,
            experiment.federation.target() if experiment.federation.backdoor else None,
            float(forget["marked"].sum() / size),
        )
        if canaries and request.departs and request.client == canaries.client:
            return replace(truth, canaries=sets["canaries"]["y"])
        return truth

    def view(self, predictions: Predictions, request: Request, client: int | None = None) -> Predictions:
        """The answers that bear on one request, from a client's model or, without one, the average model."""
        rows, unseen = self._tested_on(client), self._unseen(request)
        view = {**predictions, "forget": predictions["forget"][self._places[request]]}
        for marking in ("", " triggered") if self._experiment.federation.backdoor else ("",):
            view[f"unseen{marking}"] = predictions[f"{unseen}{marking}"]
            view[f"test{marking}"] = predictions[f"test{marking}"][rows]
        return view

    def _unseen(self, request: Request) -> str:
        return "test" if self._experiment.has_public_test else f"unseen {request.name}"

    def _tested_on(self, client: int | None) -> Any:
        return slice(None) if client is None or self._experiment.has_public_test else self._sets["test"]["of"] == client

    def _rows(self, client: int, requests: Sequence[Request], covered: bool) -> Arrays:
        federation = self._experiment.federation
        keep = self._experiment.mask(requests, client, federation.labels(client)) == covered
        # A purge may have left no trace of a class.
        keep &= federation.own(client).train.y < len(self._encoding.classes)
        facts = {"true": federation.own(client).train.y[keep], "marked": federation.marked(client)[keep]}
        return federation.shard(client, self._encoding, keep) | facts

    def _held_out(self, clients: Sequence[int], requests: Sequence[Request]) -> Arrays:
        experiment = self._experiment
        size, forgets = experiment.config.evaluation.audit_samples, [each for each in requests if not each.departs]
        share = size and -(-size // max(1, len(clients)))
        parts = [experiment.test_set(client, share, forgets, self._encoding) for client in clients]
        owners = np.repeat(np.array(clients, int), [len(part["y"]) for part in parts])
        parts.append(experiment.federation.nothing(self._encoding))
        return {key: joined([part[key] for part in parts]) for key in ("x", "y")} | {"of": owners}

    def _add_held_out(self, name: str, rows: Arrays) -> None:
        federation, self._sets[name] = self._experiment.federation, rows
        if federation.backdoor:
            self._sets[f"{name} triggered"] = rows | {"x": federation.triggered(rows["x"], self._encoding)}

    def _subset(self, parts: list[Arrays], limit: int | None) -> Arrays:
        nothing = self._experiment.federation.nothing(self._encoding)
        parts = [*parts, nothing | {"true": nothing["y"], "marked": nothing["y"]}]
        whole = {key: joined([part[key] for part in parts]) for key in ("x", "y", "true", "marked")}
        chosen = generator(0, EVERYONE, "audit subset").permutation(len(whole["y"]))[:limit]
        return {key: array[chosen] for key, array in whole.items()}

    def _log_probabilities(self, client: ClientState, name: str) -> np.ndarray:
        if not len(self._sets[name]["y"]):
            return np.zeros((0, len(self._encoding.classes)))
        if name not in self._samples:
            public = name.startswith("test") and bool(self._experiment.description.test_digest)
            self._samples[name] = client.samples(self._sets[name], public)
        logits = client.outputs(self._samples[name])
        answers = logits.double().nan_to_num(0, 1e30, -1e30).log_softmax(1).cpu().numpy()
        by_class, known = np.full((len(answers), len(self._encoding.classes)), NO_OUTPUT), self._outputs >= 0
        by_class[:, self._outputs[known]] = answers[:, known]
        return by_class
