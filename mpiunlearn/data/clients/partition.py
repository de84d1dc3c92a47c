"""Deal the training samples out to clients."""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, model_validator

from mpiunlearn.common.errors import InputError
from mpiunlearn.common.settings import Settings
from mpiunlearn.data.names import ClientName, client_number


class PartitionSettings(Settings):
    kind: Literal["iid", "dirichlet", "given", "hashed"] = "dirichlet"
    """Deal samples out evenly (`iid`), with skewed classes (`dirichlet`), to the owners that the data names
    (`given`), or each by its own id or group (`hashed`). With no `partition` at all, it is `given` if `data.path`
    names owners, and else `hashed` if there is a `data.id` or `data.group`."""
    alpha: PositiveFloat = 0.1
    """The skew of `dirichlet`: smaller is less even, and clients that end up without samples only relay."""
    typical: ClientName | None = None
    """The client that gets the Dirichlet shard nearest to the average size."""
    column: str | None = None
    """The column of a table that names each row's owner; it makes `given` the default kind."""

    @model_validator(mode="before")
    @classmethod
    def _column_gives_owners(cls, given: Any) -> Any:
        return {"kind": "given"} | given if isinstance(given, dict) and given.get("column") else given


def partition(
    settings: PartitionSettings, labels: np.ndarray, owners: np.ndarray | None, clients: int, rng: np.random.Generator
) -> np.ndarray:
    """The client of each sample."""
    if settings.kind in ("given", "hashed"):
        return _given(owners, clients)
    if settings.kind == "iid":
        return rng.permutation(len(labels)) % clients
    dealt = _dirichlet(labels, clients, settings.alpha, rng)
    if settings.typical is None:
        return dealt
    average = int(np.abs(np.bincount(dealt, minlength=clients) - len(labels) / clients).argmin())
    renamed, typical = np.arange(clients), client_number([], clients, settings.typical, "data.partition.typical")
    renamed[[average, typical]] = typical, average
    return renamed[dealt]


def _dirichlet(labels: np.ndarray, clients: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    dealt = np.zeros(len(labels), dtype=np.int64)
    held = np.zeros(clients, dtype=np.int64)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        # Drawing among the clients that still have room needs no redraws, however small alpha is.
        hungry = np.flatnonzero(held < len(labels) / clients)
        counts = rng.multinomial(len(members), rng.dirichlet(np.full(len(hungry), alpha)))
        dealt[members] = np.repeat(hungry, counts)
        held[hungry] += counts
    return dealt


def _given(owners: np.ndarray | None, clients: int) -> np.ndarray:
    if owners is None:
        raise InputError(
            "data.partition.kind: given needs client_train in a .npz file, one folder per client,"
            " or data.partition.column for a table"
        )
    # Renumbering in silence would have `client: 2` forget somebody else.
    if owners.min() < 0 or owners.max() >= clients:
        raise InputError(
            f"graph.clients is {clients}, so clients are numbered 0 to {clients - 1},"
            f" but the data names {len(np.unique(owners))} clients, from {owners.min()} to {owners.max()}"
        )
    return owners
