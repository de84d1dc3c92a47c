"""A rank's clients share their files."""

import h5py
import numpy as np
import pandas as pd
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


def test_a_ranks_file_gives_a_clients_weights_to_plain_h5py(run):
    result = run(STORY)
    assert not list(result.path.rglob("client-*"))
    with h5py.File(result.path / "checkpoints/tick-000001/rank-0000.h5") as file:
        weights = file["weights"][file["rows"][list(file["clients"]).index(2)]]
    assert np.array_equal(weights, stored(result, 2, 1)["weights"])


def test_a_resume_from_shared_files_gives_the_same_models_and_figures(run, tmp_path):
    whole = run(STORY)
    resumed = run(STORY, out=cut_back(whole, 8, tmp_path / "cut"))
    assert hashes(resumed) == hashes(whole)
    pd.testing.assert_frame_equal(figures(resumed), figures(whole))


def test_a_client_that_saves_late_does_not_replace_the_others(run):
    folder = RunFolder(run().path)
    checkpoints.write(folder, 4, 0, {2: checkpoints.read(folder, 4, 2)})
    assert (checkpoints.clients_at(folder, 4), checkpoints.damage_at(folder, 4)) == ([0, 1, 2, 3], [])


def test_forget_purge_verify_and_damage_work_on_shared_files(run):
    result = run()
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
    result = run(rounds=50)
    assert answers and all(answers), "a checkpoint that is held back must not be taken for a pruned one"
    assert result.status["state"] == "stopped"
    assert checkpoints.latest_whole(RunFolder(result.path)) == result.status["tick"]
