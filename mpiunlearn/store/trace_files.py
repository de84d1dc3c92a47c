"""Large history-free traces, such as tallies, each in a file of its own beside a checkpoint.

While a trace is unchanged, each later checkpoint gets a hard link to the same file. So it is written and hashed once,
and leaves the disk with the last checkpoint that has it.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpiunlearn.common.arrays import Arrays, digest_of
from mpiunlearn.store import hdf5
from mpiunlearn.store.folder import identity, make_directory, sync_directory

LARGE = 1 << 20
"""A trace of fewer bytes stays in its rank's file."""
_intact: set[tuple[tuple[int, int, int], str]] = set()
"""The files that this process has checked, each with its digest."""


def path_of(directory: Path, client: int, prefix: str) -> Path:
    """`prefix` begins the names of the trace's arrays, as `traces/tally/` does."""
    return directory / f"{prefix.rstrip('/')}.{client:04}.h5"


def is_intact(path: Path, digest: str) -> bool:
    key = identity(path), digest
    if key not in _intact and digest_of(hdf5.read(path)[0]) == digest:
        _intact.add(key)
    return key in _intact


@dataclass(frozen=True)
class _Stored:
    arrays: Arrays
    digest: str
    path: Path
    identity: tuple[int, int, int]


class TraceWriter:
    """Remembers the traces that each client last stored, to tell which have changed."""

    def __init__(self, stamp: Mapping[str, Any]) -> None:
        self._stamp = stamp
        self._last: dict[int, dict[str, _Stored]] = {}

    def resume(self, directory: Path, client: int, arrays: Arrays, digests: Mapping[str, str]) -> None:
        """Note that a client has loaded these arrays from the checkpoint in `directory`."""
        self._last[client] = {}
        for prefix, digest in digests.items():
            path = path_of(directory, client, prefix)
            self._last[client][prefix] = _Stored(_part(arrays, prefix), digest, path, identity(path))

    def write(self, directory: Path, client: int, arrays: Arrays, prefixes: Iterable[str]) -> dict[str, str]:
        """Store the large ones among these traces. Returns their digests, by prefix."""
        earlier, now = self._last.get(client, {}), {}
        for prefix in prefixes:
            trace, path, last = _part(arrays, prefix), path_of(directory, client, prefix), earlier.get(prefix)
            if sum(array.nbytes for array in trace.values()) < LARGE:
                continue
            if last and _are_equal(last.arrays, trace) and _link(last, path):
                digest = last.digest
            else:
                digest = digest_of(trace)
                hdf5.write(path, trace, self._stamp)
            now[prefix] = _Stored(trace, digest, path, identity(path))
        self._last[client] = now
        return {prefix: stored.digest for prefix, stored in now.items()}

    def drop(self, client: int) -> None:
        self._last.pop(client, None)


def _part(arrays: Arrays, prefix: str) -> Arrays:
    return {name: array for name, array in arrays.items() if name.startswith(prefix)}


def _are_equal(old: Arrays, new: Arrays) -> bool:
    return old.keys() == new.keys() and all(_has_same_bits(old[name], new[name]) for name in old)


def _has_same_bits(old: np.ndarray, new: np.ndarray) -> bool:
    # A checkpoint's arrays never change, so two views of the same memory need not be read.
    if old.__array_interface__ == new.__array_interface__:
        return True
    return (old.dtype, old.shape) == (new.dtype, new.shape) and old.tobytes() == new.tobytes()


def _link(stored: _Stored, path: Path) -> bool:
    """False if the earlier file has been pruned or touched, or the file system has no hard links."""
    try:
        if identity(stored.path) != stored.identity:
            return False
        make_directory(path.parent)
        os.link(stored.path, path)
    except OSError:
        return False
    sync_directory(path.parent)
    return True
