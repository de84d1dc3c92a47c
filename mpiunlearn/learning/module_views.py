"""Keep a module's tensors views of the flat weights, whatever its `forward` assigns to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor, nn


@dataclass(frozen=True)
class Slot:
    """The attribute `name` of `layer` should be `tensor`, on the memory of `view`. Tied weights have several slots."""

    layer: nn.Module
    name: str
    tensor: Tensor
    view: Tensor

    @property
    def content(self) -> Tensor | None:
        return getattr(self.layer, self.name, None)


class Views:
    """Finds the tensors that have left the flat weights, and puts them back.

    A max-norm constraint assigns `weight.data`, an RNN's `flatten_parameters` calls `set_`, and running statistics
    are often a buffer that is replaced. The check compares addresses, so it reads no values and waits for no GPU.
    """

    def __init__(self, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        """The `tensors` are views of the flat weights at this point."""
        views = {id(tensor): tensor.data for tensor in tensors}
        self._slots = [
            Slot(layer, name, tensor, views[id(tensor)])
            for layer in module.modules()
            for name, tensor in chain(layer._parameters.items(), layer._buffers.items())
            if tensor is not None and id(tensor) in views
        ]

    def replacements(self) -> list[tuple[Tensor, Tensor]]:
        """Pairs of a parameter that trains, and another that the module has put in its place."""
        pairs = {}
        for slot, found in self._strays():
            if found is not slot.tensor and found.requires_grad and slot.tensor.requires_grad:
                pairs[id(found)] = slot.tensor, found
        return list(pairs.values())

    def keep_changes(self) -> None:
        """Copy what the module assigned into the flat weights. Call it after the backward pass, which reads them."""
        # All are cloned first, as one tensor may have been given another's memory.
        changes = [(slot, found.detach().clone()) for slot, found in self._strays()]
        for slot, value in changes:
            slot.view.copy_(value.reshape_as(slot.view))
            _put_back(slot)

    def drop_changes(self) -> None:
        """Point the module at the flat weights again, as they are."""
        for slot, _ in self._strays():
            _put_back(slot)

    def _strays(self) -> list[tuple[Slot, Tensor]]:
        strays = []
        for slot in self._slots:
            found = slot.content
            if found is None or (found is slot.tensor and found.is_set_to(slot.view)):
                continue
            if found.numel() == slot.view.numel():
                strays.append((slot, found))
            # A buffer that is replaced by one of another size, such as a cache, stays with its client as a leftover.
            elif found is slot.tensor or isinstance(found, nn.Parameter):
                raise ValueError(f"{type(slot.layer).__name__}.{slot.name} changes its size, so it cannot be averaged")
        return strays


def _put_back(slot: Slot) -> None:
    slot.tensor.data = slot.view
    setattr(slot.layer, slot.name, slot.tensor)
