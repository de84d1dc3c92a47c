"""A ConvNet block, with its norm, ReLU and pooling as one operation.

On a CPU those three cost more in memory traffic than the convolution does in arithmetic, so
they run in `fused.c`. Elsewhere, and without a compiler, they are PyTorch's own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from mpiunlearn.learning.models.compiler import call_kernel, kernels
from mpiunlearn.learning.models.winograd import convolve

LAYOUT = torch.channels_last
MOST_COLOURS = 3


def block(
    x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, padding: int, fused: bool, winograd: bool = False
) -> Tensor:
    """A 3x3 convolution, instance norm, ReLU and 2x2 average pooling."""
    fits = x.is_cpu and x.dtype == torch.float32 and x.shape[2] % 2 == x.shape[3] % 2 == 0
    if not (fused and fits and not torch.is_autocast_enabled("cpu") and kernels(len(weight))):
        return _by_pytorch(x, weight, gamma, beta, padding)
    if x.shape[1] <= MOST_COLOURS:
        taps = weight.permute(1, 2, 3, 0).contiguous()
        return _Stem.apply(F.pad(x, [padding] * 4).contiguous(), taps, gamma, beta)
    # Unlike `contiguous`, `to` also restrides one-colour weights, which sets the output's layout.
    x = convolve(x, weight, padding) if winograd else F.conv2d(x, weight.to(memory_format=LAYOUT), padding=padding)
    return _Forward.apply(x.contiguous(memory_format=LAYOUT), gamma, beta)


def _by_pytorch(x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, padding: int) -> Tensor:
    x = F.conv2d(x, weight, padding=padding)
    return F.avg_pool2d(F.relu(F.group_norm(x, len(weight), gamma, beta)), 2)


def _outputs(shape: Sequence[int]) -> tuple[Tensor, ...]:
    """Room for the pooled activations, and for each channel's mean and inverse deviation."""
    images, channels, height, width = shape
    pooled = (images, channels, height // 2, width // 2)
    y = torch.empty(pooled, dtype=torch.float32, device="cpu", memory_format=LAYOUT)
    return y, *y.new_empty(2, images, channels)


class _Stem(torch.autograd.Function):
    """The first block, whose convolution over a few colours runs in the kernel too."""

    @staticmethod
    def forward(ctx: Any, pictures: Tensor, taps: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        ctx.shape = (len(pictures), len(gamma), pictures.shape[2] - 2, pictures.shape[3] - 2)
        y, mean, rstd = _outputs(ctx.shape)
        call_kernel("stem_forward", ctx.shape, len(taps), pictures, taps, gamma, beta, y, mean, rstd)
        ctx.save_for_backward(pictures, taps, gamma, beta, mean, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        saved, dy = ctx.saved_tensors, dy.contiguous(memory_format=LAYOUT)
        # Autograd records during a backward pass only if that is to be differentiated again.
        if ctx.needs_input_grad[0] or torch.is_grad_enabled():
            return _StemBackward.apply(ctx.shape, *saved, dy)
        per_image = [dy.new_empty(len(dy), *like.shape) for like in saved[1:4]]
        call_kernel("stem_backward", ctx.shape, len(saved[1]), *saved, dy, *per_image)
        return None, *(gradient.sum(0) for gradient in per_image)


class _StemBackward(torch.autograd.Function):
    """The stem's gradients for the pixels too, in a form that can be differentiated once more."""

    @staticmethod
    def forward(ctx: Any, shape: Sequence[int], pictures: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        dpictures, per_image = torch.zeros_like(pictures), [like.new_empty(shape[0], *like.shape) for like in rest[:3]]
        call_kernel("stem_backward_all", shape, len(rest[0]), pictures, *rest, dpictures, *per_image)
        ctx.shape = shape
        ctx.save_for_backward(pictures, *rest)
        ctx.set_materialize_grads(False)
        return dpictures, *(gradient.sum(0) for gradient in per_image)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_pictures: Tensor | None, *given: Tensor | None) -> Any:
        pictures, *rest = ctx.saved_tensors
        cotangents = [
            torch.zeros_like(like) if v is None else v.contiguous() for v, like in zip(given, rest, strict=False)
        ]
        if of_pictures is not None:
            *slopes, ddy = _stem_second_by_pytorch([pictures, *rest[:3], rest[-1]], [of_pictures, *cotangents])
            return None, *slopes, None, None, ddy
        dpictures, ddy = torch.zeros_like(pictures), torch.empty_like(rest[-1])
        dtaps, dgamma = (like.new_empty(len(pictures), *like.shape) for like in rest[:2])
        call_kernel("stem_second", ctx.shape, len(rest[0]), pictures, *rest, *cotangents, dpictures, dtaps, dgamma, ddy)
        return None, dpictures, dtaps.sum(0), dgamma.sum(0), None, None, None, ddy


def _stem_second_by_pytorch(inputs: list[Tensor], cotangents: list[Tensor]) -> Sequence[Tensor]:
    """No kernel differentiates the pixels' gradient, as a penalty on that gradient would."""
    pictures, taps, gamma, beta, dy = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        y = _by_pytorch(pictures, taps.permute(3, 0, 1, 2), gamma, beta, 0)
        gradients = torch.autograd.grad(y, leaves[:4], dy, create_graph=True)
        return torch.autograd.grad(gradients, leaves, cotangents, materialize_grads=True)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        y, mean, rstd = _outputs(x.shape)
        call_kernel("forward", x.shape, x, gamma, beta, y, mean, rstd)
        ctx.save_for_backward(x, gamma, beta, mean, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return _Backward.apply(*ctx.saved_tensors, dy.contiguous(memory_format=LAYOUT))


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        dx = torch.empty_like(x)
        dgamma, dbeta = x.new_empty(2, *x.shape[:2])
        call_kernel("backward", x.shape, x, *rest, dx, dgamma, dbeta)
        ctx.save_for_backward(x, *rest)
        return dx, dgamma.sum(0), dbeta.sum(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, u: Tensor, p: Tensor, q: Tensor) -> Any:
        x, *rest = ctx.saved_tensors
        dx, ddy, dgamma = torch.empty_like(x), torch.empty_like(rest[-1]), x.new_empty(x.shape[:2])
        cotangents = u.contiguous(memory_format=LAYOUT), p.contiguous(), q.contiguous()
        call_kernel("second", x.shape, x, *rest, *cotangents, dx, dgamma, ddy)
        return dx, dgamma.sum(0), None, None, None, ddy
