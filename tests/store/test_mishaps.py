"""What befalls run folders: damage, deletions, moves, and branches that would undo a request."""

import shutil

import h5py
import pandas as pd
import pytest
from support import PACED, UNPACED, command, cut_back, finish, hashes, leave, spawn, status_when

import mpiunlearn
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder

EVERY_TICK = {"checkpoints": {"every": 1, "keep": 99}}


def truncate(path):
    path.write_bytes(path.read_bytes()[:2000])


def edit(path):
    with h5py.File(path, "r+") as file:
        file["weights"][0] += 1


@pytest.mark.parametrize(
    ("harm", "file", "start"),
    [
        (truncate, "checkpoints/tick-000003/rank-0000.h5", "tick 2"),
        (edit, "checkpoints/tick-000003/rank-0000.h5", "tick 2"),
        (truncate, "metrics/rank-0000.*.h5", "the start"),
    ],
)
def test_a_resume_goes_back_past_a_damaged_file(run, config_file, tmp_path, harm, file, start):
    whole = run(EVERY_TICK)
    [path] = cut_back(whole, 3, tmp_path / "cut").glob(file)
    harm(path)
    outcome = command("run", config_file(EVERY_TICK), "--out", tmp_path / "cut")
    assert (outcome.exit_code, str(path) in outcome.output, start in outcome.output) == (0, True, True)
    resumed = mpiunlearn.open_run(tmp_path / "cut")
    assert hashes(resumed) == hashes(whole)
    pd.testing.assert_frame_equal(
        *(r.metrics.query("metric == 'loss'").reset_index(drop=True) for r in (resumed, whole))
    )


def test_a_finished_run_mends_its_last_checkpoint_and_never_exports_an_earlier_one(run, tmp_path):
    result = run(events=[leave(4, 1)])
    before = hashes(result)
    truncate(result.path / "checkpoints/tick-000005/rank-0000.h5")
    assert command("export", result.path, "--to", tmp_path / "model.safetensors").exit_code == 2
    assert hashes(run(events=[leave(4, 1)], out=result.path)) == before
    assert command("verify", result.path).exit_code == 0
    shutil.rmtree(result.path / "checkpoints/tick-000005")
    assert "before a request" in command("export", result.path, "--to", tmp_path / "model.safetensors").output


@pytest.mark.parametrize(
    ("harm", "file"),
    [
        (edit, "checkpoints/tick-000003/rank-0000.h5"),
        (edit, "checkpoints/tick-000005/rank-0000.h5"),
        (truncate, "checkpoints/tick-000003/rank-0000.h5"),
        (lambda path: (path / "rank-0000.h5").unlink(), "checkpoints/tick-000005"),
        (lambda path: (path / "rank-0000.h5").unlink(), "checkpoints/tick-000003"),
        (lambda path: path.unlink(), "receipts/leave-1-0.json"),
        (
            lambda path: [shutil.rmtree(path.parents[1] / name) for name in ("receipts", "clients")],
            "receipts/leave-1-0.json",
        ),
    ],
)
def test_verify_names_what_is_changed_or_missing(run, harm, file):
    result = run(events=[leave(2, 1)])
    harm(result.path / file)
    outcome = command("verify", result.path)
    assert (outcome.exit_code, file in outcome.output) == (1, True)


CLASS = {"round": 2, "action": "forget", "classes": [3]}


@pytest.mark.parametrize(
    ("served", "other"), [(leave(2, 1), leave(2, 2)), (CLASS, CLASS | {"client": 1}), (CLASS, CLASS | {"classes": [4]})]
)
def test_a_branch_does_not_silently_undo_a_request(run, config_file, tmp_path, served, other):
    parent, line = run(events=[served]), ["run", config_file(events=[other]), "--out", tmp_path / "branch"]
    refused = command(*line, "--from", parent.path)
    assert (refused.exit_code, "--allow-return" in refused.output, (tmp_path / "branch").exists()) == (2, True, False)
    assert command(*line, "--from", parent.path, "--allow-return").exit_code == 0
    assert run(events=[served | {"round": 3}], start_from=parent.path).requests.outcome.tolist() == ["served"]


def test_a_branch_keeps_what_forget_asked_of_its_parent(run):
    parent = run()
    assert command("forget", parent.path, "--class", "3", "--no-purge").exit_code == 0
    branch = run(rounds=5, start_from=parent.path)
    assert [c["samples"] for c in branch.status["clients"]] == [c["samples"] for c in parent.status["clients"]]
    with pytest.raises(mpiunlearn.InputError, match="class 3"):
        run({"unlearning.method": "negation"}, start_from=parent.path)


@pytest.mark.failure
def test_a_live_run_goes_on_in_its_moved_folder_and_takes_a_request_there(run, config_file, tmp_path):
    job = spawn("run", config_file(PACED, rounds=150), "--out", tmp_path / "here")
    status_when(tmp_path / "here", lambda status: status["round"] > 0)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert "has been asked" in command("forget", moved, "--class", "3").output
    code, output = finish(job)
    assert (code, (tmp_path / "here").exists(), f"are in {moved}" in output) == (0, False, True), output
    [request] = mpiunlearn.open_run(moved).status["requests"]
    scripted = run(UNPACED, rounds=150, events=[CLASS | {"round": request["round"]}])
    assert hashes(mpiunlearn.open_run(moved)) == hashes(scripted)
    assert checkpoints.latest_whole(RunFolder(moved)) == 151
