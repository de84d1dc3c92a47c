"""The traces that one client keeps."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from mpiunlearn.client.meter import Meter
from mpiunlearn.common.arrays import Arrays, nest, under
from mpiunlearn.common.errors import RunError, suggestion
from mpiunlearn.experiment import tracing
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.trainer import Trainer
from mpiunlearn.learning.training import LocalStep
from mpiunlearn.traces.base import Trace
from mpiunlearn.traces.registry import BUILT_IN

WITHHELD = "(withheld)"


class Traces:
    def __init__(self, experiment: Experiment, trainer: Trainer, meter: Meter) -> None:
        self._settings, self._trainer, self._meter = experiment.config.traces, trainer, meter
        self._experiment, self.private = experiment, experiment.config.privacy is not None
        self.seconds: dict[str, float] = {}
        """How long it last took to make each."""
        self._kinds, self._recorded = BUILT_IN | tracing.known(experiment), tracing.recorded(experiment)
        self._held = {name: self._new(name) for name in self._recorded}
        self.withheld: set[str] = set()
        """Under privacy, the traces for which the client had no release left. It adds nothing to their sums."""

    def _new(self, name: str) -> Trace:
        if name not in self._kinds:
            raise RunError(f"a method asked for the unknown trace {name!r}; {suggestion(name, self._kinds)}")
        return self._kinds[name](self._trainer, self._settings.options_of(self._kinds[name]))

    def missing(self) -> list[str]:
        """Those that can be made ahead of any training, and have not been."""
        return [name for name, t in self._held.items() if t.history_free and not t.tensors and not self.private]

    def get(self, name: str) -> Arrays:
        return {} if name in self.withheld else self._prepared(name).shared()

    def _prepared(self, name: str) -> Trace:
        trace = self._held[name] = self._held.get(name) or self._new(name)
        if not trace.tensors and self.private:
            raise RunError(f"under privacy, client {self._trainer.id}'s {name} exists only as a stored release")
        return trace if trace.tensors else self._prepare(trace)

    def _prepare(self, trace: Trace) -> Trace:
        start = self._meter.clock()
        with self._meter("distil"), self._as_at_the_start() if trace.history_free else nullcontext():
            trace.prepare()
        self.seconds[trace.name] = self._meter.clock() - start
        return trace

    # Under privacy a client holds a trace only with its noise, so nothing else can be sent or stored.

    def holds(self, name: str) -> bool:
        return bool(self._held[name].tensors) or name in self.withheld

    def identity(self, name: str, forgotten: list[int]) -> str:
        """The same for two releases of the same rows, in whichever branch and round they were asked for."""
        events = {
            self._experiment.event_of(n).model_dump_json(include={"classes", "samples", "ids"}) for n in forgotten
        }
        return hashlib.sha256(repr([name, self._held[name].options, sorted(events)]).encode()).hexdigest()[:32]

    def draw(self, name: str, multiplier: float) -> Arrays:
        return self._prepare(self._new(name)).noisy(multiplier)

    def take(self, name: str, release: Arrays) -> None:
        self._held[name].load(release)

    @contextmanager
    def _as_at_the_start(self) -> Iterator[None]:
        """Whenever a history-free trace is made, all that it can see is the initial model."""
        trainer = self._trainer
        state, shares = trainer.state(), (trainer.share, trainer.own_weight)
        trainer.restart()
        trainer.share = trainer.own_weight = 1.0
        yield
        trainer.load(state)
        trainer.share, trainer.own_weight = shares

    def for_others(self, classes: list[int]) -> Arrays:
        """What the others need to unlearn this client, or these classes of it."""
        cached = (name for name, kind in self._recorded.items() if kind.cached)
        return {key: a for name in cached for key, a in nest(name, self._prepared(name).for_others(classes)).items()}

    def _watching(self) -> list[Trace]:
        return [trace for trace in self._held.values() if not trace.history_free]

    @property
    def watch_steps(self) -> bool:
        return any(type(trace).on_step is not Trace.on_step for trace in self._watching())

    @property
    def watch_rounds(self) -> bool:
        return any(type(trace).on_round is not Trace.on_round for trace in self._watching())

    def on_step(self, round: int, step: LocalStep) -> None:
        with self._meter("distil"):
            for trace in self._watching():
                trace.on_step(round, step)

    def on_round(self, round: int, start: Tensor, local: Tensor) -> None:
        for trace in self._watching():
            trace.on_round(round, start, local)

    def on_forget(self, classes: list[int]) -> None:
        if self.private:
            return self.drop_all()
        for trace in self._held.values():
            trace.on_forget(classes)

    def on_rescale(self, trainer: Trainer) -> None:
        """The inputs are encoded otherwise, and `trainer` may have another shape of model."""
        earlier, self._trainer = self._held, trainer
        self._held = {name: self._new(name) for name in earlier}
        for name, trace in self._held.items():
            trace.tensors = earlier[name].tensors
            trace.on_rescale()

    def drop(self, name: str) -> None:
        """A trace that is made only when it is needed."""
        self._held.pop(name, None)

    def drop_all(self) -> None:
        self.withheld = set()
        self._held = {name: self._new(name) for name in self._recorded}

    def drop_history(self) -> None:
        self._held |= {trace.name: self._new(trace.name) for trace in self._watching()}

    def state(self) -> tuple[Arrays, dict[str, dict[str, Any]]]:
        """The arrays, and the options under which each trace made them."""
        arrays = {key: array for name, trace in self._held.items() for key, array in nest(name, trace.state()).items()}
        arrays |= {f"{WITHHELD}/{name}": np.ones(1, bool) for name in self.withheld}
        return arrays, {name: trace.options.model_dump(mode="json") for name, trace in self._held.items()}

    def load(self, arrays: Arrays, options: Mapping[str, dict[str, Any]]) -> None:
        self.withheld = set(under(WITHHELD, arrays))
        for name, kind in self._kinds.items():
            state, trace = under(name, arrays), self._held.get(name) or self._new(name)
            if not kind.history_free:
                trace.load(state)
            # A branch with other options makes its own.
            elif state and name in options and kind.Options.model_validate(options[name]) == trace.options:
                self._held[name] = trace
                trace.load(state)
