"""Remove from a run folder all that could give or confirm a value of data that has been forgotten.

A purge covers all that was served before it. It deletes earlier checkpoints and reports as soon as a later checkpoint
is whole. The files that ranks write to wait until the run has ended or stopped. Each step can be repeated.
"""

import os
import shutil
from dataclasses import asdict
from pathlib import Path

from msgspec.structs import replace

from mpiunlearn.protocol.events import EventType
from mpiunlearn.store import checkpoints, metrics, releases
from mpiunlearn.store.folder import DRAFTS, RunFolder, publish, sync_directory
from mpiunlearn.store.migrations.receipts import remove_quoted_data
from mpiunlearn.store.receipts import strip_receipts
from mpiunlearn.store.records import Purged, RequestStatus, Status
from mpiunlearn.store.requests import on_record, purging, read_purged, scripted_for, write_request
from mpiunlearn.store.scrubbing import Scrubber
from mpiunlearn.store.stored import stored_encoding, stored_experiment


def purge(folder: RunFolder, status: Status, live: bool) -> Purged:
    """Carry out the purge that is due, if any. Returns how far purges have come; all of that is on disk by then."""
    done, scrubber = read_purged(folder), _due(folder, status)
    if scrubber.end <= done.everything:
        return done
    # Even if nothing else is left to do: a relaunch writes the manifest again, from what its supervisor first read.
    _purge_manifest(folder, status, scrubber)
    now = Purged(checkpoints=scrubber.end, everything=done.everything if live else scrubber.end)
    if now == done:
        return done
    _delete_reports(folder)
    for tick in checkpoints.ticks(folder):
        if tick < scrubber.end:
            _delete(checkpoints.directory(folder, tick))
    _purge_releases(folder, status, scrubber)
    remove_quoted_data(folder)
    strip_receipts(folder, scrubber.end)
    _purge_requests(folder, scrubber)
    if not live:
        scrubber.scrub(folder)
        metrics.erase(folder, scrubber.keeps_metric)
        _delete_leftovers(folder)
    # The caller records the purge as done, so no deletion may be lost in a power cut after this.
    for directory, _, _ in os.walk(folder.path):
        sync_directory(Path(directory))
    return now


def _due(folder: RunFolder, status: Status) -> Scrubber:
    """What to purge: all up to the last purging request whose result is in a whole checkpoint."""
    tick = checkpoints.latest_whole(folder) or 0
    saved = [request for request in status.served if request.ticks[1] <= tick]
    due = purging(folder, [request.id for request in saved])
    end = max((request.ticks[1] for request in saved if request.id in due), default=0)
    covered = [request for request in saved if request.ticks[1] <= end]
    leavers = {request.client for request in covered if request.cause.departs and request.client is not None}
    return Scrubber(end, covered, leavers - {client.id for client in status.active})


def _purge_releases(folder: RunFolder, status: Status, scrubber: Scrubber) -> None:
    for client in (entry.id for entry in status.clients if entry.epsilon):
        own = {r.serial for r in scrubber.requests if r.cause == EventType.FORGET and r.client in (client, None)}
        releases.erase(folder, client, None if client in scrubber.gone else own)


def _delete(directory: Path) -> None:
    """A live run may prune it at the same time. Any other failure must not pass for a deletion."""
    shutil.rmtree(directory, ignore_errors=True)
    if directory.exists():
        shutil.rmtree(directory)


def _delete_reports(folder: RunFolder) -> None:
    _delete(folder.report)
    for audit in folder.path.glob("audit*.json"):
        audit.unlink()


def _delete_leftovers(folder: RunFolder) -> None:
    """Files that were set aside or never finished, and messages, which may quote the data."""
    unfinished = [*folder.path.rglob(DRAFTS), *folder.metrics.glob("*.damaged")]
    for path in (*unfinished, *folder.control.glob("features-*"), folder.log_file):
        path.unlink(missing_ok=True)
    if (error := folder.control / "error.txt").exists():
        publish(error, b"the run has failed, and a purge has deleted the message", durable=True)


def _purge_requests(folder: RunFolder, scrubber: Scrubber) -> None:
    """An earlier request's digest of the remaining rows covers those that a later one has erased."""
    for asked in on_record(folder):
        if asked.event:
            kept = {client: digest for client, digest in asked.remains.items() if client not in scrubber.gone}
            asked.remains = {} if asked.name in scrubber.ends else kept
            write_request(folder, asked)


def _purge_manifest(folder: RunFolder, status: Status, scrubber: Scrubber) -> None:
    tick = next(t for t in checkpoints.ticks(folder) if t >= scrubber.end and checkpoints.whole_facts(folder, t))
    manifest = folder.manifest
    # One that is to rejoin cannot read its rows without its part of the description.
    for_good = scrubber.gone - scripted_for(folder, status, EventType.REJOIN)
    data = _description(folder, scrubber.requests, for_good, tick)
    departed = {client: scrubber.departed(client, kept) for client, kept in manifest.departed.items()}
    if (data, departed) != (manifest.data, manifest.departed):
        folder.write_manifest(replace(manifest, data=data, departed=departed))


def _description(folder: RunFolder, requests: list[RequestStatus], gone: set[int], tick: int) -> dict:
    experiment = stored_experiment(folder, initial_weights=False)
    data = experiment.description_after_purge(stored_encoding(experiment, folder, tick))
    owners = {request.client for request in requests if request.cause == EventType.FORGET}
    for client in range(experiment.clients):
        if client in gone or owners & {client, None}:
            data = data.without(client)
    return asdict(data)
