"""Failure detection by heartbeat."""

from collections.abc import Collection

LONGEST_INTERVAL = 2.0


class Detector:
    """A client is dead once a ping has gone unanswered for `timeout` seconds.

    Pings are answered off the training thread, so a slow client is never taken for dead. At most
    one is outstanding per client: messages to the dead use up MPI's buffers for good.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._interval = min(timeout / 4, LONGEST_INTERVAL)
        self._heard: dict[int, float] = {}
        self._asked: dict[int, float] = {}
        self._checked: float | None = None

    def heard(self, client: int, now: float) -> None:
        self._heard[client] = now
        self.excuse(client)

    def excuse(self, client: int) -> None:
        self._asked.pop(client, None)

    def check(self, watched: Collection[int], now: float) -> tuple[list[int], list[int]]:
        """Whom to ping, and who is dead."""
        self._asked = {client: asked for client, asked in self._asked.items() if client in watched}
        if self._checked is not None and now - self._checked > self.timeout / 2:
            # It was this process that stood still, which says nothing about the others.
            self._asked = dict.fromkeys(self._asked, now)
        self._checked = now
        dead = [client for client, asked in self._asked.items() if now - asked > self.timeout]
        quiet = [c for c in watched if c not in self._asked and now - self._heard.setdefault(c, now) > self._interval]
        self._asked.update(dict.fromkeys(quiet, now))
        return quiet, dead
