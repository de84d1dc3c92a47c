"""Clients of one host share a module where that is safe, and passes where they are asked to."""

import numpy as np
import pytest
import torch
from support import command, hashes, leave, stored
from torch import nn
from torch.nn import functional as F

from mpiunlearn.client import resuming
from mpiunlearn.client.executors import choose_executor
from mpiunlearn.common.arrays import Snapshots, digest
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.launch import sizing
from mpiunlearn.learning.executors.plain import Executor
from mpiunlearn.learning.executors.shared import SharedModule, SharedNetwork
from mpiunlearn.learning.executors.wide_network import WideNetwork, can_be_grouped
from mpiunlearn.learning.models import maxima
from mpiunlearn.learning.models.plain import is_plain
from mpiunlearn.learning.network import Network
from mpiunlearn.learning.steps import GradientRequest
from mpiunlearn.protocol.messages import Frame, Message, decode, encode

CPU, SHAPE = torch.device("cpu"), (2, 8, 8)
TOGETHER = {"model": {"name": "cnn", "width": 2}, "train.together": 3}


def every_layer():
    convolutions = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(True), nn.MaxPool2d(2)
    more = nn.Sequential(nn.Conv2d(4, 6, 3, padding="same", groups=2, bias=False), nn.AvgPool2d(2))
    return nn.Sequential(*convolutions, more, nn.Flatten(), nn.Linear(24, 5, bias=False), nn.ReLU(), nn.Linear(5, 3))


def wanted(rows, model=every_layer):
    return GradientRequest(Network(model(), CPU), torch.randn(rows, *SHAPE), torch.randint(3, (rows,)), F.cross_entropy)


@pytest.mark.parametrize("method", ["retrain", "quickdrop", "hdus"])
def test_sharing_a_module_changes_no_bit(run, monkeypatch, method):
    config = {"model": {"name": "convnet", "width": 4}, "unlearning.method": method, "data.reference": 20}
    made, borrow = [], SharedNetwork.borrow
    monkeypatch.setattr(SharedNetwork, "borrow", lambda *given: made.append(borrow(*given)))
    shared = hashes(run(config, events=[leave(2, 1)]))
    monkeypatch.setattr(resuming, "choose_executor", lambda *_: Executor())
    assert made and hashes(run(config, events=[leave(2, 1)])) == shared


def test_a_module_that_could_keep_anything_is_not_shared():
    class Own(nn.Linear):
        pass

    hooked, patched, clipped, buffered = (nn.Linear(2, 2) for _ in range(4))
    hooked.register_forward_hook(print)
    patched.forward = print
    clipped.weight.register_hook(print)
    buffered.register_buffer("seen", torch.zeros(1))
    assert is_plain(every_layer())
    for layer in (Own(2, 2), hooked, patched, clipped, buffered, nn.BatchNorm1d(2), nn.Dropout()):
        assert not is_plain(nn.Sequential(layer))


def test_nor_is_one_that_a_plugin_could_reach():
    experiment = Experiment(load_config({"model": {"name": "mlp"}, "unlearning": {"method": "support:Broken"}}))
    assert type(choose_executor(experiment, CPU, 4)) is Executor


def test_snapshots_are_shared_only_while_the_bits_agree():
    snapshots, vector = Snapshots(), np.zeros(3, np.float32)
    first = snapshots.copy_of(vector)
    assert snapshots.copy_of(vector.copy()) is first and snapshots.digest_of(vector) == digest(vector)
    vector[2] = -0.0
    assert snapshots.digest_of(vector) == digest(vector) != digest(first)


def test_a_group_gives_each_its_own_gradient_whatever_its_company():
    torch.manual_seed(0)
    clients, group = [wanted(rows) for rows in (5, 2, 5, 1)], WideNetwork(Network(every_layer(), CPU), SHAPE, 4, 5)
    clients = clients[: len(group.places)]
    for client, (loss, gradient) in zip(clients, group.gradients(clients), strict=True):
        torch.testing.assert_close((loss, gradient), client.network.gradient(client.x, client.y))
        assert torch.equal(gradient, next(group.gradients([client]))[1])


def narrow():
    first = nn.Conv2d(2, 8, (3, 2), padding=(2, 1)), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 16, 3, padding=(0, 1), bias=False), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 3))


def wide_at_once():
    twice = nn.Linear(128, 128)
    return nn.Sequential(nn.Flatten(), nn.Linear(128, 128), twice, nn.ReLU(), twice, nn.Linear(128, 3))


@pytest.mark.parametrize(("model", "fused"), [(narrow, 2), (wide_at_once, 0)])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_kernels_and_unstacked_matrices_give_pytorchs_gradient(model, fused, bfloat16):
    torch.manual_seed(0)
    group = WideNetwork(Network(model(), CPU, bfloat16=bfloat16), SHAPE, 16, 5)
    assert (len(group._fused), len(group._apart)) == (0 if bfloat16 else fused, 1)
    clients = [wanted(rows, model) for rows in (5, 2, 5, 1)][: len(group.places)]
    # As at the edge of a digit, whole windows are tied.
    clients[0].x[:, :, :5] = 0
    for client, (_, gradient) in zip(clients, group.gradients(clients), strict=True):
        expected = client.network.gradient(client.x, client.y)[1]
        assert (gradient - expected).norm() < (0.2 if bfloat16 else 1e-5) * expected.norm()
        assert torch.equal(gradient, next(group.gradients([client]))[1])


def test_the_width_of_the_vectors_changes_no_bit(monkeypatch):
    draws, results = torch.Generator().manual_seed(0), []
    x, weight = (torch.randn(*shape, generator=draws).requires_grad_() for shape in ((3, 6, 9, 8), (32, 3, 3, 3)))
    for lanes in (8, 16):
        monkeypatch.setattr(maxima, "_lanes", lambda _, lanes=lanes: lanes)
        y = maxima.convolve_and_pool(x, weight, None, (1, 1))
        results.append([y, *torch.autograd.grad(y.square().sum(), (x, weight))])
    assert all(map(torch.equal, *results))


def test_a_client_that_diverges_spoils_its_own_gradient_and_no_other():
    group, clients = WideNetwork(Network(narrow(), CPU), SHAPE, 16, 5), [wanted(5, narrow), wanted(5, narrow)]
    clients[0].x[-1, :, -1, -3] = torch.nan
    assert [bool(gradient.isfinite().all()) for _, gradient in group.gradients(clients)] == [False, True]


def test_borrowed_weights_are_copied_before_they_can_change():
    shared = SharedModule(Network(every_layer(), CPU))
    one, other, average = SharedNetwork(shared), SharedNetwork(shared), torch.ones_like(shared.initial)
    one.borrow(average)
    other.borrow(average)
    assert one.peek() is other.peek()
    one.parameters.mul_(2)
    with torch.no_grad():
        other.module[0].weight.zero_()
    assert average.eq(1).all() and one.peek().eq(2).all() and other.peek()[0] == 0


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_borrowing_a_hubs_average_changes_no_bit(run, monkeypatch, optimizer):
    monkeypatch.setattr("mpiunlearn.experiment.graphs.MOST_WITHOUT_A_HUB", 3)
    config = {"mixing": "fedavg", "participation": 0.5, "train.optimizer": optimizer, "model": {"name": "mlp"}}
    shared = hashes(run(config, events=[leave(2, 1)]))
    monkeypatch.setattr(resuming, "choose_executor", lambda *_: Executor())
    assert hashes(run(config, events=[leave(2, 1)])) == shared


def test_a_place_that_rounds_otherwise_stays_empty(monkeypatch):
    forward, bias = WideNetwork._forward, torch.tensor([1, 1 + 1e-6, 1]).repeat_interleave(3)
    monkeypatch.setattr(WideNetwork, "_forward", lambda *given: forward(*given) * bias)
    assert 1 not in WideNetwork(Network(every_layer(), CPU), SHAPE, 3, 5).places


def test_layers_that_would_mix_a_group_are_found():
    for layers in (
        [nn.Linear(8, 3), nn.Flatten()],
        [nn.Flatten(2)],
        [nn.Conv2d(2, 2, 3, 1, 1, padding_mode="reflect")],
    ):
        assert not can_be_grouped(Network(nn.Sequential(nn.Conv2d(2, 2, 1), *layers), CPU), torch.zeros(2, *SHAPE))


def test_training_together_learns_the_same_and_its_bits_follow_from_the_config(run):
    config = TOGETHER | {"unlearning.method": "retrain", "events": [leave(2, 1)], "checkpoints.every": 1}
    result, alone = run(config), run(config | {"train.together": None})
    assert stored(result, 0, 2)["weights"] == pytest.approx(stored(alone, 0, 2)["weights"], abs=1e-4)
    assert hashes(run(config, transport="mpi", ranks=3)) == hashes(result)
    assert "verified" in command("verify", result.path).output
    processed = [each.metrics.query("metric == 'samples_processed'").value.sum() for each in (result, alone)]
    assert processed[0] == processed[1]


def test_what_cannot_be_grouped_trains_one_by_one(run):
    normed = {"model": {"name": "support:normed"}}
    assert hashes(run(TOGETHER | normed)) == hashes(run(normed))


def test_retraining_together_gives_the_model_of_a_run_without_the_leaver(run, monkeypatch):
    passes, gradients = [], WideNetwork.gradients
    monkeypatch.setattr(WideNetwork, "gradients", lambda *given: passes.append(1) or gradients(*given))
    config = TOGETHER | {"unlearning.method": "retrain"}
    never_there = hashes(run(config, events=[leave(0, 1)]))
    in_training = len(passes)
    assert hashes(run(config, events=[leave(4, 1)])) == never_there
    assert len(passes) > 2.5 * in_training


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["graph.clients=4"], "a rank for each client on the CPU; each client takes its own steps"),
        (["graph.clients=100"], "2 shared ranks on the CPU; 16 clients take their steps in one pass"),
        (["graph.clients=100", "participation=0.5"], "2 shared ranks on the CPU; each client takes"),
        (["graph.clients=100", "train.batch_size=64"], "2 shared ranks on the CPU; each client takes"),
        (["graph.clients=100", "failures.on_crash=unlearn"], "a rank for each client"),
        (["graph.clients=100", "ranks=100"], "a rank for each client on the CPU; each client takes"),
        (["graph.clients=100", "model.name=support:normed"], "2 shared ranks on the CPU; each client takes"),
    ],
)
def test_check_says_what_was_picked(config_file, monkeypatch, changes, words):
    monkeypatch.setattr(sizing, "_cores", lambda: 2)
    common = "transport=mpi", "device=cpu", "model.name=mlp", "train.batch_size=8", "data.partition.kind=iid"
    assert words in " ".join(command("check", config_file(), *common, "graph.kind=ring", *changes).output.split())


def test_a_run_records_what_was_picked_and_keeps_it(run):
    many = {"graph": {"clients": 32, "kind": "ring"}, "train.batch_size": 8, "model": {"name": "mlp", "width": 4}}
    first = run(many, rounds=1)
    longer = run(many, rounds=2, participation=1.0, transport="mpi", ranks=2, out=first.path)
    assert longer.config["train"]["together"] == 16
    assert hashes(longer) == hashes(run(many, rounds=2))


def test_a_message_may_hold_tensors_of_any_type():
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "count": torch.tensor(7),
        "half": torch.rand(2, 3).bfloat16(),
    }
    layout, payload = Executor().to_bytes(tensors)
    frame = decode(encode(Message(0, Frame(0, layout=layout, tensors=payload)))).body
    torch.testing.assert_close(Executor().to_tensors(frame.layout, frame.tensors), tensors, rtol=0, atol=0)
