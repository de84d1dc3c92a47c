"""FedOSD ("Federated Unlearning with Gradient Descent and Conflict Mitigation", arXiv 2412.20200).

The leaver descends on a bounded unlearning loss, at right angles to the gradients of its neighbours, and all adopt
each step. The stayers then train on, but not along the line that leads back to the old model.
"""

from itertools import islice

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from mpiunlearn.common.arrays import Arrays
from mpiunlearn.common.settings import Settings
from mpiunlearn.learning.network import Loss
from mpiunlearn.learning.samples import Samples
from mpiunlearn.methods.base import Method, Situation
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.plan import Phase

# A remainder this much shorter than the vector is rounding error, and has no direction to rescale.
NOTHING_LEFT = 1e-6


class FedOSD(Method):
    class Options(Settings):
        rounds: PositiveInt = 10
        """The rounds of unlearning, in each of which the leaver takes one step."""
        lr: PositiveFloat = 0.0004
        """The rate of that step, which follows the sum of the gradients of a round's batches."""
        recovery_rounds: NonNegativeInt = 5
        """The rounds of training that may not lead back to the old model."""

    def phases(self, situation: Situation) -> list[Phase]:
        rounds = self.options.rounds
        return [
            Phase("anchoring", 1, self.anchor, actors="everyone", combine="none"),
            Phase("descent", rounds, self.descend, "leaver", "adopt", gather="gradients", offer=self.own_gradient),
            Phase("recovery", self.options.recovery_rounds, self.recover),
        ]

    def anchor(self, turn: Turn) -> None:
        turn.memory["before"] = turn.network.parameters.cpu().numpy().copy()

    def own_gradient(self, turn: Turn) -> Arrays:
        return {"gradient": _gradient_of_a_round(turn, turn.data, F.cross_entropy).cpu().numpy()}

    def descend(self, turn: Turn) -> None:
        gradient = _gradient_of_a_round(turn, turn.forget_data(), _unlearning_loss)
        others = [offer["gradient"] for offer in turn.pool if offer]
        rows = torch.tensor(np.array(others), device=gradient.device).reshape(len(others), len(gradient))
        turn.network.parameters.sub_(_turned_away(gradient, rows), alpha=self.options.lr)

    def recover(self, turn: Turn) -> None:
        parameters = turn.network.parameters
        start = parameters.clone()
        travelled = start - torch.tensor(turn.memory["before"], device=start.device)
        turn.train()
        parameters.copy_(start + _turned_away(parameters - start, travelled[None]))


def _unlearning_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """-log(1 - p/2), with p the probability of the label. Unlike a negated cross-entropy, it has a minimum."""
    return -torch.log1p(-logits.softmax(1).gather(1, labels[:, None]) / 2).mean()


def _gradient_of_a_round(turn: Turn, samples: Samples, loss: Loss) -> Tensor:
    train, total = turn.client.task.train, torch.zeros_like(turn.network.parameters)
    for batch in islice(samples.epoch(train.batch_size, turn.rng), train.local_steps):
        total += turn.network.gradient(batch.x, batch.y, loss, training=False)[1]
    return total


def _turned_away(vector: Tensor, rows: Tensor) -> Tensor:
    """The part of `vector` at right angles to every row, at the length of the whole."""
    whole, rows = vector.double(), rows.double()
    rest = whole - rows.T @ (torch.linalg.pinv(rows @ rows.T, hermitian=True) @ (rows @ whole))
    stretch = torch.where(rest.norm() > NOTHING_LEFT * whole.norm(), whole.norm() / rest.norm(), 0)
    return (rest * stretch).float()
