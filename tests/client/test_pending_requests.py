"""Requests that are on record when a run is launched again."""

import pytest
from support import command, cut_back, hashes, leave

from mpiunlearn.protocol.events import EventType
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.requests import Asked, put_on_record

EVERY_TICK = {"checkpoints": {"every": 1, "keep": 99}}


def resumed_with(run, config, tick, target, cause, client):
    out = cut_back(run(config), tick, target)
    put_on_record(RunFolder(out), Asked(cause=cause, client=client, serial=0))
    return run(config, out=out)


@pytest.mark.parametrize("method", ["rebuild", "quickdrop", "pga"])
def test_a_leave_on_record_equals_a_scripted_one(run, tmp_path, method):
    config = EVERY_TICK | {"unlearning.method": method}
    result = resumed_with(run, config, 2, tmp_path / "cut", "leave", 1)
    assert hashes(result) == hashes(run(config, events=[leave(2, 1)]))


@pytest.mark.parametrize(
    ("tick", "method", "served_by"), [(-1, "kd", "rebuild"), (2, "kd", "kd"), (2, "pga", "rebuild")]
)
def test_a_death_on_record_is_served_at_once_from_the_neighbours_cache(run, tmp_path, tick, method, served_by):
    config = EVERY_TICK | {"unlearning.method": method, "data.reference": 20}
    [request] = resumed_with(run, config, tick, tmp_path / "cut", "crash", 1).status["requests"]
    assert (request["method"], request["start_tick"], request["served_by"]) == (served_by, max(tick, 0), [0, 2, 3])


def test_a_death_in_mid_request_has_both_served_and_outlasts_a_lost_checkpoint(run, tmp_path):
    config = EVERY_TICK | {"unlearning.method": "retrain", "events": [leave(3, 2)]}
    result = resumed_with(run, config, 4, tmp_path / "cut", "crash", 0)
    assert hashes(result) == hashes(run(config, events=[leave(3, 2), leave(3, 0)]))
    assert command("verify", result.path).output.count("verified") == 2
    assert set(hashes(run(config, out=cut_back(result, 1, tmp_path / "earlier")))) == {1, 3}


@pytest.mark.parametrize(
    ("events", "incarnation"), [([leave(1, 1), leave(3, 1, "rejoin")], 1), ([leave(3, 1, "join")], 0)]
)
@pytest.mark.parametrize("tick", [0, 2, 3, 4])
def test_a_client_that_died_after_its_arrival_does_not_arrive_again(run, tmp_path, events, incarnation, tick):
    config = EVERY_TICK | {"unlearning.method": "retrain", "rounds": 6, "events": events}
    out = cut_back(run(config), tick, tmp_path / "cut")
    put_on_record(RunFolder(out), Asked(cause=EventType.CRASH, client=1, serial=incarnation))
    result = run(config, out=out)
    assert (set(hashes(result)), result.status["clients"][1]["state"]) == ({0, 2, 3}, "crashed")
    assert [r["outcome"] for r in result.status["requests"] if r["cause"] == "crash"] == ["served"]
