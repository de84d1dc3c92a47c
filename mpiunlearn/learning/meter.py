"""Seconds by activity."""

import time
from collections import defaultdict
from typing import Self

import torch

ACTIVITIES = ("train", "distil", "exchange", "evaluate", "unlearn", "store")


class Meter:
    """On a CPU it counts this thread's processor time, so ranks that share cores do not inflate it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self.clock = time.thread_time if device.type == "cpu" else time.perf_counter
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._stack: list[str] = []
        self._since = 0.0

    def __call__(self, activity: str) -> Self:
        """For a `with`. An activity within another pauses the outer one."""
        if self._stack:
            self._book()
        else:
            self._since = self.clock()
        self._stack.append(activity)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._is_cuda and len(self._stack) == 1:
            torch.cuda.synchronize(self._device)
        self._book()
        self._stack.pop()

    def add(self, activity: str, seconds: float) -> None:
        self._seconds[activity] += seconds

    def take(self) -> dict[str, float]:
        return {activity: self._seconds.pop(activity, 0.0) for activity in ACTIVITIES}

    def _book(self) -> None:
        now = self.clock()
        self._seconds[self._stack[-1]] += now - self._since
        self._since = now
