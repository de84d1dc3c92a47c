"""Local steps: one client's share of a training round."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mpiunlearn.learning.augment import Transform, draw_siamese, unchanged
from mpiunlearn.learning.network import Loss, Network
from mpiunlearn.learning.optimisers import SGD
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.state import ClientState

Result = TypeVar("Result")


class GradientRequest(NamedTuple):
    """The arguments of `Network.gradient`."""

    network: Network
    x: Tensor
    y: Tensor
    loss: Loss


Steps = Generator[GradientRequest, Any, Result]
"""Steps that ask for each loss and gradient, so that an executor can compute several clients' at once."""


@dataclass(frozen=True)
class ClassGradient:
    """The gradient on one class of a real batch, and the augmentation that it was taken under."""

    label: int
    gradient: Tensor
    transform: Transform


@dataclass(frozen=True)
class LocalStep:
    """What a trace may look at, just before the weights move."""

    index: int
    batch: Samples
    by_class: list[ClassGradient] = field(default_factory=list)


def local_steps(
    client: ClientState,
    data: Samples,
    round: int,
    rng: np.random.Generator,
    observe: Callable[[LocalStep], None] | None = None,
) -> Steps[Tensor]:
    """Take one round's steps on these samples, and return their mean loss."""
    task, network = client.task, client.network
    optimiser, loss = client.optimiser(round), task.loss(data)
    count, mean_loss = task.train.steps_for(len(data)), network.weights.new_zeros(())
    # BatchNorm on a single class would learn that class's statistics.
    by_class = task.train.by_class and not network.couples_samples
    for index, batch in enumerate(task.batches(data, rng)):
        step = LocalStep(index, batch)
        gradient = torch.zeros_like(network.parameters) if by_class else network.parameters
        for label, part in batch.by_class() if by_class else [(None, batch)]:
            transform = draw_siamese(part.x, task.flip, rng) if task.train.augment else unchanged
            value, slope = yield GradientRequest(network, transform(part.x), part.y, loss)
            gradient = gradient.add_(slope, alpha=len(part) / len(batch)) if by_class else slope
            mean_loss += value * (len(part) / len(batch) / count)
            if label is not None:
                step.by_class.append(ClassGradient(label, slope, transform))
        if observe:
            observe(step)
        client.algorithm.step(client, optimiser, clipped(gradient, task.train.clip))
    return mean_loss


def run_steps(steps: Steps[Result]) -> Result:
    """Run them to their end, computing each gradient as it is asked for."""
    answer = None
    while True:
        try:
            request = steps.send(answer)
        except StopIteration as end:
            return end.value
        answer = request.network.gradient(request.x, request.y, request.loss)


def descend(
    network: Network, batches: Iterable[Samples], lr: float, momentum: float = 0.0, loss: Loss = F.cross_entropy
) -> None:
    """One SGD step per batch. A negative rate ascends."""
    optimiser = SGD(network.parameters, lr, momentum)
    for batch in batches:
        optimiser.step(network.gradient(batch.x, batch.y, loss)[1])


def clipped(gradient: Tensor, limit: float | None) -> Tensor:
    """Shortened to this norm, if it is longer."""
    return gradient * (limit / gradient.norm()).clamp(max=1) if limit else gradient
