"""Turn what `forget` asks of a run, live or not, into requests on record."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mpiunlearn.common.console import say
from mpiunlearn.common.errors import InputError
from mpiunlearn.data.names import class_index, listed
from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.plan import ALL_CLIENTS, Request
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.receipts import receipt_file
from mpiunlearn.store.records import RequestStatus, Status
from mpiunlearn.store.requests import (
    Asked,
    ask_to_purge,
    new_serial,
    on_record,
    put_on_record,
    scripted_for,
    write_request,
)
from mpiunlearn.store.status import read_status

if TYPE_CHECKING:
    from mpiunlearn.experiment.experiment import Experiment


def ask(
    folder: RunFolder,
    client: str | None,
    ids: Path | None,
    classes: Sequence[str],
    by: str,
    reason: str,
    purge: bool = True,
    twins: str | None = None,
) -> list[Asked]:
    """Check a request and record it. Records at several clients make one request for each.

    The same command again, after a failure or a stop, makes no second request. `twins` is erase or keep, for the
    records that repeat one of the `ids` under another id.
    """
    status, manifest = read_status(folder), folder.manifest
    chosen = None if client is None else manifest.number_of(client, "--client")
    signed = partial(Asked, by=by, reason=reason, purge=purge)
    if ids or classes:
        requests = _of_rows(folder, status, chosen, ids, classes, twins, signed)
    else:
        assert chosen is not None
        requests = [signed(cause=EventType.LEAVE, client=chosen, serial=_incarnation_to_end(folder, status, chosen))]
    folder.make_private()
    for asked in requests:
        put_on_record(folder, asked)
    _change_purging(folder, {asked.name for asked in requests}, purge)
    return requests


def _change_purging(folder: RunFolder, names: set[str], purge: bool) -> None:
    """A command that is given again may say otherwise. Once there is a receipt, a purge may have begun, and goes on."""
    for asked in on_record(folder):
        if asked.name in names and asked.purge != purge and (purge or not receipt_file(folder, asked.name).exists()):
            asked.purge = purge
            write_request(folder, asked)


def ask_for_a_purge(folder: RunFolder) -> None:
    """Have one follow every request that the run has met or has on record."""
    for request in read_status(folder).requests:
        ask_to_purge(folder, request.id)


def _is_open(folder: RunFolder, request: RequestStatus) -> bool:
    return request.outcome != "served" or not receipt_file(folder, request.id).exists()


def _incarnation_to_end(folder: RunFolder, status: Status, client: int) -> int:
    for request in status.requests:
        if (request.cause, request.client) == (EventType.LEAVE, client) and _is_open(folder, request):
            return request.serial
    _refuse_the_absent(status, client)
    due = scripted_for(folder, status, EventType.LEAVE, EventType.CRASH, EventType.KILL)
    if not set(_staying(folder, status)) - {client} - due:
        raise InputError(
            "--client: with this one and those who are due to go, no client would be left."
            " To forget them all, delete the run's folder"
        )
    return status.clients[client].incarnation or 0


def _refuse_the_absent(status: Status, client: int) -> None:
    name, state = status.clients[client].name or client, status.clients[client].state
    if state == "absent":
        raise InputError(f"--client: {name} has not joined yet, so no model has learnt from it")
    if state != "active":
        raise InputError(f"--client: {name} has {state} already; see `mpiunlearn status`. --purge also works alone")


def _staying(folder: RunFolder, status: Status) -> list[int]:
    going = {r.client for r in status.requests if r.cause.departs and (r.round is None or r.outcome == "pending")}
    crashes = (asked for asked in on_record(folder) if asked.cause == EventType.CRASH)
    going |= {asked.client for asked in crashes if asked.serial >= (status.clients[asked.client].incarnation or 0)}
    return [client.id for client in status.active if client.id not in going]


def _of_rows(
    folder: RunFolder,
    status: Status,
    client: int | None,
    ids: Path | None,
    classes: Sequence[str],
    twins: str | None,
    signed: Callable[..., Asked],
) -> list[Asked]:
    """The requests for records or classes: first those that an earlier command left open, then new ones."""
    from mpiunlearn.launch.record_search import RecordSearch
    from mpiunlearn.store.stored import stored_experiment

    staying = _staying(folder, status)
    if client is not None and client not in staying:
        _refuse_the_absent(status, client)
        raise InputError(f"--client: all data of {status.clients[client].name or client} is to be forgotten already")
    experiment = stored_experiment(folder)
    _refuse_the_scope(experiment, "sample" if ids else "class")
    reached = experiment.within_reach(staying if client is None else [client])
    _refuse_changed_rows(experiment, folder, reached)
    waiting = {request.id for request in status.requests if _is_open(folder, request)}
    if ids:
        search = RecordSearch(experiment, folder, staying, client)
        unasked, earlier = search.records(ids, waiting)
        unasked, kept = search.with_twins(unasked, _forgets(status), twins)
        _refuse_changed_rows(experiment, folder, [owner for owner in unasked if owner not in reached])
        reached, signed = search.searched, partial(signed, twins_kept=kept, unsearched=search.unsearched)
        what = {owner: {"ids": search.to_store(owner, held)} for owner, held in unasked.items()}
        again = [asked for asked in earlier if asked.name in waiting]
        if not what and not again:
            raise InputError(f"--ids: these records have been forgotten already; see {folder.path / 'receipts'}")
    else:
        what, again = _classes(experiment, folder, classes, ALL_CLIENTS if client is None else client, waiting)
    return again + _new_requests(experiment, folder, status, what, reached, signed)


def _forgets(status: Status) -> list[Request]:
    return [Request(*request.key) for request in status.requests if request.cause == EventType.FORGET]


def _classes(
    experiment: "Experiment", folder: RunFolder, classes: Sequence[str], owner: int, waiting: set[str]
) -> tuple[dict[int, dict[str, list[str]]], list[Asked]]:
    """By owner, the classes to ask for; or else the open request that names them already."""
    unfinished = [asked for asked in on_record(folder) if asked.name in waiting]
    # A purge that was cut short may have taken the class out of the description already.
    known = experiment.description.classes
    known = [*known, *sorted({name for asked in unfinished for name in asked.classes} - set(known))]
    labels = sorted({known[class_index(known, name, "--class")] for name in classes})
    again = [asked for asked in unfinished if asked.client == owner and asked.classes == labels]
    return {} if again else {owner: {"classes": labels}}, again


def _new_requests(
    experiment: "Experiment",
    folder: RunFolder,
    status: Status,
    what: dict[int, dict[str, list[str]]],
    reached: list[int],
    signed: Callable[..., Asked],
) -> list[Asked]:
    """A request for each owner in `what`, with the digests of the rows that the `reached` clients will have left."""
    from mpiunlearn.experiment.events import EventSettings

    events, after = {}, _forgets(status)
    for owner, named in what.items():
        client = None if owner == ALL_CLIENTS else owner
        events[owner] = EventSettings.model_validate(
            {"round": status.round, "action": "forget", "client": client} | named
        )
        # Under a serial that no request has, since none is taken until all is checked.
        after.append(Request(EventType.FORGET, owner, experiment.asked(events[owner], -len(events))))
    if reached == _staying(folder, status) and not any(len(experiment.remaining(each, after)["y"]) for each in reached):
        raise InputError("no sample would be left to learn from. To forget them all, delete the run's folder")
    requests = []
    for owner, event in events.items():
        if event.ids and experiment.config.data.group:
            _tell_what_stays_of_groups(experiment, owner, event.ids, after)
        asked = signed(cause=EventType.FORGET, client=owner, serial=new_serial(folder))
        asked.event, asked.salt = event.model_dump(mode="json"), secrets.token_hex(16) if event.ids else ""
        asked.remains = {each: experiment.digest(each, after) for each in reached if owner in (each, ALL_CLIENTS)}
        requests.append(asked)
    return requests


def _tell_what_stays_of_groups(
    experiment: "Experiment", owner: int, ids: Sequence[int | str], requests: list[Request]
) -> None:
    """A steward who names one visit may have meant the patient."""
    own = experiment.federation.own(owner)
    parts = [(rows, rows.groups) for rows in (own.train, own.test) if rows.groups is not None]
    named = {group for rows, groups in parts for group in groups[rows.named(ids)]}
    erased = [name for r in requests if r.client == owner for name in experiment.event_of(r.serial).ids]
    staying = [group for rows, groups in parts for group in groups[~rows.named(erased)] if group in named]
    if staying:
        say(
            f"warning: {experiment.name_of(owner)} keeps {len(staying)} other record{'s' * (len(staying) > 1)} of the"
            f" same {experiment.config.data.group}. To erase those too, give the ids {listed(sorted(set(staying)))}",
            error=True,
        )


def _refuse_changed_rows(experiment: "Experiment", folder: RunFolder, clients: list[int]) -> None:
    """A request vouches for the rows that it leaves, so they must be those that the run knows."""
    from mpiunlearn.launch.opening.resume import check_rows
    from mpiunlearn.store import checkpoints
    from mpiunlearn.store.damage import resume_point

    tick = resume_point(folder)[0]
    # A live run may prune the checkpoint meanwhile.
    with suppress(FileNotFoundError):
        for client in clients if tick is None else set(clients) & set(checkpoints.clients_at(folder, tick)):
            check_rows(experiment, folder, tick, client)


def _refuse_the_scope(experiment: "Experiment", scope: str) -> None:
    from mpiunlearn.methods.registry import able_to_forget

    if scope not in experiment.policy.method.scopes:
        raise InputError(
            f"this run's method, {experiment.config.unlearning.method}, cannot serve a {scope}-level request."
            f" Branch with --from, a forget event and one of {', '.join(able_to_forget(scope))}"
        )
