"""An executor runs the local steps of a rank's clients, and owns the device. This one takes any module."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from mpiunlearn.common.arrays import Snapshots
from mpiunlearn.learning.device import CPU, seed_torch
from mpiunlearn.learning.meter import Meter
from mpiunlearn.learning.network import Network
from mpiunlearn.learning.samples import Tensors, to_device
from mpiunlearn.learning.state import ClientState
from mpiunlearn.learning.steps import LocalRound, Steps, run_steps
from mpiunlearn.learning.tasks.base import Task

MessageLayout = list[list[Any]]
"""The name, type and shape of each tensor in a message's bytes."""


class LocalWork(NamedTuple):
    """One client's steps of a round. `seed` is for layers such as dropout, which draw from PyTorch's own generator."""

    client: ClientState
    steps: Steps[None]
    seed: int
    meter: Meter
    activity: str = "train"
    """What the meter books the time as."""


class Executor:
    """Each client has a module of its own, and takes its steps as soon as they are submitted."""

    def __init__(self, device: torch.device = CPU) -> None:
        self.device = device
        self.snapshots = Snapshots()

    def in_words(self, client: ClientState) -> str:
        """How this client's steps are taken, for `check`."""
        return "each client takes its own steps"

    # Models.

    def network(self, task: Task) -> Network:
        """A client's model, with the initial weights."""
        return task.new_network()

    def restart(self, task: Task, network: Network) -> None:
        """The module is built anew, since it could have kept anything."""
        network.install(task.new_module())

    # Local steps. An executor that holds some back says so in `waiting`, and is then asked to `run`.

    def submit(self, work: LocalWork) -> None:
        seed_torch(self.device, work.seed)
        with work.meter(work.activity):
            run_steps(work.steps)

    def take_round(self, work: LocalRound) -> torch.Tensor | None:
        """Take a whole round at once, and return its mean loss; or leave all as it is, and return None."""
        return None

    @property
    def waiting(self) -> Collection[int]:
        """The clients whose steps are not done."""
        return ()

    @property
    def is_full(self) -> bool:
        """Whether enough clients wait that more would not make `run` any cheaper."""
        return False

    def run(self) -> list[int]:
        """Take some of the waiting steps, and return the clients whose work that ends."""
        return []

    # Messages.

    def to_bytes(self, tensors: Tensors) -> tuple[MessageLayout, memoryview]:
        """A copy on the host."""
        layout, flat = self._flatten(tensors)
        return layout, self._download(flat).data

    def to_tensors(self, layout: MessageLayout, payload: bytes | memoryview) -> Tensors:
        """On the device, and only to be read."""
        array = np.frombuffer(payload, np.uint8)
        return self._split(layout, to_device(array if array.flags.writeable else array.copy(), self.device))

    @staticmethod
    def _flatten(tensors: Tensors) -> tuple[MessageLayout, torch.Tensor]:
        """As bytes. The widest types come first, so that each tensor is aligned."""
        ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
        layout = [[name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)] for name, tensor in ordered]
        return layout, torch.cat([tensor.reshape(-1).view(torch.uint8) for _, tensor in ordered])

    @staticmethod
    def _download(flat: torch.Tensor) -> np.ndarray:
        return (torch.empty_like(flat, device=CPU, pin_memory=True).copy_(flat) if flat.is_cuda else flat).numpy()

    @staticmethod
    def _split(layout: MessageLayout, flat: torch.Tensor) -> Tensors:
        tensors, start = {}, 0
        for name, type_name, shape in layout:
            dtype = getattr(torch, type_name)
            end = start + math.prod(shape) * dtype.itemsize
            tensors[name], start = flat[start:end].view(dtype).view(shape), end
        return tensors
