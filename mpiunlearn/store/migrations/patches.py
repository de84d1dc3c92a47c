"""The model `patches` as releases up to 0.2 built it, which their runs and exports still need."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SIDE, GRID = 3, 3
# Pixels of natural images are alike over about this distance, and so is this share of their colours.
REACH, COMMON = 6.0, 0.9
FAINTEST, LEAST_CONTRAST, THRESHOLD = 0.1, 0.1, 0.25


def whitened_filters(count: int, channels: int) -> Tensor:
    """Each sums to zero, and has unit variance on the patches that the formula describes."""
    places = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).double()
    colours = COMMON + (1 - COMMON) * torch.eye(channels, dtype=torch.float64)
    covariance = torch.kron(colours, torch.exp(-torch.cdist(places, places) / REACH))
    centring = torch.eye(len(covariance), dtype=torch.float64) - 1 / len(covariance)
    covariance = centring @ covariance @ centring
    covariance /= covariance.diag().mean()
    variances, directions = torch.linalg.eigh(covariance)
    gains = variances.clamp(min=0).sqrt() / (variances + FAINTEST)
    filters = torch.randn(count, len(covariance), dtype=torch.float64) @ (directions * gains) @ directions.T @ centring
    filters /= (filters @ covariance * filters).sum(1, keepdim=True).sqrt()
    return filters.float().view(count, channels, SIDE, SIDE)


class Patches(nn.Module):
    filters: Tensor

    def __init__(self, shape: Sequence[int], classes: int, width: int = 128) -> None:
        super().__init__()
        self.register_buffer("filters", whitened_filters(width, shape[0]))
        self.head = nn.Linear(2 * width * GRID**2, classes)
        self.activation_bytes = 4 * width * shape[1] * shape[2]

    def forward(self, x: Tensor) -> Tensor:
        mean, square = (F.avg_pool2d(power.mean(1, keepdim=True), SIDE, 1) for power in (x, x * x))
        contrast = ((square - mean * mean).clamp(min=0) + LEAST_CONTRAST).sqrt()
        responses = F.conv2d(x.to(memory_format=torch.channels_last), self.filters) / contrast
        pooled = [F.adaptive_avg_pool2d(F.relu(side - THRESHOLD), GRID) for side in (responses, -responses)]
        return self.head(torch.cat(pooled, 1).flatten(1))
