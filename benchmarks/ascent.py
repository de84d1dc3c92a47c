"""Why gradient ascent without a loss ceiling ends near chance at our scale, and not in Dinu's paper.

DATA=folder python benchmarks/ascent.py OUT

Each row changes some of the differences to the paper. To make width 128 affordable, one model that is trained on the
pooled data stands for the clients' consensus, and it alone ascends, since all clients take the same ascent. For
quickdrop it ascends on the 2% of real samples from which a synthetic set starts. The recovery is a real run.
"""

import json
import sys
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import mpiunlearn
from mpiunlearn.experiment.config import load_config
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.steps import descend

LEAVER, CPU = 8, torch.device("cpu")
OURS = {"width": 16, "samples": 8000, "batch": 32, "ascent": 32, "steps": 16, "rate": 0.02}
PAPERS_STEPS = {"samples": 60000, "batch": 128, "ascent": 60, "steps": 30}
ROWS = [
    ("sga", {}),
    ("quickdrop", {}),
    ("sga", {"rate": 0.1}),
    ("sga", PAPERS_STEPS),
    ("sga", PAPERS_STEPS | {"width": 128, "recovery_batch": 8}),
    ("sga", {"ascent": 2}),
    ("quickdrop", {"ascent": 2}),
    ("sga", {"ascent": 10}),
    ("quickdrop", {"ascent": 10}),
    ("sga", {"ascent": 16}),
]


def config(width, samples):
    changes = {"transport": "memory", "threads": 1, "rounds": 0, "data.root": "$DATA", "data.train_size": samples}
    changes |= {"model.width": width, "train": {"augment": False, "by_class": False}, "evaluation.samples": 200}
    return changes | {"events": [{"round": 0, "client": LEAVER}]}


@cache
def consensus(width):
    experiment = Experiment(load_config("dinu", config(width, OURS["samples"])))
    state = experiment.client(0)
    pool = Samples.join([state.samples(experiment.shard(client)) for client in range(experiment.clients)])
    for rate, steps in ((0.1 * (16 / width) ** 0.5, 200), (0.02, 50)):
        descend(state.network, islice(pool.forever(32, np.random.default_rng(steps)), steps), rate)
    return state.network.array()


def measure(out, method, width, samples, batch, ascent, steps, rate, recovery_batch=None):
    changes, rng = config(width, samples), np.random.default_rng(0)
    experiment = Experiment(load_config("dinu", changes))
    state = experiment.client(LEAVER)
    network, forget, test = state.network, state.data, state.samples(experiment.federation.test(500))
    if method == "quickdrop":
        forget = Samples.join([part.draw(-(-len(part) // 50), rng) for _, part in forget.by_class()])

    def accuracy():
        return 100 * float((network.logits(test.x).argmax(1) == test.y).float().mean())

    network.load(consensus(width))
    figures, size, took_off = {"before": accuracy()}, network.parameters.norm(), None
    for step, part in enumerate(islice(forget.forever(batch, rng), ascent), 1):
        loss, gradient = network.gradient(part.x, part.y)
        network.parameters.add_(gradient, alpha=0.02)
        took_off = took_off or (step if loss > 5 else None)
    figures |= {"loss passes 5 at step": took_off, "last loss": float(loss), "after ascent": accuracy()}
    figures["weights grew by"] = float(network.parameters.norm() / size)
    out.mkdir(parents=True, exist_ok=True)
    save_file({name: t.contiguous().clone() for name, t in network.module.state_dict().items()}, out / "w.safetensors")
    changes |= {"model.weights": out / "w.safetensors", "train.batch_size": recovery_batch or batch}
    changes["unlearning"] = {"method": method, "ascent_rounds": 0, "recovery_lr": rate}
    changes["train.local_steps"] = steps
    run = mpiunlearn.run("dinu", out / "run", changes, quiet=True)
    last = run.metrics.query("metric == 'test_accuracy'").query("tick == tick.max()")
    return figures | {"after recovery": 100 * last.value.mean()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for number, (method, changed) in enumerate(ROWS):
        folder = Path(sys.argv[1]).absolute() / str(number)
        if not (done := folder / "figures.json").exists():
            done.write_text(json.dumps(measure(folder, method, **OURS | changed)))
        print(method, changed, done.read_text(), flush=True)
