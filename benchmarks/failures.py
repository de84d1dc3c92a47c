"""Kill real ranks from outside, and count the runs that end as they should.

python benchmarks/failures.py kill|freeze|thaw|resume [TRIALS]
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.status import read_status

LEAVER, TIMEOUT = 7, 3
# One step a round on a 1 MB model keeps the ranks in an exchange for much of the time.
CONFIG = {
    "rounds": 150,
    "data": {"train_size": 800, "partition": {"kind": "iid"}},
    "graph": {"clients": 8, "degree": 3},
    "model": {"name": "mlp", "width": 256},
    "train": {"batch_size": 16, "local_steps": 1},
    "traces": {"sketch": {"steps": 2}},
    "evaluation": {"every": 100, "samples": 100},
    "checkpoints": {"every": 5},
    "failures": {"timeout": TIMEOUT, "on_crash": "unlearn"},
    "events": [{"round": 20, "client": LEAVER}],
}
METHODS = [["unlearning.method=quickdrop", "unlearning.recovery_rounds=20"], ["unlearning.steps=200"]]


def start(out, overrides):
    config = out.with_suffix(".yaml")
    config.write_text(json.dumps(CONFIG))
    command = [sys.executable, "-m", "mpiunlearn", "run", config, *overrides, "--out", out]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def wait_for(job, out, reached):
    """The status once all ranks run and `reached` holds."""
    while job.poll() is None:
        if (out / "run.json").exists():
            status = read_status(RunFolder(out)).plain()
            if all(client["pid"] for client in status["clients"]) and reached(status):
                return status
        time.sleep(0.02)
    raise RuntimeError(f"the run ended early; see {out}")


def wait_for_random_moment(job, out, rng, unlearning):
    status = wait_for(job, out, lambda status: status["phase"] != "train" or not unlearning)
    time.sleep(rng.uniform(0, 0.6 if unlearning else 3))
    return status


def finish(job, out):
    try:
        code = job.wait(180)
    except subprocess.TimeoutExpired:
        job.kill()
        code = None
    return code, read_status(RunFolder(out)).plain()


def lose_one_rank(out, trial, how):
    rng = random.Random(trial)
    victim = 0 if trial % 5 == 0 else rng.randrange(LEAVER)
    job = start(out, METHODS[trial % 2])
    status = wait_for_random_moment(job, out, rng, unlearning=trial % 3 == 0)
    pids = [client["pid"] for client in status["clients"]]
    os.kill(pids[victim], signal.SIGKILL if how == "kill" else signal.SIGSTOP)
    if how == "thaw":
        wait_for(job, out, lambda status: status["clients"][victim]["state"] == "crashed")
        os.kill(pids[victim], signal.SIGCONT)
    code, status = finish(job, out)
    crashes = [request for request in status["requests"] if request["cause"] == "crash"]
    leave = next(request for request in status["requests"] if request["cause"] == "leave")
    survivors = sorted(set(range(LEAVER)) - {victim})
    served = [(r["client"], r["outcome"], sorted({*r["served_by"]} - {LEAVER})) for r in crashes]
    served = served == [(victim, "served", survivors)]
    left_behind = [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]
    during = "an unlearning" if leave.get("start_tick") != leave.get("first_tick") else "training"
    return code == 3 and served and not left_behind, f"rank {victim} during {during}: exit {code}, {len(crashes)} lost"


def lose_whole_job(out, trial, references={}):  # noqa: B006 (one reference run per method)
    overrides = METHODS[trial % 2]
    if trial % 2 not in references:
        whole = out.with_name(f"whole-{trial}")
        references[trial % 2] = finish(start(whole, overrides), whole)[1]
    job = start(out, overrides)
    # Before the first checkpoint, a resume is only a fresh start.
    wait_for(job, out, lambda status: status["round"] > CONFIG["checkpoints"]["every"])
    wait_for_random_moment(job, out, random.Random(trial), unlearning=trial % 3 == 0)
    processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()
    time.sleep(0.5)
    code, status = finish(start(out, overrides), out)
    ours, theirs = ([c["weights_sha256"] for c in s["clients"][:LEAVER]] for s in (status, references[trial % 2]))
    tick = RunFolder(out).manifest.resume_tick
    return code == 0 and ours == theirs and tick is not None, f"resumed at tick {tick}: exit {code}"


def main(how, trials="20"):
    root, good = Path(tempfile.mkdtemp(prefix="failures-")), 0
    for trial in range(int(trials)):
        out = root / f"trial-{trial}"
        ok, story = lose_whole_job(out, trial) if how == "resume" else lose_one_rank(out, trial, how)
        good += ok
        print(f"{'ok  ' if ok else 'FAIL'} {story}" + ("" if ok else f"; see {out}"), flush=True)
    print(f"{how}: {good} of {trials}")


if __name__ == "__main__":
    main(*sys.argv[1:])
