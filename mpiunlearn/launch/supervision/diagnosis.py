"""Why a launch ended, and which ranks crashed. Unlearning cannot be undone, so whoever is in doubt is restarted.

The rules are listed under "Who counts as crashed" in docs/how-to/clusters.md.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from mpiunlearn.launch.cluster.hosts import ANYWHERE
from mpiunlearn.store.launches import HostReport, Launch, RankState, rank_states


@dataclass(frozen=True)
class Diagnosis:
    victims: set[int]
    """The ranks whose clients have crashed."""
    cause: str
    from_outside: bool
    """Whether the cause lay outside the ranks, as a kill does. If not, it may well recur."""
    suspects: set[int]
    """The ranks that died while others did not. If that recurs, their clients may be the cause."""


def diagnose(
    launch: Launch, reports: list[HostReport], silent: Collection[str], needed: set[int], may_be_reaped: bool
) -> Diagnosis:
    """`silent` are the hosts that no longer answer, and `needed` the ranks whose clients still take part.

    `may_be_reaped` says that a scheduler may have killed a host's processes, which is then no crash.
    """
    states = {rank: state for rank, state in rank_states(reports).items() if rank in needed or not launch.live}
    killed, frozen = _ranks_in(states, RankState.KILLED, RankState.SCRIPTED), _ranks_in(states, RankState.FROZEN)
    struck, faulted = killed | frozen, _ranks_in(states, RankState.FAULTED)
    wiped = _wiped_hosts(launch, reports)
    lost = set(silent) if silent or may_be_reaped else wiped
    if silent and struck:
        # A killed rank explains the end, so a silent host that closed its report has only missed the probe.
        lost -= {report.place for report in reports if report.closed}
    victims = struck | {rank for rank, placement in enumerate(launch.placements) if placement.host in lost}
    causes = _outside_causes(set(silent), wiped, killed, frozen)
    suspects = needed & (victims or faulted)
    at_once = victims >= needed or _most_died(launch, lost, needed, struck, faulted)
    return Diagnosis(
        victims=set() if at_once else victims & needed,
        cause=", and ".join(causes) or _inside_cause(reports),
        from_outside=bool(causes),
        suspects=suspects if suspects < needed else set(),
    )


def _wiped_hosts(launch: Launch, reports: list[HostReport]) -> set[str]:
    """The hosts on which the monitor died with all its ranks, as in a reboot."""
    return {report.place for report in reports if not report.closed and report.host != launch.origin} - {ANYWHERE}


def _most_died(launch: Launch, lost: set[str], needed: set[int], struck: set[int], faulted: set[int]) -> bool:
    # Ranks that are being killed one by one may fault before their turn.
    most_ranks = needed <= struck | faulted and 2 * len(struck) > len(needed)
    return most_ranks or 2 * len(lost) > len({placement.host for placement in launch.placements})


def _ranks_in(states: dict[int, RankState], *wanted: RankState) -> set[int]:
    return {rank for rank, state in states.items() if state in wanted}


def _outside_causes(silent: set[str], wiped: set[str], killed: set[int], frozen: set[int]) -> list[str]:
    causes = [f"the host {host} no longer answers" for host in sorted(silent)]
    causes += [f"all processes on the host {host} died" for host in sorted(wiped - silent)]
    for ranks, how in ((killed, "killed"), (frozen, "frozen")):
        if ranks:
            causes.append(f"{numbered('rank', sorted(ranks))} {'was' if len(ranks) == 1 else 'were'} {how}")
    return causes


def _inside_cause(reports: list[HostReport]) -> str:
    seen = sorted((rank, each.state, each.how) for report in reports for rank, each in report.ranks.items())
    if faults := [(rank, how) for rank, state, how in seen if state is RankState.FAULTED]:
        first = faults[0][1]
        return f"{numbered('rank', [rank for rank, how in faults if how == first])} ended with {first}"
    if any(state is RankState.SEVERED for _, state, _ in seen):
        return "ranks that were alive did not hear each other within failures.timeout"
    return "the launcher ended the job"


def numbered(noun: str, numbers: Iterable[object]) -> str:
    """As in "ranks 1, 2 and 5"."""
    words = [str(number) for number in numbers]
    if len(words) > 8:
        words[7:] = [f"{len(words) - 7} more"]
    return f"{noun} {words[0]}" if len(words) == 1 else f"{noun}s {', '.join(words[:-1])} and {words[-1]}"
