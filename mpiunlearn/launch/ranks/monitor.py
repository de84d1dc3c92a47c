"""One process per host and launch, outside the launcher's reach. It forks the host's ranks, and records how each ends.

It imports PyTorch and reads the data once, so start-up does not grow with the ranks, and they share that memory.
"""

import contextlib
import gc
import json
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from mpiunlearn.common import plugins
from mpiunlearn.common.errors import Exit, RunError
from mpiunlearn.launch.cluster.processes import kill
from mpiunlearn.launch.ranks import rank, stub
from mpiunlearn.store import liveness
from mpiunlearn.store.control import Control
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.launches import (
    HostReport,
    Launch,
    RankReport,
    RankState,
    read_launch,
    write_host_report,
)

if TYPE_CHECKING:
    from mpiunlearn.experiment.experiment import Experiment

POLL = 0.2
BY_EXIT_CODE: dict[int, RankState] = {
    Exit.FINISHED: RankState.FINISHED,
    rank.SEVERED: RankState.SEVERED,
    rank.DISMISSED: RankState.DISMISSED,
    -signal.SIGKILL: RankState.KILLED,
}


class Monitor:
    def __init__(self, folder: RunFolder, launch: Launch, place: str, listener: socket.socket) -> None:
        self._folder, self._launch, self._listener = folder, launch, listener
        self._control, self._address = Control(folder, launch.id), Path(listener.getsockname())
        self._report = HostReport(place=place, **liveness.this_process())
        self._expected = sum(placement.host == place for placement in launch.placements)
        self._stubs: dict[int, socket.socket] = {}
        self._ranks: dict[int, psutil.Process] = {}
        self._stopped_for: dict[int, float] = {}
        self._written: object = None
        # The ranks read end-of-file from this once the monitor has gone.
        self._lifeline = os.pipe()

    def run(self) -> None:
        self._write_report()
        try:
            with rank.reporting_failure(self._control):
                self._watch(self._load_for_all())
        finally:
            self._close()

    def _load_for_all(self) -> "Experiment | None":
        """The experiment, loaded once for all ranks; or None if each must load it itself.

        Neither threads nor CUDA survive a fork, and a plugin may start both when it is imported.
        """
        if sys.platform == "linux":
            with contextlib.suppress(plugins.HeldBack), plugins.held_back():
                return rank.load(self._folder)
        return None

    def _watch(self, experiment: "Experiment | None") -> None:
        seen, end = self._report.ranks, math.inf
        while time.monotonic() < end and (self._ranks or not seen) and not self._is_abandoned():
            waiting = [self._listener] * (len(seen) < self._expected)
            stubs = [*self._stubs.values()] * (end == math.inf)
            ready = select.select([*waiting, *stubs], [], [], POLL)[0]
            if self._listener in ready:
                self._fork(self._listener.accept()[0], experiment)
            self._update_states(0 if ready else POLL)
            # A stub sends nothing after its greeting, so a readable socket means that it has died.
            if set(ready) & set(stubs) or any(self._launch.ends_with(each.state) for each in seen.values()):
                end = min(end, time.monotonic() + 2 * stub.AT_ONCE)
            elif end == math.inf:
                self._release_stubs([number for number in self._stubs if number not in self._ranks])

    def _is_abandoned(self) -> bool:
        with contextlib.suppress(OSError):
            return self._control.is_abandoned()
        return False

    def _fork(self, link: socket.socket, experiment: "Experiment | None") -> None:
        descriptors = socket.recv_fds(link, 1, 1)[1]
        with link.makefile("rb") as stream:
            line = stream.readline()
        if not line.endswith(b"\n"):
            return  # the launcher is ending the job
        environment, cores = json.loads(line)
        if (pid := os.fork()) == 0:
            for each in (link, self._listener, *self._stubs.values()):
                each.close()
            os.environ.update(environment | ({"PMI_FD": str(descriptors[0])} if descriptors else {}))
            self._become_a_rank(cores, experiment)
        for descriptor in descriptors:
            os.close(descriptor)
        number = stub.own_rank(environment)
        self._stubs[number], self._ranks[number] = link, psutil.Process(pid)
        self._report.ranks[number] = RankReport(**liveness.this_process(pid))
        if len(self._report.ranks) == self._expected:
            # Tidied now, so that nothing stays behind even if the whole job is killed.
            self._address.unlink(missing_ok=True)
            if experiment:
                experiment.release_data()

    def _become_a_rank(self, cores: list[int], experiment: "Experiment | None") -> NoReturn:
        def end_with_the_monitor() -> None:
            os.read(self._lifeline[0], 1)
            os._exit(rank.DISMISSED)

        os.close(self._lifeline[1])
        threading.Thread(target=end_with_the_monitor, daemon=True).start()
        with rank.reporting_failure(self._control):
            if cores:
                os.sched_setaffinity(0, cores)
            rank.run_supervised(self._folder, experiment or rank.load(self._folder), self._launch)
        rank.leave(Exit.FINISHED)

    def _update_states(self, elapsed: float) -> None:
        seen, timeout = self._report.ranks, self._folder.manifest.timeout
        killed = False
        for number, process in list(self._ranks.items()):
            pid, status = os.waitpid(process.pid, os.WNOHANG)
            if pid:
                del self._ranks[number]
                code = os.waitstatus_to_exitcode(status)
                seen[number].state = self._state_of(number, code)
                seen[number].how = f"exit code {code}" if code >= 0 else signal.Signals(-code).name
                killed |= seen[number].state is RankState.KILLED
            else:
                stopped = self._stopped_for.get(number, 0) + elapsed if liveness.is_stopped(process) else 0
                self._stopped_for[number] = stopped
                seen[number].state = RankState.FROZEN if stopped > timeout else RankState.RUNNING
        if killed:
            # Wait before reporting a kill: if the scheduler is ending the whole job, this process dies first.
            time.sleep(stub.AT_ONCE)
        self._write_report()

    def _state_of(self, number: int, code: int) -> RankState:
        state, kills = BY_EXIT_CODE.get(code, RankState.FAULTED), self._launch.kills
        scripted = state is RankState.KILLED and number in kills and self._control.has_killed(kills[number])
        return RankState.SCRIPTED if scripted else state

    def _write_report(self) -> None:
        if (now := self._report.plain()) != self._written:
            with contextlib.suppress(RunError):
                write_host_report(self._folder, self._launch.id, self._report)
                self._written = now

    def _release_stubs(self, numbers: list[int]) -> None:
        for number in numbers:
            with self._stubs.pop(number) as link, contextlib.suppress(OSError):
                link.sendall(stub.FINISHED if self._report.ranks[number].state is RankState.FINISHED else stub.DIED)

    def _close(self) -> None:
        self._update_states(0)
        kill(self._ranks.values())
        for number, process in self._ranks.items():
            os.waitpid(process.pid, 0)
            if self._report.ranks[number].state is RankState.RUNNING:
                self._report.ranks[number].state = RankState.DISMISSED
        self._report.closed = True
        self._write_report()
        self._address.unlink(missing_ok=True)
        self._release_stubs(list(self._stubs))


def main() -> NoReturn:
    rank.catch_signals()
    folder, (name, place, descriptor) = RunFolder(sys.argv[1]), sys.argv[2:]
    folder.hold()
    launch = read_launch(folder, name)
    if launch.origin == socket.gethostname():
        os.environ.update(launch.node_environment | dict(os.environ))
    # Collecting while PyTorch is imported finds nothing and costs a quarter of the time.
    gc.disable()
    Monitor(folder, launch, place, socket.socket(fileno=int(descriptor))).run()
    rank.leave(Exit.FINISHED)


if __name__ == "__main__":
    main()
