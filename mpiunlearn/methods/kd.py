"""An adaptation of "Federated Unlearning with Knowledge Distillation".

Subtract all that the leaver added, then mend the model by distilling the old one into it on
reference data, where nothing triggers what the leaver taught.
"""

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from mpiunlearn.common.settings import Settings
from mpiunlearn.learning.soft_targets import distil
from mpiunlearn.methods.base import Method, Situation
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.plan import Phase


class KD(Method):
    traces = ("update_sum",)
    needs_reference = True

    class Options(Settings):
        rounds: NonNegativeInt = 4
        """Rounds of distillation after the subtraction."""
        steps: PositiveInt = 20
        """Steps in each of those rounds."""
        lr: PositiveFloat = 0.01
        """The rate of those steps."""
        temperature: PositiveFloat = 3.0
        """How much the logits are softened for distillation."""

    def phases(self, situation: Situation) -> list[Phase]:
        return [Phase("subtraction", 1, self.subtract), Phase("distillation", self.options.rounds, self.mend)]

    def subtract(self, turn: Turn) -> None:
        network = turn.network
        turn.memory["teacher"] = network.logits(turn.client.reference.x).cpu().numpy()
        for trace in turn.leaver_traces("update_sum"):
            network.parameters.sub_(torch.tensor(trace["sum"], device=network.device))

    def mend(self, turn: Turn) -> None:
        options, x = self.options, turn.client.reference.x
        teacher = torch.tensor(turn.memory["teacher"], device=x.device)
        batches = [turn.rng.permutation(len(x))[: turn.client.task.train.batch_size] for _ in range(options.steps)]
        distil(turn.network, x, teacher, options.temperature, options.lr, batches)
