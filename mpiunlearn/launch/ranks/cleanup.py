"""A host's answer to the probe. After a launch it also clears what is left, and hands in the report."""

import contextlib
import shutil
import socket
import sys
import time

import msgspec
import psutil

from mpiunlearn.launch.cluster.processes import kill
from mpiunlearn.launch.ranks.stub import address_of, scratch_of, sign_of_life
from mpiunlearn.store import liveness
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.launches import HostReport, RankState, host_reports

OPENING, CLOSING = "<mpiunlearn>", "</mpiunlearn>"
PATIENCE = 5.0


def clean_up(folder: RunFolder, launch: str, place: str) -> list[HostReport]:
    def here() -> list[HostReport]:
        return [t for t in host_reports(folder, launch) if (t.host, t.place) == (socket.gethostname(), place)]

    # A monitor that can do so closes its report by itself.
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline and any(t.ranks and not t.closed and _is_awake(t) for t in here()):
        time.sleep(0.1)
    reports = {report.pid: liveness.local_process(report) for report in here()}
    found = here()
    for report in found:
        monitor = reports.get(report.pid)
        ranks = {rank: process for rank, seen in report.ranks.items() if (process := liveness.local_process(seen))}
        for rank, process in ranks.items():
            if liveness.is_stopped(process):
                report.ranks[rank].state = RankState.FROZEN
        report.closed |= bool(monitor or ranks) or sign_of_life(folder.path, launch, place).exists()
        kill([*filter(None, [monitor]), *ranks.values()])
    with contextlib.suppress(OSError):
        address_of(launch, place).unlink()
    shutil.rmtree(scratch_of(launch), ignore_errors=True)
    return found


def _is_awake(report: HostReport) -> bool:
    monitor: psutil.Process | None = liveness.local_process(report)
    return monitor is not None and not liveness.is_stopped(monitor)


if __name__ == "__main__":
    answer = clean_up(RunFolder(sys.argv[2]), sys.argv[3], sys.argv[1]) if sys.argv[2:] else []
    print(OPENING + msgspec.json.encode(answer).decode() + CLOSING)
