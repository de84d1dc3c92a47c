"""Metrics and events, in a series of small files for each client or rank, so a write costs the same in any round."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpiunlearn.common.errors import InputError
from mpiunlearn.store import hdf5
from mpiunlearn.store.folder import RunFolder

TICKS_PER_FILE = 64
MOST_ROWS = 200_000
Rows = tuple[np.ndarray, np.ndarray]
Keep = Callable[[np.ndarray, np.ndarray], Any]
TABLES = {
    "metrics": np.dtype([("tick", "i4"), ("round", "i4"), ("phase", "S32"), ("metric", "S24"), ("value", "f8")]),
    "events": np.dtype([("tick", "i4"), ("round", "i4"), ("event", "S16"), ("subject", "i4"), ("time", "f8")]),
}
UNITS = {
    "tick": "finished rounds of any kind",
    "round": "finished training rounds",
    "*_accuracy, backdoor_success": "share, 0 to 1",
    "canary_score": "standard deviations",
    "loss, test_loss": "mean cross-entropy, nats",
    "seconds_wall": "elapsed seconds",
    "seconds_*": "processor seconds on a CPU, elapsed seconds on a GPU",
    "samples_processed": "samples",
    "bytes_sent": "bytes",
    "time": "seconds since 1970",
}


def _path(folder: RunFolder, client: int, part: int) -> Path:
    return folder.metrics / f"client-{client:04}.{part:05}.h5"


class ClientMetrics:
    """A client's rows, in a file for every 64 ticks. Each row is as in `TABLES`."""

    def __init__(self, folder: RunFolder, client: int) -> None:
        self._folder, self._client = folder, client
        self._part = (folder.manifest.resume_tick or 0) // TICKS_PER_FILE
        self._rows: dict[str, list[Any]] = {table: [] for table in TABLES}
        self._dirty = False
        if (path := _path(folder, client, self._part)).exists():
            self._rows = {table: rows.tolist() for table, rows in hdf5.read(path)[0].items()}

    def add(self, table: str, client: int, tick: int, rows: list[tuple]) -> None:
        if tick // TICKS_PER_FILE > self._part:
            self.flush()
            self._part, self._rows = tick // TICKS_PER_FILE, {table: [] for table in TABLES}
        self._rows[table] += rows
        self._dirty = True

    def flush(self) -> None:
        if self._dirty:
            tables = {table: np.array(rows, TABLES[table]) for table, rows in self._rows.items()}
            stamp = self._folder.stamp(client=self._client, units=UNITS)
            hdf5.write(_path(self._folder, self._client, self._part), tables, stamp)
            self._dirty = False


class RankMetrics:
    """The rows of a rank's clients. Each flush adds a file, in which `TABLE_clients` says whose each row is."""

    def __init__(self, folder: RunFolder, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._rows: dict[str, list[tuple]] = {table: [] for table in TABLES}
        self._clients: dict[str, list[int]] = {table: [] for table in TABLES}

    def add(self, table: str, client: int, tick: int, rows: list[tuple]) -> None:
        self._rows[table] += rows
        self._clients[table] += [client] * len(rows)
        if len(self._rows[table]) > MOST_ROWS:
            self.flush()

    def flush(self) -> None:
        if any(self._rows.values()):
            tables = {table: np.array(rows, TABLES[table]) for table, rows in self._rows.items()}
            first = min(rows["tick"].min() for rows in tables.values() if len(rows))
            tables |= {f"{table}_clients": np.array(clients, np.int32) for table, clients in self._clients.items()}
            path = self._folder.metrics / f"rank-{self._rank:04}.{first:07}.{time.time_ns()}.h5"
            hdf5.write(path, tables, self._folder.stamp(units=UNITS), compress=True)
            self._rows, self._clients = {table: [] for table in TABLES}, {table: [] for table in TABLES}


def _files(folder: RunFolder) -> list[Path]:
    return sorted(folder.metrics.glob("*.h5"), key=lambda path: (_first_tick(path), path.name))


def _first_tick(path: Path) -> int:
    return int(path.suffixes[0][1:]) * (TICKS_PER_FILE if path.name.startswith("client") else 1)


def _owners(tables: hdf5.Arrays, attributes: Mapping[str, Any], table: str) -> np.ndarray:
    return np.full(len(tables[table]), attributes["client"]) if "client" in attributes else tables[f"{table}_clients"]


def read_table(folder: RunFolder, table: str, keep: Keep = lambda clients, rows: slice(None)) -> Rows:
    """Whose each row is, and the rows."""
    parts = [(np.zeros(0, int), np.zeros(0, TABLES[table]))]
    for path in _files(folder):
        try:
            tables, attributes = hdf5.read(path)
        except FileNotFoundError:
            continue  # a purge has just deleted it
        clients = _owners(tables, attributes, table)
        chosen = keep(clients, tables[table])
        parts.append((clients[chosen], tables[table][chosen]))
    return np.concatenate([clients for clients, _ in parts]), np.concatenate([rows for _, rows in parts])


def _filter(source: Path, target: Path, keep: Keep) -> None:
    tables, attributes = hdf5.read(source)
    masks = {table: keep(_owners(tables, attributes, table), tables[table]) for table in TABLES}
    if not any(mask.any() for mask in masks.values()):
        target.unlink(missing_ok=True)
    elif source.resolve() != target.resolve() or not all(mask.all() for mask in masks.values()):
        kept = {name: rows[masks[name.removesuffix("_clients")]] for name, rows in tables.items()}
        hdf5.write(target, kept, attributes, compress="client" not in attributes)


def damaged(folder: RunFolder) -> Iterator[tuple[Path, int]]:
    """The files that cannot be opened, each with the first tick that it covers."""
    for path in sorted(folder.metrics.glob("*.h5")):
        try:
            hdf5.read(path, with_arrays=False)
        except InputError:
            yield path, _first_tick(path)


def set_damaged_aside(folder: RunFolder) -> None:
    for path, _ in list(damaged(folder)):
        path.replace(path.with_suffix(".damaged"))


def erase(folder: RunFolder, keeps: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]) -> None:
    """Leave only the metrics that `keeps` marks, by client, tick and name. No writer may be at work."""

    def keep(clients: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if rows.dtype == TABLES["events"]:
            return np.ones(len(rows), bool)
        return keeps(clients, rows["tick"], rows["metric"])

    for path, _ in list(damaged(folder)):
        path.unlink()
    for path in _files(folder):
        _filter(path, path, keep)


def rewind(source: RunFolder, target: RunFolder, tick: int) -> None:
    """Leave in `target` the rows of `source` up to this tick. They may be the same folder."""
    for path in _files(source):
        earlier = path.name.startswith("client") and _first_tick(path) + TICKS_PER_FILE <= tick
        if source.path != target.path or not earlier:
            _filter(path, target.metrics / path.name, lambda clients, rows: rows["tick"] <= tick)


def means_by_tick(folder: RunFolder, among: Collection[int], names: Collection[str]) -> dict[int, dict[str, float]]:
    wanted = [name.encode() for name in names]
    _, rows = read_table(folder, "metrics", lambda c, rows: np.isin(c, list(among)) & np.isin(rows["metric"], wanted))
    found: defaultdict[int, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for tick, _, _, metric, value in rows.tolist():
        found[tick][metric.decode()].append(value)
    return {tick: {name: sum(values) / len(values) for name, values in row.items()} for tick, row in found.items()}


def values_at(folder: RunFolder, ticks: Collection[int]) -> dict[tuple[int, int, str], float]:
    """By client, tick and metric."""
    clients, rows = read_table(folder, "metrics", lambda _, rows: np.isin(rows["tick"], list(ticks)))
    pairs = zip(clients.tolist(), rows.tolist(), strict=True)
    return {(client, tick, metric.decode()): value for client, (tick, _, _, metric, value) in pairs}
