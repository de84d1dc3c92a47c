"""Who is to blame for the end of a launch. Unlearning cannot be undone, so whoever is in doubt is restarted.

evidence                                                      the rank's clients
------------------------------------------------------------  ------------------
its witness saw it killed by SIGKILL, or frozen               have crashed
its host no longer answers                                    have crashed
its host answers, but all that ran there died without a word  have crashed
any other signal or exit code, or its launcher ended it       are restarted
all ranks died at once, or most hosts did                     are restarted

Even those that have crashed are restarted, unless `failures.on_crash` is `unlearn`.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from mpiunlearn.launch.hosts import ANYWHERE
from mpiunlearn.store.launches import Fate, Launch, Testimony, fates


@dataclass(frozen=True)
class Finding:
    victims: set[int]
    """The ranks whose clients have crashed."""
    story: str
    from_outside: bool
    """Whether something outside the ranks struck. If not, the same may well happen again."""
    suspects: set[int]
    """The ranks that died while others did not. If that recurs, their clients may be the cause."""


def inquest(
    launch: Launch, witnesses: list[Testimony], silent: Collection[str], standing: set[int], may_be_reaped: bool
) -> Finding:
    """`silent` hosts do not answer. The `standing` ranks are those whose death would be news.

    `may_be_reaped` says that a scheduler kills all that a launcher has started when that gives up.
    """
    ends = {rank: fate for rank, fate in fates(witnesses).items() if rank in standing or not launch.live}
    ends = {rank: Fate.KILLED if fate is Fate.SCRIPTED else fate for rank, fate in ends.items()}
    struck = {rank for rank, fate in ends.items() if fate in (Fate.KILLED, Fate.FROZEN)}
    hosts = {seat.host for seat in launch.seats}
    mute = {t.place for t in witnesses if not t.closed and t.host != launch.origin} - {ANYWHERE}
    if silent:
        # A host that saw the launch out, when a killed rank explains its end, has only missed the roll call.
        lost = set(silent) - ({t.place for t in witnesses if t.closed} if struck else set())
    else:
        lost = set() if may_be_reaped else mute
    victims = struck | {rank for rank, seat in enumerate(launch.seats) if seat.host in lost}
    # Ranks that are being killed one by one may fault before their turn.
    nobody_spared = all(rank in struck or ends.get(rank) is Fate.FAULTED for rank in standing)
    at_once = victims >= standing or 2 * len(lost) > len(hosts) or (nobody_spared and 2 * len(struck) > len(standing))
    events = [f"the host {host} no longer answers" for host in sorted(silent)]
    events += [f"all processes on the host {host} died" for host in sorted(mute - set(silent))]
    for fate, words in ((Fate.KILLED, "killed"), (Fate.FROZEN, "frozen")):
        if ranks := [rank for rank in sorted(ends) if ends[rank] is fate]:
            events.append(f"{listed('rank', ranks)} {'was' if len(ranks) == 1 else 'were'} {words}")
    story = ", and ".join(events) or _without_a_culprit(witnesses)
    suspects = standing & (victims or {rank for rank, fate in ends.items() if fate is Fate.FAULTED})
    return Finding(
        victims=set() if at_once else victims & standing,
        story=story,
        from_outside=bool(events),
        suspects=suspects if suspects < standing else set(),
    )


def _without_a_culprit(witnesses: list[Testimony]) -> str:
    seen = sorted((rank, each.fate, each.how) for testimony in witnesses for rank, each in testimony.ranks.items())
    if faults := [(rank, how) for rank, fate, how in seen if fate is Fate.FAULTED]:
        first = faults[0][1]
        return f"{listed('rank', [rank for rank, how in faults if how == first])} ended with {first}"
    if any(fate is Fate.SEVERED for _, fate, _ in seen):
        return "ranks that were alive did not hear each other within failures.timeout"
    return "the launcher ended the job"


def listed(noun: str, numbers: Iterable[object]) -> str:
    words = [str(number) for number in numbers]
    if len(words) > 8:
        words[7:] = [f"{len(words) - 7} more"]
    return f"{noun} {words[0]}" if len(words) == 1 else f"{noun}s {', '.join(words[:-1])} and {words[-1]}"
