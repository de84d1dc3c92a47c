"""Capture a function's work on the GPU once, as a CUDA graph, and replay it without Python."""

import gc
import random
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class CannotCapture(Exception):
    """Its message completes "since ..."."""


class Lane:
    """A queue of work, and the functions that have been captured for it. On a CPU, a replay is just a call."""

    def __init__(self) -> None:
        self.captured: dict[Hashable, Callable[[], None]] = {}

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """What replays it. The function must have run in this lane before, and is not run now."""
        return function

    def clear(self) -> None:
        self.captured.clear()

    def fork(self) -> AbstractContextManager[Any]:
        """Work in this block follows what the caller has queued so far, and may overlap with other lanes'."""
        return nullcontext()

    def join(self) -> None:
        """What the caller queues from now on follows this lane's work. The host does not wait."""


class CudaLane(Lane):
    """A stream. Its graphs share their memory, as they run one at a time and leave nothing in it for each other."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = torch.cuda.Stream()
        self._graphs: list[tuple[torch.cuda.CUDAGraph, Callable[[], None]]] = []
        self.clear()

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        self._graphs.append((graph, function))  # which keeps alive the tensors that the graph reads
        # A capture that fails does not restore the stream, hence the outer block. The thread that carries messages
        # may free pinned memory meanwhile, which the default error mode would take for a fault.
        with torch.cuda.stream(self._stream), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            function()
        return graph.replay

    def clear(self) -> None:
        # A graph that goes may take its stream's cuBLAS workspace with it. So all of a lane's go together, and those
        # of an earlier run in this process go now.
        self._stream.synchronize()
        super().clear()
        self._graphs.clear()
        gc.collect()
        self._pool = torch.cuda.graph_pool_handle()

    def fork(self) -> AbstractContextManager[Any]:
        self._stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self._stream)

    def join(self) -> None:
        torch.cuda.current_stream().wait_stream(self._stream)


def new_lane(device: torch.device) -> Lane:
    return CudaLane() if device.type == "cuda" else Lane()


def rehearse(function: Callable[[], None], module: nn.Module, device: torch.device) -> None:
    """Run the function, and raise CannotCapture if it does anything that a replay would leave out.

    A capture that CUDA itself refuses can leave PyTorch in a bad state, so this finds the usual causes first.
    """
    before = _host_state(module)
    with _HostWatch(device) as watch:
        function()
    if watch.found:
        raise CannotCapture(f"a step needs the host, for {watch.found}")
    if changed := [name for name, value in _host_state(module).items() if before.get(name) != value]:
        raise CannotCapture(f"a step changes {changed[0]}")


def _host_state(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {
        "the state of Python's generator": random.getstate(),
        "the state of NumPy's generator": repr(np.random.get_state()),
    }
    for path, layer in module.named_modules(prefix="model"):
        for name, value in (vars(layer) | layer._buffers | layer._parameters).items():
            if name != "training":
                state[f"{path}.{name}"] = _mark_of(value)
    return state


def _mark_of(value: object) -> object:
    """It changes if the value is replaced, or grows."""
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Tensor) and not value.is_sparse:
        return value.data_ptr()
    return id(value), len(value) if isinstance(value, list | dict | set) else None


class _HostWatch(TorchDispatchMode):
    """Finds the first operation that reads values back, uploads some, or has a shape that depends on them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if not self.found and (_depends_on_values(func, tensors) or self._leaves_the_device(func, tensors)):
            self.found = str(func.overloadpacket)
        return result

    def _leaves_the_device(self, func: Any, tensors: list[Tensor]) -> bool:
        if func is aten.lift_fresh.default:  # `torch.tensor` and `torch.from_numpy`
            return tensors[0].dim() > 0 or not tensors[0].is_cpu
        # A single number on the host is passed to a kernel by value.
        elsewhere = [tensor for tensor in tensors if tensor.device.type != self._device.type]
        copies = func.overloadpacket in (aten._to_copy, aten.copy_)
        draws = torch.Tag.nondeterministic_seeded in func.tags and len(elsewhere) == len(tensors)
        return any(copies or draws or tensor.numel() > 1 for tensor in elsewhere)


def _depends_on_values(func: Any, tensors: list[Tensor]) -> bool:
    if func is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors[1:-1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
