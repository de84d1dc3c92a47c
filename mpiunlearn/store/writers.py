"""Where a host's clients put their metrics, checkpoints and records: in files of their own, or in the rank's."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Set
from typing import Any, Protocol

import msgspec

from mpiunlearn.store import checkpoints
from mpiunlearn.store.checkpoints import Checkpoint
from mpiunlearn.store.folder import RunFolder, publish, write_json
from mpiunlearn.store.metrics import ClientMetrics, RankMetrics
from mpiunlearn.store.records import ClientRecord

PUBLISH_INTERVAL = 1.0
SECONDS_PER_RECORD = 0.003
FLUSH_INTERVAL = 15.0


class Writer(Protocol):
    interval: float
    """Seconds between a client's records, when nothing is urgent."""

    def add(self, table: str, client: int, tick: int, rows: list[tuple]) -> None: ...

    def mark_milestone(self, tick: int) -> None: ...

    def save(self, client: int, checkpoint: Checkpoint, expected: Callable[[], set[int]]) -> None:
        """`expected` gives the host's clients that may yet save this tick."""

    def passed(self, client: int, tick: float) -> None:
        """This client will save nothing before this tick."""

    def held_back(self, tick: int) -> Set[int]:
        """Whose checkpoints of this tick wait for those of the host's other clients."""

    def publish(self, record: ClientRecord) -> None: ...

    def flush(self) -> None:
        """Write the records that are held back."""


class ClientFiles:
    interval = PUBLISH_INTERVAL

    def __init__(self, folder: RunFolder, clients: Collection[int]) -> None:
        self._folder = folder
        self._metrics = {client: ClientMetrics(folder, client) for client in clients}
        self._flushed = defaultdict[int, float](float)

    def add(self, table: str, client: int, tick: int, rows: list[tuple]) -> None:
        self._metrics[client].add(table, client, tick, rows)

    def mark_milestone(self, tick: int) -> None:
        checkpoints.mark_milestone(self._folder, tick)

    def save(self, client: int, checkpoint: Checkpoint, expected: Callable[[], set[int]]) -> None:
        self._metrics[client].flush()
        checkpoints.write(self._folder, client, checkpoint)

    def passed(self, client: int, tick: float) -> None:
        pass

    def held_back(self, tick: int) -> Set[int]:
        return set()

    def publish(self, record: ClientRecord) -> None:
        client, now = record.client, time.monotonic()
        if record.state != "running" or now - self._flushed[client] > FLUSH_INTERVAL:
            self._metrics[client].flush()
            self._flushed[client] = now
        write_json(self._folder.client_file(client), self._folder.stamp() | record.plain(), durable=False)

    def flush(self) -> None:
        pass


class RankFiles:
    """Clients reach a tick at different times, so a checkpoint is held until the last of them has come or gone."""

    def __init__(self, folder: RunFolder, clients: Collection[int], rank: int) -> None:
        self._folder, self._rank, self._metrics = folder, rank, RankMetrics(folder, rank)
        self.interval = max(PUBLISH_INTERVAL, SECONDS_PER_RECORD * len(clients))
        self._held: dict[int, tuple[dict[int, Checkpoint], set[int]]] = {}
        self._milestones: set[int] = set()
        self._records: dict[int, msgspec.Raw] = {}
        self._unheard, self._running = set(clients), set(clients)
        self._published, self._flushed, self._dirty = 0.0, time.monotonic(), False

    def add(self, table: str, client: int, tick: int, rows: list[tuple]) -> None:
        self._metrics.add(table, client, tick, rows)

    def mark_milestone(self, tick: int) -> None:
        if tick not in self._milestones:
            self._milestones.add(tick)
            checkpoints.mark_milestone(self._folder, tick)

    def save(self, client: int, checkpoint: Checkpoint, expected: Callable[[], set[int]]) -> None:
        tick = checkpoint.memory.tick
        if tick not in self._held:
            self._held[tick] = {}, expected()
        self._held[tick][0][client] = checkpoint
        self.passed(client, tick + 1)

    def passed(self, client: int, tick: float) -> None:
        for earlier in sorted(each for each in self._held if each < tick):
            saved, awaited = self._held[earlier]
            awaited.discard(client)
            if not awaited:
                del self._held[earlier]
                self._metrics.flush()
                checkpoints.write_pack(self._folder, earlier, self._rank, saved)

    def held_back(self, tick: int) -> Set[int]:
        return self._held[tick][0].keys() if tick in self._held else set()

    def publish(self, record: ClientRecord) -> None:
        client, now, first = record.client, time.monotonic(), bool(self._unheard)
        self._records[client], self._dirty = msgspec.Raw(msgspec.json.encode(record)), True
        self._unheard.discard(client)
        if record.state == "running":
            self._running.add(client)
        else:
            self._running.discard(client)
            self.passed(client, float("inf"))
        if not self._running or now - self._flushed > FLUSH_INTERVAL:
            self._metrics.flush()
            self._flushed = now
        pressing = record.plays_dead or not self._running or (first and not self._unheard)
        if pressing or now - self._published > self.interval:
            self.flush()

    def flush(self) -> None:
        if self._dirty:
            document: dict[str, Any] = self._folder.stamp()
            document["clients"] = list(self._records.values())
            publish(self._folder.rank_file(self._rank), msgspec.json.encode(document))
            self._published, self._dirty = time.monotonic(), False
