"""No model leaves a run that still has to forget something."""

import shlex

from mpiunlearn.common.errors import InputError
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.records import RequestStatus, Status
from mpiunlearn.store.status import read_status


def refuse_unserved(folder: RunFolder, client: int | None) -> list[str]:
    """Raise InputError if this client's model, or the average one, has a request left to serve.

    Returns a warning for each client that crashed and was not unlearned. Nobody has asked to forget those.
    """
    status, warnings = read_status(folder), []
    for request in status.requests:
        if request.outcome == "served" or _lies_ahead(request, status):
            continue
        if request.outcome == "unserved" and client in request.served_by:
            continue
        if request.outcome == "unserved" and request.cause == "crash":
            warnings.append(f"this model has not forgotten {request.in_words}, which crashed")
            continue
        raise InputError(
            f"the model of {folder.path} has not forgotten {request.in_words}. {_advice(folder, status, request)}"
        )
    return warnings


def _lies_ahead(request: RequestStatus, status: Status) -> bool:
    """Whether it is an event of the config that the run has not come to."""
    if not request.scripted or status.state == "finished":
        return False
    return request.first_tick is None or request.first_tick >= status.tick


def _advice(folder: RunFolder, status: Status, request: RequestStatus) -> str:
    if status.state == "running":
        watch = shlex.join(["mpiunlearn", "status", str(folder.path)])
        return f"The run is live, so wait until this shows the request as served: {watch}"
    if request.outcome == "unserved" and request.id not in status.not_begun:
        if request.served_by:
            return f"The request did not reach every client; take one that it did, as --client {request.served_by[0]}"
        return "The run ended without a way to serve the request; train anew without that data"
    return f"To serve the request, run: {shlex.join(_serving_command(folder, request))}"


def _serving_command(folder: RunFolder, request: RequestStatus) -> list[str]:
    if request.scripted or request.cause == "crash" or request.ids:
        # A resume serves whatever is on record, and needs no list of ids.
        return ["mpiunlearn", "run", str(folder.config_file), "--out", str(folder.path)]
    words = ["mpiunlearn", "forget", str(folder.path)]
    if request.client is not None:
        words += ["--client", request.client_name or str(request.client)]
    for name in request.classes or ():
        words += ["--class", str(name)]
    return words
