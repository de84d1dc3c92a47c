"""The manual against the code."""

import re
import sys

import generate
import pytest
import yaml
from support import ROOT, command, leave

import mpiunlearn
from mpiunlearn.common.documents import flattened
from mpiunlearn.common.settings import Settings
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.methods.registry import BUILT_IN
from mpiunlearn.study.design import load_study

PAGES = {path.name: path for path in sorted((ROOT / "docs").rglob("*.md"))}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("name", ["commands.md", "configuration.md", "methods.md", "python.md"])
def test_the_reference_is_that_of_the_code(name):
    assert PAGES[name].read_text(encoding="utf-8") == generate.written(PAGES[name]), "run `make docs`"


def test_the_reference_leaves_nothing_out():
    text = "".join(PAGES[name].read_text(encoding="utf-8") for name in ("configuration.md", "methods.md", "python.md"))
    config = load_config({"backdoor": {}, "canary": {}, "privacy": {"epsilon": 1}}).plain()
    keys = [key for key in flattened(config) if not key.startswith("unlearning.") and key != "events"]
    names = [*mpiunlearn.__all__, *mpiunlearn.methods.__all__]
    wanted = [*(f"| `{key}` |" for key in keys), *(f"### `{name}`" for name in names)]
    wanted += [f"generated: options {name} " for name in BUILT_IN]
    assert [each for each in wanted if each not in text] == []


def test_a_key_without_a_meaning_is_refused():
    with pytest.raises(generate.Undocumented, match="bare"):
        list(generate.key_rows(Bare))


class Bare(Settings):
    bare: int = 1


def test_the_example_method_runs_by_path_and_by_entry_point(run, config_file, tmp_path, monkeypatch):
    (tmp_path / "shrink.py").write_text(blocks("adding-a-method.md", "python")[0])
    (tmp_path / "shrink-1.dist-info").mkdir()
    (tmp_path / "shrink-1.dist-info/METADATA").write_text("Name: shrink\nVersion: 1\n")
    (tmp_path / "shrink-1.dist-info/entry_points.txt").write_text("[mpiunlearn.methods]\nshrink = shrink:Shrink\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("shrink:Shrink", "shrink"):
        result = run(unlearning={"method": name, "factor": 0.25, "noise": 0, "rounds": 0}, events=[leave(4, 1)])
        before, after = (float(result.model(0, tick)[1].weight.detach().norm()) for tick in (4, 5))
        assert after == pytest.approx(before / 4, rel=0.05)
    refused = command("check", config_file(), "unlearning.method=shrink", "unlearning.factor=2")
    assert (refused.exit_code, "unlearning.factor" in refused.output) == (2, True)


def test_the_example_events_and_study_are_valid(tmp_path):
    configs = (load_config(yaml.safe_load(block)) for block in blocks("configuration.md", "yaml"))
    assert [len(Experiment(config).script.events) for config in configs] == [1, 7]
    (tmp_path / "study.yaml").write_text(blocks("studies.md", "yaml")[0])
    assert len(load_study(str(tmp_path / "study.yaml"), {}).trainings) == 2 * 2 * 3


@pytest.mark.parametrize("path", [ROOT / "README.md", *PAGES.values()], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
