"""What training changes in a module besides the weights that are sent, such as BatchNorm's count of batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpiunlearn.common.arrays import Arrays


class ModuleBuffers:
    """Buffers, tensors and numbers that the module had when it was built. Those that have changed are stored.

    So is the rest of the state dict if it is to be `whole`, that is, readable without the file of initial weights.
    """

    def __init__(self, module: nn.Module, sent: Sequence[Tensor], whole: bool) -> None:
        self._always = set(module.state_dict()) if whole else set()
        self._sent = {id(tensor): tensor for tensor in sent}
        self._places = {name: (owner, attribute) for name, owner, attribute in _places(module)}
        self._initial = {name: _array(getattr(*place)) for name, place in self._places.items()}

    def _current(self) -> Iterator[tuple[str, Any]]:
        """A buffer that the module has replaced by one of another size is no longer among the weights."""
        values = ((name, getattr(*place, None)) for name, place in self._places.items())
        return ((name, v) for name, v in values if isinstance(v, Tensor | int | float) and id(v) not in self._sent)

    def state(self) -> Arrays:
        arrays = ((name, _array(value)) for name, value in self._current())
        return {name: now for name, now in arrays if name in self._always or self._has_changed(name, now)}

    def _has_changed(self, name: str, now: np.ndarray) -> bool:
        return not np.array_equal(now, self._initial[name], equal_nan=True)

    def load(self, state: Arrays) -> None:
        for name, array in ({name: self._initial[name] for name in self.state()} | state).items():
            old = getattr(*self._places[name])
            if id(old) in self._sent and old.numel() == array.size:
                old.copy_(torch.tensor(array).view_as(old))
            elif isinstance(old, Tensor):
                shape = old.shape if old.numel() == array.size else array.shape
                setattr(*self._places[name], torch.tensor(array, device=old.device).view(shape))
            else:
                setattr(*self._places[name], array.item())

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """In this block the module works on copies, and afterwards it has the originals again."""
        originals = [(place, getattr(*place, None)) for place in self._places.values()]
        for place, value in originals:
            if isinstance(value, Tensor) and id(value) not in self._sent and not isinstance(value, nn.Parameter):
                setattr(*place, value.clone())
        try:
            yield
        finally:
            for place, value in originals:
                if getattr(*place, None) is not value:
                    setattr(*place, value)


def _places(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for path, owner in module.named_modules():
        for attribute, value in (vars(owner) | dict(owner.named_buffers(recurse=False))).items():
            is_tensor = isinstance(value, Tensor) and not value.requires_grad and not value.is_sparse
            if is_tensor or (isinstance(value, int | float) and attribute != "training"):
                yield f"{path}.{attribute}".lstrip("."), owner, attribute


def _array(value: Tensor | float) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.float() if value.dtype == torch.bfloat16 else value
        return np.array(value.numpy(force=True), ndmin=1)
    return np.array([value])
