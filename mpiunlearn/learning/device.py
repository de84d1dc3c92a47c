"""Set a process up for computing, and say what its bits depend on."""

import contextlib
import ctypes
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.utils.deterministic

from mpiunlearn.common.errors import InputError, RunError
from mpiunlearn.learning.models.compiler import compiler_target

CPU = torch.device("cpu")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
DEVICES = Path("/dev")
NO_GPUS = ("", "-1", "NoDevFiles")
"""The values with which users and SLURM hide all GPUs."""
WAY_OUT = "To compute on the CPU, say device=cpu, or set CUDA_VISIBLE_DEVICES to nothing"
NOT_DETERMINISTIC = " does not have a deterministic implementation| defaults to a non-deterministic algorithm"
"""What follows an operation's name in PyTorch's warnings."""
NOTES: list[str] = []
"""What this process has had to `note` since it was set up."""


def choose_device(wanted: str, local_rank: int) -> torch.device:
    """GPUs are dealt out by rank within the node, and several ranks may share one.

    `auto` is the CPU only where there is no GPU. One that PyTorch cannot use is an InputError.
    """
    if wanted == "cpu":
        return CPU
    if torch.cuda.is_available():
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    if wanted == "cuda":
        raise InputError(f"device: cuda was asked for, but PyTorch sees no GPU: {_why_no_cuda()}. Or say device=cpu")
    if sign := _sign_of_a_gpu():
        raise InputError(f"device: {sign}, but PyTorch can use no GPU: {_why_no_cuda()}. {WAY_OUT}")
    return CPU


def _sign_of_a_gpu() -> str | None:
    """What shows that this process has a GPU, whatever PyTorch says."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return None if visible in NO_GPUS else f"CUDA_VISIBLE_DEVICES is {visible}"
    # A scheduler bars a job from the GPUs that it was not given.
    gpus = [path for path in sorted(DEVICES.glob("nvidia[0-9]*")) if os.access(path, os.R_OK | os.W_OK)]
    return f"this machine has the GPU {gpus[0]}" if gpus else None


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} was built without CUDA"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return _first_line(error)
    return "CUDA finds no device"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _take_gpu(device: torch.device) -> None:
    """A GPU that PyTorch lists may still be taken, full, or too old or new for this build. One kernel shows that."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise InputError(f"device: PyTorch cannot compute on {device}: {_first_line(error)}. {WAY_OUT}") from error


def note(line: str) -> None:
    """Tell the user, once, of something that makes the run slower or less exact."""
    if line not in NOTES:
        NOTES.append(line)
        print(f"warning: {line}", file=sys.stderr)


def fix_gpu_arithmetic() -> None:
    """Choose kernels whose bits repeat, whatever a plugin or the environment has chosen."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False
    # An operation that has no such kernel then runs, with a warning.
    torch.set_deterministic_debug_mode("warn")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    warnings.filterwarnings("default", f".*({NOT_DETERMINISTIC})")
    warnings.showwarning = partial(_note_or_show, warnings.showwarning)


def _note_or_show(show: Callable[..., None], message: Warning | str, *rest: Any, **named: Any) -> None:
    operation, *others = re.split(NOT_DETERMINISTIC, str(message))
    if others:
        note(
            f"{operation:.80} has no deterministic GPU kernel, so this run's bits may not repeat and `verify` may fail"
        )
    else:
        show(message, *rest, **named)


@contextlib.contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            "the GPU is out of memory. Lower train.batch_size, or set model.chunk to pass a batch in pieces (not with"
            " BatchNorm); if ranks share a GPU, lower `ranks` to the number of GPUs; if the samples themselves do not"
            f" fit, spread the clients over more GPUs. PyTorch says: {_first_line(error):.200}"
        ) from error


def set_up(device: torch.device, threads: int) -> None:
    NOTES.clear()
    torch.set_num_threads(threads)
    if device.type == "cuda":
        _take_gpu(device)
        fix_gpu_arithmetic()
    if sys.platform == "linux":
        # By default glibc hands each large tensor back to the kernel, and pays page faults for the next.
        with contextlib.suppress(AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
            libc.mallopt(M_ARENA_MAX, 2)


def seed_torch(device: torch.device, seed: int) -> None:
    """Layers such as dropout draw from PyTorch's own generator."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)


def describe_processor(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    facts = {"device": device.type, "processor": name, "threads": torch.get_num_threads()}
    facts |= {"torch": str(torch.__version__), "compiler": compiler_target()}
    return facts | describe_gpu_arithmetic() if device.type == "cuda" else facts


def describe_gpu_arithmetic() -> dict[str, Any]:
    allowed = {"convolutions": torch.backends.cudnn.allow_tf32, "products": torch.backends.cuda.matmul.allow_tf32}
    tf32 = [name for name, on in allowed.items() if on and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"]
    return {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(), "tf32": " and ".join(tf32) or "off"}
