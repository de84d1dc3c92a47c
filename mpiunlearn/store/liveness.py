"""Whether the process that wrote a file is still there.

On this host, the process is looked up. One on another host touches its file every few seconds, and the reader
watches for that. No two clocks are compared, since hosts and file servers disagree, and the reader writes nothing.
"""

import contextlib
import math
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import psutil

from mpiunlearn.store.folder import despite_staleness

TOUCH_INTERVAL = 5.0
STALE_AFTER = 20.0
POLL = 0.1


class RecordedProcess(Protocol):
    host: str
    pid: int
    born: float


def this_process(pid: int | None = None) -> dict[str, Any]:
    process = psutil.Process(pid)
    return {"host": socket.gethostname(), "pid": process.pid, "born": _birth(process)}


def local_process(writer: RecordedProcess) -> psutil.Process | None:
    """The writer, if it runs on this host."""
    try:
        process = psutil.Process(writer.pid)
        same = writer.host == socket.gethostname() and abs(_birth(process) - writer.born) < 1.5
        return process if same and process.status() != psutil.STATUS_ZOMBIE else None
    except psutil.Error:
        return None


def is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def is_alive(writer: RecordedProcess, path: Path) -> bool:
    """For a process on another host, the first answer takes until its next touch, or STALE_AFTER if it is dead."""
    if writer.host == socket.gethostname():
        return local_process(writer) is not None
    if path not in _watched:
        # One wait then serves for all the clients' files.
        for other in path.parent.glob("*.json"):
            with contextlib.suppress(OSError):
                _look_at(other)
    try:
        return _is_being_touched(path, writer)
    except FileNotFoundError:
        return False


@dataclass
class _Watch:
    """What this process has seen of a file. The moments are those of its own monotonic clock."""

    version: tuple[int, int]
    unchanged_since: float
    last_look: float
    touched_after: float = -math.inf


_watched: dict[Path, _Watch] = {}


def _look_at(path: Path) -> _Watch:
    before = time.monotonic()
    # NFS answers a bare stat from its cache, but asks the server when a file is opened.
    with despite_staleness(lambda: path.open("rb")) as file:
        facts = os.fstat(file.fileno())
    version, old = (facts.st_ino, facts.st_mtime_ns), _watched.get(path)
    if old and old.version == version:
        old.last_look = before
    else:
        _watched[path] = _Watch(version, time.monotonic(), before, old.last_look if old else -math.inf)
    return _watched[path]


def _is_being_touched(path: Path, writer: RecordedProcess) -> bool:
    explain_at = time.monotonic() + TOUCH_INTERVAL + 2
    while True:
        watch = _look_at(path)
        if watch.last_look - watch.touched_after < STALE_AFTER:
            return True
        if watch.last_look - watch.unchanged_since > STALE_AFTER:
            return False
        if watch.last_look > explain_at:
            print(f"mpiunlearn: waiting for a sign of life from process {writer.pid} on {writer.host}", file=sys.stderr)
            explain_at = math.inf
        time.sleep(POLL)


def _birth(process: psutil.Process) -> float:
    """Counted from boot, so that setting the clock does not change it."""
    return process.create_time() - psutil.boot_time()
