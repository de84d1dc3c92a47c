"""Let a client that crashed come back, by a `rejoin` event that a resume or a branch adds to the config."""

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.names import listed
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.ledger import Notice
from mpiunlearn.protocol.membership import Memory
from mpiunlearn.protocol.plan import Event, Request
from mpiunlearn.protocol.timeline import Timeline
from mpiunlearn.store import checkpoints
from mpiunlearn.store.damage import resume_point
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.requests import on_record
from mpiunlearn.store.status import read_status
from mpiunlearn.store.stored import stored_encoding


def differ_only_in_rejoins(experiment: Experiment, stored: Experiment) -> bool:
    """Whether `rejoin` events at the end of the list are all that was added, moved or dropped."""
    ours, theirs = list(experiment.config.events), list(stored.config.events)
    while ours and theirs and ours[0] == theirs[0]:
        del ours[0], theirs[0]
    return all(event.action == EventType.REJOIN for event in ours + theirs)


def new_rejoins(experiment: Experiment, stored: Experiment) -> list[Event]:
    return [e for e in experiment.script.events if e.action == EventType.REJOIN and e not in stored.script.events]


def arrivals_agree(experiment: Experiment, stored: Experiment, memory: Memory) -> bool:
    """Whether both scripts have the same clients arrive before this checkpoint, in the same ticks."""
    ours, theirs = (each.script.timeline(memory.notices, memory.idle) for each in (experiment, stored))
    return all(ours.at(tick).joiner == theirs.at(tick).joiner for tick in range(memory.tick))


def check_resumed_rejoins(experiment: Experiment, stored: Experiment, folder: RunFolder) -> None:
    """Refuse to resume with changed `rejoin` events, unless each is yet to come and follows a crash."""
    tick, status = resume_point(folder)[0], read_status(folder)
    memory = checkpoints.common_memory(folder, tick)
    # The launch will serve first those deaths that are newer than the checkpoint.
    deaths = {*status.deaths, *(asked.key for asked in on_record(folder) if asked.cause == EventType.CRASH)}
    deaths -= {notice.key for notice in memory.notices}
    notices = [*memory.notices, *(Notice(*key, memory.tick, memory.tick) for key in deaths)]
    timeline = experiment.script.timeline(notices, memory.idle)
    added = new_rejoins(experiment, stored)
    for event in added:
        refuse_the_withdrawn(experiment, folder, event)
        _refuse_unless_it_arrives(experiment, folder, event, notices, timeline)
        refuse_lost_classes(experiment, folder, event, tick)
    done = stored.script.timeline(memory.notices, memory.idle).at(memory.tick).round
    if not arrivals_agree(experiment, stored, memory):
        raise InputError(
            f"events: {folder.path} has done {done} rounds, and its past cannot change;"
            f" keep the rejoins that have happened, and give a new one round {done} or later"
        )
    if added and status.state == "finished" and experiment.config.rounds == status.rounds:
        raise InputError(f"rounds: {folder.path} has finished its {done} rounds; raise rounds for a client to rejoin")


def refuse_the_withdrawn(experiment: Experiment, folder: RunFolder, event: Event) -> None:
    """Also if it crashed before its request was served."""
    if any(asked.key == (EventType.LEAVE, event.client, event.incarnation) for asked in on_record(folder)):
        raise InputError(
            f"events.{event.serial}: {folder.path} was asked to forget client {experiment.name_of(event.client)},"
            " so it cannot rejoin. To learn from its data again, start a new run"
        )


def _refuse_unless_it_arrives(
    experiment: Experiment, folder: RunFolder, event: Event, notices: list[Notice], timeline: Timeline
) -> None:
    who = f"events.{event.serial}: client {experiment.name_of(event.client)}"
    if not any(notice.key == (EventType.CRASH, event.client, event.incarnation) for notice in notices):
        raise InputError(f"{who} has not crashed in {folder.path}, and a resume can add a rejoin only after a crash")
    if timeline.incarnation(event.client, timeline.end) <= event.incarnation:
        raise InputError(f"{who} crashed before the event that was to take it away, so this rejoin would never happen")


def refuse_lost_classes(experiment: Experiment, folder: RunFolder, event: Event, tick: int | None) -> None:
    """A class that only this client held has left the model with it."""
    if tick is None or not experiment.within_reach([event.client]):
        return
    forgets = [Request(*request.key) for request in read_status(folder).requests if request.cause == EventType.FORGET]
    outputs = stored_encoding(experiment, folder, tick).classes
    own = experiment.federation.own(event.client)
    kept = own.train.y[~experiment.mask(forgets, event.client, own.train.y)]
    if lost := sorted({own.classes[label] for label in set(kept.tolist())} - set(outputs)):
        raise InputError(
            f"events.{event.serial}: client {experiment.name_of(event.client)} brings the class {listed(lost)},"
            " for which the model has had no output since it was unlearned; start a new run"
        )
