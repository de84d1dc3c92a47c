"""What a run folder must hold for its receipts to mean anything, and does not."""

from collections.abc import Iterator

from mpiunlearn.common.arrays import digest
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.receipts import receipt_file
from mpiunlearn.store.records import Status
from mpiunlearn.store.requests import on_record, purging


def gaps(experiment: Experiment, folder: RunFolder, status: Status) -> Iterator[str]:
    """A sentence for each thing that is lacking in a run that has ended, and whose checkpoints can be read."""
    for name in sorted({request.id for request in status.served} | _served_by_the_ledger(experiment, folder)):
        if not receipt_file(folder, name).exists():
            yield f"{receipt_file(folder, name)} is missing, though that request was served"
    asked = {each.name for each in on_record(folder)} | purging(folder, [r.id for r in status.requests if r.served_by])
    for request in status.requests:
        if request.outcome == "unserved" or (request.outcome == "pending" and request.id in asked):
            yield f"the request to forget {request.in_words} has not been served; the same command finishes it"
    if status.state == "finished":
        yield from _gaps_in_the_last_checkpoint(folder, status)


def _gaps_in_the_last_checkpoint(folder: RunFolder, status: Status) -> Iterator[str]:
    for client in status.active:
        try:
            pack = checkpoints.pack_of(folder, status.tick, client.id)
        except FileNotFoundError as error:
            yield str(error)
            continue
        if digest(pack.arrays(client.id)["weights"]) != client.weights_sha256:
            yield f"{pack.path} does not hold the weights with which client {client.id} ended"


def _served_by_the_ledger(experiment: Experiment, folder: RunFolder) -> set[str]:
    """The checkpoint knows, even if the clients' own records are gone."""
    if (tick := checkpoints.latest_whole(folder)) is None:
        return set()
    memory = checkpoints.common_memory(folder, tick)
    timeline = experiment.script.timeline(memory.notices, memory.idle)
    done = (a for a in timeline.attempts if not a.spoiled and memory.progress.get(a.name, 0) >= a.job.length)
    return {request.name for attempt in done if attempt.job.method for request in attempt.job.requests}
