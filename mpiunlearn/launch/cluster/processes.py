"""Start a launcher, and end it with all that it has started."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import psutil

# What differs from host to host. Hydra would copy the first host's values to all.
NODE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# Under SLURM a launcher starts one helper per node through srun, whose ranks need all of the node's share.
SRUN = {"SLURM_OVERLAP": "1", "SLURM_WHOLE": "1", "SLURM_CPU_BIND": "none", "SLURM_KILL_BAD_EXIT": "0"}
TASK_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_NODE", "SLURM_PTY_PORT")
SEGMENTS = tuple(f"/dev/shm/{name}" for name in ("mpich_", "sm_segment.", "vader_segment."))


def environment(remote: bool) -> dict[str, str]:
    # Ranks import what this process can: a notebook's or a script's own modules too.
    found = {"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # The shell in which this runs may itself be a task of srun.
    unwanted = ("PMI_FD", "PMI_RANK", "PMI_SIZE", "PMIX_RANK", *(NODE_VARIABLES + TASK_VARIABLES if remote else ()))
    srun = SRUN if remote and "SLURM_JOB_ID" in found else {}
    return {name: value for name, value in found.items() if name not in unwanted} | srun


class Launched:
    def __init__(self, command: list[str], variables: dict[str, str], output: IO[bytes], scratch: Path) -> None:
        self._scratch = scratch
        # In a session of its own, so that Ctrl-C reaches only this process, which makes it an orderly stop.
        self._child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables, start_new_session=True
        )
        self._descendants: set[psutil.Process] = set()

    def has_exited(self, seconds: float = 0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)
        return self._child.returncode is not None

    def track(self) -> None:
        """Note the descendants, which cannot be found once the launcher has gone."""
        with contextlib.suppress(psutil.Error):
            if not self.has_exited():
                self._descendants.update(psutil.Process(self._child.pid).children(recursive=True))

    def end(self) -> None:
        self.track()
        # Asked politely, a launcher also clears its helpers on other hosts.
        self._child.terminate()
        if not self.has_exited(2):
            self._child.kill()
            self._child.wait()
        kill(self._descendants)
        shutil.rmtree(self._scratch, ignore_errors=True)


def kill(processes: Iterable[psutil.Process]) -> None:
    """Kill the processes, and remove MPI's shared memory, since a file left behind can break a later start."""
    segments = set[str]()
    for process in (processes := list(processes)):
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines() if process.is_running() else []
            segments.update(path for line in lines if (path := line.split()[-1]).startswith(SEGMENTS))
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for path in segments:
        Path(path).unlink(missing_ok=True)
