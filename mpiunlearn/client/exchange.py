"""A client's weights on their way out, and its neighbours' on their way in."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from torch import Tensor

from mpiunlearn.client.learning import Learning
from mpiunlearn.common.arrays import pack
from mpiunlearn.common.errors import RunError
from mpiunlearn.data.encoding import Encoding
from mpiunlearn.learning import mixing
from mpiunlearn.learning.learner import Learner
from mpiunlearn.protocol.messages import Buffer, Frame
from mpiunlearn.protocol.timeline import Step

Result = TypeVar("Result")


class Exchange:
    """It keeps no state: all that a checkpoint stores is in `Learning`."""

    def __init__(self, learning: Learning) -> None:
        self._learning, self._fedavg = learning, learning.experiment.config.mixing == "fedavg"

    def metered(self, work: Callable[..., Result], *arguments: Any) -> Result:
        with self._learning.meter("exchange"):
            return work(*arguments)

    def frame(self, step: Step, tick: int, greets_joiner: bool, caches: bool, averaged: int | None) -> Frame:
        """A hub has mixed already, and its model stands for `averaged` samples."""
        learning, fedavg = self._learning, step.mixes and self._fedavg
        with learning.meter("exchange"):
            counts = step.mixes and not (fedavg and learning.sits_out and averaged is None)
            weights = self.outgoing(step) if learning.has_weights and (counts or greets_joiner) else b""
            traces = learning.traces.for_others([]) if caches else {}
            samples = (averaged or self._own_samples()) if fedavg else 0
            greeting = self._encoding() if greets_joiner else b""
            return Frame(tick, learning.generation, 0, samples, weights, pack(traces) if traces else b"", greeting)

    def outgoing(self, step: Step) -> Buffer:
        """The bytes to share. A model that is not finite is never sent."""
        learning = self._learning
        shared, weights = learning.learner.shared(), learning.trainer.network.weights
        if not math.isfinite(weights.dot(weights) + (0 if shared is weights else shared.norm())):
            raise RunError(
                f"client {learning.id}'s model is no longer finite, in phase {step.label} after round {step.round};"
                " it was not sent. The rate of that phase is probably too high"
            )
        return memoryview(bytearray(learning.household.on_host(shared).numpy().data))

    def _encoding(self) -> bytes:
        return msgspec.json.encode(self._learning.holding.encoding)

    def model(self, step: Step) -> bytes:
        """The weights, and the encoding that they go with, for others to adopt."""
        return msgspec.msgpack.encode((self.outgoing(step), self._encoding()))

    def adopt_model(self, sender: int, model: Buffer) -> None:
        self.adopt(sender, *msgspec.msgpack.decode(model, type=tuple[memoryview, bytes]))

    def adopt(self, sender: int, weights: Buffer, encoding: Buffer = b"") -> None:
        if encoding:
            self._learning.take_up(Encoding(**msgspec.json.decode(encoding)))
        self._learning.learner.adopt(sender, self._incoming(weights))
        self._learning.has_weights = True

    def absorb(self, step: Step, frames: Mapping[int, Frame], degree: int, hub: int | None = None) -> int | None:
        """A `hub`'s frame holds the average already. Returns how many samples it has averaged over, under FedAvg."""
        learning = self._learning
        with learning.meter("exchange"):
            frames = {client: frame for client, frame in frames.items() if len(frame.weights)}
            if learning.has_weights and step.mixes:
                # A crash may have cut short the news of another encoding, and so of another shape of model.
                ours = learning.generation, learning.learner.shared().nbytes
                current = {c: f for c, f in frames.items() if (f.generation, memoryview(f.weights).nbytes) == ours}
                return self._mix(step, current, degree, hub)
            if not learning.has_weights and frames:
                donor, frame = next(iter(frames.items()))
                self.adopt(donor, frame.weights, frame.greeting)
                learning.generation = frame.generation
            return None

    def _mix(self, step: Step, frames: Mapping[int, Frame], degree: int, hub: int | None) -> int | None:
        learning, me, averaged = self._learning, self._learning.id, None
        if hub is not None and hub in frames:
            self.adopt(hub, frames[hub].weights)
            own = self._own_samples() / frames[hub].samples if frames[hub].samples else 1 / len(step.members)
        else:
            if self._fedavg:
                samples = {c: frame.samples for c, frame in frames.items()} | {me: self._own_samples()}
                row, averaged = mixing.fedavg(samples), sum(samples.values())
            else:
                row = mixing.metropolis(me, {c: frame.degree for c, frame in frames.items()} | {me: degree})
            learning.learner.absorb(row, {c: self._incoming(frame.weights) for c, frame in frames.items()})
            own = row[me]
        learning.end_round(own, own if self._fedavg else 1 / len(step.members))
        return averaged

    def _own_samples(self) -> int:
        return 0 if self._learning.sits_out else len(self._learning.trainer.data)

    def _incoming(self, weights: Buffer) -> Tensor:
        # Other clients of the host read the same tensor, and only the plain learner is known to leave it alone.
        learning = self._learning
        tensor = learning.household.on_device(weights, learning.trainer.device)
        return tensor if type(learning.learner) is Learner else tensor.clone()
