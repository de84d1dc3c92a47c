"""Pass samples through a body so that no sample's features depend on any other sample, down to the last bit.

Otherwise what remains after a request could still differ with what was erased.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from mpiunlearn.learning.samples import Samples

Progress = Callable[[int, int], None]
"""Hears for how many samples of a set the features are done, and of how many."""


class Extractor:
    """Computes what enters `head`, the last linear layer of `module`.

    Samples go one at a time, unless the module names a `feature_batch`. Then each batch is padded to that size,
    so that the same kernels always run.
    """

    def __init__(self, module: nn.Module, head: nn.Module, example: Tensor) -> None:
        self._module, self._head = module, head
        self.batch_size: int = getattr(module, "feature_batch", 1)
        if self.batch_size > 1 and not self._treats_all_places_alike(example):
            self.batch_size = 1

    def batches(self, samples: Samples) -> Iterator[Tensor]:
        """The inputs in order, as `__call__` takes them."""
        for piece in samples.pieces():
            yield from piece.split(self.batch_size) if len(piece) else ()

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """A row of features for each of up to `batch_size` samples."""
        padded = x.new_zeros(self.batch_size, *x.shape[1:])
        padded[: len(x)] = x
        seen: list[Tensor] = []
        with self._head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self._module(padded)
        return seen[-1].reshape(self.batch_size, -1)[: len(x)].to(torch.float32, copy=True)

    def _treats_all_places_alike(self, example: Tensor) -> bool:
        """A processor's kernels may round the last rows of a batch otherwise than the first."""
        x = torch.randn(self.batch_size, *example.shape[1:], generator=torch.Generator().manual_seed(0))
        x = x.to(example.device)
        return torch.equal(self(x.roll(1, 0)), self(x).roll(1, 0))
