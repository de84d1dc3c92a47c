"""QuickDrop's synthetic set, distilled inside the training loop."""

import hashlib
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from mpiunlearn.common.arrays import Arrays
from mpiunlearn.common.settings import Fraction, Momentum, Settings
from mpiunlearn.learning.augment import Transform, draw_siamese, unchanged
from mpiunlearn.learning.condense import NO_TOKENS, distribution_matching
from mpiunlearn.learning.condense.centroids import cluster
from mpiunlearn.learning.condense.gradient_matching import Match, Matching, matching_gradient, real_gradient
from mpiunlearn.learning.samples import Samples, to_device
from mpiunlearn.learning.steps import LocalStep
from mpiunlearn.traces.base import Trace

EMBEDDING_WIDTH = 32
FEWEST_BLENDED = 5
"""Whatever is made from fewer different samples of a class than this would resemble one of them."""
POOL_PER_CENTROID = 10
"""How many samples are read for each centroid, since a whole class of images may not fit in memory."""


class SyntheticSettings(Settings):
    scale: Fraction = 0.02
    """Synthetic samples per real one, rounded up for each class."""
    distiller: Literal["gradient", "distribution"] = "gradient"
    """Whether synthetic samples are moved to match the real ones' gradients, or their mean features."""
    start: Literal["centroids", "noise", "real"] = "centroids"
    """What they start from. A centroid is the mean of five or more similar samples; a class with fewer stays noise.
    `real`, as in the paper, sends near-copies of samples to neighbours."""
    every: PositiveInt = 50
    """Local steps per matching step. The paper's schedule is 1."""
    lr: PositiveFloat = 0.1
    """The rate of a matching step."""
    momentum: Momentum = 0.5
    """The momentum of matching steps."""
    augment: bool = True
    """Distort real and synthetic samples alike. Training's gradients are reused only if this equals `train.augment`."""


class Synthetic(Trace):
    cached = True
    Options = SyntheticSettings
    options: SyntheticSettings

    def objection(self) -> str | None:
        client = self.client
        if client.task.input_kind == "tokens":
            return NO_TOKENS.format("synthetic sets")
        if self.options.distiller == "gradient":
            made_up = Samples(client.example, np.zeros(len(client.example), np.int64))
            try:
                matching_gradient(client.network, real_gradient(client.network, 0, made_up, unchanged), made_up.x)
            except (RuntimeError, ValueError) as error:
                cause = str(error).partition("\n")[0]
                return f"needs traces.synthetic.distiller=distribution, as gradients cannot be matched ({cause:.150})"
        return None

    def prepare(self) -> None:
        data, rng = self.client.data, self.client.rng("synthetic start")
        starts = [self._start(real, rng) for _, real in data.by_class()]
        start = Samples.join(starts) if starts else data
        x = start.x.clone()
        self.tensors = {"x": x, "y": torch.tensor(start.labels), "velocity": torch.zeros_like(x)}

    def _start(self, real: Samples, rng: np.random.Generator) -> Samples:
        """The first synthetic samples of one class."""
        size = math.ceil(self.options.scale * len(real))
        if self.options.start == "real":
            return real.draw(size, rng)
        if self.options.start == "centroids":
            pool = _different(real.draw(len(real), rng), POOL_PER_CENTROID * size)
            if count := min(size, len(pool) // FEWEST_BLENDED):
                clusters = cluster(pool.x, count, FEWEST_BLENDED, rng)
                return Samples(torch.stack([pool[members].x.mean(0) for members in clusters]), real.labels[:count])
        noise = rng.standard_normal((size, *real.shape), dtype=np.float32)
        return Samples(to_device(noise, real.device), real.labels[:size])

    @cached_property
    def _too_few(self) -> WeakKeyDictionary[Samples, dict[int, bool]]:
        """The answers of `_would_be_copied`, which has to wait for the device."""
        return WeakKeyDictionary()

    def _would_be_copied(self, label: int) -> bool:
        """Whether a class has so few samples that matching them would reconstruct them."""
        data = self.client.data
        known = self._too_few.setdefault(data, {})
        if label not in known:
            known[label] = len(_different(data[data.labels == label], FEWEST_BLENDED)) < FEWEST_BLENDED
        return known[label]

    def matching(self) -> Matching:
        """The set and the way in which it moves, so that an executor can move it along with its steps."""
        if not self.tensors:
            self.prepare()
        settings, x, velocity = self.options, self.tensors["x"], self.tensors["velocity"]
        reuses = self.client.task.train.augment == settings.augment
        return Matching(x, velocity, settings.lr, settings.momentum, reuses, self._matches)

    def _matches(self, round: int, index: int, batch: Samples) -> Iterator[Match] | None:
        client = self.client
        count = round * client.task.train.steps_for(len(client.data)) + index
        return None if count % self.options.every else self._draw_matches(batch, client.rng("distil", count))

    def _draw_matches(self, batch: Samples, rng: np.random.Generator) -> Iterator[Match]:
        settings, x, labels = self.options, self.tensors["x"], self.tensors["y"].numpy()
        for label, real in batch.by_class():
            if settings.start == "real" or not self._would_be_copied(label):
                rows = slice(*np.searchsorted(labels, [label, label + 1]))
                transform = draw_siamese(x, self.client.task.flip, rng) if settings.augment else unchanged
                yield Match(label, real, rows, transform, rng)

    def on_step(self, round: int, step: LocalStep) -> None:
        matching = self.matching()
        if self.options.distiller == "gradient":
            matching.step(self.client.network, round, step)
        elif matches := self._matches(round, step.index, step.batch):
            gradient = torch.zeros_like(matching.x)
            for _, real, rows, transform, rng in matches:
                gradient[rows] = self._match_distribution(real.x, matching.x[rows], transform, rng)
            matching.move(gradient)

    def _match_distribution(self, real: Tensor, x: Tensor, transform: Transform, rng: np.random.Generator) -> Tensor:
        self.client.network.samples_processed += len(real) + len(x)
        embed = distribution_matching.random_embedding(x, EMBEDDING_WIDTH, self.client.task.model.fused, rng)
        return distribution_matching.matching_gradient(lambda batch: embed(transform(batch)), [real], x, [len(x)])

    def for_others(self, classes: list[int]) -> Arrays:
        state = self.state()
        return {name: state[name][np.isin(state["y"], classes)] if classes else state[name] for name in ("x", "y")}

    def on_forget(self, classes: list[int]) -> None:
        state = self.state()
        kept = ~np.isin(state.get("y", []), classes)
        self.load({name: array[kept] for name, array in state.items()} if classes else {})


def _different(samples: Samples, most: int) -> Samples:
    """The first `most` samples, not counting repeats, which oversampling a rare class leaves."""
    first_seen: dict[bytes, int] = {}
    for index, x in enumerate(x for piece in samples.pieces(most) for x in piece.numpy(force=True)):
        first_seen.setdefault(hashlib.sha256(x.tobytes()).digest(), index)
        if len(first_seen) == most:
            break
    return samples[np.array(list(first_seen.values()), np.int64)]
