"""Many clients on two ranks. MNIST is read from $DATA, or from data/."""

import sys
from pathlib import Path

from commands import MNIST, main, measure, run

import mpiunlearn


def gossip(clients, shard, rounds):
    return {
        "rounds": rounds,
        "ranks": 2,
        "threads": 1,
        "data": MNIST | {"train_size": clients * shard},
        "graph": {"clients": clients, "degree": 3},
        "model": {"name": "mlp", "width": 16},
        "train": {"batch_size": 10, "lr": 0.05},
        "unlearning": {"method": "retrain"},
        "evaluation": {"samples": 100},
    }


def thousands(root):
    """Train, lose a client, retrain and verify. What four clients cost is the fixed part, and is taken off."""
    changes, processor = {"events": [{"round": 5, "client": 3, "action": "leave"}]}, {}
    for clients in (4, 1000, 10_000):
        out = root / f"clients-{clients}"
        spent = run(gossip(clients, 6, 10) | changes, out, memory=True)
        status = mpiunlearn.open_run(out).status
        assert [(request["outcome"], request["exact"]) for request in status["requests"]] == [("served", True)]
        verified = measure(sys.executable, "-m", "mpiunlearn", "verify", out, memory=True)
        assert "verified" in verified.output
        processor[clients] = spent.processor + verified.processor
        for name, each in (("run", spent), ("verify", verified)):
            print(
                f"{clients:,} clients, {name}: {each.seconds:.0f} s, {each.processor:.0f} processor seconds,", end=" "
            )
            print(f"{each.megabytes:.0f} MB", flush=True)
    few, many = (1000 * (processor[clients] - processor[4]) / (clients - 4) for clients in (1000, 10_000))
    print(f"a client costs {few:.1f} ms among 1,000 and {many:.1f} ms among 10,000, which is {many / few:.2f} times")


def busy(root):
    """The share of two cores that goes into learning, when rounds are very short."""
    config = gossip(16, 3750, 500) | {"model": {"name": "textbook:LeNet"}, "evaluation": {"every": 100}}
    config["train"] = {"batch_size": 8, "local_steps": 3, "lr": 0.01}
    if (graph := Path(MNIST["root"], "graphs", "regular_16.txt")).exists():
        config["graph"] = {"path": str(graph)}
    spent = run(config, root / "busy")
    seconds = mpiunlearn.open_run(root / "busy").metrics.groupby("metric").value.sum() / (2 * spent.seconds)
    print(f"16 clients on {graph.name if graph.exists() else 'a random 3-regular graph'}: {spent.seconds:.1f} s")
    print(", ".join(f"{name} {seconds[f'seconds_{name}']:.1%}" for name in ("train", "evaluate", "exchange", "store")))
    print(f"local steps and evaluation: {seconds.seconds_train + seconds.seconds_evaluate:.1%} of two cores")


if __name__ == "__main__":
    main(thousands, busy)
