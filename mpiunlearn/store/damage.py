"""Find files that are not as they were written, and the last point from which a run can safely go on."""

from collections.abc import Iterator
from contextlib import contextmanager

from mpiunlearn.common.errors import InputError
from mpiunlearn.store import checkpoints, metrics, packs
from mpiunlearn.store.folder import RunFolder


def damage_at(folder: RunFolder, tick: int) -> list[str]:
    """A sentence for each file of a checkpoint that cannot be read, or whose arrays have changed."""
    found = []

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            found.append(str(error))
        except FileNotFoundError:
            pass  # a live run has pruned it

    for path in checkpoints.pack_paths(folder, tick):
        with noting():
            packs.contents(path)
    for client in checkpoints.clients_at(folder, tick):
        with noting():
            checkpoints.check_unchanged(folder, tick, client)
    return list(dict.fromkeys(found))


def resume_point(folder: RunFolder) -> tuple[int | None, list[str]]:
    """The newest checkpoint that is whole and sound, and a warning for whatever is damaged."""
    tick, damage = _newest_sound(folder, checkpoints.ticks(folder))
    for path, first in metrics.damaged(folder):
        # Going back makes the rows again, which is worth a few ticks but never the undoing of a request.
        before, _ = _newest_sound(folder, [earlier for earlier in checkpoints.ticks(folder) if earlier < first])
        near = (tick or 0) - (before or 0) <= 2 * metrics.TICKS_PER_FILE
        if tick is not None and near and _is_pristine(folder, tick):
            tick = before
        lost = "" if tick is None or tick < first else f"; its rows, from tick {first} on, are lost"
        damage.append(f"{path.resolve()} is damaged{lost}")
    start = "the start" if tick is None else f"the checkpoint of tick {tick}"
    return tick, [f"{sentence}. The run goes on from {start}" for sentence in damage]


def _is_pristine(folder: RunFolder, tick: int) -> bool:
    facts = checkpoints.whole_facts(folder, tick)
    return facts is not None and facts.pristine


def _newest_sound(folder: RunFolder, ticks: list[int]) -> tuple[int | None, list[str]]:
    damage = []
    for tick in reversed(ticks):
        damage += (found := damage_at(folder, tick))
        if not found and checkpoints.whole_facts(folder, tick):
            return tick, damage
    return None, damage
