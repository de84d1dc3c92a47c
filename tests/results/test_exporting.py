"""What `export` refuses: a model that has something left to forget, and a place that is not its own."""

import os
import shlex
import stat

import pytest
import torch
from results.stewards import contents, forget, ids_file
from safetensors.torch import load_file, save_file
from support import command, leave

from mpiunlearn import RunError
from mpiunlearn.launch.runner import run_in_process
from mpiunlearn.store.control import Control
from mpiunlearn.store.folder import RunFolder


def export(run, target, code=0):
    outcome = command("export", run.path, "--to", target)
    assert outcome.exit_code == code, outcome.output
    return outcome.output


def fail(*_):
    raise RunError("the node went down")


@pytest.mark.parametrize(
    ("what", "purge", "broken"),
    [
        ("client", "--no-purge", "launch.runner.run_in_process"),
        ("class", "--purge", "launch.runner.run_in_process"),
        ("ids", "--purge", "launch.runner.run_in_process"),
        ("ids", "--purge", "store.finalising.write_receipts"),
    ],
)
def test_an_unserved_request_is_refused_with_the_command_that_serves_it(
    clinics, monkeypatch, tmp_path, what, purge, broken
):
    run, target = clinics("it's here", {"unlearning.method": "retrain"}), tmp_path / "model.safetensors"
    named = {"client": ["east"], "class": ["no", "--client", "east"], "ids": [ids_file(run, "east-001")]}
    with monkeypatch.context() as patch:
        patch.setattr(f"mpiunlearn.{broken}", fail)
        forget(run, f"--{what}", *named[what], purge, code=1)
    asked = run.requests.id.tolist()
    refusal = export(run, target, code=2)
    assert "has not forgotten" in refusal and not target.exists()
    command(*shlex.split(refusal.partition("run: mpiunlearn")[2]))
    served = [(each["id"], each["outcome"], each["purged"]) for each in run.status["requests"]]
    assert served == [(*asked, "served", purge == "--purge")]
    export(run, target)


def test_a_live_run_is_waited_for(clinics, monkeypatch, tmp_path):
    run, refusals = clinics(), []

    def export_meanwhile(*arguments):
        refusals.append(export(run, tmp_path / "model.safetensors", code=2))
        return run_in_process(*arguments)

    monkeypatch.setattr("mpiunlearn.launch.runner.run_in_process", export_meanwhile)
    forget(run, "--client", "east")
    assert "The run is live, so wait" in refusals[0]


def test_an_event_that_a_stopped_run_has_not_come_to_is_no_request(run, monkeypatch, tmp_path):
    def stop_at_once(*arguments):
        Control(RunFolder(tmp_path / "stopped")).request_stop()
        return run_in_process(*arguments)

    monkeypatch.setattr("mpiunlearn.launch.runner.run_in_process", stop_at_once)
    result = run(out=tmp_path / "stopped", rounds=400, events=[leave(399, 1)])
    assert result.status["state"] == "stopped"
    assert "warning" not in export(result, tmp_path / "model.safetensors")


def test_no_file_but_an_earlier_export_is_overwritten(clinics, tmp_path):
    first = tmp_path / "first.safetensors"
    export(clinics("a"), first)
    run = clinics("b", {"model.weights": first})
    save_file({"w": torch.ones(2)}, tmp_path / "foreign.safetensors", {"format": "pt"})
    (tmp_path / "to-a-site").symlink_to(tmp_path / "a/north.csv")
    (tmp_path / "to-the-run").symlink_to(run.path)
    (tmp_path / "dangling").symlink_to(run.path / "model.safetensors")
    before = contents(tmp_path)
    refusals = {
        "b/north.csv": "is data.sites.north",
        "a/north.csv": "no earlier export",
        "first.safetensors": "is model.weights",
        "foreign.safetensors": "no earlier export",
        "to-a-site": "no earlier export",
        "b/run/model.safetensors": "in the run folder",
        "a/run/run.json": "in the run folder",
        "to-the-run/new/model.safetensors": "in the run folder",
        "dangling": "in the run folder",
    }
    for target, words in refusals.items():
        assert words in export(run, tmp_path / target, code=2)
    assert contents(tmp_path) == before


def test_an_earlier_export_is_replaced_by_an_ordinary_file_even_behind_a_link(clinics, tmp_path):
    run, target, link = clinics(), tmp_path / "model.safetensors", tmp_path / "latest.safetensors"
    export(run, target)
    link.symlink_to(target)
    before = load_file(target)["5.weight"].clone()
    forget(run, "--client", "east")
    export(run, link)
    assert link.is_symlink() and not torch.equal(load_file(target)["5.weight"], before)
    assert target.stat().st_mode == (tmp_path / "a/north.csv").stat().st_mode


def test_a_folder_keeps_the_users_own_files(run, pretrained, tmp_path):
    model, folder = {"pretrained": pretrained("vit"), "trainable": "head"}, tmp_path / "export"
    result = run({"data.train_size": 40, "unlearning.method": "retrain"}, model=model, rounds=1)
    export(result, folder)
    (folder / "README.md").write_text("mine")
    export(result, folder)
    assert (folder / "README.md").read_text() == "mine"
    assert len({stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}) == 1
    (folder / "config.json").write_text("{}")
    before = contents(folder)
    assert "config.json is not as an export wrote it" in export(result, folder, code=2)
    assert contents(folder) == before and len(os.listdir(folder)) == len(before)
    assert "is model.pretrained" in export(result, pretrained("vit"), code=2)
