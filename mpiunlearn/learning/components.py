"""The parts of a client's state. Each is named arrays, and says whose data it derives from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto

import numpy as np
import torch

from mpiunlearn.common.arrays import Arrays, nest, under
from mpiunlearn.learning.network import Network
from mpiunlearn.learning.optimisers import SGD, AdamW, Optimiser
from mpiunlearn.learning.samples import Tensors
from mpiunlearn.learning.settings import TrainSettings


class Origin(Enum):
    OWN_ROWS = auto()
    """Only the rows that the client still has. It outlasts a restart."""
    ALL_CLIENTS = auto()
    """Anybody who has taken part in training. An exact restart resets it."""
    FORGOTTEN = auto()
    """Perhaps the very data that a request is about. It is kept and stored only while that request is served."""


class Component(ABC):
    origin: Origin
    prefixes: tuple[str, ...]
    """How the names of its arrays begin."""

    @abstractmethod
    def arrays(self) -> Arrays:
        """What a checkpoint stores of it. Later changes to the component leave these alone."""

    @abstractmethod
    def load(self, arrays: Arrays) -> None:
        """Take its own arrays out of a checkpoint's."""

    @abstractmethod
    def reset(self) -> None:
        """Go back to before any data was seen."""


class NamedTensors(Component):
    """Tensors of any type, such as an algorithm's own. `initial` makes them afresh."""

    def __init__(self, name: str, origin: Origin, device: torch.device, initial: Callable[[], Tensors]) -> None:
        self.name, self.origin, self.prefixes = name, origin, (f"{name}/",)
        self._device, self._initial = device, initial
        self.tensors = initial()

    def arrays(self) -> Arrays:
        return nest(self.name, {name: tensor.cpu().numpy().copy() for name, tensor in self.tensors.items()})

    def load(self, arrays: Arrays) -> None:
        stored = under(self.name, arrays)
        self.tensors = {name: torch.tensor(array, device=self._device) for name, array in stored.items()}

    def reset(self) -> None:
        self.tensors = self._initial()


class Scratch(Component):
    """Arrays that last until a request is served."""

    origin = Origin.FORGOTTEN

    def __init__(self, name: str) -> None:
        self.name, self.prefixes = name, (f"{name}/",)
        self.values: dict[str, np.ndarray] = {}

    def arrays(self) -> Arrays:
        return nest(self.name, self.values)

    def load(self, arrays: Arrays) -> None:
        self.values = under(self.name, arrays)

    def reset(self) -> None:
        self.values = {}


class OptimiserState(Component):
    """AdamW's moments go on from round to round. SGD's momentum starts afresh, so it leaves nothing to store."""

    origin, prefixes = Origin.ALL_CLIENTS, ("optimiser/",)

    def __init__(self) -> None:
        self._adamw: AdamW | None = None
        self._stored: Arrays = {}

    def optimiser(self, network: Network, train: TrainSettings, round: int) -> Optimiser:
        if train.optimizer != "adamw":
            self.reset()  # a branch may have taken over the moments of another optimiser
            return SGD(network.parameters, train.rate(round), train.momentum, train.weight_decay)
        if self._adamw is None:
            self._adamw = AdamW(network.parameters, train.lr, train.weight_decay)
            if self._stored:
                self._adamw.load(self._stored)
        self._adamw.tensor, self._adamw.lr = network.parameters, train.rate(round)
        return self._adamw

    def arrays(self) -> Arrays:
        return nest("optimiser", self._adamw.state() if self._adamw else self._stored)

    def load(self, arrays: Arrays) -> None:
        self._adamw, self._stored = None, under("optimiser", arrays)

    def reset(self) -> None:
        self._adamw, self._stored = None, {}
