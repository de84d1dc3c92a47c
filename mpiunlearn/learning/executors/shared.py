"""One module for all the clients of a rank. Each keeps its own weights, and the module is pointed at them in turn."""

import torch
from torch import Tensor, nn

from mpiunlearn.learning.executors.plain import Executor, MessageLayout
from mpiunlearn.learning.models.plain import is_plain
from mpiunlearn.learning.module_buffers import ModuleBuffers
from mpiunlearn.learning.network import Network
from mpiunlearn.learning.samples import Tensors
from mpiunlearn.learning.tasks.base import Task


class SharingExecutor(Executor):
    """A client then costs little more than its weights and its samples. It gives the plain executor's bits.

    A module that could keep anything is not shared.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._modules: dict[Task, SharedModule | None] = {}
        self._last_message: tuple[object, Tensors] = None, {}

    def network(self, task: Task) -> Network:
        if task.model.trainable == "all" and task not in self._modules:
            network = task.new_network()
            self._modules[task] = SharedModule(network) if is_plain(network.module) else None
        shared = self._modules.get(task)
        return SharedNetwork(shared) if shared else task.new_network()

    def restart(self, task: Task, network: Network) -> None:
        if isinstance(network, SharedNetwork):
            network.restart()
        else:
            super().restart(task, network)

    def to_tensors(self, layout: MessageLayout, payload: bytes | memoryview) -> Tensors:
        """Clients that get the very same message, as from a hub, share its tensors."""
        if self._last_message[0] is not payload:
            self._last_message = payload, super().to_tensors(layout, payload)
        return self._last_message[1]


class SharedModule:
    """The module must be plain, so that nothing of one client is in it when the next has its turn."""

    def __init__(self, network: Network) -> None:
        self.network, self.initial = network, network.weights
        self._current = network.weights
        network.buffers = ModuleBuffers(nn.Module(), [], False)

    def with_weights(self, weights: Tensor) -> Network:
        if weights is not self._current:
            self._current = weights
            for tensor, view in zip(self.network.trainable, self.network.split(weights), strict=True):
                tensor.data = view
        return self.network


class SharedNetwork(Network):
    """`module` and `trainable` are this client's only until another client computes.

    Borrowed weights are copied only when the client could change them, so one that sits a round out costs no memory.
    """

    def __init__(self, shared: SharedModule) -> None:
        vars(self).update(vars(shared.network))
        self._shared, self.samples_processed = shared, 0
        self.restart()

    def restart(self) -> None:
        self.borrow(self._shared.initial)

    def borrow(self, weights: Tensor) -> None:
        self._weights, self._borrowed = weights, True

    def peek(self) -> Tensor:
        return self._weights

    @property
    def weights(self) -> Tensor:  # type: ignore[override]
        if self._borrowed:
            self._weights, self._borrowed = self._weights.clone(), False
        return self._weights

    @property
    def parameters(self) -> Tensor:  # type: ignore[override]
        return self.weights

    @property
    def module(self) -> nn.Module:  # type: ignore[override]
        return self._shared.with_weights(self.weights).module

    @property
    def trainable(self) -> list[Tensor]:  # type: ignore[override]
        return self._shared.with_weights(self.weights).trainable
