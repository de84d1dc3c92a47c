"""What the launcher starts in place of a rank: it hands its place in the job to a fork of the host's monitor.

A launcher that ends a job kills only stubs, so a rank that is killed was killed from outside.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "SLURM_PROCID")
FINISHED, DIED = b".", b"x"
# A job's processes are killed one by one. Deaths within this many seconds count as one event.
AT_ONCE = 0.5


def own_rank(environment: Mapping[str, str]) -> int:
    return next(int(environment[name]) for name in RANK_VARIABLES if name in environment)


def scratch_of(job: str) -> Path:
    """A path on this host that no other job uses."""
    return Path("/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir(), f"mpiunlearn-{job}")


def address_of(launch: str, place: str) -> Path:
    """The path of the monitor's socket. It is hashed, since such a path must be short."""
    return scratch_of(f"{launch}-{zlib.crc32(f'{place} {socket.gethostname()}'.encode()):x}")


def sign_of_life(folder: Path, launch: str, place: str) -> Path:
    """The file with which a stub shows that its host has outlived the monitor."""
    return folder / "control" / f"launch-{launch}" / f"alive-{place}"


def _start_monitor(folder: Path, launch: str, place: str) -> None:
    """Start the host's monitor, unless another stub has bound its socket first."""
    with socket.socket(socket.AF_UNIX) as listener, (folder / "ranks.log").open("ab") as log:
        mask = os.umask(0o077)
        try:
            listener.bind(str(address_of(launch, place)))
        except OSError:
            return
        finally:
            os.umask(mask)
        listener.listen(socket.SOMAXCONN)
        subprocess.Popen(
            [sys.executable, "-m", "mpiunlearn.launch.ranks.monitor", folder, launch, place, str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )


def _connect(monitor: socket.socket, address: Path) -> None:
    if address.stat().st_uid != os.getuid():
        raise PermissionError(f"{address} belongs to another user")
    # The first stub may not be listening yet.
    for _ in range(100):
        with contextlib.suppress(ConnectionRefusedError):
            return monitor.connect(str(address))
        time.sleep(0.1)


def main(folder: Path, launch: str, place: str) -> None:
    _start_monitor(folder, launch, place)
    word = b""
    with socket.socket(socket.AF_UNIX) as monitor, contextlib.suppress(ConnectionError):
        _connect(monitor, address_of(launch, place))
        # Hydra's link to a rank is an inherited descriptor; Open MPI's is named in the environment.
        socket.send_fds(monitor, [b"."], [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else [])
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        monitor.sendall(json.dumps([dict(os.environ), cores]).encode() + b"\n")
        word = monitor.recv(1)
    if not word:
        time.sleep(AT_ONCE)
        sign_of_life(folder, launch, place).touch()
    if word != FINISHED:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3].removeprefix("@"))
