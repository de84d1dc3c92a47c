"""Lose a rank, a host or the link between two hosts, and count the runs that end as they should. Needs root.

python benchmarks/relaunches.py rank|host|link [TRIALS [FIRST]]

The launcher and the library are the default ones, or those of MPIUNLEARN_MPIEXEC and MPI4PY_LIBMPI.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from mpiunlearn.store import checkpoints, launches
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.status import read_status

TESTS = Path(__file__).absolute().parent.parent / "tests"
sys.path.append(str(TESTS))
import mishaps  # noqa: E402

MOMENTS = ("start-up", "training", "unlearning", "checkpoint", "relaunch")
CONFIG = {
    "rounds": 40,
    "device": "cpu",
    "data": {"path": "samples.npz", "partition": {"kind": "iid"}},
    "graph": {"kind": "ring", "clients": 4},
    "model": {"name": "support:Slow", "options": {"seconds": 0.1}},
    "train": {"batch_size": 16, "local_steps": 1},
    "unlearning": {"method": "retrain"},
    "evaluation": {"every": 100},
    "checkpoints": {"every": 5},
    "failures": {"timeout": 3, "on_crash": "unlearn"},
    "events": [{"round": 12, "action": "forget", "classes": [0]}],
}


def wait_until(job, reached):
    while not (found := reached()):
        if job.poll() is not None:
            raise RuntimeError("the run ended early")
        time.sleep(0.002)
    return found


def reports(folder):
    return [t for path in folder.control.glob("launch-*") for t in launches.host_reports(folder, path.name[7:])]


def pids(folder):
    """By client, from the moment that the ranks of the present launch exist."""
    for path in folder.control.glob("launch-*/plan"):
        placements = launches.read_launch(folder, path.parent.name[7:]).placements
        found = {placements[rank].clients[0]: seen.pid for t in reports(folder) for rank, seen in t.ranks.items()}
        return found if len(found) == len(placements) else {}
    return {}


def slowly(folder, reached):
    def look():
        time.sleep(0.05)
        return folder.manifest_file.exists() and reached(read_status(RunFolder(folder.path)))

    return look


def await_moment(job, folder, moment, how, rng):
    """Returns the clients that were killed on the way there."""
    if moment != "start-up":
        wait_until(job, slowly(folder, lambda s: s.phase == "retrain" if moment == "unlearning" else s.round > 0))
        time.sleep(rng.uniform(0, 0.8 if moment == "unlearning" else 2))
    if moment == "checkpoint":
        last = max(checkpoints.ticks(folder), default=-1)
        wait_until(job, lambda: max(checkpoints.ticks(folder), default=-1) > last)
    earlier = {rng.randrange(2)} if moment == "relaunch" else set()
    for client in earlier:
        os.kill(pids(folder)[client], signal.SIGKILL)
        [first] = folder.control.glob("launch-*")
        wait_until(job, lambda first=first: not first.exists())
    if moment in ("start-up", "relaunch"):
        # A host can be lost as soon as the run has begun, and a rank only once it exists.
        wait_until(job, lambda: pids(folder) if how == "rank" else len(reports(folder)) == 2)
        time.sleep(rng.uniform(0, 0.2 if how == "rank" else 3))
    return earlier


def one_trial(how, number, root):
    rng, moment, folder = random.Random(f"{how} {number}"), MOMENTS[number % 5], RunFolder(root / "out")
    data = np.random.default_rng(0)
    np.savez(root / "samples.npz", x_train=data.random((200, 2000), np.float32), y_train=np.arange(200) % 10)
    (root / "config.yaml").write_text(json.dumps(CONFIG))
    before = mishaps.processes()
    command = [sys.executable, "-m", "mpiunlearn", "run", root / "config.yaml", *mishaps.HOSTS, "--out", folder.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS.parent), str(TESTS)])}
    with (root / "output").open("w") as output:
        job = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    victims = await_moment(job, folder, moment, how, rng)
    if how == "rank":
        client, pid = rng.choice(sorted(wait_until(job, lambda: pids(folder)).items()))
        os.kill(pid, signal.SIGKILL)
    elif how == "host":
        mishaps.kill_second(stays_off=number % 2 == 0)
    else:
        mishaps.cut_the_wire()
    victims |= {client} if how == "rank" else {2, 3}
    code, status = job.wait(600), read_status(folder)
    crashes = {r.client: r for r in status.requests if r.cause == "crash"}
    stayers = sorted({0, 1, 2, 3} - victims)
    served = crashes.keys() == victims and all(r.served_by == stayers for r in crashes.values())
    left = mishaps.left_since(before)
    left += [str(path) for path in Path("/dev/shm").iterdir()]
    good = code == 3 and served and [client.id for client in status.active] == stayers and not left
    story = f"{how} {number}, {moment}: exit {code}, lost {sorted(victims)}, unlearned {sorted(crashes)}"
    print("ok  " if good else "FAIL", story, *status.relaunch_reasons, *left, sep=" | ", flush=True)
    return good


def main(how, trials="5", first="0"):
    good = 0
    for number in range(int(first), int(first) + int(trials)):
        root = tempfile.mkdtemp(prefix=f"relaunches-{how}-{number}-")
        line = [TESTS / "two_hosts.sh", sys.executable, __file__, "--inside", how, str(number), root]
        if subprocess.run(line, check=False).returncode:
            print(f"     see {root}", flush=True)
        else:
            good += 1
            shutil.rmtree(root)
    print(f"{how}: {good} of {trials}")


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        sys.exit(not one_trial(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4])))
    main(*sys.argv[1:])
