"""A trace is what a client keeps beside its model, so that a method can use it later."""

import re
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mpiunlearn.common.arrays import Arrays
from mpiunlearn.common.settings import Settings
from mpiunlearn.learning.state import ClientState
from mpiunlearn.learning.steps import LocalStep


class Trace:
    """The base class of what a client keeps beside its model. A subclass fills `tensors` from the hooks."""

    Options: ClassVar[type[Settings]] = Settings
    """A nested subclass of `Settings`, with the trace's keys under `traces.NAME`."""
    name: ClassVar[str]
    """By default the class's name, in lower case with underscores."""
    section: ClassVar[str | None] = None
    """The name of another trace, whose options it shares."""
    cached: ClassVar[bool] = False
    """Stayers need the leaver's: neighbours keep a copy in case it crashes, and it travels with the request."""
    history_free: ClassVar[bool] = False
    """It depends on the client's data alone. It sees no training, and `prepare` sees the initial model."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def __init__(self, client: ClientState, options: Any) -> None:
        self.client = client
        """The `ClientState` whose trace this is."""
        self.options = options
        """The config's values for `Options`."""
        self.tensors: dict[str, Tensor] = {}
        """The trace itself, by name. It is checkpointed, and is what phases gather or sum."""

    def objection(self) -> str | None:
        """Why it cannot be made for this model, as the words that follow a method's name. No data is at hand."""
        return None

    def prepare(self) -> None:
        """Called when the trace is needed and `tensors` is empty."""

    def on_step(self, round: int, step: LocalStep) -> None:
        """Called before each local step on the client's own samples moves the weights; `step.batch` has them.

        `round` counts the training rounds before it, so all of a request's `turn.train()` rounds have the same.
        """

    def on_round(self, round: int, start: Tensor, local: Tensor) -> None:
        """Called after such a round and any mixing, with the parameters from before and after the local steps."""

    def on_forget(self, classes: list[int]) -> None:
        """Called when the client has dropped these classes or, if there are none, single samples. A plugin's
        history-free trace is then made anew, whatever this does."""
        if self.history_free:
            self.tensors = {}

    def on_rescale(self) -> None:
        """The client's inputs or classes are encoded otherwise from now on."""
        self.tensors = {}

    def for_others(self, classes: list[int]) -> Arrays:
        """The copy of a cached trace that others get: for these classes, or for the whole client."""
        return self.state()

    def shared(self) -> Arrays:
        """What a phase gathers or sums. Nobody changes these arrays."""
        return self.state()

    def noisy(self, multiplier: float) -> Arrays:
        """For `privacy`: a state under Gaussian noise of `multiplier` times the most that one record can change."""
        raise NotImplementedError

    @classmethod
    def can_be_private(cls) -> bool:
        return cls.noisy is not Trace.noisy and cls.history_free and not cls.cached

    def state(self) -> Arrays:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.tensors.items()}

    def load(self, state: Arrays) -> None:
        # Labels stay on the host, like those of `Samples`.
        self.tensors = {
            name: torch.tensor(array, device="cpu" if array.dtype == np.int64 else self.client.device)
            for name, array in state.items()
        }
