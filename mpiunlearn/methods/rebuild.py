"""Exact unlearning: train a fresh model on the stayers' sketches.

A sketch depends on its owner's data and seed alone, so nothing of the leaver can reach the result.
A class that is too rare for any sketch would be lost, so the stayers then retrain on their data instead.
"""

from itertools import islice

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from mpiunlearn.common.seeds import EVERYONE, generator
from mpiunlearn.common.settings import Momentum, Settings
from mpiunlearn.learning.augment import jitter
from mpiunlearn.learning.optimisers import SGD, AdamW
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.state import ClientState
from mpiunlearn.learning.steps import clipped, descend
from mpiunlearn.methods.base import ALL_SCOPES, Method, Situation
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.plan import Phase

WARM_UP = 0.05


class Rebuild(Method):
    traces = ("sketch",)
    scopes = ALL_SCOPES
    exact = True

    class Options(Settings):
        steps: PositiveInt = 750
        """Steps of training on the pooled sketches."""
        batch_size: PositiveInt = 64
        """Samples per step."""
        lr: PositiveFloat = 0.05
        """The highest rate of those steps, under SGD."""
        adamw_lr: PositiveFloat | None = None
        """Their highest rate if `train.optimizer` is `adamw`; by default `train.lr`."""
        momentum: Momentum = 0.9
        """SGD's momentum."""
        weight_decay: NonNegativeFloat = 5e-4
        """SGD's weight decay; AdamW takes `train.weight_decay`."""
        smoothing: float = Field(default=0.1, ge=0, lt=1)
        """Label smoothing."""
        jitter: NonNegativeFloat = 1.0
        """How strongly images are distorted at each step; 0 leaves them alone."""
        refine_rounds: NonNegativeInt = 0
        """Rounds of gossip on the stayers' real data afterwards."""
        refine_lr: PositiveFloat = 0.002
        """The rate of SGD in those rounds."""

    def phases(self, situation: Situation) -> list[Phase]:
        return [
            Phase("rebuild", 1, self.build, "builder", "adopt", restart=True, gather="sketch", every_class=True),
            Phase("refinement", self.options.refine_rounds, self.refine),
        ]

    def build(self, turn: Turn) -> None:
        pool = turn.samples(turn.pool)
        if len(pool):
            fit(turn.client, pool, self.options)

    def refine(self, turn: Turn) -> None:
        train = turn.client.task.train
        batches = islice(turn.data.epoch(train.batch_size, turn.rng), train.local_steps)
        descend(turn.network, batches, self.options.refine_lr, loss=turn.client.task.loss(turn.data))


def fit(client: ClientState, pool: Samples, options: Rebuild.Options) -> None:
    """Train on a small pool, with warm-up and linear decay. It does not matter which client does it."""
    network, rng = client.network, generator(client.task.seed, EVERYONE, "rebuild")
    train, loss = client.task.train, client.task.loss(pool, options.smoothing)
    optimiser = (
        AdamW(network.parameters, options.adamw_lr or train.lr, train.weight_decay)
        if train.optimizer == "adamw"
        else SGD(network.parameters, options.lr, options.momentum, options.weight_decay)
    )
    peak = optimiser.lr
    for step, batch in enumerate(islice(pool.forever(options.batch_size, rng), options.steps)):
        done = (step + 0.5) / options.steps
        optimiser.lr = peak * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        x = jitter(batch.x, options.jitter, client.task.flip, rng)
        optimiser.step(clipped(network.gradient(x, batch.y, loss)[1], train.clip))
