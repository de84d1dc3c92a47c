"""Optimisers, schedules and losses, and the state that they leave in a client."""

import numpy as np
import pytest
import torch
from tiny_models import client_for, learnt, take_steps, task_for

from mpiunlearn.experiment.config import load_config
from mpiunlearn.learning.optimisers import AdamW
from mpiunlearn.learning.samples import Samples

POINTS = {"x": np.random.default_rng(0).normal(size=(24, 5)).astype(np.float32), "y": np.arange(24) % 3}


def client_with(name="tiny_models:counting", **train):
    return client_for(POINTS, {"name": name}, "features", **{"batch_size": 8} | train)


def train(client, *rounds):
    for round in rounds:
        take_steps(client, client.data, round, client.rng("train", round))
    return learnt(client)


def test_adamw_is_pytorchs():
    ours, theirs = torch.ones(3), torch.ones(3, requires_grad=True)
    optimisers = AdamW(ours, 0.1, 0.05), torch.optim.AdamW([theirs], 0.1, weight_decay=0.05)
    for gradient in torch.arange(12.0).sin().view(4, 3):
        theirs.grad = gradient.clone()
        optimisers[0].step(gradient)
        optimisers[1].step()
    torch.testing.assert_close(ours, theirs.detach())


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"warmup": 3}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"schedule": "step"}, [1, 1, 0.1, 0.01, 0.01, 0.01]),
        ({"schedule": "cosine", "warmup": 1, "floor": 0.2}, [0.5, 1, 0.8, 0.4, 0.2, 0.2]),
    ],
)
def test_schedules_by_hand(settings, rates):
    train = load_config({"rounds": 4, "train": {"lr": 1} | settings}).train
    assert [train.rate(round) for round in range(6)] == pytest.approx(rates)


def test_a_clipped_step_has_the_length_of_the_limit():
    client = client_with("tiny_models:layers", lr=1, clip=1e-2, local_steps=1)
    start = client.network.array()
    assert np.linalg.norm(train(client, 0)["weights"] - start) == pytest.approx(1e-2, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"class_weights": "balanced", "loss": "tiny_models:squared_error"}, (1 + 5) / 2),
        ({"class_weights": [1, 3, 0], "loss": "tiny_models:squared_error"}, (3 * 1 + 3 * 5) / 4),
        ({"loss": "tiny_models:squared_error"}, (3 * 1 + 5) / 4),
        ({"class_weights": [2, 0, 0]}, 2 * 3 * np.log(3) / 4),
    ],
)
def test_losses_by_hand(settings, expected):
    data = Samples(torch.tensor([[0.0, 0, 0]] * 3 + [[2, 0, 0]]), np.array([0, 0, 0, 1]))
    assert float(task_for((3,), {}, **settings).loss(data)(data.x, data.y)) == pytest.approx(expected)


def test_the_state_holds_moments_and_counters_and_a_restart_leaves_neither():
    client, other = client_with(optimizer="adamw"), client_with(optimizer="adamw")
    initial, halfway, end = learnt(client), train(client, 0), train(client, 1)
    assert halfway["module/2.num_batches_tracked"] == halfway["optimiser/steps"] == 3
    other.load(halfway)
    np.testing.assert_equal(train(other, 1), end)
    held = client.network.parameters
    client.restart()
    np.testing.assert_equal(learnt(client), initial)
    np.testing.assert_equal(train(client, 0, 1), end)
    assert torch.equal(held, client.network.parameters)
    client.load({"weights": initial["weights"]})
    np.testing.assert_equal(train(client, 0), halfway)
