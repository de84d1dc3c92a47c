"""No model leaves a run that still has to forget something."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from mpiunlearn.common.errors import InputError
from mpiunlearn.protocol.events import EventType
from mpiunlearn.store.checkpoints import latest_whole
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.lock import locked
from mpiunlearn.store.records import RequestStatus, Status
from mpiunlearn.store.requests import on_record
from mpiunlearn.store.status import is_live, read_status


@contextmanager
def all_served(folder: RunFolder, client: int | None) -> Iterator[list[str]]:
    """Raise InputError if this client's model, or the average one, has a request left to serve.

    No other command works on the run meanwhile. Yields a warning for each client that crashed and was not
    unlearned, since nobody has asked to forget those.
    """
    _refuse_unserved(folder, client)  # at once, rather than after waiting for the command that serves it
    with locked(folder):
        yield _refuse_unserved(folder, client)


def _refuse_unserved(folder: RunFolder, client: int | None) -> list[str]:
    status, warnings = read_status(folder), []
    for request in status.requests:
        if request.outcome == "served" or _lies_ahead(folder, status, request):
            continue
        if request.outcome == "unserved" and client in request.served_by:
            continue
        if request.outcome == "unserved" and request.cause == EventType.CRASH:
            warnings.append(f"this model has not forgotten {request.in_words}, which crashed")
            continue
        raise InputError(
            f"the model of {folder.path} has not forgotten {request.in_words}. {_advice(folder, status, request)}"
        )
    return warnings


def _lies_ahead(folder: RunFolder, status: Status, request: RequestStatus) -> bool:
    """Whether it is an event of the config that the run has not come to."""
    if not request.scripted or status.state == "finished":
        return False
    reached = max(status.tick, latest_whole(folder) or 0)  # a launch's clients may have said nothing yet
    return request.first_tick is None or request.first_tick >= reached


def _advice(folder: RunFolder, status: Status, request: RequestStatus) -> str:
    if is_live(folder, status):
        watch = shlex.join(["mpiunlearn", "status", str(folder.path)])
        return f"The run is live, so wait until this shows the request as served: {watch}"
    if request.outcome == "unserved" and request.id not in status.not_begun:
        if request.served_by:
            return f"The request did not reach every client; take one that it did, as --client {request.served_by[0]}"
        return "The run ended without a way to serve the request; train anew without that data"
    return f"To serve the request, run: {shlex.join(_serving_command(folder, request))}"


def _serving_command(folder: RunFolder, request: RequestStatus) -> list[str]:
    """The `forget` that asked for a whole client or for classes. Anything else is served by a resume."""
    asked = next((each for each in on_record(folder) if each.name == request.id), None)
    classes = asked.classes if asked else []
    if asked is None or not (asked.cause == EventType.LEAVE or classes):
        return ["mpiunlearn", "run", str(folder.config_file), "--out", str(folder.path)]
    words = ["mpiunlearn", "forget", str(folder.path)]
    if request.client is not None:
        words += ["--client", request.client_name or str(request.client)]
    for name in classes:
        words += ["--class", str(name)]
    if asked.purge is False:
        words.append("--no-purge")
    return words
