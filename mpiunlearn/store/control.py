"""Small files through which a user, the supervisor and the ranks reach a live run."""

import contextlib
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from mpiunlearn.common.errors import InputError, RunError
from mpiunlearn.store import liveness
from mpiunlearn.store.folder import FORMAT_VERSION, RunFolder, despite_staleness, publish, read_json, write_json
from mpiunlearn.store.launches import Process

FULL_BELOW = 1 << 16
LONGEST_ABSENCE = 600.0
OWNER_INTERVAL = 1.0
"""The owner touches its file so often, since `status` on another host waits to see that."""


class Owner(Process, kw_only=True):
    """The process that started a run. One that `supervises` it is no rank."""

    supervises: bool


def _read_owner(path: Path) -> Owner:
    return Owner.parse(read_json(path), path)


class Control:
    def __init__(self, folder: RunFolder, launch: str | None = None) -> None:
        """A supervised rank gives the id of its `launch`."""
        self.folder, self._own_launch = folder, launch
        self._owner, self._launch = folder.control / "owner.json", folder.control / "launch"
        self._error, self._stop = folder.control / "error.txt", folder.control / "stop"
        self._touched, self._last_sign = 0.0, (0.0, 0.0)
        self._supervisor: Owner | None = None

    def owner(self) -> Owner | None:
        """The live process that started this run, if any."""
        with contextlib.suppress(FileNotFoundError):
            record = _read_owner(self._owner)
            return record if liveness.is_alive(record, self._owner) else None
        return None

    def claim(self, supervises: bool) -> None:
        """Become the owner. Of two processes that try at once, one is refused."""
        self.folder.control.mkdir(parents=True, exist_ok=True)
        mine = self._owner.with_name(f".owner-{socket.gethostname()}-{os.getpid()}")
        write_json(mine, {"format_version": FORMAT_VERSION, "supervises": supervises} | liveness.this_process())
        threading.Thread(target=self._show_life_as_owner, args=[mine.name, _read_owner(mine)], daemon=True).start()
        rivals = [path for path in self.folder.control.glob(".owner-*") if path != mine and _is_held(path)]
        if rivals or self.owner():
            mine.unlink()
            raise InputError(f"--out: another process is starting a run in {self.folder.path}")
        mine.replace(self._owner)
        notes = (*self.folder.control.glob("features-*"), *self.folder.control.glob("lost-*"))
        for stale in (self._error, self._stop, *notes, self._launch):
            stale.unlink(missing_ok=True)

    def _show_life_as_owner(self, claim: str, me: Owner) -> None:
        """Touch the claim, and then the owner's file that it becomes, until neither is this process's."""
        held = True
        while held:
            time.sleep(OWNER_INTERVAL)
            # A hiccup of the file system does not end this.
            with contextlib.suppress(OSError):
                held = _touch_if_own(self._owner.with_name(claim), me) or _touch_if_own(self._owner, me)

    def set_launch(self, launch: str | None) -> None:
        """Only the ranks of this launch may write. Those of any other end as soon as they look."""
        with contextlib.suppress(RunError):
            return publish(self._launch, (launch or "").encode())
        self._launch.unlink(missing_ok=True)  # on a full disk

    def is_supervised(self) -> bool:
        return self._launch.exists()

    def is_outdated(self) -> bool:
        """Whether this process belongs to a launch that is over."""
        if not self._own_launch:
            return False
        return not self.is_supervised() or despite_staleness(self._launch.read_bytes).decode() != self._own_launch

    def was_claimed(self) -> bool:
        return self._owner.exists()

    def release(self) -> None:
        self._owner.unlink(missing_ok=True)

    def show_life(self, files: Iterable[Path]) -> None:
        """Touch these files every few seconds, so that other hosts can tell that this process is alive."""
        if time.monotonic() - self._touched > liveness.TOUCH_INTERVAL:
            self._touched = time.monotonic()
            for path in files:
                with contextlib.suppress(OSError):
                    os.utime(path)

    @contextlib.contextmanager
    def showing_life(self, files: list[Path]) -> Iterator[None]:
        """Keep touching them from a thread, however long one piece of work takes."""

        def touch() -> None:
            while not done.wait(1):
                self.show_life(files)

        done = threading.Event()
        threading.Thread(target=touch, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def is_abandoned(self) -> bool:
        """Whether a rank should give up: another has failed, its launch is over, or its supervisor was killed."""
        if self.is_outdated():
            return True
        if self._supervisor is None and self._owner.exists():
            self._supervisor = _read_owner(self._owner)
        owner = self._supervisor
        if owner and owner.supervises and owner.host == socket.gethostname() and not liveness.local_process(owner):
            return True
        remote = owner and self._own_launch and owner.host != socket.gethostname()
        return self._error.exists() or bool(remote and self._has_lost_the_supervisor())

    def _has_lost_the_supervisor(self) -> bool:
        """Whether the supervisor on another host has stopped touching its file."""
        touched, now = self._owner.stat().st_mtime, time.monotonic()
        if touched != self._last_sign[0]:
            self._last_sign = touched, now
        return now - self._last_sign[1] > LONGEST_ABSENCE

    def report_error(self, text: str) -> bool:
        """Record the run's error. Returns whether it is the first, so that only one is shown."""
        try:
            if self.is_outdated():
                return False  # the folder may have been laid out anew under its feet
            with self._error.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            return False
        except OSError:
            pass  # a full disk must not hide the error
        return True

    def error(self) -> str | None:
        if not self._error.exists():
            return None
        return self._error.read_text(encoding="utf-8") or self.unexplained("a rank failed")

    def unexplained(self, what: str) -> str:
        """The message for a failure that left no error text, as happens on a full disk."""
        if shutil.disk_usage(self.folder.path).free < FULL_BELOW:
            return f"the disk that holds {self.folder.path} is full. Make room; the same command then resumes the run"
        return f"{what}; see {self.folder.log_file}"

    def request_stop(self) -> None:
        self._stop.touch()

    def stop_requested(self) -> bool:
        return self._stop.exists()

    def note_lost(self, clients: Iterable[int]) -> None:
        """Note the clients that could not be restarted, so that `forget` does not wait for them."""
        for client in clients:
            with contextlib.suppress(OSError):
                (self.folder.control / f"lost-{client}").touch()

    def lost(self) -> set[int]:
        return {int(path.name.removeprefix("lost-")) for path in self.folder.control.glob("lost-*")}

    def has_killed(self, serial: int) -> bool:
        return (self.folder.control / f"killed-{serial}").exists()

    def claim_kill(self, serial: int) -> bool:
        """True only the first time that a scripted kill comes up."""
        first = not self.has_killed(serial)
        (self.folder.control / f"killed-{serial}").touch()
        return first


def _touch_if_own(path: Path, me: Owner) -> bool:
    with contextlib.suppress(FileNotFoundError, InputError):
        if _read_owner(path) == me:
            os.utime(path)
            return True
    return False


def _is_held(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return liveness.is_alive(_read_owner(path), path)
    return False
