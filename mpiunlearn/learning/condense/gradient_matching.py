"""Gradient matching ("Dataset Condensation with Gradient Matching"; Eq. 1 of the QuickDrop port)."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mpiunlearn.learning.network import Network
from mpiunlearn.learning.steps import ClassGradient

EPSILON = 1e-6


def distance(real: Tensor, synthetic: Tensor) -> Tensor:
    """One minus the cosine, summed over a layer's output units."""
    real, synthetic = real.flatten(1), synthetic.flatten(1)
    cosines = (real * synthetic).sum(1) / (real.norm(dim=1) * synthetic.norm(dim=1) + EPSILON)
    return (1 - cosines).sum()


def matching_gradient(network: Network, real: ClassGradient, synthetic: Tensor) -> Tensor:
    """The pixels' gradient of the distance, for one class. The network is left as it was."""
    network.samples_processed += len(synthetic)
    pixels = synthetic.detach().requires_grad_()
    labels = torch.full((len(pixels),), real.label, device=pixels.device)
    with network.unchanged():
        # Evaluation mode, or BatchNorm's statistics would record the synthetic batch.
        with sdpa_kernel(SDPBackend.MATH):  # the fast kernels of attention have no second derivative
            loss = F.cross_entropy(network.forward(real.transform(pixels), training=False), labels)
        matrices = [tensor for tensor in network.trainable if tensor.dim() > 1]
        targets = [part for part in network.split(real.gradient) if part.dim() > 1]
        gradients = network.backward(loss, matrices, create_graph=True)
        distances = [distance(a, b) for a, b in zip(targets, gradients, strict=True) if b is not None]
        return torch.autograd.grad(torch.stack(distances).sum(), pixels)[0]
