"""Who is unlearned, given what the hosts' reports saw."""

import json

import pytest

from mpiunlearn.launch.ranks.rank import has_died
from mpiunlearn.launch.supervision.diagnosis import diagnose
from mpiunlearn.store import launches
from mpiunlearn.store.control import Control
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.launches import Launch, Placement, RankReport, RankState

RANK_STATES = {
    "K": RankState.KILLED,
    "Z": RankState.FROZEN,
    "F": RankState.FAULTED,
    "S": RankState.SEVERED,
    "-": RankState.DISMISSED,
}


def victims(ranks, silent="", may_be_reaped=False):
    """`ranks` has a word for each of the hosts a, b and c, and in it a letter for each rank. `?` is no last word."""
    placements, reports = [], []
    for host, word in zip("abc", ranks.split(), strict=False):
        process = {"host": host, "pid": 1, "born": 0}
        seen = {
            len(placements) + n: RankReport(state=RANK_STATES.get(end, RankState.RUNNING), **process)
            for n, end in enumerate(word)
        }
        reports.append(launches.HostReport(place=host, ranks=seen, closed="?" not in word, **process))
        placements += [Placement(host=host, clients=[rank], crowd=len(word)) for rank in seen]
    launch = Launch(id="1", placements=placements, live=False, origin="a")
    return sorted(diagnose(launch, reports, list(silent), set(range(len(placements))), may_be_reaped).victims)


@pytest.mark.parametrize(
    ("ranks", "silent", "expected"),
    [
        ("FF KF", "", [2]),
        ("K- -K", "", [0, 3]),
        ("SS SZ", "", [3]),
        ("F- --", "", []),
        ("SS SS", "", []),
        ("SS SS", "b", [2, 3]),
        ("F ???", "b", [1, 2, 3]),
        ("FF ??", "", [2, 3]),
        ("KK KK", "", []),
        ("KK KF", "", []),
        ("KK K-", "", [0, 1, 2]),
        ("KK ??", "b", []),
        ("?? --", "", []),
        ("K- --", "b", [0]),
        ("-- ?? ??", "c", [4, 5]),
        ("SS SS SS", "bc", []),
    ],
)
def test_whoever_is_in_doubt_is_restarted(ranks, silent, expected):
    assert victims(ranks, silent) == expected


def test_a_node_whose_processes_the_scheduler_cleared_has_not_crashed():
    assert victims("K- ??", may_be_reaped=True) == [0]


def test_a_scripted_crash_does_not_count_against_a_client_that_is_slow_to_rejoin(run):
    folder = RunFolder(run().path)
    document = json.loads(folder.rank_file(0).read_text())
    next(record for record in document["clients"] if record["client"] == 1)["state"] = "waiting"
    folder.rank_file(0).write_text(json.dumps(document))
    launch = Launch(id="", placements=[], live=True)
    assert [has_died(folder, launch, 1, incarnation) for incarnation in (0, 1)] == [True, False]


def test_a_rank_of_an_earlier_launch_gives_up_and_cannot_fail_the_run(tmp_path):
    folder = RunFolder(tmp_path)
    supervisor, old, new = Control(folder), Control(folder, "old"), Control(folder, "new")
    supervisor.claim(supervises=True)
    supervisor.set_launch("new")
    assert (old.is_abandoned(), old.report_error("late"), supervisor.error()) == (True, False, None)
    assert not new.is_abandoned()
