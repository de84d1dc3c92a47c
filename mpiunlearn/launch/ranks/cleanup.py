"""What a probe runs on a host. After a launch, it kills what is left there and prints the host's reports."""

import contextlib
import shutil
import socket
import sys
import time

import msgspec

from mpiunlearn.launch.cluster.processes import kill
from mpiunlearn.launch.ranks.stub import address_of, scratch_of, sign_of_life
from mpiunlearn.store import liveness
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.launches import HostReport, RankState, host_reports

OPENING, CLOSING = "<mpiunlearn>", "</mpiunlearn>"
PATIENCE = 5.0


def clean_up(folder: RunFolder, launch: str, place: str) -> list[HostReport]:
    """Kill what is left of a launch on this host, and return the host's reports."""

    def own_reports() -> list[HostReport]:
        here = socket.gethostname(), place
        return [report for report in host_reports(folder, launch) if (report.host, report.place) == here]

    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline and any(map(_will_close, own_reports())):
        time.sleep(0.1)
    # Look for the monitors first: one that ends in between has then closed the report that is read.
    monitors = {report.pid: liveness.local_process(report) for report in own_reports()}
    reports = own_reports()
    for report in reports:
        monitor = monitors.get(report.pid)
        ranks = {rank: process for rank, seen in report.ranks.items() if (process := liveness.local_process(seen))}
        for rank, process in ranks.items():
            if liveness.is_stopped(process):
                report.ranks[rank].state = RankState.FROZEN
        report.closed |= bool(monitor or ranks) or sign_of_life(folder.path, launch, place).exists()
        kill([*filter(None, [monitor]), *ranks.values()])
    with contextlib.suppress(OSError):
        address_of(launch, place).unlink()
    shutil.rmtree(scratch_of(launch), ignore_errors=True)
    return reports


def _will_close(report: HostReport) -> bool:
    """Whether the report is open, and its monitor can still close it."""
    monitor = liveness.local_process(report) if report.ranks and not report.closed else None
    return monitor is not None and not liveness.is_stopped(monitor)


if __name__ == "__main__":
    answer = clean_up(RunFolder(sys.argv[2]), sys.argv[3], sys.argv[1]) if sys.argv[2:] else []
    print(OPENING + msgspec.json.encode(answer).decode() + CLOSING)
