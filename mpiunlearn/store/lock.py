"""Commands on one run folder take turns.

A command puts an empty *ticket* file into the folder, and then looks for others. If it sees none, it is its turn.
That needs no `flock`. A ticket is named after its process, so it counts for nothing once that has died.
"""

import contextlib
import errno
import os
import random
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from mpiunlearn.common.console import say
from mpiunlearn.store import liveness
from mpiunlearn.store.folder import PRIVATE_FILE, RunFolder
from mpiunlearn.store.launches import Process

TICKET = ".turn"
POLL = 0.2
# Whoever cannot write to a folder can only read it, and does so without a turn.
UNWRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT)


@contextlib.contextmanager
def locked(*folders: RunFolder) -> Iterator[None]:
    """Wait until no other command works on these folders, and keep all others out. It may be nested."""
    with contextlib.ExitStack() as stack:
        taken = []
        # Always in the same order, so that two commands never wait for each other.
        for folder in sorted(folders, key=lambda each: each.path.resolve()):
            if not _ticket(folder).exists():
                stack.callback(_give_up, folder)
                _wait(folder)
                taken.append(folder)
            folder.refresh()
        if taken:
            stack.enter_context(_showing_life(taken))
        yield


@contextlib.contextmanager
def locked_if_free(folder: RunFolder) -> Iterator[bool]:
    """Never waits. Yields False if any command, this one included, has its turn."""
    if _ticket(folder).exists() or _try(folder, watch=False):
        yield False
        return
    try:
        folder.refresh()
        with _showing_life([folder]):
            yield True
    finally:
        _give_up(folder)


def _ticket(folder: RunFolder) -> Path:
    me = liveness.this_process()
    return folder.path / f"{TICKET} {threading.get_ident()} {me['pid']} {me['born']:.1f} {me['host']}"


def _give_up(folder: RunFolder) -> None:
    with contextlib.suppress(OSError):
        _ticket(folder).unlink()


def _wait(folder: RunFolder) -> None:
    told = False
    while rival := _try(folder):
        if not told:
            say(f"Waiting for process {rival.pid} on {rival.host}, which is working on {folder.path}.", error=True)
            told = True
        # Two that have stood back for each other must not try again at the same moment.
        time.sleep(random.SystemRandom().uniform(0, 2 * POLL))


def _try(folder: RunFolder, watch: bool = True) -> Process | None:
    """Take the turn, or return the process that is in the way.

    To tell whether one on another host is alive takes seconds. Unless there is time to `watch` it, it counts as alive.
    """
    mine = _ticket(folder)
    for ticket, process in _others(mine).items():
        elsewhere = process.host != socket.gethostname()
        if (elsewhere and not watch) or liveness.is_alive(process, ticket):
            return process
        with _if_writable():
            ticket.unlink()
    with _if_writable():
        mine.touch(PRIVATE_FILE)
        # Of two that have come this far at once, at least one sees the other.
        for process in _others(mine).values():
            _give_up(folder)
            return process
    return None


def _others(mine: Path) -> dict[Path, Process]:
    others = {}
    for ticket in set(mine.parent.glob(f"{TICKET} *")) - {mine}:
        _, _, pid, born, host = ticket.name.split(" ", 4)
        others[ticket] = Process(host=host, pid=int(pid), born=float(born))
    return others


@contextlib.contextmanager
def _if_writable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNWRITABLE:
            raise


@contextlib.contextmanager
def _showing_life(folders: list[RunFolder]) -> Iterator[None]:
    """Touch this process's tickets now and then, which is all that other hosts can see of it."""
    tickets, done = [_ticket(folder) for folder in folders], threading.Event()

    def touch() -> None:
        while not done.wait(liveness.TOUCH_INTERVAL):
            for ticket in tickets:
                with contextlib.suppress(OSError):
                    os.utime(ticket)

    threading.Thread(target=touch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
