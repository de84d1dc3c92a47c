"""Start a run from another's checkpoint."""

import os
import shutil
from pathlib import Path

from mpiunlearn.common.errors import InputError
from mpiunlearn.experiment import tracing
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.launch.opening.rejoin import arrivals_agree, new_rejoins, refuse_lost_classes, refuse_the_withdrawn
from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.membership import Memory
from mpiunlearn.protocol.plan import ALL_CLIENTS, Event, Request
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.receipts import read_receipts
from mpiunlearn.store.records import Receipt, RequestStatus
from mpiunlearn.store.requests import FIRST_SERIAL, on_record, put_on_record
from mpiunlearn.store.status import read_status
from mpiunlearn.store.stored import stored_experiment


def branch_point(experiment: Experiment, parent: RunFolder) -> int:
    """The parent's latest checkpoint that a direct run of this config would have passed through."""
    old = stored_experiment(parent)
    ours, theirs = experiment.config, old.config
    if missing := tracing.unrecorded(experiment, old.traces):
        raise InputError(f"--from: {parent.path} did not record {missing[0]}; run it with traces.record=[{missing[0]}]")
    if experiment.policy.training != old.policy.training:
        raise InputError(f"--from: {ours.unlearning.method} and {theirs.unlearning.method} train differently")
    if experiment.script.latecomers != old.script.latecomers:
        raise InputError(f"--from: other clients join late in {parent.path}, so it trained differently from the start")
    same_recipe = all(getattr(ours, key) == getattr(theirs, key) for key in ("unlearning", "train", "traces"))
    revivals = [event for event in experiment.script.events if event.after_death]
    added = {event.serial for event in new_rejoins(experiment, old) if event.after_death}
    for event in revivals:
        refuse_the_withdrawn(experiment, parent, event)
    for tick in reversed(checkpoints.ticks(parent)):
        facts = checkpoints.whole_facts(parent, tick)
        if not facts or facts.round > ours.rounds:
            continue
        if revivals and not _lets_rejoin(experiment, old, checkpoints.common_memory(parent, tick), revivals):
            continue
        done = facts.round
        if facts.pristine and all(event.round >= done for event in ours.events):
            if ours.train != theirs.train and done == ours.rounds and not ours.events:
                raise InputError(
                    f"--from: {parent.path} has trained all {done} rounds, so `train` would change nothing"
                )
            return tick
        our_past = [(serial, e) for serial, e in enumerate(ours.events) if e.round <= done and serial not in added]
        if same_recipe and our_past == [(serial, e) for serial, e in enumerate(theirs.events) if e.round <= done]:
            for event in (event for event in revivals if event.serial in added):
                refuse_lost_classes(experiment, parent, event, tick)
            return tick
    if revivals:
        raise InputError(
            f"events.{revivals[0].serial}: no checkpoint of {parent.path} fits this config and follows a crash of"
            f" client {experiment.name_of(revivals[0].client)}. A branch that starts before the crash needs no rejoin"
        )
    raise InputError(f"--from: {parent.path} has no whole checkpoint from before this config's first event")


def _lets_rejoin(experiment: Experiment, old: Experiment, memory: Memory, rejoins: list[Event]) -> bool:
    """Whether a checkpoint knows of the crashes that these events follow, and they leave its past as it was."""
    known = {notice.key for notice in memory.notices}
    return all((EventType.CRASH, e.client, e.incarnation) in known for e in rejoins) and arrivals_agree(
        experiment, old, memory
    )


def refuse_returns(experiment: Experiment, parent: RunFolder, tick: int) -> None:
    """What the parent has forgotten, or been asked to, is not silently back in its branch."""
    status, old = read_status(parent), stored_experiment(parent)
    known = {notice.key for notice in checkpoints.common_memory(parent, tick).notices}
    asked = {each.name for each in on_record(parent)}
    # A host's crash may have emptied the clients' records.
    listed = {request.id for request in status.served}
    unlisted = [_as_served(receipt) for receipt in read_receipts(parent) if receipt.id not in listed]
    active = set() if unlisted else {client.id for client in status.active}
    if any(
        cause == EventType.FORGET
        and max(len(old.config.events), FIRST_SERIAL) <= serial < len(experiment.config.events)
        for cause, _, serial in known
    ):
        raise InputError(f"--from: after `forget --ids` or `--class`, a branch can have {FIRST_SERIAL} events at most")
    for request in status.requests + unlisted:
        due = request.outcome == "served" or request.id in asked
        inherited = request.key in known or (request.first_tick is not None and request.first_tick < tick)
        returned = request.cause.departs and request.outcome == "served" and request.client in active
        if due and not inherited and not returned and not _asks_too(experiment, old, request):
            raise InputError(
                f"--from: {parent.path} was asked to forget {request.in_words}, and this config's events leave that"
                " out. Add the event or, if the branch is meant to learn from that data again, pass --allow-return"
            )


def _as_served(receipt: Receipt) -> RequestStatus:
    return RequestStatus.like(
        receipt, serial=receipt.serial, scripted=True, outcome="served", first_tick=receipt.start_tick
    )


def _asks_too(experiment: Experiment, old: Experiment, request: RequestStatus) -> bool:
    events = [(e, experiment.event_of(e.serial)) for e in experiment.script.events]
    if any(event.action.departs and event.client == request.client for event, _ in events):
        return True
    if request.cause.departs:
        return False
    ours = [
        (e, settings)
        for e, settings in events
        if e.action == EventType.FORGET and e.client in (request.key[1], ALL_CLIENTS)
    ]
    classes = {
        name for e, _ in ours for name in experiment.class_names_of(Request(EventType.FORGET, e.client, e.serial))
    }
    theirs = old.event_of(request.serial)
    return (
        set(old.class_names_of(Request(*request.key))) <= classes
        and set(theirs.samples) <= {sample for _, settings in ours for sample in settings.samples}
        and set(map(str, theirs.ids)) <= {str(name) for _, settings in ours for name in settings.ids}
    )


def refuse_unknown_ids(experiment: Experiment, parent: RunFolder) -> None:
    """The parent's own events were checked when it began."""
    earlier, config = stored_experiment(parent).config.events, experiment.config
    for event in experiment.script.events:
        if (settings := config.events[event.serial]).ids and settings not in earlier:
            clients = range(experiment.clients) if event.client == ALL_CLIENTS else [event.client]
            held = {client: experiment.holds(client, settings.ids) for client in experiment.within_reach(clients)}
            experiment.owners_of(settings.ids, held, f"events.{event.serial}.ids")


def inherit(parent: RunFolder, folder: RunFolder, tick: int) -> None:
    def link(source: str, target: str) -> None:
        Path(target).unlink(missing_ok=True)
        try:
            os.link(source, target)
        except OSError:
            shutil.copy(source, target)

    for earlier in checkpoints.ticks(parent):
        if earlier == tick or (
            earlier < tick and (checkpoints.directory(parent, earlier) / checkpoints.MILESTONE).exists()
        ):
            directories = (checkpoints.directory(run, earlier) for run in (parent, folder))
            shutil.copytree(next(directories), next(directories), copy_function=link, dirs_exist_ok=True)
    known = {notice.key for notice in checkpoints.common_memory(parent, tick).notices}
    for asked in on_record(parent):
        if asked.key in known:
            put_on_record(folder, asked)
