"""The ConvNet of "Client-Level Unlearning in Decentralized Learning", section VI."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mpiunlearn.learning.models.compiler import kernels
from mpiunlearn.learning.models.fused import block
from mpiunlearn.learning.models.winograd import LANES

Block = tuple[Tensor, Tensor, Tensor]


def depth(shape: Sequence[int]) -> int:
    """Three blocks, or as many halvings as a tiny image allows."""
    return min(3, min(shape[1:]).bit_length() - 1)


def embed(x: Tensor, blocks: Sequence[Block], fused: bool, winograd: bool = False) -> Tensor:
    """Features after blocks of (convolution weight, norm scale, norm shift)."""
    for index, weights in enumerate(blocks):
        x = block(x, *weights, padding=_padding(x.shape[1:]) if index == 0 else 1, fused=fused, winograd=winograd)
    return x.flatten(1)


def _padding(shape: Sequence[int]) -> int:
    """The first convolution brings 28x28 images to 32x32."""
    return 3 if tuple(shape[1:]) == (28, 28) else 1


class ConvNet(nn.Sequential):
    """Its weights load into the plain `nn.Sequential` of the same layers."""

    def __init__(
        self, shape: Sequence[int], classes: int, width: int, fused: bool = True, winograd: bool = False
    ) -> None:
        blocks = depth(shape)
        layers: list[nn.Module] = []
        for index in range(blocks):
            conv = nn.Conv2d(width if index else shape[0], width, 3, padding=1 if index else _padding(shape))
            layers += [conv, nn.GroupNorm(width, width), nn.ReLU(), nn.AvgPool2d(2)]
        rows, columns = (side + 2 * _padding(shape) - 2 for side in shape[1:])
        super().__init__(*layers, nn.Flatten(), nn.Linear(width * (rows >> blocks) * (columns >> blocks), classes))
        self.width, self.fused, self.winograd = width, fused, winograd
        self.activation_bytes = 4 * width * rows * columns

    def kernels_in_words(self) -> str:
        """What it runs on a CPU."""
        if not self.fused or not kernels(self.width):
            return "PyTorch's own kernels"
        return "compiled kernels" + (
            ", with Winograd's convolution" if self.winograd and not self.width % LANES else ""
        )

    def forward(self, input: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        # The norm subtracts each channel's mean, so the convolutions' biases would have no effect.
        blocks = [
            (conv.weight, norm.weight, norm.bias) for conv, norm in zip(layers[:-2:4], layers[1:-2:4], strict=True)
        ]
        return layers[-1](embed(input, blocks, self.fused, self.winograd))
