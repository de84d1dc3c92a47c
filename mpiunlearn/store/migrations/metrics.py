"""Metrics files of formats 1 and 2, most of which hold 64 ticks of one client."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpiunlearn.common.arrays import Arrays


def upgraded_name(path: Path) -> str:
    """The name that says today which tick a file begins with."""
    owner, part = path.name.split(".")[:2]
    return f"{owner}.{64 * int(part):07}.h5" if owner.startswith("client") else path.name


def upgraded_tables(tables: Arrays, attributes: Mapping[str, Any]) -> Arrays:
    """With the arrays that say whose each row is."""
    if "client" not in attributes:
        return tables
    owners = {f"{name}_clients": np.full(len(tables[name]), attributes["client"]) for name in ("metrics", "events")}
    return tables | owners
