"""Differentiable image augmentation. Data that are not images pass through unchanged."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mpiunlearn.learning.samples import Samples, to_device

Transform = Callable[[Tensor], Tensor]
FAMILIES = ("colour", "shift", "cutout", "scale", "rotate", "flip")
MOST_PIXELS = 64 * 64
"""Up to this size, an image can be resampled by one matrix of pixels by pixels."""


def unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Distortion:
    """One of the `FAMILIES` of transforms, with three strengths between -1 and 1."""

    family: str
    a: float
    b: float
    c: float

    def __call__(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        match self.family:
            case "colour":
                return _colour(x, *self._colours())
            case "shift":
                down, right = self._offsets(height, width)
                return F.pad(x, (right, -right, down, -down))
            case "cutout":
                mask = x.new_ones(height, width)
                mask[self._hole(height, width)] = 0
                return x * mask
            case "flip":
                return x.flip(3) if self.a > 0 else x
        return _warp(x, self._matrix(height, width)[None])

    def numbers(self, height: int, width: int) -> np.ndarray:
        """The same transform, in the form that `distort` takes."""
        colours = self._colours() if self.family == "colour" else (0, 1, 1)
        # The mask of the pixels that are kept is `base` plus the outer product of `rows` and `columns`.
        base, rows, columns = 1, np.zeros(height), np.zeros(width)
        if self.family == "cutout":
            hole = self._hole(height, width)
            rows[hole[0]], columns[hole[1]] = -1, 1
        elif self.family == "shift":
            down, right = self._offsets(height, width)
            base, rows[max(down, 0) : height + down], columns[max(right, 0) : width + right] = 0, 1, 1
        return np.concatenate([colours, self._matrix(height, width).ravel(), [base], rows, columns])

    def _colours(self) -> tuple[float, float, float]:
        return self.a / 2, 1 + self.b, 1 + self.c / 2

    def _offsets(self, height: int, width: int) -> tuple[int, int]:
        return round(self.a * height / 8), round(self.b * width / 8)

    def _hole(self, height: int, width: int) -> tuple[slice, slice]:
        top, left = int(((self.a + 1) / 2 - 0.25) * height), int(((self.b + 1) / 2 - 0.25) * width)
        return slice(max(top, 0), top + height // 2), slice(max(left, 0), left + width // 2)

    def _matrix(self, height: int, width: int) -> np.ndarray:
        """From where each pixel is taken, in coordinates from -1 to 1."""
        match self.family:
            case "scale":
                return np.array([[1.2**self.a, 0, 0], [0, 1.2**self.b, 0]])
            case "rotate":
                cos, sin = math.cos(math.radians(15 * self.a)), math.sin(math.radians(15 * self.a))
                return np.array([[cos, -sin, 0], [sin, cos, 0]])
            case "shift":
                down, right = self._offsets(height, width)
                return np.array([[1, 0, -2 * right / width], [0, 1, -2 * down / height]])
        return np.array([[-1 if self.family == "flip" and self.a > 0 else 1, 0, 0], [0, 1, 0]])


def draw_siamese(x: Tensor | Samples, flip: bool, rng: np.random.Generator) -> Transform:
    """One transform, for a real and a synthetic batch alike.

    "Dataset Condensation with Differentiable Siamese Augmentation": one family is picked per draw.
    """
    if len(x.shape) != (3 if isinstance(x, Samples) else 4):
        return unchanged
    return Distortion(FAMILIES[rng.integers(6 if flip else 5)], *rng.uniform(-1, 1, 3).tolist())


def count_numbers(height: int, width: int) -> int:
    """The length of `Distortion.numbers`."""
    return 10 + height + width


def distort(x: Tensor, numbers: Tensor) -> Tensor:
    """Apply `Distortion.numbers`. Every family takes the same operations, so one CUDA graph serves for all."""
    colours, matrix, base, rows, columns = numbers.split([3, 6, 1, *x.shape[2:]])
    return _resample(_colour(x, *colours), matrix.view(1, 2, 3)) * torch.addr(base, rows, columns)


def jitter(x: Tensor, strength: float, flip: bool, rng: np.random.Generator) -> Tensor:
    """A different small distortion for each sample, so that a tiny set trains like a larger one."""
    if x.dim() != 4 or not strength:
        return x
    matrices = np.eye(2, 3) + strength * rng.uniform(-0.2, 0.2, (len(x), 2, 3))
    if flip:
        matrices[:, :, 0] *= rng.choice([-1, 1], (len(x), 1))
    return _warp(x, matrices)


def _colour(x: Tensor, brightness: float | Tensor, saturation: float | Tensor, contrast: float | Tensor) -> Tensor:
    x = x + brightness
    x = torch.lerp(x.mean(1, keepdim=True), x, saturation)
    return torch.lerp(x.mean((1, 2, 3), keepdim=True), x, contrast)


def _warp(x: Tensor, matrices: np.ndarray) -> Tensor:
    return _resample(x, to_device(matrices.astype(np.float32), x.device))


def _resample(x: Tensor, matrices: Tensor) -> Tensor:
    grid = F.affine_grid(matrices, [len(matrices), *x.shape[1:]], align_corners=False)
    if x.requires_grad and not x.is_cpu:
        # On a GPU the backward pass of `grid_sample` adds in no fixed order, so its bits would not repeat.
        if len(grid) == 1 and x.shape[2:].numel() <= MOST_PIXELS:
            return resample_by_product(x, grid[0])
        return _resample(x.cpu(), matrices.cpu()).to(x.device)
    return F.grid_sample(x, grid.expand(len(x), -1, -1, -1), padding_mode="border", align_corners=False)


def resample_by_product(x: Tensor, grid: Tensor) -> Tensor:
    """Bilinear `grid_sample` with one grid for all images, as a matrix product."""

    def shares(places: Tensor, size: int) -> Tensor:
        pixels = (((places.flatten() + 1) * size - 1) / 2).clamp(0, size - 1)
        return (1 - (pixels[:, None] - torch.arange(size, device=x.device)).abs()).clamp(min=0)

    rows, columns = shares(grid[..., 1], x.shape[2]), shares(grid[..., 0], x.shape[3])
    matrix = (rows[:, :, None] * columns[:, None, :]).flatten(1)
    return (x.flatten(2) @ matrix.T).view(x.shape)
