"""An algorithm says what a local step does, what a client sends, and how it combines what it receives."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mpiunlearn.learning.optimisers import Optimiser
from mpiunlearn.learning.samples import Tensors
from mpiunlearn.learning.state import ClientState


class Inbox(NamedTuple):
    """What a client has at the end of a round. `degrees` and `samples` have its own entry too."""

    messages: Mapping[int, Tensors]
    """By sender. Other clients may be reading the same tensors, so they must not be changed."""
    degrees: Mapping[int, int]
    """How many neighbours each has."""
    samples: Mapping[int, int]
    """How many samples each has trained on, if the algorithm `counts_samples`."""
    members: int
    """How many clients there are."""
    hub: int | None = None
    """The client whose message stands for everybody's, if there is one."""


class Shares(NamedTuple):
    """What a client's local steps have counted for: in its own model, and in the average of all models."""

    own: float
    overall: float


class Algorithm(ABC):
    """The clients of a rank share one, so whatever it keeps of a client goes into that client's `algorithm_state`."""

    averages: ClassVar[bool] = True
    """Whether clients average their weights, so that an average model means something."""
    counts_samples: ClassVar[bool] = False
    """Whether a message says how many samples lie behind it. A client that sits a round out then sends none."""

    def __init__(self, options: Any = None) -> None:
        self.options = options

    def init(self, client: ClientState) -> Tensors:
        """The algorithm's own state, at the start and after an exact restart."""
        return {}

    def step(self, client: ClientState, optimiser: Optimiser, gradient: Tensor) -> None:
        """One local step."""
        optimiser.step(gradient)

    def after_steps(self, client: ClientState, round: int) -> None:  # noqa: B027
        """Called once the local steps of a training round are done."""

    def message(self, client: ClientState) -> Tensors:
        """What the client sends to each neighbour."""
        return {"weights": client.network.peek()}

    @abstractmethod
    def combine(self, client: ClientState, inbox: Inbox) -> Shares:
        """Take in the neighbours' messages."""

    def adopt(self, client: ClientState, sender: int, message: Tensors) -> None:
        """Start from another client's message, as one that joins does."""
        client.network.borrow(message["weights"])

    def on_membership_change(self, client: ClientState, leavers: Collection[int]) -> None:  # noqa: B027
        """Let go of whatever is kept of these clients apart from the weights."""

    def predict(self, client: ClientState, x: Tensor) -> Tensor:
        """The outputs for a batch."""
        return client.network.logits(x)


def average_weights(client: ClientState, inbox: Inbox, shares: Mapping[int, float]) -> None:
    """Summed in the order of the clients' numbers, so that the bits do not depend on who arrived first."""
    weights = {sender: message["weights"] for sender, message in inbox.messages.items()}
    weights[client.id] = client.network.peek()
    total = torch.zeros_like(weights[client.id])
    for number in sorted(shares):
        total.add_(weights[number], alpha=shares[number])
    client.network.load(total)
