"""The training loss of each round, against stored numbers. A change to the engine must leave them as they are.

Only a change to what is computed, such as another order of batches, is a reason to store new ones.
"""

import pytest

# Other processors and kernels round otherwise, which moves a loss by far less than this.
TOLERANCE = 5e-4
COMMON = {"seed": 0, "rounds": 4, "unlearning": "continue", "train.local_steps": 4, "train.lr": 0.3}
COMMON |= {"data.normalise": {"mean": [0.15], "std": [0.25]}, "evaluation.samples": 10}
ADAMW = {"train.optimizer": "adamw", "train.lr": 0.02, "train.schedule": "cosine", "train.warmup": 1}
CONVNET = {"model": {"name": "convnet", "width": 4}}
CNN = {"model": {"name": "cnn", "width": 4}}
# It is large and magnifies rounding errors, so two clients take two small steps.
RESNET = {"model": {"name": "resnet18"}, "train.lr": 1e-3, "train.local_steps": 1, "rounds": 2}
RESNET |= {"graph": {"kind": "line", "clients": 2}, "data.partition": {"kind": "iid"}}
RECIPES = {
    "convnet": CONVNET,
    "cnn": CNN,
    "resnet18": RESNET,
    "mlp": {},
    "linear": {"model": {"name": "linear"}},
    "patches": {"model": {"name": "patches", "width": 8}},
    "gossip on a line": {"graph.kind": "line"},
    "fedavg": {"mixing": "fedavg"},
    "adamw with a schedule": ADAMW,
    "momentum with augmentation": CONVNET | {"train.momentum": 0.9, "train.augment": True, "train.weight_decay": 0.01},
    "together": CNN | {"train.together": 4},
    "by class": CONVNET | {"train.by_class": True},
    "batch norm and dropout": {"model": {"name": "support:normed"}},
    "frozen body": {"model.trainable": "head", "train.lr": 1.0},
}
LOSSES = {
    "convnet": [2.35634, 2.33108, 2.31333, 2.30806],
    "cnn": [2.30985, 2.27658, 2.23426, 2.17442],
    "resnet18": [2.56287, 2.51166],
    "mlp": [2.29752, 2.21516, 2.0933, 1.92527],
    "linear": [1.9977, 1.23809, 0.92969, 0.80024],
    "patches": [2.2888, 2.11, 1.9121, 1.77753],
    "gossip on a line": [2.29752, 2.20869, 2.08278, 1.90851],
    "fedavg": [2.29752, 2.21769, 2.10061, 1.9369],
    "adamw with a schedule": [2.28415, 2.09867, 1.78792, 1.56667],
    "momentum with augmentation": [2.35241, 2.30948, 2.29993, 2.3003],
    "together": [2.30985, 2.27658, 2.23426, 2.17442],
    "by class": [2.35634, 2.33108, 2.31333, 2.30806],
    "batch norm and dropout": [2.01371, 1.32265, 1.04245, 0.89643],
    "frozen body": [2.31268, 2.28214, 2.25036, 2.22933],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_mean_loss_of_each_round(run, recipe):
    losses = run(COMMON | RECIPES[recipe]).metrics.query("metric == 'loss'").groupby("tick").value.mean()
    assert losses.tolist() == pytest.approx(LOSSES[recipe], abs=TOLERANCE)
