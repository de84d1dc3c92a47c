"""Named arrays as bytes, with no pickle."""

import hashlib
from collections.abc import Mapping

import numpy as np
from safetensors import numpy as safetensors

from mpiunlearn.common.errors import RunError

Arrays = dict[str, np.ndarray]


def nest(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(prefix + "/")}


def add_into(total: Arrays, part: Mapping[str, np.ndarray]) -> None:
    for name, array in part.items():
        if name in total and total[name].shape != array.shape:
            raise RunError(
                f"cannot sum {name!r}: its shape is {total[name].shape} at one client and {array.shape} at another"
            )
        total[name] = total[name] + array if name in total else array


def pack(arrays: Mapping[str, np.ndarray]) -> bytes:
    return safetensors.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def unpack(payload: bytes | memoryview) -> Arrays:
    return safetensors.load(bytes(payload)) if payload else {}


def digest(*arrays: np.ndarray) -> str:
    """The SHA-256 of the arrays' bytes, one after another."""
    total = hashlib.sha256()
    for array in arrays:
        total.update(array.ravel().data)
    return total.hexdigest()


def digest_of(arrays: Mapping[str, np.ndarray]) -> str:
    """The SHA-256 of named arrays: their names, types and shapes as well as their bytes."""
    names = sorted(arrays)
    layout = repr([(name, arrays[name].dtype.name, arrays[name].shape) for name in names])
    return digest(np.frombuffer(layout.encode(), np.uint8), *(arrays[name] for name in names))


class Snapshots:
    """Clients of a host often hold equal weights. While they do, one copy and one digest serve them all."""

    def __init__(self) -> None:
        self._bytes, self._array, self._digest = b"", np.zeros(0), ""

    def copy_of(self, vector: np.ndarray) -> np.ndarray:
        """A read-only copy, which is the last one again if the vector has not changed."""
        # Unlike numpy's comparison, this one stops at the first difference, and tells -0 from 0.
        if vector.nbytes != len(self._bytes) or not self._bytes.startswith(vector.data):
            self._bytes, self._digest = vector.tobytes(), ""
            self._array = np.frombuffer(self._bytes, vector.dtype)
        return self._array

    def digest_of(self, vector: np.ndarray) -> str:
        copy = self.copy_of(vector)
        self._digest = self._digest or digest(copy)
        return self._digest
