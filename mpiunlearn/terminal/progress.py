"""What a terminal or a log shows of a run."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from mpiunlearn.common.console import percent, say, table
from mpiunlearn.protocol.events import EventType
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.launches import relaunch_reasons
from mpiunlearn.store.records import RequestStatus, Status
from mpiunlearn.store.requests import on_record, scripted_for
from mpiunlearn.store.status import failure_of

LOG_INTERVAL, LOG_SILENCE = 5.0, 30.0
MOST_ROWS, MOST_APART = 40, 3
MEASURES = {
    "test_accuracy": "test accuracy",
    "forget_accuracy": "forget accuracy",
    "backdoor_success": "backdoor success",
}


def headline(status: Status) -> str:
    parts = [f"round {status.round}/{status.rounds}", status.phase]
    if status.features:
        parts.append("features of {:,}/{:,} samples".format(*status.features))
    for name, label in (("test_accuracy", "accuracy"), ("backdoor_success", "backdoor")):
        if (value := status.mean_of(name)) is not None:
            parts.append(f"{label} {percent(value)}")
    return "  ".join(parts)


def relaunch_lines(status: Status) -> list[str]:
    return [f"relaunch {number}: {reason}" for number, reason in enumerate(status.relaunch_reasons, 1)]


@contextmanager
def progress(folder: RunFolder, warnings: list[str], plain: bool = False) -> Iterator[Callable[[Status], None]]:
    """Yields a function that shows a status: as a live bar, or as log lines under SLURM or a pipe."""
    say(*(f"warning: {warning}" for warning in [*warnings, *folder.manifest.damage]), error=True)
    resumed = folder.manifest.resume_tick
    say(f"{folder.manifest.clients} clients" + ("" if resumed is None else f", from the checkpoint of tick {resumed}"))
    clock = _Clock(len(relaunch_reasons(folder)))
    if plain or not Console().is_terminal or "SLURM_JOB_ID" in os.environ:
        yield lambda status: clock.log(status)
        return
    with Progress(
        SpinnerColumn(),
        BarColumn(20),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        transient=True,
    ) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda status: bar.update(task, description=clock.line(status), completed=status.tick, total=status.ticks)


class _Clock:
    def __init__(self, relaunches: int) -> None:
        self._relaunches = relaunches
        self._first: tuple[float, int] | None = None
        self._logged = (0.0, "", "")

    def line(self, status: Status) -> str:
        now, tick = time.monotonic(), status.tick
        if status.relaunches > self._relaunches:
            say(*relaunch_lines(status)[self._relaunches :])
            self._relaunches, self._first = status.relaunches, None
        if self._first is None and tick:
            self._first = now, tick
        if self._first is None or tick <= self._first[1]:
            return headline(status)
        left = (now - self._first[0]) / (tick - self._first[1]) * ((status.ticks or tick) - tick)
        return f"{headline(status)}  about {timedelta(seconds=round(left))} left"

    def log(self, status: Status) -> None:
        line, (then, phase, said) = self.line(status), self._logged
        waited = time.monotonic() - then
        if status.phase != phase or waited > (LOG_INTERVAL if headline(status) != said else LOG_SILENCE):
            print(time.strftime("%H:%M:%S"), line, flush=True)
            self._logged = time.monotonic(), status.phase, headline(status)


def _batches(requests: list[RequestStatus]) -> list[tuple[str, RequestStatus]]:
    """Whom each is about. Of many clients that went together, one request stands for all."""
    together = defaultdict(list)
    for r in requests:
        together[
            r.id if r.cause == EventType.FORGET else (r.cause, r.method, r.outcome, r.start_tick, r.end_tick)
        ].append(r)
    batches = []
    for batch in together.values():
        if len(batch) > MOST_APART:
            names = ", ".join(str(r.client_name or r.client) for r in batch[:MOST_APART])
            batches.append((f"{len(batch):,} clients ({names} and {len(batch) - MOST_APART:,} more)", batch[0]))
        else:
            batches += [(request.in_words, request) for request in batch]
    return batches


def _latest(rows: list[list]) -> list[list]:
    hidden = len(rows) - MOST_ROWS
    return rows if hidden <= 0 else [[f"({hidden:,} earlier rows)", *[""] * (len(rows[0]) - 1)], *rows[hidden:]]


def requests_table(status: Status) -> Table:
    return table(
        ["request", "cause", "method", "outcome", "seconds", "samples"],
        _latest([
            [whom, r.cause, f"{r.method} (fallback)" if r.fallback else r.method, r.outcome,
             f"{r.seconds:.1f}", None if r.purged else f"{r.samples_processed:,}"]
            for whom, r in _batches(status.requests)
        ]),
    )  # fmt: skip


def show_status(status: Status) -> None:
    # Of many clients, those that have gone matter most.
    shown = sorted(sorted(status.clients, key=lambda client: client.state == "active")[:MOST_ROWS], key=lambda c: c.id)
    columns: dict[str, list] = {
        "client": [c.id for c in shown],
        "name": [c.name for c in shown],
        "state": [c.state for c in shown],
        "host": [c.host for c in shown],
        "rank": [c.rank for c in shown],
        "pid": [c.pid for c in shown],
        "device": [c.device for c in shown],
        "samples": [c.samples for c in shown],
        "accuracy": [percent(c.test_accuracy) for c in shown],
        "AUROC": [percent(c.auroc) for c in shown],
        "backdoor": [percent(c.backdoor_success) for c in shown],
        "epsilon spent": [None if c.epsilon is None else f"{c.epsilon:g}" for c in shown],
    }
    columns = {title: cells for title, cells in columns.items() if any(cell not in (None, "") for cell in cells)}
    say(f"{status.state}: {headline(status)}", table(columns, zip(*columns.values(), strict=True)))
    if len(shown) < len(status.clients):
        say(f"{len(status.active):,} of {len(status.clients):,} clients are active; --json lists them all.")
    say(*relaunch_lines(status))
    say(*([requests_table(status)] if status.requests else []), *_purge_lines(status))
    say(*([status.error] if status.error else []))


def _purge_lines(status: Status) -> list[str]:
    if not (purged := [request for request in status.served if request.purged]):
        return []
    last = max(purged, key=lambda request: request.ticks[1])
    lines = [f"Purged: no checkpoint is left from before the request to forget {last.in_words} was served."]
    if covered := [request for request in purged if request.covered_by]:
        earlier = covered[0].in_words if len(covered) == 1 else f"{len(covered)} earlier requests"
        lines.append(f"The proof of the later exact request {covered[0].covered_by} also covers {earlier}.")
    return lines


def _by_site(folder: RunFolder, status: Status) -> Table:
    """On each site's own held-out rows, before and after the latest request. A purge leaves only the latter."""
    from mpiunlearn.store.metrics import values_at

    latest = max(status.served, key=lambda request: request.ticks[1])
    columns = {"auroc": "AUROC", "balanced_accuracy": "balanced accuracy"}
    classes = folder.manifest.classes
    columns |= {f"recall/{label}": f"recall of {name}" for label, name in enumerate(classes) if len(classes) <= 4}
    ticks = latest.ticks[1:] if latest.purged else latest.ticks
    values = values_at(folder, ticks)

    def change(client: int, metric: str) -> str:
        return " to ".join(percent(values.get((client, tick, metric))) or "-" for tick in ticks)

    rows = ([client.name or client.id, *(change(client.id, metric) for metric in columns)] for client in status.clients)
    return table(["after" if latest.purged else "before to after", *columns.values()], rows)


def _how_to_rejoin(folder: RunFolder, status: Status) -> list[str]:
    """For the clients that were unlearned only because they died."""
    lost = {r.client for r in status.served if r.cause == EventType.CRASH and not r.scripted}
    lost -= {asked.client for asked in on_record(folder) if asked.cause == EventType.LEAVE}
    lost -= scripted_for(folder, status, EventType.REJOIN)
    names = [c.name or c.id for c in status.clients if c.id in lost and c.state == "crashed"]
    more = f" with rounds above {status.rounds}" if status.state == "finished" else ""
    return [
        f"To bring client {name} back, add {{round: {status.round}, client: {name}, action: rejoin}} to the end of"
        f" `events`, and give the `run` command again{more}."
        for name in names[:MOST_APART]
    ]


def summary(folder: RunFolder, status: Status) -> None:
    """The closing words of a run."""
    from mpiunlearn.store.metrics import means_by_tick

    if status.state == "failed":
        hint = "" if status.error else ". The same command resumes the run"
        say(f"mpiunlearn: {failure_of(folder, status)}{hint}", error=True)
        return
    active = [client.id for client in status.active]
    means, moments = means_by_tick(folder, active, MEASURES), []
    served = _batches(status.served)
    for whom, request in served:
        moments += [
            (f"before forgetting {whom}", request.ticks[0]),
            (f"after {request.method}", request.ticks[1]),
        ]
    # A purge has deleted the figures from before it.
    moments = [(label, tick) for label, tick in moments if tick in means]
    moments.append((f"at round {status.round}", max(means, default=0)))
    shown = [name for name in MEASURES if any(name in values for values in means.values())]
    rows = _latest([[label, *(percent(means.get(tick, {}).get(name)) for name in shown)] for label, tick in moments])
    say(table(["mean over stayers", *(MEASURES[name] for name in shown)], rows))
    if folder.manifest.data.get("held_out") and status.served and len(status.clients) <= MOST_ROWS:
        say(_by_site(folder, status))
    say(*([requests_table(status)] if status.requests else []), *_purge_lines(status))
    say(*(f"warning: {whom}: {caveat}" for whom, r in served for caveat in r.caveats))
    say(*(f"warning: {whom} was not forgotten exactly: {why}" for whom, r in served for why in r.not_exact))
    say(*_how_to_rejoin(folder, status))
    if status.delta:
        say(f"No client has spent more than epsilon = {status.epsilon:g}, at delta = {status.delta:g}.")
    ending = "Stopped with a checkpoint; the same command continues." if status.state == "stopped" else "Finished."
    say(f"{ending} Results are in {folder.path}")
