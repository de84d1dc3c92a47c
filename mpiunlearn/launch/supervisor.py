"""Launch one rank per client, watch them through the run folder, and leave nothing behind."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from mpiunlearn.launch.launchers import Launcher
from mpiunlearn.store import liveness
from mpiunlearn.store.control import Control
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.status import ENDED, Record, read_records, read_status

POLL = 0.5
EXIT_GRACE = 10.0
RANK_MODULE = "mpiunlearn.launch.rank"
SHARED_MEMORY = Path("/dev/shm")


class Supervisor:
    def __init__(self, folder: RunFolder, launcher: Launcher, show: Callable[[Record], None]) -> None:
        self.folder, self.launcher, self.show = folder, launcher, show
        self.control = Control(folder)
        self._processes: set[psutil.Process] = set()
        self._ranks: set[psutil.Process] = set()
        self._segments: set[str] = set()

    def run(self) -> None:
        memory = SHARED_MEMORY if SHARED_MEMORY.is_dir() else None
        with (
            tempfile.TemporaryDirectory(prefix="mpiunlearn-", dir=memory) as scratch,
            self.folder.log_file.open("ab") as log,
        ):
            program = [sys.executable, "-m", RANK_MODULE, str(self.folder.path)]
            job = subprocess.Popen(
                self.launcher.command(self.folder.manifest["clients"], program, Path(scratch)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ranks import what this process can: a notebook's or a script's own modules too.
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                # Ctrl-C must reach only this process, which turns it into an orderly stop.
                start_new_session=True,
            )
            try:
                self._watch(job)
            finally:
                self._clear(job)

    def _watch(self, job: "subprocess.Popen[bytes]") -> None:
        deadline, started = float("inf"), False
        patience = 2 * self.folder.manifest["config"]["failures"]["timeout"] + EXIT_GRACE
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(POLL)
                return
            self.control.show_life(None)
            records = read_records(self.folder)
            status = read_status(self.folder, records)
            if not started:
                started = len(records) == len(status["clients"])
                if self._lost_a_rank_at_start_up(job) and not started and time.monotonic() + EXIT_GRACE < deadline:
                    deadline = time.monotonic() + EXIT_GRACE
                deadline = float("inf") if started else deadline
            self.show(status)
            if status["error"]:
                return
            if status["state"] != "running" and started:
                stuck = any(
                    c["state"] == "crashed" and records[c["id"]]["state"] not in ENDED for c in status["clients"]
                )
                deadline = min(deadline, time.monotonic() + (2 * POLL if stuck else EXIT_GRACE))
            elif any(record["state"] in ENDED and record["member"] for record in records.values()):
                deadline = min(deadline, time.monotonic() + patience)

    def _lost_a_rank_at_start_up(self, job: "subprocess.Popen[bytes]") -> bool:
        """Start-up is collective, so the others would wait for it in vain."""
        for process in self._track(job):
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[1:3] == ["-m", RANK_MODULE] and not self._segments:
                    maps = (region.path for region in process.memory_maps())
                    self._segments = {path for path in maps if path.startswith(f"{SHARED_MEMORY}/mpich_")}
                if process.cmdline()[1:3] == ["-m", RANK_MODULE] and process.ppid() not in {r.pid for r in self._ranks}:
                    self._ranks.add(process)
        return not all(rank.is_running() for rank in self._ranks)

    def _track(self, job: "subprocess.Popen[bytes]") -> set[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            self._processes.update(psutil.Process(job.pid).children(recursive=True))
        return self._processes

    def _clear(self, job: "subprocess.Popen[bytes]") -> None:
        if job.poll() is None:
            self._track(job)
        ranks = filter(None, map(liveness.local_process, read_records(self.folder).values()))
        for rank in {*self._ranks, *ranks}:
            with contextlib.suppress(psutil.Error):
                rank.kill()
        # Given a moment, the launcher clears its ranks on other nodes.
        for end in (lambda: None, job.terminate, job.kill):
            end()
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(2)
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for path in self._segments:
            Path(path).unlink(missing_ok=True)
