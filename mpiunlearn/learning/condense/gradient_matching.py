"""Gradient matching ("Dataset Condensation with Gradient Matching"; Eq. 1 of the QuickDrop port)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mpiunlearn.learning.augment import Transform
from mpiunlearn.learning.network import Loss, Network
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.steps import ClassGradient, LocalStep

EPSILON = 1e-6


class Match(NamedTuple):
    """One class of a real batch, and the `rows` of the synthetic set that are to match it."""

    label: int
    real: Samples
    rows: slice
    transform: Transform
    rng: np.random.Generator


@dataclass(frozen=True)
class Matching:
    """A synthetic set, and how it moves during local steps."""

    x: Tensor
    velocity: Tensor
    lr: float
    momentum: float
    reuses_gradients: bool
    """Whether training's own gradient of a class serves, with the augmentation that it was taken under."""
    matches: Callable[[int, int, Samples], Iterable[Match] | None]
    """Takes the round, the step's index and its batch. It gives None if the set stands still in this step."""

    def step(self, network: Network, round: int, step: LocalStep) -> None:
        matches = self.matches(round, step.index, step.batch)
        if matches is None:
            return
        gradient = torch.zeros_like(self.x)
        reusable: dict[object, ClassGradient] = {real.label: real for real in step.by_class if self.reuses_gradients}
        for label, real, rows, transform, _ in matches:
            target = reusable.get(label) or real_gradient(network, label, real, transform)
            gradient[rows] = matching_gradient(network, target, self.x[rows])
        self.move(gradient)

    def move(self, gradient: Tensor) -> None:
        self.x.sub_(self.velocity.mul_(self.momentum).add_(gradient), alpha=self.lr)


def real_gradient(network: Network, label: int, real: Samples, transform: Transform) -> ClassGradient:
    return ClassGradient(label, network.gradient(transform(real.x), real.y, training=False)[1], transform)


def distance(real: Tensor, synthetic: Tensor) -> Tensor:
    """One minus the cosine, summed over a layer's output units."""
    real, synthetic = real.flatten(1), synthetic.flatten(1)
    cosines = (real * synthetic).sum(1) / (real.norm(dim=1) * synthetic.norm(dim=1) + EPSILON)
    return (1 - cosines).sum()


def matching_gradient(network: Network, real: ClassGradient, synthetic: Tensor, loss: Loss = F.cross_entropy) -> Tensor:
    """The pixels' gradient of the distance, for one class. The network is left as it was."""
    network.samples_processed += len(synthetic)
    pixels = synthetic.detach().requires_grad_()
    labels = pixels.new_zeros(len(pixels), dtype=torch.int64) + real.label
    with network.unchanged():
        # Evaluation mode, or BatchNorm's statistics would record the synthetic batch.
        with sdpa_kernel(SDPBackend.MATH):  # the fast kernels of attention have no second derivative
            value = loss(network.forward(real.transform(pixels), training=False), labels)
        matrices = [tensor for tensor in network.trainable if tensor.dim() > 1]
        targets = [part for part in network.split(real.gradient) if part.dim() > 1]
        gradients = network.backward(value, matrices, create_graph=True)
        distances = [distance(a, b) for a, b in zip(targets, gradients, strict=True) if b is not None]
        return torch.autograd.grad(torch.stack(distances).sum(), pixels)[0]
