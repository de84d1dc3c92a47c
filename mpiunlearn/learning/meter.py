"""Seconds by activity."""

import time
from collections import defaultdict, deque
from typing import Any, Self

import torch

ACTIVITIES = ("train", "distil", "exchange", "evaluate", "unlearn", "store")


class Meter:
    """On a CPU it counts this thread's processor time, so ranks that share cores do not inflate it.

    On a GPU it puts events into the stream of work, and waits for them only when the seconds are taken.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self.clock = time.thread_time if device.type == "cpu" else time.perf_counter
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._stack: list[str] = []
        self._since: Any = 0.0
        self._pending: deque[tuple[str, torch.cuda.Event, torch.cuda.Event]] = deque()

    def __call__(self, activity: str) -> Self:
        """For a `with`. An activity within another pauses the outer one."""
        if self._stack:
            self._book()
        else:
            self._since = self._now()
        self._stack.append(activity)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._book()
        self._stack.pop()
        if not self._stack:
            self._collect(wait=False)

    def add(self, activity: str, seconds: float) -> None:
        self._seconds[activity] += seconds

    def take(self) -> dict[str, float]:
        self._collect(wait=True)
        return {activity: self._seconds.pop(activity, 0.0) for activity in ACTIVITIES}

    def _now(self) -> Any:
        if self._is_cuda:
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        return self.clock()

    def _book(self) -> None:
        now = self._now()
        if self._is_cuda:
            self._pending.append((self._stack[-1], self._since, now))
        else:
            self._seconds[self._stack[-1]] += now - self._since
        self._since = now

    def _collect(self, wait: bool) -> None:
        while self._pending and (wait or self._pending[0][2].query()):
            activity, start, end = self._pending.popleft()
            end.synchronize()
            self._seconds[activity] += start.elapsed_time(end) / 1000
