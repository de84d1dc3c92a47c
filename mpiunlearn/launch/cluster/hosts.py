"""Which hosts a run may use: those of `--hosts`, of the launcher's own flags, or of the scheduler's allocation."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from mpiunlearn.common.errors import InputError

Slots = dict[str, int]
"""Each host's share of the ranks, by the name under which the launcher reaches it."""

ANYWHERE = ""
"""In place of a name: wherever the launcher puts ranks by itself, which is normally this machine."""

LIST_FLAGS = ("-hosts", "--hosts", "-host", "--host", "-H")
FILE_FLAGS = ("-f", "-hostfile", "--hostfile", "-machinefile", "--machinefile")
FILE_VARIABLES = ("HYDRA_HOST_FILE", "PBS_NODEFILE", "LSB_DJOB_HOSTFILE", "PE_HOSTFILE")
JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE")
NAME = r"(\w[\w.@-]*)"


def parse_hosts(text: str, source: str = "--hosts") -> Slots:
    entries = [entry.strip() for entry in text.split(",")]
    return _counted(entries, NAME + r"(?::0*([1-9]\d*))?", source)


def read_host_file(path: str) -> Slots:
    """Lines such as `a`, `a:4`, `a slots=4` or `a 4`, as the launchers and schedulers write them."""
    try:
        lines = [line.partition("#")[0].strip() for line in Path(path).read_text().splitlines()]
    except OSError as error:
        raise InputError(f"cannot read the host file {path}: {error.strerror}") from error
    return _counted(filter(None, lines), NAME + r"(?:(?::|\s+slots\s*=\s*|\s+)([1-9]\d*))?(?:[\s:].*)?", path)


def _counted(entries: Iterable[str], pattern: str, source: str) -> Slots:
    slots = Counter[str]()
    for entry in entries:
        if not (match := re.fullmatch(pattern, entry)):
            raise InputError(f"{source}: {entry!r} is no host; write NAME or NAME:RANKS, as in a:4,b:4")
        slots[match[1]] += int(match[2] or 1)
    return dict(slots)


def take_hosts(flags: list[str]) -> tuple[Slots, list[str]]:
    """The hosts that a launcher's flags name, and its other flags."""
    for index, (flag, value) in enumerate(pairwise(flags)):
        if flag in LIST_FLAGS + FILE_FLAGS:
            slots = parse_hosts(value, "MPIUNLEARN_MPIEXEC") if flag in LIST_FLAGS else read_host_file(value)
            others = flags[:index] + flags[index + 2 :]
            if "-ppn" in others:  # it would overrule the number of ranks that each host is given
                del others[others.index("-ppn") : others.index("-ppn") + 2]
            return slots, others
    return {}, flags


def allocation() -> Slots:
    """Empty outside a job, and in a SLURM job that has only the node on which this runs."""
    if nodes := os.environ.get("SLURM_JOB_NODELIST"):
        if nodes == os.environ.get("SLURMD_NODENAME"):
            return {}
        names = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True, timeout=60).split()
        # As in `2(x3),1`.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_TASKS_PER_NODE", ""))
        tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
        return dict(zip(names, tasks, strict=True)) if len(tasks) == len(names) else dict.fromkeys(names, 1)
    return next((read_host_file(os.environ[name]) for name in FILE_VARIABLES if os.environ.get(name)), {})


def under_scheduler() -> bool:
    return any(name in os.environ for name in JOB_VARIABLES)
