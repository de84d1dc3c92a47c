"""Recompute an exact unlearning without the leaver, and compare it with the receipt bit for bit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from mpiunlearn.client.client import Client, Rules
from mpiunlearn.client.executors import choose_executor
from mpiunlearn.client.local_host import LocalHost
from mpiunlearn.client.loop import ticks
from mpiunlearn.common.arrays import Arrays, add_into, digest, under
from mpiunlearn.common.errors import InputError
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.components import Origin
from mpiunlearn.learning.device import choose_device, describe_processor, set_up
from mpiunlearn.methods.rescaling import RESCALE
from mpiunlearn.protocol.membership import Memory
from mpiunlearn.protocol.plan import ALL_CLIENTS, Request
from mpiunlearn.protocol.timeline import Attempt, Step
from mpiunlearn.results import completeness
from mpiunlearn.store import checkpoints
from mpiunlearn.store.checkpoints import Checkpoint
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.lock import locked
from mpiunlearn.store.migrations.proofs import earlier_release, release_that_recomputes, trace_digest_in
from mpiunlearn.store.receipts import BY_CLIENT, read_receipts, receipt_file, salt_file, unsalted
from mpiunlearn.store.records import Account, Receipt, Status
from mpiunlearn.store.requests import ids_digest, read_purged
from mpiunlearn.store.status import doubts_of, read_status
from mpiunlearn.store.stored import encoding_in, stored_experiment


@dataclass(frozen=True)
class Finding:
    holds: bool
    text: str


class Mismatch(Exception):
    pass


class OtherBits(Mismatch):
    """All that is stored agrees with the receipt, but what was computed anew does not."""


def verify(folder: RunFolder, with_data: bool = False) -> Iterator[Finding]:
    """`with_data` also remakes the stayers' traces from their data."""
    with locked(folder):
        yield from _findings(folder, with_data)


def _findings(folder: RunFolder, with_data: bool) -> Iterator[Finding]:
    experiment, receipts, status = stored_experiment(folder), read_receipts(folder), read_status(folder)
    faults = [sentence for tick in checkpoints.ticks(folder) for sentence in checkpoints.damage_at(folder, tick)]
    if not faults and status.state != "running":
        faults += completeness.gaps(experiment, folder, status)
    yield from (Finding(False, f"FAILED: {fault}.") for fault in faults)
    if not receipts and not faults:
        yield Finding(True, "No request has been served, so there is nothing to prove.")
    judged: list[tuple[Receipt, Finding]] = []
    for receipt in receipts:
        # Where the checkpoint is damaged, that has been said above.
        with suppress(InputError):
            receipt = unsalted(folder, receipt)
        finding = _other_data(experiment, folder, receipt)
        finding = finding or next((found for other, found in judged if _served_together(status, receipt, other)), None)
        if finding is None:
            try:
                finding = Finding(True, _judge(experiment, folder, receipt, receipts, with_data))
            except Mismatch as mismatch:
                finding = Finding(False, f"FAILED: {mismatch}.")
            judged.append((receipt, finding))
        yield Finding(finding.holds, f"{receipt.in_words}, {receipt.method}: {finding.text}")


def _other_data(experiment: Experiment, folder: RunFolder, receipt: Receipt) -> Finding | None:
    """The failure of a receipt that is about other data than its request."""
    try:
        if _names_what_was_asked(experiment, folder, receipt):
            return None
    except InputError as error:
        return Finding(False, f"FAILED: {error}.")
    return Finding(False, f"FAILED: {receipt_file(folder, receipt.id)} names other data.")


def _names_what_was_asked(experiment: Experiment, folder: RunFolder, receipt: Receipt) -> bool:
    request = Request(receipt.cause, ALL_CLIENTS if receipt.client is None else receipt.client, receipt.serial)
    if request.name != receipt.id:
        return False
    if receipt.client_name and receipt.client_name != experiment.name_of(request.client):
        return False
    event = None if request.departs else experiment.event_of(request.serial)
    listed = (len(receipt.ids), ids_digest(folder, receipt.id, receipt.ids)) if receipt.ids else None
    if receipt.records and listed != (receipt.records, receipt.ids_sha256):
        return False
    return all((getattr(receipt, key) or []) == getattr(event, key, []) for key in ("classes", "samples", "ids"))


def _served_together(status: Status, one: Receipt, other: Receipt) -> bool:
    """Whether two receipts claim the same of the same ticks, so that one replay proves both."""
    ticks = {request.id: (request.start_tick, request.end_tick) for request in status.served}
    alike = all(getattr(one, name) == getattr(other, name) for name in ("exact", "not_exact", *BY_CLIENT))
    claimed = (one.start_tick, one.end_tick)
    return alike and ticks.get(one.id) == claimed == (other.start_tick, other.end_tick)


def _judge(
    experiment: Experiment, folder: RunFolder, receipt: Receipt, receipts: list[Receipt], with_data: bool
) -> str:
    """What holds of a receipt, in words. Raises Mismatch if it does not hold."""
    absent = sorted(set(receipt.models) - set(checkpoints.clients_at(folder, receipt.end_tick)))
    gone = bool(absent) or receipt.stripped
    if receipt.salted and not gone:
        raise Mismatch(f"{salt_file(folder, receipt)} is missing, or its checkpoint is damaged")
    stored = {} if gone else _stored_models(folder, receipt)
    if receipt.not_exact:
        raise Mismatch(f"NOT exact: {'; '.join(receipt.not_exact)}")
    if not receipt.exact:
        return "NOT exact: the method is approximate. So there is nothing to prove."
    covered = any(later.exact and later.end_tick > receipt.end_tick for later in receipts)
    if gone and covered:
        return "its checkpoint is gone, and a later exact unlearning covers it: that model never saw this data either."
    if receipt.end_tick < read_purged(folder).checkpoints:
        raise Mismatch("it can no longer be checked: a later request, which was not exact, had its checkpoint purged")
    if gone:
        raise Mismatch(checkpoints.lacking(folder, receipt.end_tick, min(absent, default=0)))
    if release := release_that_recomputes(experiment, receipt):
        return f"its files and digests are intact. Only mpiunlearn {release}, which served it, can recompute it."
    try:
        proof = _prove(experiment, folder, receipt, stored, with_data)
        return " ".join(["verified.", proof, *(f"Note: {caveat}." for caveat in receipt.caveats)])
    except OtherBits:
        if not (release := earlier_release(receipt)):
            raise
        return (
            f"its files and digests are intact, but it was not recomputed: use mpiunlearn {release}, which served it."
        )
    except InputError:
        if not covered:
            raise
        return "the data to recompute it from has since been deleted, and a later exact unlearning covers it."


def _stored_models(folder: RunFolder, receipt: Receipt) -> dict[int, Checkpoint]:
    try:
        stored = {client: checkpoints.read(folder, receipt.end_tick, client) for client in sorted(receipt.models)}
    except InputError as error:
        raise Mismatch(str(error)) from error
    for client, saved in stored.items():
        if digest(saved.arrays["weights"]) != receipt.models[client]:
            file = checkpoints.pack_of(folder, receipt.end_tick, client).path
            raise Mismatch(f"client {client}'s stored weights, in {file}, are not those of the receipt")
    return stored


def _prove(
    experiment: Experiment, folder: RunFolder, receipt: Receipt, stored: dict[int, Checkpoint], with_data: bool
) -> str:
    """Recompute an exact request, and say what that has shown."""
    memory = checkpoints.common_memory(folder, receipt.end_tick)
    timeline = experiment.script.timeline(memory.notices, memory.idle)
    step = timeline.at(receipt.start_tick)
    attempt = _exact_attempt(step, receipt, stored)
    if attempt.job.proof == "isolation":
        # Earlier leavers too, since this proof covers theirs once their checkpoints are purged.
        leavers = {str(r.client) for r in timeline.begun(attempt.start) if r.client not in step.stayers}
        holders = [client for client, saved in stored.items() if leavers & under("algorithm", saved.arrays).keys()]
        if holders:
            raise Mismatch(f"clients {holders} still hold what the leaver shared")
        return "Weights were never mixed, and no stayer holds what the leaver shared."
    stayers = {client: stored[client] for client in sorted(step.stayers)}
    with_data = with_data and not experiment.config.privacy  # noise cannot be drawn again
    clients = _replay(experiment, replace(memory, tick=attempt.start), attempt, receipt, stayers, with_data)
    check = _check_last_phase if attempt.job.phases[-1].check else _check_replay
    proof = check(clients, attempt, receipt, stayers, with_data)
    for client in clients:
        if client.state.task.encoding != encoding_in(experiment, stayers[client.id].facts.worker):
            raise Mismatch(f"client {client.id}'s inputs and outputs do not follow from the stayers' surveys")
    return proof


def _exact_attempt(step: Step, receipt: Receipt, stored: dict[int, Checkpoint]) -> Attempt:
    """The attempt that begins with this step, if the checkpoints agree that it served the receipt's request exactly."""
    attempt = step.attempt
    if not attempt or attempt.end != receipt.end_tick or receipt.id not in {r.name for r in attempt.job.requests}:
        raise Mismatch("the run's own record has no such request at the receipt's ticks")
    if not attempt.job.proof or attempt.job.not_exact:
        raise Mismatch(attempt.job.not_exact or "the method is not exact")
    if not step.stayers <= stored.keys():
        raise Mismatch("the receipt does not cover all stayers")
    doubts = doubts_of([saved.facts.requests.get(receipt.id, Account()) for saved in stored.values()])
    if doubts:
        raise Mismatch(doubts[0])
    return attempt


def _check_replay(
    clients: list[Client], attempt: Attempt, receipt: Receipt, stored: dict[int, Checkpoint], with_data: bool
) -> str:
    """Compare what the replay has used and made with the receipt. Traces first, since a wrong one spoils all models."""
    for client in clients:
        _compare_traces(client, attempt, receipt, with_data)
    for client in clients:
        if client.accounts[receipt.id].model_sha256 != receipt.models[client.id]:
            processor = _other_processor(client, receipt)
            raise OtherBits(f"the recomputed model differs from client {client.id}'s{processor}")
        if _keeps_history(client, stored[client.id].arrays):
            raise OtherBits(f"client {client.id} keeps buffers, moments or traces that the replay does not give")
    source = "the stayers' data"
    if receipt.sketches:
        source = f"{len(stored)} sketches"
    elif any(phase.sum for phase in attempt.job.phases if phase != RESCALE):
        source = f"{len(stored)} summed traces"
    return f"Recomputed from {source}, the models of all {len(receipt.models)} stayers match bit for bit."


def _replay(
    experiment: Experiment,
    memory: Memory,
    attempt: Attempt,
    receipt: Receipt,
    stored: dict[int, Checkpoint],
    with_data: bool,
) -> list[Client]:
    """The stayers run the attempt's ticks again, in the loop that every run uses. No leaver is ever constructed."""
    then = receipt.computed_on[min(stored)]
    device = choose_device("auto" if then["device"] == "cuda" else "cpu", 0)
    set_up(device, then["threads"])
    rules, clients, executor = Rules.of(experiment), [], choose_executor(experiment, device, len(stored))
    for number, saved in stored.items():
        clients.append(Client(number, rules, experiment, executor, memory))
        clients[-1].load_for_replay(saved, with_traces=not with_data)
    end = attempt.end - bool(attempt.job.phases[-1].check)
    with _needing_data():
        LocalHost(clients, None, lambda client: ticks(client, end)).run()
    return clients


@contextmanager
def _needing_data() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"this proof needs the stayers' data: {error}") from error


def _check_last_phase(
    clients: list[Client], attempt: Attempt, receipt: Receipt, stored: dict[int, Checkpoint], with_data: bool
) -> str:
    """Add up the traces again, and let the method judge the stored model by their total."""
    phase, total = attempt.job.phases[-1], Arrays()
    assert phase.check and phase.sum
    for client in clients:
        traces, saved = client.traces, stored[client.id]
        if not with_data:
            traces.kept(phase.sum).load(saved.arrays)
            if not traces.holds(phase.sum):
                raise Mismatch(f"client {client.id}'s checkpoint holds no {phase.sum}")
        with _needing_data():
            add_into(total, traces.get(phase.sum))
        _compare_traces(client, attempt, receipt, with_data)
    if len(set(receipt.models.values())) > 1:
        raise Mismatch("the stayers do not all hold the same model")
    first = clients[0]
    if flaw := phase.check(first.state, total, stored[first.id].arrays["weights"]):
        raise Mismatch(flaw + _other_processor(clients[0], receipt) * (attempt.job.length > 1))
    for client in clients:
        if _keeps_history(client, stored[client.id].arrays):
            raise Mismatch(f"client {client.id}'s model keeps buffers or moments from before the restart")
    source = "remade from their data" if with_data else "as stored"
    source += ", since noise cannot be drawn again" * clients[0].traces.private
    return (
        f"The sums of {len(clients)} stayers, {source}, match the receipt bit for bit, and their total gives the"
        " model that all hold, to the last digits."
    )


def _keeps_history(replayed: Client, stored: Arrays) -> bool:
    """Whether a checkpoint holds anything of training, the weights aside, that the replay has not led to."""
    state = replayed.state
    prefixes = tuple(
        prefix for each in state.components if each.origin is Origin.ALL_CLIENTS for prefix in each.prefixes
    )
    expected = state.arrays(Origin.ALL_CLIENTS)
    names = (name for name in stored if name.startswith(prefixes) and name != "weights")
    return any(not np.array_equal(stored[name], expected.get(name, [])) for name in names)


def _compare_traces(client: Client, attempt: Attempt, receipt: Receipt, with_data: bool) -> None:
    """The traces that the client put into the replay must be those that the receipt lists."""
    number, digest_of = client.id, trace_digest_in(receipt)
    stored = [phase for phase in attempt.job.phases if not phase.offer]
    listed = {phase.sum: receipt.sums.get(number, {}).get(phase.sum) for phase in stored if phase.sum}
    gathered = [phase.gather for phase in stored if phase.gather]
    if gathered:
        listed[gathered[-1]] = receipt.sketches.get(number)
    changed = [name for name, sha in listed.items() if sha != digest_of(client.traces.get(name))]
    if changed and with_data:
        raise OtherBits(f"client {number}'s {changed[0]} does not follow from its data")
    if changed:
        raise Mismatch(f"client {number}'s stored {changed[0]} is not that of the receipt")


def _other_processor(client: Client, receipt: Receipt) -> str:
    then, now = receipt.computed_on[client.id], describe_processor(client.state.device)
    return "".join(f"; {key} was {then[key]} and is {now.get(key)}" for key in then if then[key] != now.get(key))
