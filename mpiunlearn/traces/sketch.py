"""A client's data, condensed by distribution matching. It depends on that data and the seed alone."""

import math
from functools import partial, reduce
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from mpiunlearn.common.settings import Fraction, Settings
from mpiunlearn.learning.augment import draw_siamese, unchanged
from mpiunlearn.learning.condense import NO_TOKENS
from mpiunlearn.learning.condense.centroids import cluster
from mpiunlearn.learning.condense.distribution_matching import (
    FEW,
    matching_gradient,
    matching_gradient_in_pieces,
    random_embedding,
)
from mpiunlearn.learning.optimisers import SGD
from mpiunlearn.learning.samples import Samples, to_device
from mpiunlearn.traces.base import Trace

MOMENTUM = 0.5
REAL_PER_SYNTHETIC, FEWEST_REAL = 4, 8
LARGE_IMAGE, MOST_HELD, THUMBNAIL = 3 * 64 * 64, 256 << 20, 32


class SketchSettings(Settings):
    scale: Fraction = 0.02
    """The sketch's size as a share of the client's samples. Each class that is large enough gets one at least."""
    at_least: NonNegativeInt = 0
    """A floor on that size, in samples, for small clients."""
    start: Literal["centroids", "noise", "real"] = "centroids"
    """What a sketch starts from. `real` sends near-copies of raw samples, and is meant as a control."""
    smallest_cluster: int = Field(default=5, ge=2)
    """The fewest samples that a centroid may average. A smaller class is left out of the sketch, and if that leaves
    it in none, `rebuild` gives way to `retrain`."""
    steps: NonNegativeInt = 50
    """Steps in which the sketch is moved to match the real samples' features."""
    lr: PositiveFloat = 1.0
    """The rate of those steps."""
    width: PositiveInt = 32
    """The width of the untrained networks that give the features."""
    augment: bool = True
    """Distort the real samples and the sketch alike in each step."""


class Sketch(Trace):
    history_free = True
    Options = SketchSettings
    options: SketchSettings

    def objection(self) -> str | None:
        return NO_TOKENS.format("sketches") if self.client.task.input_kind == "tokens" else None

    def prepare(self) -> None:
        data, rng = self.client.data, self.client.rng("sketch")
        classes = [part for _, part in data.by_class() if len(part) >= self.options.smallest_cluster]
        sizes = sketch_sizes([len(part) for part in classes], len(data), self.options)
        starts = (self._start(part, size, rng) for part, size in zip(classes, sizes, strict=True))
        x = torch.cat([self.client.example[:0], *starts])
        if classes:
            self._match(x, classes, sizes, rng)
        labels = np.repeat(np.array([part.labels[0] for part in classes], dtype=np.int64), sizes)
        self.tensors = {"x": x, "y": torch.tensor(labels)}

    @property
    def _in_pieces(self) -> bool:
        """Whether there are too many large images to hold. It must not matter how the files happen to be read."""
        data = self.client.data
        size = math.prod(data.shape)
        return len(data.shape) == 3 and size > LARGE_IMAGE and 4 * size * len(data) > MOST_HELD

    def _start(self, real: Samples, size: int, rng: np.random.Generator) -> Tensor:
        if self.options.start == "real":
            return real.draw(size, rng).x
        if self.options.start == "noise":
            return to_device(rng.standard_normal((size, *real.shape), dtype=np.float32), real.device)
        if self._in_pieces:
            thumbnails = torch.cat([F.adaptive_avg_pool2d(x, THUMBNAIL) for x in real.pieces(FEW)])
            groups = (real[members] for members in cluster(thumbnails, size, self.options.smallest_cluster, rng))
            return torch.stack([reduce(torch.add, (x.sum(0) for x in each.pieces(FEW))) / len(each) for each in groups])
        clusters = cluster(real.x, size, self.options.smallest_cluster, rng)
        return torch.stack([real[members].x.mean(0) for members in clusters])

    def _match(self, x: Tensor, classes: list[Samples], sizes: list[int], rng: np.random.Generator) -> None:
        client, settings = self.client, self.options
        optimiser = SGD(x, settings.lr, MOMENTUM)
        # A sample's gradient shrinks with the size of its class's sketch; this evens that out.
        boost = to_device(np.repeat(sizes, sizes).astype(np.float32), x.device).view(-1, *[1] * (x.dim() - 1))

        def step() -> None:
            embed = random_embedding(x, settings.width, client.task.model.fused, rng)
            transform = draw_siamese(x, client.task.flip, rng) if settings.augment else unchanged
            counts = (max(FEWEST_REAL, REAL_PER_SYNTHETIC * size) for size in sizes)
            real = [part.draw(count, rng) for part, count in zip(classes, counts, strict=True)]
            client.network.samples_processed += len(x) + sum(map(len, real))

            def features(batch: Tensor) -> Tensor:
                return embed(transform(batch))

            if self._in_pieces:
                gradient = torch.cat(list(map(partial(matching_gradient_in_pieces, features), real, x.split(sizes))))
            else:
                gradient = matching_gradient(features, [part.x for part in real], x, sizes)
            optimiser.step(boost * gradient)

        for _ in range(settings.steps):
            step()


def sketch_sizes(counts: list[int], shard: int, settings: SketchSettings) -> list[int]:
    """Samples per class: one at least, and in all no more than the budget where that allows."""
    budget = max(int(settings.scale * shard), settings.at_least)
    sizes = [max(1, min(count * budget // shard, count // settings.smallest_cluster)) for count in counts]
    while sum(sizes) > max(budget, len(sizes)):
        sizes[sizes.index(max(sizes))] -= 1
    return sizes
