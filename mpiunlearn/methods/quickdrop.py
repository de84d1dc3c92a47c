"""QuickDrop on a graph ("Client-Level Unlearning in Decentralized Learning", section V).

All ascend on the leaver's synthetic set, then recover on their own, and mix throughout.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from mpiunlearn.common.settings import Settings
from mpiunlearn.learning.optimisers import SGD
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.steps import descend
from mpiunlearn.methods.base import Method, Situation
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.plan import Phase
from mpiunlearn.traces.base import Trace


class QuickDrop(Method):
    traces: tuple[str | type[Trace], ...] = ("synthetic",)
    scopes: ClassVar[tuple[str, ...]] = ("client", "class")

    class Options(Settings):
        ascent_rounds: NonNegativeInt = 2
        """Rounds of ascent on what is to be forgotten."""
        ascent_steps: PositiveInt | None = None
        """Steps in each of them; by default as many as in a training round."""
        ascent_lr: PositiveFloat = 0.02
        """The rate of the ascent."""
        loss_ceiling: PositiveFloat | None = 5.0
        """The ascent leaves a sample alone once its loss has reached this; `null` sets no ceiling."""
        recovery_rounds: NonNegativeInt = 3
        """Rounds of descent on what stays."""
        recovery_steps: PositiveInt | None = None
        """Steps in each of them; by default as many as in a training round."""
        recovery_lr: PositiveFloat = 0.02
        """The rate of the descent."""

    def phases(self, situation: Situation) -> list[Phase]:
        return [
            Phase("ascent", self.options.ascent_rounds, self.ascend),
            Phase("recovery", self.options.recovery_rounds, self.recover),
        ]

    def ascend(self, turn: Turn) -> None:
        options, network = self.options, turn.network
        optimiser = SGD(network.parameters, -options.ascent_lr)
        batches = self.forget_set(turn).forever(turn.client.task.train.batch_size, turn.rng)
        for batch in islice(batches, options.ascent_steps or _steps_of_a_round(turn)):
            optimiser.step(network.gradient(batch.x, batch.y, self._bounded_loss)[1])

    def _bounded_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy has no maximum, so unchecked ascent wrecks the model.

        The ceiling holds for each sample: a few would lift a batch's mean to it before the rest had moved.
        """
        return F.cross_entropy(logits, labels, reduction="none").clamp(max=self.options.loss_ceiling or math.inf).mean()

    def recover(self, turn: Turn) -> None:
        steps = self.options.recovery_steps or _steps_of_a_round(turn)
        batches = islice(self.recovery_batches(turn), steps)
        descend(turn.network, batches, self.options.recovery_lr, loss=turn.client.task.loss(turn.data))

    def forget_set(self, turn: Turn) -> Samples:
        return turn.samples(turn.leaver_traces("synthetic"))

    def recovery_batches(self, turn: Turn) -> Iterator[Samples]:
        """Own synthetic samples, with as many fresh real ones at each step."""
        own = turn.samples([turn.trace("synthetic")])
        for batch in own.forever(max(1, turn.client.task.train.batch_size // 2), turn.rng):
            yield Samples.join([batch, turn.data.draw(len(batch), turn.rng)])


def _steps_of_a_round(turn: Turn) -> int:
    return turn.client.task.train.steps_for(len(turn.data))
