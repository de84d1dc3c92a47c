"""A file per tick for each client, or for each rank. A tick is whole when all the clients that it needs are there."""

import glob
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from mpiunlearn.common.arrays import Snapshots, digest_of
from mpiunlearn.common.errors import InputError, RunError
from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.ledger import Ledger, Notice
from mpiunlearn.protocol.membership import Cached, Memory
from mpiunlearn.store import hdf5, packs
from mpiunlearn.store.folder import RunFolder, publish
from mpiunlearn.store.migrations.checkpoints import migrated_entry
from mpiunlearn.store.records import CheckpointFacts

MILESTONE = "milestone"


@dataclass(frozen=True)
class Checkpoint:
    arrays: hdf5.Arrays
    facts: CheckpointFacts
    memory: Memory


def directory(folder: RunFolder, tick: int) -> Path:
    return folder.checkpoints / f"tick-{tick:06}"


def path_of(folder: RunFolder, tick: int, client: int) -> Path:
    """The file that holds a client's checkpoint, or else the one of its own that would."""
    if (own := _own_path(folder, tick, client)).exists():
        return own
    return next((path for path, clients in _packs(folder, tick) if client in clients), own)


def _own_path(folder: RunFolder, tick: int, client: int) -> Path:
    return directory(folder, tick) / f"client-{client:04}.h5"


def pack_paths(folder: RunFolder, tick: int) -> list[Path]:
    return [directory(folder, tick) / name for name in sorted(glob.glob("rank-*.h5", root_dir=directory(folder, tick)))]


def _packs(folder: RunFolder, tick: int) -> Iterator[tuple[Path, Collection[int]]]:
    for path in pack_paths(folder, tick):
        # One that is pruned or damaged holds nobody.
        with suppress(FileNotFoundError, InputError):
            yield path, packs.contents(path)


def ticks(folder: RunFolder) -> list[int]:
    return sorted(int(path.name[5:]) for path in folder.checkpoints.glob("tick-[0-9]*"))


def clients_at(folder: RunFolder, tick: int) -> list[int]:
    # Unlike Path.glob, this does not raise if the folder is pruned meanwhile.
    own = [int(name[7:-3]) for name in glob.glob("client-*.h5", root_dir=directory(folder, tick))]
    return sorted(chain(own, *(clients for _, clients in _packs(folder, tick))))


@contextmanager
def _unless_pruned() -> Iterator[None]:
    """Those who take a frozen or cut-off client for dead go on, and may prune the tick that it is writing."""
    try:
        yield
    except RunError as error:
        # mkdir raises FileExistsError for a folder that goes just after it was found.
        if not isinstance(error.__cause__, FileNotFoundError | FileExistsError):
            raise


def write(folder: RunFolder, client: int, checkpoint: Checkpoint) -> None:
    arrays, attributes = _entry(checkpoint)
    with _unless_pruned():
        hdf5.write(_own_path(folder, checkpoint.memory.tick, client), arrays, folder.stamp(client=client) | attributes)


def write_pack(folder: RunFolder, tick: int, rank: int, saved: Mapping[int, Checkpoint]) -> None:
    digests: dict[tuple[int, ...], str] = {}

    def digest_once(arrays: hdf5.Arrays) -> str:
        """Under FedAvg, most clients store the very same arrays."""
        if (key := tuple(id(arrays[name]) for name in sorted(arrays))) not in digests:
            digests[key] = digest_of(arrays)
        return digests[key]

    entries = {client: _entry(checkpoint, digest_once) for client, checkpoint in saved.items()}
    with _unless_pruned():
        packs.write(directory(folder, tick) / f"rank-{rank:04}.h5", entries, folder.stamp(tick=tick))


def _entry(checkpoint: Checkpoint, digest: Callable[[hdf5.Arrays], str] = digest_of) -> packs.Entry:
    memory = checkpoint.memory
    blobs = {f"notices/{index}": notice.payload for index, notice in enumerate(memory.notices)}
    blobs |= {f"cache/{neighbour}": cached.payload for neighbour, cached in memory.cache.items()}
    protocol = {
        "notices": [[n.kind, n.client, n.serial, n.tick, n.start, n.stamp] for n in memory.notices],
        "cache": [[neighbour, cached.incarnation, cached.stamp] for neighbour, cached in memory.cache.items()],
        "arrivals": list(memory.arrivals.items()),
        "progress": memory.progress,
        "idle": memory.idle,
    }
    arrays = checkpoint.arrays | {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items() if blob}
    facts = msgspec.structs.replace(checkpoint.facts, holders=()).plain() | {"holders": checkpoint.facts.holders}
    return arrays, facts | {"tick": memory.tick, "protocol": protocol, "digest": digest(arrays)}


def read_entry(folder: RunFolder, tick: int, client: int, with_arrays: bool = True) -> packs.Entry:
    path = path_of(folder, tick, client)
    entry = packs.read(path, client, with_arrays) if path.name.startswith("rank") else hdf5.read(path, with_arrays)
    return migrated_entry(*entry)


def read(folder: RunFolder, tick: int, client: int, with_arrays: bool = True) -> Checkpoint:
    arrays, facts = read_entry(folder, tick, client, with_arrays)

    def blob(name: str) -> bytes:
        return arrays.pop(name).tobytes() if name in arrays else b""

    protocol = facts.pop("protocol")
    memory = Memory(
        tick,
        [
            replace(Notice(EventType(kind), *fields), payload=blob(f"notices/{index}"))
            for index, (kind, *fields) in enumerate(protocol["notices"])
        ],
        {
            neighbour: Cached(incarnation, stamp, blob(f"cache/{neighbour}"))
            for neighbour, incarnation, stamp in protocol["cache"]
        },
        {(EventType(kind), client, serial): arrival for (kind, client, serial), arrival in protocol["arrivals"]},
        protocol["progress"],
        protocol["idle"],
    )
    parsed = CheckpointFacts.parse(facts | {"holders": ()}, directory(folder, tick))
    parsed.holders = tuple(facts["holders"])
    return Checkpoint(arrays, parsed, memory)


def classes_at(folder: RunFolder, tick: int) -> list[str]:
    """What the outputs of a checkpoint's models stand for. An exact request may have dropped some."""
    encodings = (read(folder, tick, client, False).facts.worker.encoding for client in clients_at(folder, tick))
    return next(encodings, {}).get("classes", folder.manifest.classes)


def rewrite(folder: RunFolder, tick: int, change: Callable[[int, Checkpoint], Checkpoint]) -> None:
    """Pass each client's checkpoint through `change`. A damaged file, which cannot be changed, is deleted."""
    for path in sorted(directory(folder, tick).glob("*.h5")):
        kind, number = path.stem.split("-")
        # Clients of a rank that hold equal weights go on sharing them.
        saved, snapshots = {}, Snapshots()
        try:
            for client in packs.contents(path) if kind == "rank" else [int(number)]:
                check_unchanged(folder, tick, client)
                saved[client] = change(client, read(folder, tick, client))
                saved[client].arrays["weights"] = snapshots.copy_of(saved[client].arrays["weights"])
        except InputError:
            path.unlink()
            continue
        if kind == "rank":
            write_pack(folder, tick, int(number), saved)
        else:
            write(folder, int(number), saved[int(number)])


def check_unchanged(folder: RunFolder, tick: int, client: int) -> None:
    """Raise InputError if a client's arrays are not those that were written."""
    arrays, attributes = read_entry(folder, tick, client)
    if attributes["digest"] != digest_of(arrays):
        raise InputError(f"{path_of(folder, tick, client).resolve()} has been changed since it was written")


def common_memory(folder: RunFolder, tick: int) -> Memory:
    """What the clients of a checkpoint knew between them, without any traces."""
    memories = [read(folder, tick, client, with_arrays=False).memory for client in clients_at(folder, tick)]
    notices = list(Ledger(notice for memory in memories for notice in memory.notices))
    names = {name for memory in memories for name in memory.progress}
    progress = {name: max(memory.progress.get(name, 0) for memory in memories) for name in names}
    return Memory(tick, notices, progress=progress, idle=memories[0].idle)


def whole_facts(folder: RunFolder, tick: int) -> CheckpointFacts | None:
    """One client's facts about this tick, if the checkpoint is whole."""
    present = clients_at(folder, tick)
    try:
        all_facts = [read(folder, tick, client, with_arrays=False).facts for client in present]
    except FileNotFoundError:
        return None  # a live run has pruned it
    # Not all may have heard of a crash yet, and it is enough that one has.
    there, distinct = set(present), {id(facts.holders): facts for facts in reversed(all_facts)}
    return next((facts for facts in reversed(distinct.values()) if there.issuperset(facts.holders)), None)


def latest_whole(folder: RunFolder) -> int | None:
    return next((tick for tick in reversed(ticks(folder)) if whole_facts(folder, tick)), None)


def mark_milestone(folder: RunFolder, tick: int) -> None:
    with _unless_pruned():
        publish(directory(folder, tick) / MILESTONE, b"")


def prune(folder: RunFolder, holders: Callable[[int], frozenset[int]], keep: int) -> None:
    """Keep milestones and the newest whole checkpoints."""
    existing = ticks(folder)
    whole = [tick for tick in existing if holders(tick) <= set(clients_at(folder, tick))]
    for tick in existing if whole else ():
        if tick < whole[-keep:][0] and not (directory(folder, tick) / MILESTONE).exists():
            shutil.rmtree(directory(folder, tick), ignore_errors=True)
