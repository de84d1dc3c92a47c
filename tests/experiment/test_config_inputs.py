"""Configs and graph files, as people type and save them."""

import re

import pytest
from support import command, leave

from mpiunlearn import InputError
from mpiunlearn.common.documents import parse_overrides, shipped
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.study.design import load_study

CLEAN = "data: {name: cifar10}\ntrain: {lr: 0.001}\nunlearning: {method: quickdrop}\nrounds: 10\n"
BOMB = "a0: &a0 [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{','.join([f'*a{i}'] * 9)}]\n" for i in range(12)
)


def refusal(outcome):
    assert (outcome.exit_code, "Traceback" in outcome.output) == (2, False), outcome.output
    assert outcome.output.count("\n") <= 2
    return outcome.output


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.001", "1e-3").encode(),
        CLEAN.replace("quickdrop", "QuickDrop").replace("cifar10", "CIFAR-10").encode(),
        CLEAN.replace("{method: quickdrop}", "quickdrop").replace("rounds: 10", "rounds: 010").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n# note\n{CLEAN}model:\n".encode(),
    ],
)
def test_configs_as_typed(tmp_path, typed):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "typed.yaml").write_bytes(typed)
    assert load_config(tmp_path / "typed.yaml") == load_config(tmp_path / "clean.yaml")


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/c.yaml").write_text("data: {root: $SCRATCH/d, path: x.npz}\ngraph: {path: ~/g.txt}")
    config = load_config("sub/c.yaml")
    assert [*map(str, (config.data.root, config.graph.path))] == ["/scratch/d", "/home/me/g.txt"]
    assert config.data.path == tmp_path / "sub/x.npz"
    assert load_config("sub/c.yaml", parse_overrides(["data.path=[a] #1.npz"])).data.path == tmp_path / "[a] #1.npz"


def test_a_mapping_changes_only_the_keys_it_names():
    config = load_config("dinu", {"train": {"lr": 0.5}, "traces": None, "unlearning": {"method": "pga"}})
    assert (config.train.lr, config.train.augment, config.traces.synthetic.every) == (0.5, True, 50)
    assert "ascent_rounds" not in config.unlearning.model_extra


def test_every_name_ignores_case_and_hyphens():
    typed = parse_overrides(["data.normalise=None", "traces.record=[Update-Sum]", "unlearning.fallback=none"])
    config = load_config({}, typed)
    assert (config.data.normalise, config.traces.record, config.unlearning.fallback) == ("none", ["update_sum"], None)


@pytest.mark.parametrize("override", ["data.image_size=16", "model.options.depth=3", "data={root: images, path: null}"])
def test_a_key_without_effect_is_pointed_out(config_file, override):
    plan = command("check", config_file({"data.partition.kind": "iid"}), override).output
    assert re.search(r"warning: (data.image_size|model.options|data.root) (is|are) (not used|used only)", plan), plan


def test_choosing_another_method_drops_the_old_ones_options():
    unlearning = load_config("dinu-churn", {"unlearning.method": "sga"}).unlearning
    assert (unlearning.start, unlearning.model_extra["loss_ceiling"]) == ("on_arrival", 5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("round: 3", "did you mean 'rounds'"),
        ("train: {learning_rate: 1}", "train: unknown key 'learning_rate'"),
        ("unlearning: {method: pga, treshold: 1}", "did you mean 'threshold'"),
        ("unlearning: {method: pga, rounds: 0}", "unlearning.rounds: should be greater than 0"),
        ("unlearning: {method: quikdrop}", "did you mean 'quickdrop'"),
        ("unlearning: {method: 'nowhere:Method'}", "cannot import nowhere:Method"),
        ("seed: 1\ntrain: {lr: 1}\nseed: 2", "line 3: the key 'seed' is repeated"),
        ("train: {lr: -1}", "train.lr: should be greater than 0"),
        ("train: {lr: .nan}", "train.lr"),
        ("rounds: yes", "rounds must be a number"),
        ("train: 5", "train: should be a section"),
        ("train:\n\tlr: 1", "line 2: not valid YAML"),
        ("", "is empty"),
        ("# rounds: 3\n", "is empty"),
        ("rounds:\u00a03", "line 1: it has a no-break space"),
        ("seed: 1\nrounds:\u00a03\ndevice: cpu", "line 2: it has a no-break space"),
        ("rounds:\u00a03\ndevice: cpu", "line 1: it has a no-break space"),
        ("train:\n\u00a0\u00a0lr: 1", "line 2: it has a no-break space"),
        ("train:\n  lr: 1\u00a0# rate", "line 2: it has a no-break space"),
        ("train: {lr:\u202f1}", "narrow no-break space"),
        ("data: {image_size: 100000}", "data.image_size"),
        ("- a list", "key: value"),
        ("data: {root: $NO_SUCH_VARIABLE/d}", "$NO_SUCH_VARIABLE is not set"),
        ("seed: !!python/object/apply:print [1]", "not valid YAML"),
        pytest.param("[" * 5000, "nested more than", id="deep"),
        pytest.param(BOMB, "once aliases are expanded", id="aliases"),
        pytest.param("#" * (2 << 20), "at most 1 MiB", id="large"),
        ("graph: {clients: 100000}", "graph.clients: should be less than or equal to 16384"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, text, words):
    (tmp_path / "bad.yaml").write_text(text)
    message = refusal(command("run", tmp_path / "bad.yaml", "--out", tmp_path / "out"))
    assert "bad.yaml" in message
    assert words in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"events": [leave(1, 4)]}, "events.0.client: there is no client 4"),
        ({"events": [leave(5, 1)]}, "events.0.round: 5 is past the last round"),
        ({"events": [leave(1, 1, "rejoin")]}, "only after a leave"),
        ({"events": [leave(1, 1, "kill"), leave(2, 1, "rejoin")]}, "not a kill"),
        ({"events": [leave(1, 1), leave(2, 1)]}, "events.1: client 1 has gone"),
        ({"events": [leave(1, client) for client in range(4)]}, "no client would be left"),
        ({"events": [leave(1, 1, "forget")]}, "either classes or samples"),
        ({"events": [leave(1, 1, "forget") | {"samples": [120]}]}, "client 1 has 120 samples"),
        ({"events": [leave(1, 1, "forget") | {"classes": ["cat"]}]}, "no class 'cat'"),
        (
            {"events": [leave(1, 1, "forget") | {"classes": [1]}], "unlearning.method": "pga"},
            "pga cannot serve a class-level",
        ),
        ({"graph": {"kind": "regular", "clients": 15, "degree": 3}}, "no 3-regular graph has 15 clients"),
        ({"graph": {"kind": "regular", "clients": 4, "degree": 1}}, "disconnected"),
        ({"graph.clients": 3}, "but the data names 4 clients, from 0 to 3"),
        ({"events": [leave(1, 1, "forget") | {"classes": [False]}]}, "no class 'false'"),
        ({"unlearning.method": "continue", "unlearning.rounds": 10**9}, "has 1,000,000,000 rounds"),
        ({"unlearning.refine_rounds": 10**9}, "has 1,000,000,000 rounds"),
        ({"train.class_weights": [1, 2]}, "there are 10 classes, not 2"),
        ({"train.loss": "math:sqrt"}, "train.loss: math:sqrt fails"),
        ({"model": {"name": "tiny_models:Habits", "options": {"habit": "fussy"}}}, "pixels must not exceed 1"),
        ({"backdoor": {"client": 9}}, "backdoor.client"),
        ({"unlearning.method": "kd"}, "data.reference"),
        ({"unlearning.start": "on_arrival"}, "start together"),
        ({"unlearning.fallback": "pga"}, "unlearning.fallback"),
        ({"model.name": "resnet81"}, "did you mean 'resnet18'"),
        ({"model.name": "support:linear"}, "does not run on samples of shape"),
        ({"data.train_size": 10**6}, "data.train_size"),
        ({"data.name": "mnist", "data.root": "/no where"}, "mpiunlearn fetch mnist --root '/no where'"),
    ],
)
def test_an_impossible_experiment_is_refused(config_file, tmp_path, changes, words):
    assert words in refusal(command("check", config_file(changes)))
    assert words in refusal(command("run", config_file(changes), "--out", tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_out_and_from_must_hold_the_same_experiment(run, config_file, tmp_path):
    path = run().path
    before = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    assert "train.lr = 0.1, not 0.5" in refusal(command("run", config_file(), "train.lr=0.5", "--out", path))
    assert "can only grow" in refusal(command("run", config_file(), "rounds=2", "--out", path))
    (tmp_path / "control").mkdir()
    assert "not a run folder" in refusal(command("run", config_file(), "--out", tmp_path))
    branch = ("--from", path, "--out", tmp_path / "branch")
    assert "would change nothing" in refusal(command("run", config_file(), "train.lr=0.5", *branch))
    assert "seed = 0" in refusal(command("run", config_file(), "seed=1", *branch))
    assert "did not record synthetic" in refusal(command("run", config_file(), "unlearning.method=quickdrop", *branch))
    assert command("run", config_file(), "--out", path).exit_code == 0
    assert before == {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", sorted(shipped()))
def test_shipped_configs_are_valid(name):
    configs = load_study(name, {}).trainings[0].branches.values() if name.endswith("study") else [load_config(name)]
    assert all(Experiment(config).script.events for config in configs)


def test_check_prints_the_plan():
    plan = command("check", "demo", "unlearning.method=quickdrop").output
    assert all(words in plan for words in ("4,000 samples", "8 clients, 12 edges", "2 x ascent, 3 x recovery"))


def test_an_override_or_a_mapping_that_is_too_deep_is_refused(config_file):
    deep = {}
    for _ in range(1000):
        deep = {"a": deep}
    assert "nested more than" in refusal(command("check", config_file(), "model.options" + ".a" * 1000 + "=1"))
    assert "nested more than" in refusal(command("check", config_file(), "model.options=" + "{a: " * 1000 + "}" * 1000))
    for source, overrides in (({"model": {"options": deep}}, {}), ({}, {"model.options": deep})):
        with pytest.raises(InputError, match="nested more than"):
            load_config(source, overrides)


def test_a_no_break_space_may_be_part_of_a_name_or_a_comment(tmp_path):
    (tmp_path / "c.yaml").write_text("data:\n  path: my\u00a0data.npz  # 10\u00a0MB\n")
    assert load_config(tmp_path / "c.yaml").data.path.name == "my\u00a0data.npz"
