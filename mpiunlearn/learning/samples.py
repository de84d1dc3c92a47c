"""Labelled samples on a client's device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Arrays = dict[str, np.ndarray]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Move a host array without making the host wait for the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass(frozen=True)
class Samples:
    """Labels stay on the host, so that batching by class never waits for a GPU."""

    x: Tensor
    labels: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], device: torch.device) -> "Samples":
        return cls(torch.tensor(arrays["x"], device=device), np.array(arrays["y"], dtype=np.int64))

    @classmethod
    def join(cls, parts: Sequence["Samples"]) -> "Samples":
        return cls(torch.cat([part.x for part in parts]), np.concatenate([part.labels for part in parts]))

    def arrays(self) -> Arrays:
        return {"x": self.x.detach().cpu().numpy().copy(), "y": self.labels}

    @property
    def y(self) -> Tensor:
        return to_device(self.labels, self.x.device)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: np.ndarray) -> "Samples":
        """The samples at these positions, or under this mask."""
        index = np.flatnonzero(which) if which.dtype == bool else which
        return Samples(self.x[to_device(index, self.x.device)], self.labels[index])

    def by_class(self) -> Iterator[tuple[int, "Samples"]]:
        for label in np.unique(self.labels):
            yield int(label), self[self.labels == label]

    def draw(self, count: int, rng: np.random.Generator) -> "Samples":
        """Up to `count` samples, without replacement."""
        return self[rng.permutation(len(self))[:count]]

    def epoch(self, batch_size: int, rng: np.random.Generator) -> Iterator["Samples"]:
        order = rng.permutation(len(self))
        for start in range(0, len(self), batch_size):
            yield self[order[start : start + batch_size]]

    def forever(self, batch_size: int, rng: np.random.Generator) -> Iterator["Samples"]:
        """Full batches, epoch after epoch. Empty data gives none."""
        size = min(batch_size, len(self))
        while size:
            yield from (batch for batch in self.epoch(size, rng) if len(batch) == size)
