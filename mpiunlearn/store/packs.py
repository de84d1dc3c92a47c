"""The checkpoints of a rank's clients in one file, so that the number of files does not grow with theirs."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mpiunlearn.store import hdf5
from mpiunlearn.store.folder import identity

Entry = tuple[hdf5.Arrays, dict[str, Any]]
"""What would be the arrays and attributes of a client's own file."""


def write(path: Path, entries: Mapping[int, Entry], stamp: Mapping[str, Any]) -> None:
    """`rows` says where each of `clients` is in `weights`. Other arrays lie end to end by type, where `facts` says."""
    pieces, ends = defaultdict[str, list[np.ndarray]](list), defaultdict[str, int](int)
    holders: dict[int, tuple[int, ...]] = {}
    # Under FedAvg all hold the very same weights.
    rows: dict[int, tuple[int, np.ndarray]] = {}
    clients, facts = sorted(entries), []
    for arrays, attributes in map(entries.__getitem__, clients):
        places = {}
        for name, array in arrays.items():
            if name != "weights":
                kind = array.dtype.name
                places[name] = kind, ends[kind], array.shape
                pieces[kind].append(array.ravel())
                ends[kind] += array.size
        # Most clients name the same holders, who may be thousands.
        holders[id(attributes["holders"])] = attributes["holders"]
        row = rows.setdefault(id(arrays["weights"]), (len(rows), arrays["weights"]))[0]
        facts.append(
            attributes | {"row": row, "places": places, "holders": list(holders).index(id(attributes["holders"]))}
        )
    stored = {f"arrays/{kind}": np.concatenate(parts) for kind, parts in pieces.items()}
    stored["clients"], stored["rows"] = np.array(clients), np.array([each["row"] for each in facts])
    stored["weights"] = np.stack([weights for _, weights in rows.values()])
    document = {"holders": list(holders.values()), "clients": dict(zip(clients, facts, strict=True))}
    stored["facts"] = np.frombuffer(msgspec.json.encode(document), np.uint8)
    hdf5.write(path, stored, stamp)


def contents(path: Path) -> dict[int, dict[str, Any]]:
    """Each client's attributes. They are shared between callers."""
    return _contents(path, identity(path))


@lru_cache(maxsize=64)
def _contents(path: Path, _: object) -> dict[int, dict[str, Any]]:
    document = msgspec.json.decode(hdf5.read_parts(path, {"facts": ("facts", slice(None))})["facts"].tobytes())
    holders = [tuple(each) for each in document["holders"]]
    return {
        int(client): facts | {"holders": holders[facts["holders"]]} for client, facts in document["clients"].items()
    }


def read(path: Path, client: int, with_arrays: bool) -> Entry:
    attributes = dict(contents(path)[client])
    places = attributes.pop("places")
    if not with_arrays:
        return {}, attributes
    parts = {name: (f"arrays/{kind}", slice(at, at + math.prod(shape))) for name, (kind, at, shape) in places.items()}
    arrays = hdf5.read_parts(path, {"weights": ("weights", attributes["row"]), **parts})
    return arrays | {name: arrays[name].reshape(shape) for name, (_, _, shape) in places.items()}, attributes
