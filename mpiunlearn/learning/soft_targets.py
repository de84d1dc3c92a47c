"""Knowledge distillation on unlabelled reference data."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from mpiunlearn.learning.network import Network
from mpiunlearn.learning.optimisers import SGD
from mpiunlearn.learning.samples import to_device
from mpiunlearn.learning.steps import clipped

CLIP = 5.0


def distil(
    student: Network,
    x: Tensor,
    teacher_logits: Tensor,
    temperature: float,
    lr: float,
    batches: list[np.ndarray],
) -> None:
    def loss(logits: Tensor, teacher: Tensor) -> Tensor:
        return temperature**2 * F.cross_entropy(logits / temperature, (teacher / temperature).softmax(1))

    optimiser = SGD(student.parameters, lr, momentum=0.9)
    for batch in batches:
        index = to_device(batch, x.device)
        optimiser.step(clipped(student.gradient(x[index], teacher_logits[index], loss)[1], CLIP))
