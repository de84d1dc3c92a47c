"""Checkpoints of formats 1 and 2."""

import re
from typing import Any

from mpiunlearn.common.arrays import Arrays, digest, digest_of


def migrated_entry(arrays: Arrays, attributes: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """One client's arrays and attributes, under today's names and with today's digest if they are undamaged."""
    if "digest" in attributes:
        return arrays, attributes
    # The first release stored no digest.
    intact = attributes.get("sha256") in (None, digest_of_bytes(arrays))
    arrays = {re.sub("^learner/", "algorithm/", name): array for name, array in arrays.items()}
    learning = dict(attributes["worker"])
    learning["encoding"] = learning.get("scaling") or {}
    if "sketch" in learning:
        learning["options"] = {"sketch": learning["sketch"]}
    return arrays, attributes | {"worker": learning, "digest": digest_of(arrays) if intact else ""}


def digest_of_bytes(arrays: Arrays) -> str:
    """Those releases left names, types and shapes out of a digest."""
    return digest(*(arrays[name] for name in sorted(arrays)))
