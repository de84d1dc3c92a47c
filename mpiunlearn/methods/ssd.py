"""Selective Synaptic Dampening ("Fast Machine Unlearning Without Retraining Through Selective Synaptic Dampening",
arXiv 2308.07707).

Weights that matter far more to the forgotten samples than to all samples are shrunk. How much a weight matters is
its Fisher diagonal, which the clients sum along the graph. Nothing is trained.
"""

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from mpiunlearn.common.arrays import Arrays
from mpiunlearn.common.settings import Settings
from mpiunlearn.learning.samples import Samples
from mpiunlearn.methods.base import ALL_SCOPES, Method, Situation
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.plan import Phase


class SSD(Method):
    scopes = ALL_SCOPES

    class Options(Settings):
        selection: PositiveFloat = 10.0
        """The paper's alpha: how many times more a weight must matter to the forgotten samples than to all. No
        weight is selected if they are more than 1/`selection` of all samples."""
        dampening: NonNegativeFloat = 1.0
        """The paper's lambda: a selected weight is multiplied by this over that ratio, or by 1 if that is less."""
        batch_size: PositiveInt | None = None
        """The samples whose mean gradient is squared; by default a training batch, and 1 for the Fisher proper."""

    def phases(self, situation: Situation) -> list[Phase]:
        return [Phase("dampening", 1, self.dampen, "everyone", "none", sum="importances", offer=self.importances)]

    def importances(self, turn: Turn) -> Arrays:
        forgotten = turn.forget_data()
        kept = turn.samples([]) if turn.client.id in turn.leavers else turn.data
        return {
            "forgotten": self.squared_gradients(turn, forgotten),
            "kept": self.squared_gradients(turn, kept),
            "counts": np.array([len(forgotten), len(kept)]),
        }

    def squared_gradients(self, turn: Turn, samples: Samples) -> np.ndarray:
        """Summed over the samples."""
        total = torch.zeros_like(turn.network.parameters)
        for batch in samples.epoch(self.options.batch_size or turn.client.task.train.batch_size, turn.rng):
            total += len(batch) * turn.network.gradient(batch.x, batch.y, training=False)[1].square()
        return total.cpu().numpy()

    def dampen(self, turn: Turn) -> None:
        total, options = turn.total, self.options
        forgotten = total["forgotten"] / max(1, total["counts"][0])
        overall = (total["forgotten"] + total["kept"]) / max(1, total["counts"].sum())
        selected = forgotten > options.selection * overall
        factors = np.ones(len(selected), np.float32)
        factors[selected] = np.minimum(options.dampening * overall[selected] / forgotten[selected], 1)
        turn.network.parameters.mul_(torch.tensor(factors, device=turn.network.device))
