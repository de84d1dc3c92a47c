"""Each method against a softmax regression worked out in numpy, on three clients with whole batches."""

import numpy as np
import pytest
import torch
from scipy.optimize import approx_fprime
from scipy.special import softmax
from support import leave, stored

from mpiunlearn.common.seeds import generator
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.samples import Samples
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.stored import CPU, stored_client, stored_experiment

LR, LEAVER, STAYERS = 0.5, 2, (0, 1)
RNG = np.random.default_rng(3)
X, Y = RNG.normal(size=(45, 4)).astype(np.float32), np.arange(45) % 3
OWNERS = np.array([0] * 20 + [1] * 15 + [2] * 10)


def gradient(w, x, y, temperature=1.0):
    target = np.eye(3)[y] if np.ndim(y) == 1 else y
    return temperature * (softmax(x @ w.T / temperature, axis=1) - target).T @ x / len(x)


def clip(vector, limit):
    return vector * min(1, limit / np.linalg.norm(vector))


class Case:
    """Two training rounds, after which client 2 leaves."""

    def __init__(self, run, mixing, unlearning, reference=0):
        self.mixing = mixing
        self.run = run({"unlearning": unlearning, "data.reference": reference}, mixing=mixing)
        self.experiment = Experiment(load_config(self.run.config))
        self.data = [tuple(self.experiment.shard(client).values()) for client in range(3)]
        self.start = self.weights(0, 0)
        self.before, self.updates = dict.fromkeys(range(3), self.start), []
        for _ in range(2):
            local = self.trained(self.before)
            self.updates.append({client: local[client] - self.before[client] for client in local})
            self.local, self.before = local, self.mixed(local)
        self.staying = {client: self.before[client] for client in STAYERS}

    def weights(self, client, tick=None):
        return stored(self.run, client, tick)["weights"].reshape(3, 4).astype(float)

    def trace(self, client, name):
        arrays = stored(self.run, client, 2)
        return arrays[f"traces/{name}/x"], arrays[f"traces/{name}/y"]

    def matrix(self, clients):
        if self.mixing == "fedavg":
            sizes = np.array([len(self.data[client][1]) for client in clients])
            return np.tile(sizes / sizes.sum(), (len(sizes), 1))
        return np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3 if len(clients) == 3 else np.full((2, 2), 0.5)

    def mixed(self, models):
        return dict(zip(models, np.tensordot(self.matrix(models), list(models.values()), 1), strict=True))

    def trained(self, models, lr=LR):
        return {client: w - lr * gradient(w, *self.data[client]) for client, w in models.items()}

    def ends_with(self, models):
        for client in STAYERS:
            np.testing.assert_allclose(self.weights(client), models[client], atol=2e-5)


@pytest.fixture(params=["metropolis", "fedavg"])
def case(request, run, tmp_path):
    np.savez(tmp_path / "tiny.npz", x_train=X, y_train=Y, x_test=X, y_test=Y, client_train=OWNERS)
    tiny = {
        "rounds": 2,
        "data": {"path": tmp_path / "tiny.npz", "partition": {"kind": "given"}, "normalise": "none"},
        "graph": {"kind": "line", "clients": 3},
        "model": {"name": "support:linear"},
        "train": {"lr": LR, "batch_size": 100},
        "traces": {"synthetic": {"scale": 1, "start": "real"}, "sketch": {"scale": 0.2, "steps": 3}},
        "checkpoints": {"every": 1, "keep": 100},
        "events": [leave(2, LEAVER)],
    }

    def make(method, reference=0, **options):
        return Case(
            lambda more, **rest: run(tiny | more, **rest), request.param, {"method": method} | options, reference
        )

    return make


def test_continue(case):
    c = case("continue", rounds=1)
    c.ends_with(c.mixed(c.trained(c.staying)))


def test_retrain(case):
    c = case("retrain")
    c.ends_with(c.mixed(c.trained(c.mixed(c.trained(dict.fromkeys(STAYERS, c.start))))))


def test_quickdrop(case):
    c = case("quickdrop", ascent_rounds=1, recovery_rounds=1, ascent_lr=0.3, recovery_lr=0.2)
    models = c.mixed({i: w + 0.3 * gradient(w, *c.trace(LEAVER, "synthetic")) for i, w in c.staying.items()})
    # At scale 1 the real top-up is the whole shard, and half of the batch.
    both = {i: gradient(w, *c.trace(i, "synthetic")) + gradient(w, *c.data[i]) for i, w in models.items()}
    c.ends_with(c.mixed({i: w - 0.2 * both[i] / 2 for i, w in models.items()}))


def test_sga(case):
    c = case("sga", ascent_rounds=1, recovery_rounds=1, ascent_lr=0.3, recovery_lr=0.2)
    c.ends_with(
        c.mixed(c.trained(c.mixed({i: w + 0.3 * gradient(w, *c.data[LEAVER]) for i, w in c.staying.items()}), 0.2))
    )


def test_ascent_leaves_out_the_samples_at_the_loss_ceiling(case):
    c = case("sga", ascent_rounds=1, recovery_rounds=0, ascent_lr=0.3, loss_ceiling=1.1)
    x, y = c.data[LEAVER]

    def ascended(w):
        below = -np.log(softmax(x @ w.T, axis=1)[np.arange(len(y)), y]) < 1.1
        assert 0 < below.sum() < len(y)
        return w + 0.3 * below.mean() * gradient(w, x[below], y[below])

    c.ends_with(c.mixed({i: ascended(w) for i, w in c.staying.items()}))


@pytest.mark.parametrize(("radius", "threshold", "steps"), [(None, 100, 2), (0.05, 100, 2), (None, 1e-9, 1)])
def test_pga(case, radius, threshold, steps):
    c = case("pga", rounds=2, lr=0.4, clip=0.2, radius=radius, threshold=threshold)
    own = c.matrix(range(3))[LEAVER, LEAVER]
    w = reference = (c.before[LEAVER] - own * c.local[LEAVER]) / (1 - own)
    randoms = [c.experiment.task(CPU).new_network(draw).array() for draw in range(1, 11)]
    radius = radius or np.sqrt(np.square(randoms - reference.ravel()).sum(1).mean() / 3)
    for _ in range(steps):
        w = reference + clip(w + 0.4 * clip(gradient(w, *c.data[LEAVER]), 0.2) - reference, radius)
    c.ends_with(dict.fromkeys(STAYERS, w))


def test_federaser(case):
    c = case("federaser", interval=1)
    models = dict.fromkeys(STAYERS, c.start)
    for old in c.updates:
        new = {i: -gradient(w, *c.data[i]) for i, w in models.items()}
        models = c.mixed({i: w + np.linalg.norm(old[i]) * new[i] / np.linalg.norm(new[i]) for i, w in models.items()})
    c.ends_with(models)


def test_flipping(case):
    c = case("flipping", rounds=1)
    c.data[LEAVER] = c.data[LEAVER][0], generator(0, LEAVER, "flipping after 2").integers(3, size=10)
    c.ends_with(c.mixed(c.trained(c.before)))


def test_kd(case):
    c = case("kd", reference=6, rounds=1, steps=1, lr=0.3, temperature=2)
    share = c.matrix(range(3))[LEAVER, LEAVER] if c.mixing == "fedavg" else 1 / 3
    models = c.mixed({i: w - share * sum(update[LEAVER] for update in c.updates) for i, w in c.staying.items()})
    x = c.experiment.reference()["x"]
    teachers = {i: softmax(x @ w.T / 2, axis=1) for i, w in c.staying.items()}
    c.ends_with(c.mixed({i: w - 0.3 * gradient(w, x, teachers[i], 2) for i, w in models.items()}))


def test_ewc(case):
    c = case("ewc", steps=3, lr=0.2, strength=8)
    w = anchor = c.before[LEAVER]
    fisher = np.mean([gradient(w, x[None], y[None]) ** 2 for x, y in zip(*c.data[LEAVER], strict=True)], axis=0)
    for _ in range(3):
        w = w - 0.2 * (8 * fisher * (w - anchor) - gradient(w, *c.data[LEAVER]))
    c.ends_with(dict.fromkeys(STAYERS, w))


def turned_away(vector, rows):
    """By least squares, where the method takes a pseudo-inverse."""
    basis = np.array([row.ravel() for row in rows]).T
    rest = vector - (basis @ np.linalg.lstsq(basis, vector.ravel(), rcond=None)[0]).reshape(vector.shape)
    return rest * np.linalg.norm(vector) / np.linalg.norm(rest)


def test_fedosd(case):
    c = case("fedosd", rounds=2, lr=0.4, recovery_rounds=1)
    (x, y), models = c.data[LEAVER], c.before

    def loss(flat):
        return -np.log(1 - softmax(x @ flat.reshape(3, 4).T, axis=1)[np.arange(len(y)), y] / 2).mean()

    for _ in range(2):
        w, neighbours = models[LEAVER], STAYERS if c.mixing == "fedavg" else [1]
        slope = approx_fprime(w.ravel(), loss).reshape(3, 4)
        w = w - 0.4 * turned_away(slope, [gradient(models[i], *c.data[i]) for i in neighbours])
        models = dict.fromkeys(range(3), w)
    recovered = {i: w + turned_away(-LR * gradient(w, *c.data[i]), [w - c.before[i]]) for i in STAYERS}
    c.ends_with(c.mixed(recovered | {LEAVER: w}))


def test_fedquit(case):
    c = case("fedquit", epochs=3, lr=0.05, recovery_rounds=1)
    x, y = c.data[LEAVER]
    logits = x @ c.before[LEAVER].T
    logits[np.arange(len(y)), y] = logits.min(1)
    w = torch.tensor(c.before[LEAVER])
    adam = torch.optim.Adam([w], 0.05)
    for _ in range(3):
        w.grad = torch.tensor(gradient(w.numpy(), x, softmax(logits, axis=1)))
        adam.step()
    c.ends_with(c.mixed(c.trained(dict.fromkeys(STAYERS, w.numpy())) | {LEAVER: w.numpy()}))


@pytest.mark.parametrize("batch_size", [None, 1])
def test_ssd(case, batch_size):
    c = case("ssd", selection=1.1, dampening=0.8, batch_size=batch_size)

    def squares(i):
        x, y = c.data[i]
        batches = zip(x[:, None], y[:, None], strict=True) if batch_size else [(x, y)]
        return sum(len(batch[1]) * gradient(c.before[i], *batch) ** 2 for batch in batches)

    ratio = (squares(LEAVER) / 10) / (sum(map(squares, range(3))) / 45)
    assert 0 < (ratio > 1.1).sum() < 12
    c.ends_with({i: w * np.where(ratio > 1.1, 0.8 / ratio, 1) for i, w in c.staying.items()})


def test_negation(case):
    c = case("negation", rounds=1)
    c.ends_with(c.mixed(c.trained({i: -w for i, w in c.staying.items()})))


def test_rebuild(case):
    c = case("rebuild", steps=2, lr=0.3, smoothing=0.3, weight_decay=0.1, refine_rounds=1, refine_lr=0.05)
    x, y = (np.concatenate(parts) for parts in zip(*(c.trace(i, "sketch") for i in STAYERS), strict=True))
    w, velocity = c.start, 0
    for rate in (0.3 * 0.75 / 0.95, 0.3 * 0.25 / 0.95):
        velocity = 0.9 * velocity + gradient(w, x, 0.7 * np.eye(3)[y] + 0.1) + 0.1 * w
        w = w - rate * velocity
    c.ends_with(c.mixed(c.trained(dict.fromkeys(STAYERS, w), 0.05)))


def test_hdus(case):
    c = case("hdus", reference=6, weight=0.25, seed_width=2)
    alone = c.trained(c.trained(dict.fromkeys(STAYERS, c.start)))
    c.ends_with(alone)
    assert "algorithm/2" in stored(c.run, 1, 2)
    assert {name for name in stored(c.run, 1) if name.startswith("algorithm")} == {"algorithm/own", "algorithm/0"}
    w1, b1, w2, b2, w3, b3 = np.split(stored(c.run, 0)["algorithm/own"], np.cumsum([8, 2, 4, 2, 6]))
    seed = ((X @ w1.reshape(2, 4).T + b1).clip(0) @ w2.reshape(2, 2).T + b2).clip(0) @ w3.reshape(3, 2).T + b3
    folder = RunFolder(c.run.path)
    belief = (
        stored_client(stored_experiment(folder), folder, 3, [1])
        .outputs(Samples(torch.tensor(X), np.zeros(len(X), np.int64)))
        .exp()
    )
    np.testing.assert_allclose(belief, 0.75 * softmax(X @ alone[1].T, axis=1) + 0.25 * softmax(seed, axis=1), atol=1e-5)
