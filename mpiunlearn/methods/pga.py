"""Projected gradient ascent ("An Empirical Study of Federated Unlearning", section 3.3).

The leaver takes its own part out of the shared model, ascends on its data within a ball about
that reference, and all adopt the result.
"""

from itertools import islice

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from mpiunlearn.common.settings import Momentum, Settings
from mpiunlearn.learning.optimisers import SGD
from mpiunlearn.learning.steps import clipped
from mpiunlearn.methods.base import Method, Situation
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.plan import Phase

RANDOM_MODELS = 10


class PGA(Method):
    traces = ("local_model",)

    class Options(Settings):
        rounds: PositiveInt = 5
        """Rounds of ascent."""
        lr: PositiveFloat = 0.01
        """The rate of the ascent."""
        momentum: Momentum = 0.9
        """Its momentum."""
        clip: PositiveFloat = 5.0
        """The largest norm of a batch's gradient."""
        threshold: PositiveFloat = 2.2
        """The squared distance from the leaver's model at which the ascent stops; it depends on the model's size."""
        radius: PositiveFloat | None = None
        """The radius of the ball about the reference model; by default it is taken from ten random models."""

    def phases(self, situation: Situation) -> list[Phase]:
        return [Phase("ascent", self.options.rounds, self.ascend, actors="leaver", combine="adopt")]

    def ascend(self, turn: Turn) -> None:
        if turn.round == 0:
            self.start_from_reference(turn)
        options, network, train = self.options, turn.network, turn.client.task.train
        local, reference = (torch.tensor(turn.memory[name], device=network.device) for name in ("local", "reference"))
        optimiser = SGD(network.parameters, -options.lr, options.momentum)
        for batch in islice(turn.forget_data().epoch(train.batch_size, turn.rng), train.local_steps):
            if "far enough" in turn.memory:
                return
            optimiser.step(clipped(network.gradient(batch.x, batch.y)[1], options.clip))
            offset = network.parameters - reference
            network.parameters.copy_(reference + clipped(offset, float(turn.memory["radius"])))
            if _squared_distance(network.parameters, local) > options.threshold:
                turn.memory["far enough"] = np.array(True)

    def start_from_reference(self, turn: Turn) -> None:
        parameters, own = turn.network.parameters, turn.client.own_weight
        turn.memory["local"] = turn.trace("local_model").get("parameters", parameters.cpu().numpy().copy())
        if own < 1:
            local = torch.tensor(turn.memory["local"], device=parameters.device)
            parameters.copy_((parameters - own * local) / (1 - own))
        turn.memory["reference"] = parameters.cpu().numpy().copy()
        turn.memory["radius"] = np.array(self.options.radius or _radius(turn))


def _radius(turn: Turn) -> float:
    """Its square is a third of the mean squared distance to random models."""
    client = turn.client
    untrained = client.task.model.model_copy(update={"weights": None})
    randoms = (client.task.new_network(1 + draw, untrained).parameters for draw in range(RANDOM_MODELS))
    return (sum(_squared_distance(turn.network.parameters, other) for other in randoms) / RANDOM_MODELS / 3) ** 0.5


def _squared_distance(a: Tensor, b: Tensor) -> float:
    return float((a - b).square().sum())
