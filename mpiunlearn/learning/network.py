"""A module whose weights are one flat vector, which is what clients send, mix and store."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

Loss = Callable[[Tensor, Tensor], Tensor]
Layout = list[tuple[str, tuple[int, ...]]]

CACHE_BYTES = 16 << 20
SMALLEST_CHUNK = 16
PREDICTION_BATCH = 256


class Network:
    """`weights` holds the trainable `parameters`, then statistics such as BatchNorm's."""

    def __init__(
        self, module: nn.Module, device: torch.device, chunk: int | None = None, bfloat16: bool = False
    ) -> None:
        self.module = module.to(device, torch.float32)
        self.device = device
        self.bfloat16 = bfloat16
        self.samples_processed = 0
        # Tied weights appear under several names and are stored once.
        named = {id(t): (name, t) for name, t in module.state_dict(keep_vars=True).items() if t.is_floating_point()}
        tensors = sorted(named.values(), key=lambda item: not item[1].requires_grad)
        self.layout: Layout = [(name, tuple(tensor.shape)) for name, tensor in tensors]
        self.weights = torch.cat([tensor.detach().flatten() for _, tensor in tensors])
        for (_, tensor), view in zip(tensors, self.split(self.weights), strict=True):
            tensor.data = view
        self.trainable = [tensor for _, tensor in tensors if tensor.requires_grad]
        self.parameters = self.weights[: sum(tensor.numel() for tensor in self.trainable)]
        self.couples_samples = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in module.modules())
        self.chunk = chunk or self._chunk_that_fits_the_cache()

    def _chunk_that_fits_the_cache(self) -> int | None:
        per_sample = getattr(self.module, "activation_bytes", None)
        if per_sample is None or self.device.type != "cpu":
            return None
        return max(SMALLEST_CHUNK, CACHE_BYTES // per_sample)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat`, one per tensor. It may cover all weights or the parameters alone."""
        views, start = [], 0
        for _, shape in self.layout:
            if start == len(flat):
                break
            size = torch.Size(shape).numel()
            views.append(flat[start : start + size].view(shape))
            start += size
        return views

    def array(self) -> np.ndarray:
        return self.weights.cpu().numpy().copy()

    def load(self, weights: np.ndarray | Tensor) -> None:
        self.weights.copy_(weights if isinstance(weights, Tensor) else torch.tensor(weights))

    def forward(self, x: Tensor, training: bool) -> Tensor:
        # BatchNorm cannot take statistics from a single sample.
        training = training and not (self.couples_samples and len(x) == 1)
        if self.module.training != training:
            self.module.train(training)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            return self.module(x).float()

    def gradient(
        self, x: Tensor, target: Tensor, loss: Loss = F.cross_entropy, training: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The mean loss over the batch, and its flat gradient for `parameters`."""
        self.samples_processed += len(x)
        chunks = 1 if self.couples_samples or not self.chunk else -(-len(x) // self.chunk)
        total, flat = x.new_zeros(()), torch.zeros_like(self.parameters)
        views = self.split(flat)
        for inputs, targets in zip(x.tensor_split(chunks), target.tensor_split(chunks), strict=True):
            value = loss(self.forward(inputs, training), targets) * (len(inputs) / len(x))
            parts = torch.autograd.grad(value, self.trainable, allow_unused=True)
            for view, part in zip(views, parts, strict=True):
                if part is not None:
                    view += part
            total += value.detach()
        return total, flat

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        return torch.cat([self.forward(part, False) for part in x.split(self.chunk or PREDICTION_BATCH)])


class SGD:
    """`torch.optim.SGD` on one tensor, without the 85 MB and two seconds that importing it costs."""

    def __init__(self, tensor: Tensor, lr: float, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        self.tensor, self.lr, self.momentum, self.weight_decay = tensor, lr, momentum, weight_decay
        self.velocity = torch.zeros_like(tensor) if momentum else None

    def step(self, gradient: Tensor) -> None:
        if self.weight_decay:
            gradient = gradient.add(self.tensor, alpha=self.weight_decay)
        if self.velocity is not None:
            gradient = self.velocity.mul_(self.momentum).add_(gradient)
        self.tensor.sub_(gradient, alpha=self.lr)
