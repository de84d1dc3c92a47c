"""Find the last checkpoint from which a run can safely go on, though some of its files are damaged."""

from mpiunlearn.store import checkpoints, metrics
from mpiunlearn.store.folder import RunFolder

MOST_TICKS_REPEATED = 128
"""How far a run goes back to make the rows of a damaged metrics file again."""


def resume_point(folder: RunFolder) -> tuple[int | None, list[str]]:
    """The newest checkpoint that is whole and sound, and a warning for whatever is damaged."""
    tick, damage = _newest_sound(folder, checkpoints.ticks(folder))
    for path, first in metrics.damaged(folder):
        # Going back makes the rows again, which is worth a few ticks but never the undoing of a request.
        before, _ = _newest_sound(folder, [earlier for earlier in checkpoints.ticks(folder) if earlier < first])
        near = (tick or 0) - (before or 0) <= MOST_TICKS_REPEATED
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
        found = checkpoints.damage_at(folder, tick)
        damage += found
        if not found and checkpoints.whole_facts(folder, tick):
            return tick, damage
    return None, damage
