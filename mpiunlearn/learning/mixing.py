"""Mixing rules: one row of the mixing matrix, from what the frames say."""

from collections.abc import Mapping

import torch
from torch import Tensor


def metropolis(me: int, degrees: Mapping[int, int]) -> dict[int, float]:
    row = {client: 1 / (1 + max(degrees[me], degree)) for client, degree in sorted(degrees.items()) if client != me}
    return row | {me: 1 - sum(row.values())}


def fedavg(samples: Mapping[int, int]) -> dict[int, float]:
    total = sum(samples.values())
    return {client: count / total if total else 1 / len(samples) for client, count in samples.items()}


def weighted_sum(row: Mapping[int, float], vectors: Mapping[int, Tensor]) -> Tensor:
    """Summed in rank order, so that the bits do not depend on who arrived first."""
    total = torch.zeros_like(next(iter(vectors.values())))
    for client in sorted(row):
        total.add_(vectors[client], alpha=row[client])
    return total
