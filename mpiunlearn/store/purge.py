"""Remove from a run folder what was derived from data that has been forgotten."""

import copy
import shutil
from dataclasses import asdict

from mpiunlearn.common.errors import InputError
from mpiunlearn.store import checkpoints, metrics, releases
from mpiunlearn.store.folder import RunFolder, read_json, write_json
from mpiunlearn.store.records import RequestStatus, Status
from mpiunlearn.store.requests import scripted_for
from mpiunlearn.store.stored import stored_encoding, stored_experiment

OF_THE_FORGOTTEN = "forget_accuracy"
BLANK = {"samples": 0, "weights_sha256": ""}
FIGURES = ("test_accuracy", "test_loss", "balanced_accuracy", "auroc", "forget_accuracy", "backdoor_success")


def purge(folder: RunFolder, status: Status) -> None:
    """For the requests that a whole checkpoint has outlived. Files that ranks still write wait until the run ends."""
    tick = checkpoints.latest_whole(folder) or 0
    if not (settled := [request for request in status.served if request.ticks[1] <= tick]):
        return
    end = max(request.ticks[1] for request in settled)
    active = {client.id for client in status.active}
    gone = {r.client for r in settled if r.cause != "forget" and r.client is not None} - active
    manifest = RunFolder(folder.path).manifest
    # One that is to rejoin cannot read its rows without its part of the description.
    for_good = gone - scripted_for(folder, status, "rejoin")
    purged = manifest | {"data": _description(folder, settled, for_good, tick)}
    purged["departed"] = {
        client: kept | {"latest": {}, "samples": 0} if int(client) in gone else kept
        for client, kept in manifest["departed"].items()
    }
    earlier = [each for each in checkpoints.ticks(folder) if each < end]
    if earlier or purged != manifest:
        shutil.rmtree(folder.report, ignore_errors=True)
        for audit in folder.path.glob("audit*.json"):
            audit.unlink(missing_ok=True)
    for each in earlier:
        shutil.rmtree(checkpoints.directory(folder, each), ignore_errors=True)
    for client in (entry.id for entry in status.clients if entry.epsilon):
        own = {r.serial for r in settled if r.cause == "forget" and r.client in (client, None)}
        releases.erase(folder, client, None if client in gone else own)
    if purged != manifest:
        write_json(folder.manifest_file, purged)
        folder.manifest = purged
    if status.state != "running":
        _erase_figures(folder, gone)


def _erase_figures(folder: RunFolder, gone: set[int]) -> None:
    metrics.erase(folder, gone, OF_THE_FORGOTTEN)
    for path in (*folder.metrics.glob("*.damaged"), *folder.control.glob("features-*")):
        path.unlink(missing_ok=True)
    for path in folder.tensorboard.glob("client-*/*"):
        if int(path.parent.name.split("-")[1]) in gone or OF_THE_FORGOTTEN.encode() in path.read_bytes():
            path.unlink(missing_ok=True)
    for path in folder.clients.glob("*.json"):
        try:
            document = read_json(path)
        except InputError:
            continue  # a host's crash has left it empty
        before = copy.deepcopy(document)
        for record in document.get("clients", [document]):
            record |= dict.fromkeys(FIGURES) | BLANK if record["client"] in gone else {OF_THE_FORGOTTEN: None}
        if document != before:
            write_json(path, document)


def _description(folder: RunFolder, settled: list[RequestStatus], gone: set[int], tick: int) -> dict:
    experiment = stored_experiment(folder, initial_weights=False)
    data = experiment.description_after_purge(stored_encoding(experiment, folder, tick))
    owners = {request.client for request in settled if request.cause == "forget"}
    for client in range(experiment.clients):
        if client in gone or owners & {client, None}:
            data = data.without(client)
    return asdict(data)
