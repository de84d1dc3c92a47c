"""Under `ranks`, a rank's clients share their files."""

import h5py
import numpy as np
import pandas as pd
import pytest
from support import command, cut_back, hashes, leave, stored

from mpiunlearn.client import loop
from mpiunlearn.client.host import Orders
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder

EVERY_TICK = {"checkpoints": {"every": 1, "keep": 99}}
STORY = EVERY_TICK | {"rounds": 8, "unlearning.method": "quickdrop", "model": {"name": "support:normed"}}
STORY["events"] = [leave(1, 1, "crash"), {"round": 6, "action": "forget", "classes": [3]}, leave(7, 1, "rejoin")]


def figures(run):
    kept = run.metrics.query("not metric.str.contains('seconds|bytes')")
    return kept.sort_values(["tick", "client", "metric"], ignore_index=True)


def test_shared_files_hold_what_the_clients_own_would(run):
    apart, packed = run(STORY), run(STORY, ranks=1)
    assert not list(packed.path.rglob("client-*"))
    assert (packed.status["format_version"], hashes(packed)) == (3, hashes(apart))
    pd.testing.assert_frame_equal(figures(packed), figures(apart))
    assert packed.events.event.value_counts().equals(apart.events.event.value_counts())
    for tick in (1, 3, 9, None):
        np.testing.assert_equal(stored(packed, 2, tick), stored(apart, 2, tick))
    with h5py.File(packed.path / "checkpoints/tick-000001/rank-0000.h5") as file:
        assert np.array_equal(
            file["weights"][file["rows"][list(file["clients"]).index(2)]], stored(apart, 2, 1)["weights"]
        )


@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, None), (None, 1)])
def test_a_run_resumes_with_either_kind_of_file(run, tmp_path, before, after):
    whole = run(STORY, ranks=before)
    resumed = run(STORY, ranks=after, out=cut_back(whole, 8, tmp_path / "cut"))
    assert hashes(resumed) == hashes(whole)
    pd.testing.assert_frame_equal(figures(resumed), figures(whole))


def test_forget_purge_verify_and_damage_work_on_shared_files(run):
    result = run(ranks=1)
    assert command("forget", result.path, "--client", "1", "--purge").exit_code == 0
    assert (set(result.metrics.client), result.status["clients"][1]["test_accuracy"]) == ({0, 2, 3}, None)
    assert "verified" in command("verify", result.path).output
    with h5py.File(path := result.path / "checkpoints/tick-000005/rank-0000.h5", "r+") as file:
        file["arrays/float32"][-1] += 1
    assert f"{path} has been changed" in command("verify", result.path).output
    path.write_bytes(path.read_bytes()[:3000])
    assert f"{path} is damaged" in command("verify", result.path).output


def test_the_last_evaluation_is_booked(run):
    spent = run(rounds=1).metrics.query("metric == 'seconds_evaluate' and value > 0")
    assert spent[["client", "phase", "tick"]].values.tolist() == [[client, "closing", 1] for client in range(4)]


def test_a_stop_waits_for_the_last_of_a_ranks_clients(run, monkeypatch):
    def impatient(client):
        """Each asks who has saved as soon as it has saved itself."""
        saved = yield loop.WhoHasSaved(client.view.tick)
        answers.append(client.id in saved)
        yield from patient(client)

    answers, patient = [], loop._stop_once_all_have_saved
    monkeypatch.setattr(loop, "_stop_once_all_have_saved", impatient)
    monkeypatch.setattr(Orders, "read", lambda *_: Orders(True, []))
    result = run(ranks=1, rounds=50)
    assert answers and all(answers), "a checkpoint that is held back must not be taken for a pruned one"
    assert result.status["state"] == "stopped"
    assert checkpoints.latest_whole(RunFolder(result.path)) == result.status["tick"]
