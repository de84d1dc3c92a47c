"""A stand-in for CUDA graphs on a CPU, and models that cannot be captured."""

import random

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mpiunlearn.learning.executors.capture import Lane

HOST_WORK = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "is_nonzero", "equal", "lift_fresh")


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def outline(self):
        """Each operation, with the shapes of its tensors and its other arguments."""
        return [str(tree_map_only(torch.Tensor, lambda tensor: tensor.shape, call)) for call in self.calls]

    def host_work(self):
        return [str(func) for func, *_ in self.calls if any(name in str(func) for name in HOST_WORK)]


class FrozenLane(Lane):
    """As with a CUDA graph, a replay runs no code of the function's: only its operations, on the tensors of then."""

    def capture(self, function):
        with Recording() as recording:
            function()

        @torch.no_grad()
        def replay():
            fresh = {}
            for func, args, kwargs, then in recording.calls:
                args, kwargs = tree_map_only(torch.Tensor, lambda old: fresh.get(id(old), old), (args, kwargs))
                now = func(*args, **kwargs)
                fresh.update(zip(map(id, tree_leaves(then)), tree_leaves(now), strict=True))

        return replay


class WatchedLane(Lane):
    """Keeps what each replay of each captured function did."""

    def __init__(self):
        super().__init__()
        self.replays = []

    def capture(self, function):
        self.replays.append(own := [])

        def replay():
            with Recording() as recording:
                function()
            own.append(recording)

        return replay


class FailingLane(Lane):
    """Its captures fail once so many have worked."""

    def __init__(self, working):
        super().__init__()
        self.working = working

    def capture(self, function):
        self.working -= 1
        if self.working < 0:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nSearch for it")
        return function


class FaultyLane(Lane):
    """Its replays leave out one kind of piece."""

    def __init__(self, left_out):
        super().__init__()
        self.left_out = left_out

    def capture(self, function):
        return (lambda: None) if function.func.__name__ == self.left_out else function


class Awkward(nn.Linear):
    def __init__(self, shape, classes, habit):
        super().__init__(64, classes)
        self.habit, self.calls = habit, 0

    def forward(self, x):
        logits = super().forward(x.flatten(1))
        match self.habit:
            case "reads":
                return logits / 2 if x.max() > 0 else logits
            case "selects":
                return logits + x[x > 0].mean()
            case "uploads":
                return logits + torch.tensor([0.1] * self.out_features, device=x.device)
            case "counts":
                self.calls += self.training
                return logits * (1 + self.calls / 10)
            case "draws":
                return logits + 0 * random.random()
        return logits


class Hungry(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(64, classes)

    def forward(self, x):
        if self.training and len(x) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return super().forward(x.flatten(1))
