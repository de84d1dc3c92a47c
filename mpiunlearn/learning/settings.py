"""The `train` section."""

import math
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from mpiunlearn.common.settings import Fraction, Momentum, Settings, canonical

CROSS_ENTROPY = "cross-entropy"


class TrainSettings(Settings):
    lr: PositiveFloat = 0.02
    """The learning rate, or a schedule's highest; under `adamw` the default [suits what trains](models.md#training)."""
    momentum: Momentum = 0.0
    """SGD's momentum, which starts afresh each round."""
    weight_decay: NonNegativeFloat = 0.0
    """How strongly each step draws the parameters towards zero."""
    batch_size: PositiveInt = 128
    """Samples per step."""
    local_steps: PositiveInt = 50
    """Steps per round, or one epoch if that is fewer."""
    augment: bool = False
    """Differentiable siamese augmentation of real batches of images."""
    by_class: bool = False
    """Take each batch's gradient class by class, so that gradient matching can reuse it; ignored with BatchNorm."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """`bfloat16` is mixed precision."""
    optimizer: Literal["sgd", "adamw", "tally"] = "sgd"
    """`sgd`; `adamw`, whose moments each client keeps to itself; or `tally`, which solves the head in round one."""
    schedule: Literal["constant", "cosine", "step"] = "constant"
    """How the rate falls over the rounds: not at all, along a cosine, or in steps at a half and three quarters."""
    warmup: NonNegativeInt = 0
    """The first rounds, over which the rate climbs to `lr`."""
    schedule_rounds: PositiveInt | None = None
    """The round by which a schedule has fallen to its `floor`; by default the `rounds` that the run began with."""
    floor: Fraction = 0.01
    """The share of `lr` at which a schedule ends and stays."""
    clip: PositiveFloat | None = None
    """The largest norm that a batch's gradient may have."""
    class_weights: Literal["balanced"] | list[NonNegativeFloat] | None = None
    """One weight in the loss per class, or `balanced` for the inverse of each client's own class counts."""
    loss: str = CROSS_ENTROPY
    """`cross-entropy`, or `package.module:function`, which gets a batch's logits and labels."""
    together: int | None = Field(default=None, ge=1, le=1024)
    """How many of a rank's clients [share each pass](performance.md#training-clients-together); picked by default."""

    @field_validator("loss")
    @classmethod
    def _known_loss(cls, name: str) -> str:
        if ":" not in name and canonical(name, [CROSS_ENTROPY]) != CROSS_ENTROPY:
            raise ValueError(f"should be {CROSS_ENTROPY} or package.module:function, not {name!r:.60}")
        return canonical(name, [CROSS_ENTROPY])

    @model_validator(mode="after")
    def _some_class_counts(self) -> Self:
        if isinstance(self.class_weights, list) and not any(self.class_weights):
            raise ValueError("class_weights needs a weight above 0")
        return self

    @property
    def solver(self) -> str | None:
        """The method that makes the model, if no steps do."""
        return None if self.optimizer in ("sgd", "adamw") else self.optimizer

    def spanning(self, rounds: int) -> Self:
        """With this length for a schedule that was given none. It still counts as not given."""
        if self.schedule == "constant" or ("schedule_rounds" in self.model_fields_set and self.schedule_rounds):
            return self
        values = dict(self) | {"schedule_rounds": max(1, rounds)}
        return self.model_construct(self.model_fields_set - {"schedule_rounds"}, **values)

    def in_words(self) -> str:
        schedule = f", {self.schedule} over {self.schedule_rounds} rounds" if self.schedule != "constant" else ""
        return f"{self.optimizer} at rate {self.lr:g}{schedule}"

    def rate(self, round: int) -> float:
        """The learning rate of a round, counted from 0."""
        if round < self.warmup:
            return self.lr * (round + 1) / (self.warmup + 1)
        if self.schedule == "constant":
            return self.lr
        assert self.schedule_rounds, "a config gives its schedule a length"
        if self.schedule == "step":
            return self.lr * self.floor ** (sum(round >= share * self.schedule_rounds for share in (0.5, 0.75)) / 2)
        done = min(1, (round - self.warmup) / max(1, self.schedule_rounds - self.warmup))
        return self.lr * (self.floor + (1 - self.floor) * (1 + math.cos(math.pi * done)) / 2)

    def steps_for(self, samples: int) -> int:
        """A round is `local_steps` steps, or one epoch if that is shorter."""
        return min(self.local_steps, -(-samples // self.batch_size))
