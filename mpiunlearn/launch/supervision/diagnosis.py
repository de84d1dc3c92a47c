"""Who is to blame for the end of a launch. Unlearning cannot be undone, so whoever is in doubt is restarted.

evidence                                                      the rank's clients
------------------------------------------------------------  ------------------
its monitor saw it killed by SIGKILL, or frozen               have crashed
its host no longer answers                                    have crashed
its host answers, but all that ran there died without a word  have crashed
any other signal or exit code, or its launcher ended it       are restarted
all ranks died at once, or most hosts did                     are restarted

Even those that have crashed are restarted, unless `failures.on_crash` is `unlearn`.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from mpiunlearn.launch.cluster.hosts import ANYWHERE
from mpiunlearn.store.launches import HostReport, Launch, RankState, rank_states


@dataclass(frozen=True)
class Diagnosis:
    victims: set[int]
    """The ranks whose clients have crashed."""
    story: str
    from_outside: bool
    """Whether something outside the ranks struck. If not, the same may well happen again."""
    suspects: set[int]
    """The ranks that died while others did not. If that recurs, their clients may be the cause."""


def diagnose(
    launch: Launch, reports: list[HostReport], silent: Collection[str], needed: set[int], may_be_reaped: bool
) -> Diagnosis:
    """`silent` hosts do not answer. The `needed` ranks are those whose death would be news.

    `may_be_reaped` says that a scheduler kills all that a launcher has started when that gives up.
    """
    ends = {rank: state for rank, state in rank_states(reports).items() if rank in needed or not launch.live}
    ends = {rank: RankState.KILLED if state is RankState.SCRIPTED else state for rank, state in ends.items()}
    struck = {rank for rank, state in ends.items() if state in (RankState.KILLED, RankState.FROZEN)}
    hosts = {placement.host for placement in launch.placements}
    mute = {t.place for t in reports if not t.closed and t.host != launch.origin} - {ANYWHERE}
    if silent:
        # A host that saw the launch out, when a killed rank explains its end, has only missed the probe.
        lost = set(silent) - ({t.place for t in reports if t.closed} if struck else set())
    else:
        lost = set() if may_be_reaped else mute
    victims = struck | {rank for rank, placement in enumerate(launch.placements) if placement.host in lost}
    # Ranks that are being killed one by one may fault before their turn.
    nobody_spared = all(rank in struck or ends.get(rank) is RankState.FAULTED for rank in needed)
    at_once = victims >= needed or 2 * len(lost) > len(hosts) or (nobody_spared and 2 * len(struck) > len(needed))
    events = [f"the host {host} no longer answers" for host in sorted(silent)]
    events += [f"all processes on the host {host} died" for host in sorted(mute - set(silent))]
    for state, words in ((RankState.KILLED, "killed"), (RankState.FROZEN, "frozen")):
        if ranks := [rank for rank in sorted(ends) if ends[rank] is state]:
            events.append(f"{listed('rank', ranks)} {'was' if len(ranks) == 1 else 'were'} {words}")
    story = ", and ".join(events) or _without_a_culprit(reports)
    suspects = needed & (victims or {rank for rank, state in ends.items() if state is RankState.FAULTED})
    return Diagnosis(
        victims=set() if at_once else victims & needed,
        story=story,
        from_outside=bool(events),
        suspects=suspects if suspects < needed else set(),
    )


def _without_a_culprit(reports: list[HostReport]) -> str:
    seen = sorted((rank, each.state, each.how) for report in reports for rank, each in report.ranks.items())
    if faults := [(rank, how) for rank, state, how in seen if state is RankState.FAULTED]:
        first = faults[0][1]
        return f"{listed('rank', [rank for rank, how in faults if how == first])} ended with {first}"
    if any(state is RankState.SEVERED for _, state, _ in seen):
        return "ranks that were alive did not hear each other within failures.timeout"
    return "the launcher ended the job"


def listed(noun: str, numbers: Iterable[object]) -> str:
    words = [str(number) for number in numbers]
    if len(words) > 8:
        words[7:] = [f"{len(words) - 7} more"]
    return f"{noun} {words[0]}" if len(words) == 1 else f"{noun}s {', '.join(words[:-1])} and {words[-1]}"
