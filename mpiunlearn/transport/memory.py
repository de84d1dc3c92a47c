"""Clients as threads of one process: the same bits as over MPI, with no launcher."""

import threading
from collections import deque

PAUSE = 0.1


class MemoryTransport:
    def __init__(self, rank: int, world: list["MemoryTransport"]) -> None:
        self.rank = rank
        self.bell = threading.Event()
        self._world = world
        self._inbox: deque[tuple[int, bytearray]] = deque()

    @classmethod
    def world(cls, size: int) -> list["MemoryTransport"]:
        world: list[MemoryTransport] = []
        world.extend(cls(rank, world) for rank in range(size))
        return world

    def send(self, client: int, data: bytes) -> None:
        self._world[client]._inbox.append((self.rank, bytearray(data)))
        self._world[client].bell.set()

    def receive(self) -> list[tuple[int, bytearray]]:
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def pause(self, expecting: bool) -> float:
        return PAUSE

    def is_sending(self) -> bool:
        return False
