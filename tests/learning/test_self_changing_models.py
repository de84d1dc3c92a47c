"""Models that assign to their own weights, and RNNs."""

import numpy as np
import pytest
import torch
from learning.self_changing import LIMIT, WAYS, Recurrent, constrained
from safetensors.torch import load_file
from support import command, cut_back, hashes, leave
from tiny_models import client_for, learnt
from torch import nn
from torch.nn import functional as F

from mpiunlearn.learning.augment import unchanged
from mpiunlearn.learning.condense.gradient_matching import matching_gradient
from mpiunlearn.learning.last_layer import LastLayer
from mpiunlearn.learning.network import Network
from mpiunlearn.learning.optimisers import SGD
from mpiunlearn.learning.steps import ClassGradient

CPU = torch.device("cpu")
X, Y = torch.arange(48.0).sin().view(12, 4), torch.arange(12) % 3
CONSTRAINED = "learning.self_changing:constrained"
on_a_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=on_a_gpu)]


def module_for(way):
    torch.manual_seed(0)
    return constrained((4,), 3, way)


def evaluate(network):
    network.logits(X)
    gradient = network.gradient(X, Y, training=False)[1]
    assert matching_gradient(network, ClassGradient(0, gradient, unchanged), X).any()


@pytest.mark.parametrize("chunk", [12, 4])
@pytest.mark.parametrize("way", WAYS)
def test_they_train_as_in_a_plain_loop_however_often_they_are_evaluated(way, chunk):
    network, plain = Network(module_for(way), CPU, chunk), module_for("data")
    ours, theirs = SGD(network.parameters, 0.5), torch.optim.SGD(plain.parameters(), 0.5)
    for _ in range(5):
        ours.step(network.gradient(X, Y)[1])
        theirs.zero_grad()
        for x, y in zip(X.split(chunk), Y.split(chunk), strict=True):
            (F.cross_entropy(plain(x), y) * chunk / len(X)).backward()
        theirs.step()
        before = network.array(), network.buffers.state()
        evaluate(network)
        np.testing.assert_equal((network.array(), network.buffers.state()), before)
    sent = dict(zip(dict(network.layout), network.split(network.weights), strict=True))
    torch.testing.assert_close(sent | {"2.count": network.module[2].count}, dict(plain.state_dict()))


def test_a_pass_from_outside_does_not_cut_the_module_off():
    network, other = (Network(module_for("data"), CPU) for _ in range(2))
    network.module[:2](X)
    for each in (network, other):
        each.load(each.weights.cos())
    assert torch.equal(network.logits(X), other.logits(X))


def test_a_buffer_that_is_stored_beside_the_weights_counts():
    client = client_for({"x": X.numpy(), "y": Y.numpy()}, {"name": CONSTRAINED}, "features")
    client.load(learnt(client) | {"module/2.size": np.float32([3])})
    client.network.logits(X)
    assert client.network.module[2].size == client.network.weights[-1] == 3


def test_a_buffer_may_grow_and_a_parameter_may_not():
    layer = nn.Linear(4, 3)
    layer.register_buffer("seen", torch.zeros(0, 4))
    layer.register_forward_pre_hook(lambda _, inputs: setattr(layer, "seen", torch.cat([layer.seen, *inputs])))
    network = Network(layer, CPU)
    network.logits(X)
    network.gradient(X, Y)
    assert np.array_equal(network.buffers.state()["seen"], X)
    layer.register_forward_hook(lambda *_: setattr(layer.bias, "data", torch.zeros(5)))
    with pytest.raises(ValueError, match=r"Linear\.bias changes its size"):
        network.gradient(X, Y)


def test_a_run_learns_resumes_and_exports_under_a_constraint(run, tmp_path):
    config = {"model": {"name": CONSTRAINED}, "rounds": 8, "checkpoints.every": 4, "train.local_steps": 4}
    config |= {"unlearning": "retrain"}
    often, seldom = (run(config | {"evaluation.every": every}) for every in (1, 8))
    assert hashes(often) == hashes(seldom) == hashes(run(config | {"model.options": {"way": "parameter"}}))
    accuracy = often.metrics.query("metric == 'test_accuracy'").groupby("tick").value.mean()
    assert accuracy.iloc[-1] > 0.55
    resumed = cut_back(often, 4, tmp_path / "cut")
    assert hashes(run(config | {"evaluation.every": 1}, out=resumed)) == hashes(often)
    assert command("export", often.path, "--to", tmp_path / "model.safetensors").exit_code == 0
    exported = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(exported, dict(often.model().state_dict()))
    assert exported["3.weight"].norm(dim=1).max() == pytest.approx(LIMIT, abs=0.1)
    assert exported["2.size"] != 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_an_rnn_trains_and_has_both_derivatives_in_evaluation(kind, device):
    torch.manual_seed(0)
    network = Network(Recurrent((2, 2), 3, kind), torch.device(device))
    x, y = X.view(12, 2, 2).to(device), Y.to(device)
    gradient = network.gradient(x, y, training=False)[1]
    assert matching_gradient(network, ClassGradient(0, gradient, unchanged), x).any()
    torch.testing.assert_close(network.gradient(x, y)[1], gradient, atol=1e-3, rtol=1e-2)
    before = network.logits(x)
    assert network.module.cudnn == [False, False, True, True]
    network.parameters[: network.sizes[0]] += 1
    assert not torch.equal(network.logits(x), before)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["ssd", "ewc", "fedosd", "quickdrop"])
def test_methods_that_take_gradients_in_evaluation_serve_an_rnn(run, method, device):
    options = {"ewc": {"steps": 2, "fisher_samples": 4}, "fedosd": {"rounds": 1, "recovery_rounds": 1}}
    config = {"unlearning": {"method": method} | options.get(method, {}), "events": [leave(1, 1)]}
    result = run(config, model={"name": "learning.self_changing:Recurrent"}, rounds=1, device=device)
    assert result.requests.outcome.tolist() == ["served"]


def test_features_leave_the_weights_alone_and_depend_on_no_other_sample():
    model = {"name": CONSTRAINED, "options": {"way": "in place"}}
    client = client_for({"x": X.numpy(), "y": Y.numpy()}, model, "features")
    before, features = learnt(client), LastLayer(client).features(client.data)
    np.testing.assert_equal(learnt(client), before)
    assert torch.equal(LastLayer(client).features(client.data[np.array([7, 3])]), features[[7, 3]])
