"""Reports on sites that keep their own tables, and delete from them."""

import numpy as np
import pandas as pd
import pytest
from support import command

import mpiunlearn
from mpiunlearn.audit import subject

SITES = ("north", "<south>", "east")
RECORDS = ["0-3", "0-4", "0-5"]


@pytest.fixture
def clinics(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(3):
        ill = rng.random(80) < 0.4
        table = {"record": [f"{number}-{row}" for row in range(80)], "ill": np.where(ill, "yes", "no")}
        table |= {f"test {n}": rng.normal(ill + 3 * number, 1) for n in range(4)} | {"ward": rng.choice(["a", "b"], 80)}
        pd.DataFrame(table).to_csv(tmp_path / f"{number}.csv", index=False)
    data = {"sites": {site: tmp_path / f"{n}.csv" for n, site in enumerate(SITES)}, "label": "ill", "id": "record"}
    data["may_differ"] = [f"test {n}" for n in range(4)]
    config = {"data": data, "transport": "memory", "rounds": 6, "canary": {"client": "east"}}
    run = mpiunlearn.run(config, tmp_path / "run", quiet=True)
    (tmp_path / "ids.txt").write_text("\n".join(RECORDS))
    for what in (["--client", "east"], ["--ids", tmp_path / "ids.txt"]):
        assert command("forget", run.path, *what, "--no-purge").exit_code == 0
    return run


def own_figures(study, request, moment):
    frames = (frame[(frame.request == request) & (frame.moment == moment)] for frame in (study.clients, study.sites))
    return [frame.set_index("name").test_accuracy.to_dict() for frame in frames]


def test_the_report_measures_what_is_left_and_names_the_rest(clinics, tmp_path):
    whole = mpiunlearn.open_study(clinics.path)
    leave, records = clinics.requests.id
    audited, on_site = own_figures(whole, records, "after")
    assert audited == pytest.approx(on_site) and list(audited) == ["north", "<south>"]
    assert whole.results.forget_accuracy.notna().all() and not whole.verdicts.limits[0]

    (clinics.path / "audit.json").unlink()
    (tmp_path / "2.csv").unlink()
    (tmp_path / "1.csv").rename(tmp_path / "elsewhere.csv")
    pd.read_csv(tmp_path / "0.csv").query("record not in @RECORDS").to_csv(tmp_path / "0.csv", index=False)
    outcome = command("report", clinics.path)
    page, partial = (clinics.path / "report/index.html").read_text(), mpiunlearn.open_study(clinics.path)
    assert "The file of <south>, east is gone" in outcome.output
    assert all(words in page for words in ("&lt;south&gt;", "no forgotten row can be read", "recall of yes", "AUROC"))
    assert "<south>" not in page and "forget_accuracy" not in partial.results
    for moment in ("before", "after"):
        assert own_figures(partial, leave, moment) == own_figures(whole, leave, moment)
    assert partial.results.canary_score.equals(whole.results.canary_score)
    assert partial.sites.query("name == 'east'").moment.tolist() == ["before"]

    (tmp_path / "elsewhere.csv").rename(tmp_path / "1.csv")
    assert "The file of east is gone" in mpiunlearn.open_study(clinics.path).verdicts.limits[0]


def test_of_many_clients_some_are_audited_and_none_is_drawn(run, monkeypatch):
    monkeypatch.setattr(subject, "MOST_STAYERS", 32)
    crowd = {"graph": {"kind": "regular", "clients": 66, "degree": 4}, "data.partition.kind": "iid", "rounds": 1}
    events = [{"round": 1, "client": client} for client in (3, 4)]
    result = run(crowd, unlearning={"method": "continue", "rounds": 1}, events=events, ranks=1)
    assert "16 of the 64 stayers" in command("report", result.path).output
    assert pd.read_csv(result.path / "report/clients.csv").client.nunique() == 16
    assert (result.path / "report/index.html").read_text().count("<tr>") < 60
