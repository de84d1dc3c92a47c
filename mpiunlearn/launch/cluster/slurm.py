"""Put the SLURM job in which this process runs back into the queue, where the same command resumes the run."""

import os
import subprocess

from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.status import read_status

PATIENCE = 300


def _own_job() -> str:
    # One task of an array has the array's own id, which would stand for them all.
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _scontrol(*words: str) -> str:
    """Returns what it printed. Inside a container there may be no scontrol."""
    try:
        done = subprocess.run(["scontrol", *words], stdout=subprocess.PIPE, text=True, check=False, timeout=PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout


def requeue() -> None:
    _scontrol("requeue", _own_job())


def requeue_if_preempted(folder: RunFolder) -> None:
    """A preempted job gets SIGTERM when its GraceTime begins, so the run stops before that time is over.

    Before 24.05, SLURM takes such a job to have ended by itself, and does not requeue it.
    """
    if "SLURM_JOB_ID" not in os.environ or read_status(folder).state == "finished":
        return
    facts = _scontrol("show", "job", _own_job()).split()
    preempted = any(fact.startswith("PreemptTime=") and fact != "PreemptTime=None" for fact in facts)
    # A job that has been cancelled or requeued meanwhile is no longer RUNNING.
    if preempted and "JobState=RUNNING" in facts:
        requeue()
