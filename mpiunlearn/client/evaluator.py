"""The measurements taken during a run. Nothing here feeds back into training."""

import contextlib

import numpy as np
from torch.nn import functional as F

from mpiunlearn.client.learning import Learning
from mpiunlearn.common.arrays import Arrays, trace_digest
from mpiunlearn.common.errors import InputError
from mpiunlearn.common.seeds import EVERYONE, generator
from mpiunlearn.data.canary import canary_score
from mpiunlearn.data.encoding import Encoding
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.learner import Learner
from mpiunlearn.learning.measures import by_class
from mpiunlearn.learning.samples import Samples

Sets = dict[str, Samples]


class Evaluator:
    """Shared by the clients of a host. Without a public test set, each is measured on its own held-out rows."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._last: tuple[str, dict[str, float]] = "", {}
        self._encoding: Encoding | None = None
        self._common: Sets | None = None
        # Only simulated clients can be shown what others are to forget.
        self._sees_forgotten = not experiment.config.data.sites

    def drop_forgotten(self) -> None:
        self._sees_forgotten, self._last = False, ("", {})
        (self._common or {}).pop("forget_accuracy", None)

    def sets(self, learning: Learning) -> Sets:
        """By the metric that each gives. They are read at the first call, so that the raw data can be released."""
        if self._common is None or learning.holding.encoding != self._encoding:
            self._encoding = learning.holding.encoding
            public = self._experiment.has_public_test
            self._common = (self._tests(learning) if public else {}) | self._forgotten(learning)
            if canaries := self._experiment.canaries(self._encoding):
                self._common["canary_score"] = learning.trainer.samples({"x": canaries.x, "y": canaries.y})
        if learning.held_out is None:
            learning.held_out = {} if self._experiment.has_public_test else self._tests(learning)
        return learning.held_out | self._common

    def _tests(self, learning: Learning) -> Sets:
        federation, test = self._experiment.federation, learning.holding.held_out()
        sets: dict[str, Arrays] = {"test_accuracy": test}
        if federation.backdoor:
            target = federation.target(self._encoding)
            others = federation.triggered(test["x"][test["y"] != target], self._encoding)
            sets["backdoor_success"] = {"x": others, "y": np.full(len(others), target)}
        public = bool(self._experiment.description.test_digest)
        return {name: learning.trainer.samples(arrays, public) for name, arrays in sets.items() if len(arrays["y"])}

    def _forgotten(self, learning: Learning) -> Sets:
        experiment = self._experiment
        # The rows may have been deleted since.
        with contextlib.suppress(InputError):
            forget = experiment.forget_set(experiment.scripted_requests() * self._sees_forgotten, self._encoding)
            chosen = generator(0, EVERYONE, "forget subset").permutation(len(forget["y"]))
            if len(chosen := chosen[: experiment.config.evaluation.samples]):
                return {"forget_accuracy": learning.trainer.samples({key: a[chosen] for key, a in forget.items()})}
        return {}

    def measure(self, learning: Learning) -> dict[str, float]:
        """A model that has just been measured, as clients in one process often share, is not measured again."""
        sets, learner = self.sets(learning), learning.learner
        rest = trace_digest(learning.trainer.beside_weights()) + trace_digest(learner.state())
        model = learning.weights_digest() + rest + repr(self._encoding)
        if model != self._last[0] or not self._experiment.has_public_test:
            self._last = model, _measure(learner, sets)
        return self._last[1]


def _measure(learner: Learner, sets: Sets) -> dict[str, float]:
    values = {}
    for name, samples in sets.items():
        logits = learner.logits_of(samples)
        values[name] = int((logits.argmax(1) == samples.y).sum()) / len(samples)
        if name == "canary_score":
            values[name] = canary_score(logits.numpy(force=True), samples.labels)
        if name == "test_accuracy":
            values["test_loss"] = float(F.cross_entropy(logits, samples.y))
            values |= by_class(logits.double().log_softmax(1).numpy(force=True), samples.labels)
    return values
