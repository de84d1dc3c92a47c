"""Under `train.together`, the clients of a host that each wait for a gradient."""

from contextlib import suppress
from itertools import islice
from typing import Any

from mpiunlearn.client.learning import Learning
from mpiunlearn.learning.grouped import Group
from mpiunlearn.learning.models.building import Shape
from mpiunlearn.learning.training import Descent, Wanted

PASSES = 8


class Cohort:
    def __init__(self) -> None:
        self.waiting: dict[int, tuple[Learning, Descent[None], Wanted]] = {}
        self._groups: dict[tuple[Shape, int], Group] = {}

    @property
    def _group(self) -> Group:
        """For the first client that waits. An exact request may change the model's shape."""
        trainer = next(iter(self.waiting.values()))[0].trainer
        assert trainer.train.together
        if (key := (trainer.shape, trainer.classes)) not in self._groups:
            network, places = trainer.fresh_network(), trainer.train.together
            self._groups[key] = Group(network, trainer.shape, places, trainer.train.batch_size)
        return self._groups[key]

    @property
    def is_full(self) -> bool:
        """Several passes' worth take turns, so that only the very last passes have empty places."""
        return bool(self.waiting) and len(self.waiting) >= PASSES * len(self._group.places)

    def advance(self, learning: Learning, steps: Descent[None], answer: Any = None) -> bool:
        """Let a client go on to its next gradient. False if it needs none."""
        self.waiting.pop(learning.id, None)
        with suppress(StopIteration):
            self.waiting[learning.id] = learning, steps, steps.send(answer)
        return learning.id in self.waiting

    def step(self) -> list[int]:
        """One pass, for as many clients as it has places. Returns those whose round it ends."""
        first, group = next(iter(self.waiting.values()))[0].trainer, self._group
        alike = (w for w in self.waiting.values() if w[0].trainer.network.layout == first.network.layout)
        chosen = list(islice(alike, len(group.places)))
        clock = chosen[0][0].meter.clock
        start = clock()
        answers = group.gradients([wanted for _, _, wanted in chosen])
        seconds, done = (clock() - start) / len(chosen), []
        for learning, steps, _ in chosen:
            learning.meter.add("train", seconds)
            with learning.meter("train"):
                answer = next(answers)
            done += [] if self.advance(learning, steps, answer) else [learning.id]
        return done
