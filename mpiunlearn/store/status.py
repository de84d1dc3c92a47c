"""The state of a run, put together from what each client last published.

`status` is polled, so whatever needs NumPy or pydantic is imported only by the runs that need it.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from mpiunlearn.common.errors import Exit, InputError
from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.plan import ALL_CLIENTS
from mpiunlearn.store import liveness
from mpiunlearn.store.control import Control
from mpiunlearn.store.folder import FORMAT_VERSION, RunFolder, identity, read_json
from mpiunlearn.store.launches import relaunch_reasons
from mpiunlearn.store.migrations.records import upgraded_records
from mpiunlearn.store.migrations.requests import notes_purges
from mpiunlearn.store.preparation import features_so_far
from mpiunlearn.store.records import (
    COSTS,
    Account,
    ClientRecord,
    ClientRequest,
    ClientStatus,
    Record,
    RequestStatus,
    Status,
)
from mpiunlearn.store.requests import ids_by_serial, on_record, purging, read_purged

Records = dict[int, ClientRecord]
ENDED = ("finished", "stopped")


class RankRecords(Record):
    """A file of `clients/`."""

    format_version: int
    seed: int
    versions: dict[str, str]
    clients: list[ClientRecord]


def read_rank_file(path: Path) -> RankRecords:
    return RankRecords.parse(upgraded_records(read_json(path)), path)


def _records_in(path: Path) -> Records:
    # These are rewritten too often to be synced, so a node's crash may leave one empty.
    with contextlib.suppress(FileNotFoundError, InputError):
        return _latest_of(path)(identity(path))
    return {}


@lru_cache(maxsize=16)
def _latest_of(path: Path) -> Callable[[object], Records]:
    """A rank's file may be large, so it is parsed again only when its identity changes."""
    return lru_cache(maxsize=1)(lambda _: {record.client: record for record in read_rank_file(path).clients})


def read_record(folder: RunFolder, client: int) -> ClientRecord | None:
    files = map(_records_in, folder.clients.glob("*.json"))
    return next((records[client] for records in files if client in records), None)


def read_records(folder: RunFolder) -> Records:
    return dict(sorted(item for path in folder.clients.glob("*.json") for item in _records_in(path).items()))


def read_status(folder: RunFolder, records: Records | None = None) -> Status:
    """A request counts as served only once its purge and its certificate are done, too."""
    status = status_by_clients(folder, records)
    if not (served := status.served):
        return status
    purged = read_purged(folder)
    done = purged.checkpoints if is_live(folder, status) else purged.everything
    due = purging(folder, [request.id for request in served]) if notes_purges(folder) else set()
    asked = {each.name for each in on_record(folder) if each.purge is not None}
    proofs = [request for request in served if request.exact and request.ticks[1] >= purged.checkpoints]
    # A later restart goes back to the initial weights, which may hold an earlier request's data.
    from_an_export = bool(folder.manifest.origin.get("trained_on"))
    for request in served:
        end = request.ticks[1]
        request.purged = end <= purged.checkpoints
        if proofs and end < purged.checkpoints and (request.exact or not from_an_export):
            request.covered_by = proofs[0].id
        uncertified = request.id in asked and not (folder.receipts / f"{request.id}.html").exists()
        if uncertified or (request.id in due and end > done):
            request.outcome = "pending"
    return status


def is_live(folder: RunFolder, status: Status) -> bool:
    """Whether ranks may still write to the folder."""
    return status.state == "running" or Control(folder).owner() is not None


def status_by_clients(folder: RunFolder, records: Records | None = None) -> Status:
    """Here a request counts as served as soon as the clients have done their part."""
    manifest, records = folder.manifest, records or read_records(folder)
    # The client that got furthest knows most. One that was declared dead never gets to the end.
    furthest = max(records.values(), key=lambda r: (r.state == "finished" and r.member, r.clock), default=None)
    absent = dict(furthest.absent) if furthest else {}
    present = {client: record for client, record in records.items() if client not in absent}
    error = Control(folder).error()
    state = "failed" if error else _state(folder, records, present, manifest.clients - len(absent))
    if state == "finished":
        absent |= {client: "crashed" for client, record in present.items() if record.state != "finished"}
    status = Status(format_version=manifest.format_version, state=state, rounds=manifest.rounds, error=error)
    status.relaunch_reasons = relaunch_reasons(folder)
    status.relaunches = len(status.relaunch_reasons)
    start = _start(folder) if len(records) < manifest.clients else status
    then = {entry.id: entry for entry in start.clients}
    for client in range(manifest.clients):
        entry = ClientStatus.like(records.get(client) or then.get(client, Record()), id=client, state="active")
        entry.state = then[client].state if client in then and not furthest else absent.get(client, "active")
        status.clients.append(entry)
    if stated := manifest.privacy:
        from mpiunlearn.common.privacy import PrivacySettings
        from mpiunlearn.store import releases

        privacy = PrivacySettings(**stated)
        for entry in status.clients:
            entry.epsilon = privacy.spent(releases.count(folder, entry.id))
        status.epsilon, status.delta = max(entry.epsilon or 0.0 for entry in status.clients), privacy.delta
    if furthest is None:
        status.features, status.round, status.requests = features_so_far(folder), start.round, start.requests
    else:
        slowest = min((r for c, r in present.items() if c not in absent), key=lambda r: r.clock, default=furthest)
        status.round, status.tick, status.ticks = slowest.round, slowest.tick, furthest.ticks
        status.phase = "done" if state == "finished" else slowest.phase
        views = {client: {row.id: row for row in record.requests} for client, record in records.items()}
        status.requests = [_request(folder, row, views, absent, state) for row in furthest.requests]
    for request in status.served if state == "failed" else ():
        if not _is_saved(folder, request, set(request.served_by) - absent.keys()):
            request.outcome = "pending"
    if state == "finished":
        status.requests += _too_late(records, absent.keys() & present.keys())
    status.requests += _not_begun(folder, status)
    names = manifest.client_names
    for entry, name in zip(status.clients, names, strict=False):
        entry.name = name
    ids = ids_by_serial(folder) if status.requests else {}
    for request in status.requests:
        if request.cause == EventType.FORGET and ids.get(request.serial):
            request.ids, request.records = ids[request.serial], len(ids[request.serial])
        if names and request.client is not None:
            request.client_name = names[request.client]
    return status


def _start(folder: RunFolder) -> Status:
    """How things stood at the checkpoint from which the last launch began, for as long as its clients are silent."""
    try:
        return Status.parse(read_json(folder.start_file), folder.start_file)
    except FileNotFoundError:
        return Status(format_version=FORMAT_VERSION, state="stopped")


def _is_saved(folder: RunFolder, request: RequestStatus, stayers: set[int]) -> bool:
    """If a run failed before any checkpoint held the result, all its stored models still know the data."""
    from mpiunlearn.store import checkpoints

    since = (tick for tick in checkpoints.ticks(folder) if tick >= request.ticks[1])
    return any(stayers <= set(checkpoints.clients_at(folder, tick)) for tick in since)


def _state(folder: RunFolder, records: Records, present: Records, expected: int) -> str:
    working = {client: record for client, record in present.items() if record.state not in ENDED}
    control, unfinished = Control(folder), bool(working) or len(present) < expected
    if control.is_supervised():
        # While the supervisor lives it starts again whoever has died, and without it ranks on other hosts end.
        alive = (unfinished and control.owner()) or any(map(liveness.local_process, _one_a_process(working)))
    else:
        alive = any(liveness.is_alive(record, folder.rank_file(record.rank or 0)) for record in _one_a_process(working))
    if alive:
        return "running"
    if any(record.state == "stopped" for record in records.values()):
        return "stopped"
    if any(record.state == "finished" and record.member for record in present.values()):
        return "finished"
    if len(present) < expected and control.owner():
        return "running"
    return "stopped" if control.stop_requested() else "failed"


def _one_a_process(records: Records) -> Iterable[ClientRecord]:
    return {(record.host, record.pid): record for record in records.values()}.values()


def _request(
    folder: RunFolder,
    row: ClientRequest,
    views: dict[int, dict[str, ClientRequest]],
    absent: dict[int, str],
    state: str,
) -> RequestStatus:
    rows = {client: view.get(row.id) for client, view in views.items()}
    outcomes = {theirs.outcome if theirs else "pending" for client, theirs in rows.items() if client not in absent}
    if not outcomes or "unserved" in outcomes or ("pending" in outcomes and state == "finished"):
        outcome = "unserved"
    else:
        outcome = "pending" if "pending" in outcomes else "served"
    accounts = [theirs.own for theirs in rows.values() if theirs]
    doubts = [*row.not_exact, *doubts_of(accounts if outcome == "served" else [])]
    return RequestStatus.like(
        row,
        outcome=outcome,
        served_by=[client for client, theirs in rows.items() if theirs and theirs.outcome == "served"],
        exact=row.exact and not doubts,
        not_exact=doubts,
        caveats=[caveat for account in accounts for caveat in account.caveats],
        **{name: sum(getattr(account, name) for account in accounts) for name in COSTS},
    )


def doubts_of(accounts: list[Account]) -> list[str]:
    """Why the stayers' accounts of a request rule out that it was exact."""
    return list(dict.fromkeys(why for account in accounts for why in account.not_exact))


def _too_late(records: Records, died: set[int]) -> list[RequestStatus]:
    """A death after the client's last round had nobody left to act on it."""
    incarnations = {client: records[client].incarnation for client in sorted(died)}
    return [
        RequestStatus(
            id=f"crash-{c}-{incarnation}",
            client=c,
            cause=EventType.CRASH,
            serial=incarnation,
            scripted=False,
            outcome="unserved",
        )
        for c, incarnation in incarnations.items()
    ]


def _not_begun(folder: RunFolder, status: Status) -> Iterator[RequestStatus]:
    """What is on record, and no client has taken up. A departure covers all that its client had asked."""
    known = {request.id for request in status.requests}
    for asked in on_record(folder):
        client = None if asked.client == ALL_CLIENTS else status.clients[asked.client]
        gone = client and (
            client.state != "active" or (asked.cause == EventType.LEAVE and (client.incarnation or 0) > asked.serial)
        )
        if asked.name not in known and not gone:
            what = {"classes": asked.event["classes"]} if asked.event and asked.event["classes"] else {}
            outcome = "unserved" if status.state == "finished" else "pending"
            yield RequestStatus.like(
                asked, id=asked.name, client=client and client.id, scripted=False, outcome=outcome, **what
            )


def exit_code(status: Status) -> Exit:
    if status.state != "finished":
        return Exit.STOPPED if status.state == "stopped" else Exit.FAILED
    clean = all(request.scripted and request.outcome == "served" for request in status.requests)
    return Exit.FINISHED if clean else Exit.DEGRADED


def failure_of(folder: RunFolder, status: Status) -> str:
    return status.error or Control(folder).unexplained("the ranks ended early")
