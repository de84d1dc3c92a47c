import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats
from support import command, hashes, leave

import mpiunlearn
from mpiunlearn.data.clients.canary import Canaries, CanarySettings, canary_p, canary_score
from mpiunlearn.data.preprocessing.encoding import Encoding
from mpiunlearn.learning.samples import Samples
from mpiunlearn.store.stored import CPU

RNG = np.random.default_rng(0)


def test_the_score_and_p_value_against_every_permutation():
    labels = np.array([0, 0, 1, 1, 2, 3, 3])
    logits = RNG.normal(size=(7, 5)) + np.eye(5)[labels] + 9 * np.arange(5) + 4 * np.arange(7)[:, None]
    sums = np.array([logits[np.arange(7), order].sum() for order in itertools.permutations(labels)])
    scores = (sums - sums.mean()) / sums.std()
    assert canary_score(logits, labels) == pytest.approx(scores[0])
    assert canary_p(logits, labels) == pytest.approx((abs(scores) >= abs(scores[0]) - 1e-9).mean(), abs=0.015)
    assert (canary_score(np.tile(logits[0], (7, 1)), labels), canary_p(np.ones((7, 5)), labels)) == (0, 1)


def test_under_an_exact_method_200_draws_give_uniform_p_values(run):
    """The result has the same bits whatever the leaver's canaries are, so one run stands for all 200."""
    story = {"unlearning": {"method": "retrain"}, "events": [leave(4, 1)]}
    result = run(story, canary={"client": 1})
    assert hashes(result) == hashes(run(story)) != hashes(run(story, canary={"client": 2}))
    data, model = (
        Encoding(kind="images", shape=(1, 8, 8), classes=result.classes, mean=[0.125], std=[0.3125]),
        result.model(),
    )
    draws = [Canaries(CanarySettings(client=1), data, 1, seed) for seed in range(200)]
    answers = [(model(torch.tensor(each.x)).detach().numpy(), each.y) for each in draws]
    assert stats.kstest([canary_p(*answer) for answer in answers], "uniform").pvalue > 0.05
    assert stats.kstest([canary_score(*answer) for answer in answers], "norm").pvalue > 0.05


def test_a_leaver_that_acts_forgets_its_canaries_too(run):
    planted = {"canary": {"client": 1, "count": 20, "copies": 3}, "events": [leave(2, 1)]}
    result = run(planted, unlearning={"method": "fedquit", "recovery_rounds": 0})
    assert result.requests.samples_processed.tolist() == [120 + 60]


def series(tmp_path):
    np.savez(tmp_path / "s.npz", x_train=RNG.normal(size=(80, 2, 30)), y_train=np.arange(80) % 4)
    return {"data": {"path": tmp_path / "s.npz", "kind": "series"}}


def text(tmp_path):
    rows = "".join(f"the {'cat' if row % 2 else 'dog'} sat {row},{row % 2}\n" for row in range(60))
    (tmp_path / "t.csv").write_text("words,topic\n" + rows)
    return {"data": {"path": tmp_path / "t.csv", "text": "words", "label": "topic"}, "model": {"trainable": "head"}}


def tokens(tmp_path):
    np.savez(tmp_path / "t.npz", x_train=RNG.integers(5, 10, (80, 6)), y_train=np.arange(80) % 2)
    return {"data": {"path": tmp_path / "t.npz", "kind": "tokens"}, "model": {}}


@pytest.mark.parametrize("make", [series, text, tokens])
def test_every_kind_of_data_is_planted_and_reported(make, pretrained, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = make(tmp_path) | {"rounds": 2, "transport": "memory", "graph": {"kind": "ring", "clients": 3}}
    config |= {"events": [leave(2, 1)], "backdoor": {"client": 1}, "canary": {"client": 1, "vocabulary": 10}}
    config["data"]["partition"] = {"kind": "iid"}
    config["unlearning"] = {"method": "retrain"} if make is tokens else {"method": "rebuild", "steps": 3}
    config["traces"] = {"sketch": {"scale": 0.2, "steps": 2, "width": 4}}
    if "model" in config:
        config["model"]["pretrained"] = pretrained("bert")
    result = mpiunlearn.run(config, tmp_path / "run", quiet=True)
    found = mpiunlearn.open_study(result.path)
    audited = found.clients.query("moment == 'after'").set_index("client")
    during = result.metrics.query("tick == tick.max()").pivot_table("value", "client", "metric")
    for metric in ("canary_score", "test_accuracy", "backdoor_success"):
        assert audited[metric].tolist() == pytest.approx(during[metric].dropna().tolist(), abs=1e-3)
    assert make is not text or command("report", result.path).exit_code == 0


def test_canaries_join_images_that_stay_in_their_files():
    @dataclass
    class Files:
        x: np.ndarray
        lazy = True

        def __len__(self):
            return len(self.x)

        def __getitem__(self, which):
            return self.x[which]

    canaries = Canaries(
        CanarySettings(), Encoding(kind="images", shape=(1, 4, 4), classes=["a", "b"], mean=[0], std=[1]), 0, 0
    )
    own = {"x": RNG.normal(size=(5, 1, 4, 4)).astype(np.float32), "y": np.zeros(5, int)}
    lazy, plain = (Samples.from_arrays(canaries.added_to(own | {"x": x}), CPU) for x in (Files(own["x"]), own["x"]))
    assert type(lazy) is not Samples and len(lazy) == 85
    assert torch.equal(lazy[np.array([84, 0, 5, 4])].x, plain[np.array([84, 0, 5, 4])].x)


def test_bad_canaries_are_refused(config_file, tmp_path):
    outcome = command("check", config_file(canary={"client": 9}))
    assert (outcome.exit_code, "canary.client: there is no client 9" in outcome.output) == (2, True)
    assert "test none of the events" in command("check", config_file(canary={"client": 2}, events=[leave(2, 1)])).output
    with pytest.raises(mpiunlearn.InputError, match=r"canary\.vocabulary"):
        Canaries(CanarySettings(), Encoding(kind="tokens", shape=(6,), classes=["a", "b"], mean=[0], std=[1]), 0, 0)
