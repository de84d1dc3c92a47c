"""An adaptation of "Federated Unlearning: Guarantee the Right of Clients to Forget".

The leaver minimises -CE + (strength / 2) * sum F (w - w*)^2, with F the Fisher diagonal.
"""

from itertools import islice

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from mpiunlearn.common.settings import Settings
from mpiunlearn.learning.optimisers import SGD
from mpiunlearn.learning.steps import clipped
from mpiunlearn.methods.base import ALL_SCOPES, Method, Situation
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.plan import Phase


class EWC(Method):
    scopes = ALL_SCOPES

    class Options(Settings):
        # A converged model's gradient is tiny, so the ascent takes long to start. The ceiling ends it.
        steps: PositiveInt = 300
        """The leaver's steps of ascent."""
        lr: PositiveFloat = 0.02
        """The rate of those steps."""
        strength: NonNegativeFloat = 10.0
        """How strongly the weights that matter are held in place."""
        clip: PositiveFloat = 5.0
        """The largest norm of a step before the rate."""
        loss_ceiling: PositiveFloat | None = 5.0
        """A batch whose loss has reached this causes no step; `null` sets no ceiling."""
        fisher_samples: PositiveInt = 128
        """How many of the owner's samples estimate the Fisher diagonal."""

    def phases(self, situation: Situation) -> list[Phase]:
        return [Phase("ascent", 1, self.ascend, actors="leaver", combine="adopt" if situation.owners == 1 else "mix")]

    def ascend(self, turn: Turn) -> None:
        options, network = self.options, turn.network
        anchor, fisher = network.parameters.clone(), self.fisher_diagonal(turn)
        optimiser = SGD(network.parameters, options.lr)
        for batch in islice(turn.forget_data().forever(turn.client.task.train.batch_size, turn.rng), options.steps):
            loss, gradient = network.gradient(batch.x, batch.y)
            step = clipped(options.strength * fisher * (network.parameters - anchor) - gradient, options.clip)
            optimiser.step(step * (loss < options.loss_ceiling) if options.loss_ceiling else step)

    def fisher_diagonal(self, turn: Turn) -> Tensor:
        """The mean squared gradient over single samples of the owner's data."""
        samples = turn.data.draw(self.options.fisher_samples, turn.rng)
        total = torch.zeros_like(turn.network.parameters)
        for sample in samples.epoch(1, turn.rng):
            total += turn.network.gradient(sample.x, sample.y, training=False)[1].square() / len(samples)
        return total
