"""Who holds which raw rows: sites that each have a file, or data in one place that is dealt out."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mpiunlearn.common.errors import InputError
from mpiunlearn.common.seeds import EVERYONE, generator
from mpiunlearn.data.columns import Holds, Table
from mpiunlearn.data.dataset import Dataset, Rows
from mpiunlearn.data.demands import Demands
from mpiunlearn.data.describing import Council
from mpiunlearn.data.description import Description
from mpiunlearn.data.images import ImageFiles, white_of
from mpiunlearn.data.names import client_names, listed, misleading_name
from mpiunlearn.data.partition import partition
from mpiunlearn.data.reading import about, load_dataset, load_public, load_site
from mpiunlearn.data.settings import DataSettings
from mpiunlearn.data.survey import refuse_mixtures, summary


class Sites:
    """A site's file is opened when that client's rows are first asked for."""

    holds = None

    def __init__(self, settings: DataSettings, known: Description) -> None:
        if isinstance(settings.sites, dict):
            if set(settings.sites) != set(known.client_names):
                raise InputError(f"data.sites: this run's sites are {listed(known.client_names)}")
            settings = settings.model_copy(
                update={"sites": {name: settings.sites[name] for name in known.client_names}}
            )
        self.settings, self.known = settings, known
        self._opened: dict[int, Dataset] = {}

    def of(self, client: int) -> Dataset:
        """A client's training rows and its own held-out ones."""
        if client not in self._opened:
            site = load_site(self.settings, client, self.known.codes[client])
            with about(*self.settings.site(client)):
                self._opened[client] = site.relabelled(self.known.classes, "the run's classes")
        return self._opened[client]

    @cached_property
    def _public(self) -> Rows:
        public = load_public(self.settings)
        assert public
        with about("data.test", self.settings.test or ""):
            return public.relabelled(self.known.classes, "the run's classes").test

    @cached_property
    def _order(self) -> np.ndarray:
        return generator(0, EVERYONE, "reference").permutation(len(self._public))

    def test(self, without: Sequence[int] = ()) -> Rows:
        return self._public[np.sort(self._order[self.settings.reference :])]

    def reference(self) -> Rows | None:
        return self._public[self._order[: self.settings.reference]] if self.settings.test else None

    def test_digest(self) -> str:
        return self._public.digest(self.known.classes)


class Pool:
    """`known` is an earlier description, since when some owners may have taken their rows away."""

    def __init__(self, settings: DataSettings, clients: int, seed: int, known: Description | None) -> None:
        if known:
            settings = settings.model_copy(update={"kind": known.kind})
        classes, codes = (known.classes, known.codes[0] if known.codes else ()) if known else (None, ())
        self.settings, self.clients, self.known = settings, clients, known
        self.dataset = data = load_dataset(settings, classes, codes)
        owners = [rows.owners for rows in (data.train, data.test) if rows.owners is not None]
        found = client_names(np.concatenate(owners)) if owners and settings.owned else []
        self.names = known.client_names if known and found else found
        if self.names and (len(self.names) != clients or not set(found) <= set(self.names)):
            raise InputError(f"graph.clients is {clients}, but the data names {len(found)} clients")
        if cause := misleading_name(self.names):
            raise InputError(f"data.path: {cause}")
        order = generator(seed, EVERYONE, "training subset").permutation(len(data.train))
        if settings.reference + (settings.train_size or 1) > len(order):
            raise InputError(f"data.train_size and data.reference ask for more than the {len(order)} training samples")
        self._reference = order[: settings.reference]
        self._used = np.sort(order[settings.reference :][: settings.train_size])
        given, rng = self._numbered(data.train.owners), generator(seed, EVERYONE, "partition")
        dealt, follows = data.train.to_deal(self._used, by_group=not settings.owned)
        given = None if given is None else given[dealt]
        self._owners = partition(settings.partition, data.train.y[dealt], given, clients, rng)[follows]
        self._test_owners = self._numbered(data.test.owners) if settings.owned else None

    def _numbered(self, owners: np.ndarray | None) -> np.ndarray | None:
        numbers = {name: number for number, name in enumerate(self.names)}
        return np.array([numbers[owner] for owner in owners], int) if numbers and owners is not None else owners

    def positions(self, client: int) -> np.ndarray:
        """Where a client's samples stand in the training split."""
        return self._positions[client]

    @cached_property
    def _positions(self) -> list[np.ndarray]:
        order = np.argsort(self._owners, kind="stable")
        return np.split(self._used[order], np.searchsorted(self._owners[order], np.arange(1, self.clients)))

    def of(self, client: int) -> Dataset:
        data = self.dataset
        if self._test_owners is None:
            # No rows, in the form of the client's own file; the test set may be another.
            return replace(data, train=data.train[self.positions(client)], test=data.train[self._used[:0]])
        return replace(data, train=data.train[self.positions(client)], test=data.test[self._test_owners == client])

    def test(self, without: Sequence[int] = ()) -> Rows:
        """If it was held out of owners' samples, those of the clients `without` are left out."""
        test, owners = self.dataset.test, self._test_owners
        return test if owners is None or not without else test[~np.isin(owners, without)]

    def reference(self) -> Rows | None:
        return self.dataset.train[self._reference]

    def test_digest(self) -> str:
        return self.dataset.test.anonymous().digest(self.dataset.classes)

    @cached_property
    def holds(self) -> dict[str, Holds] | None:
        """What a table's columns hold. Simulated clients are often too small to tell, so the whole table does."""
        data = self.dataset
        if self.settings.owned or not isinstance(data.train.x, Table):
            return None
        return summary(self.settings, data, data.train, self._own_test()).columns

    def _own_test(self) -> Rows:
        return self.dataset.test if self.dataset.test_is_held_out else self.dataset.train[self._used[:0]]

    def describe(self, demands: Demands) -> Description:
        settings, data, surveys = self.settings, self.dataset, []
        with about("data.path", settings.path or settings.name):
            refuse_mixtures(settings, data.train, self._own_test())
            for client in range(self.clients):
                own = self.of(client)
                if settings.owned:
                    refuse_mixtures(settings, own.train, own.test)
                surveys.append(summary(settings, data, own.train, own.test, self.holds))
        public = None if self._test_owners is not None else replace(data, test=data.test.anonymous())
        found = Council(settings, surveys, self.names, public, demands, self.holds).describe(data.classes)
        assert found.public
        nobodys = np.union1d(np.delete(data.train.y, self._used), public.test.y if public else []).astype(int)
        if data.lists_classes or not settings.owned:
            found.public["classes"] = data.classes if data.lists_classes else [data.classes[y] for y in nobodys]
        if data.unused:
            found.notes.append(f"not used from {settings.path}: {listed(data.unused)}")
        if data.train.owners is not None and not settings.owned:
            found.notes.append("the data names its owners, but is dealt out anew; data.partition.kind=given keeps them")
        for key in ("train_size", "reference"):
            if settings.owned and getattr(settings, key):
                found.entangled.append(
                    f"data.{key} draws from all owners' samples together, so each shard depends on the forgotten ones;"
                    f" leaving data.{key} out would mend it"
                )
        fits = not isinstance(data.train.x, ImageFiles) or data.train.x.fit_in_memory(found.shape)
        for rows in () if fits else (data.train, data.test):
            rows.x.refuse_torn()
        digest = self.digest(found) if fits and not data.by_row else None
        return replace(found, digest=digest, codes=[list(data.codes)], held_out=found.held_out if data.by_row else None)

    def signed(self, description: Description) -> bool:
        """Runs of format 1 did not record this."""
        if description.signed is not None:
            return description.signed
        return description.white == 1 and white_of(self.dataset.train.x) is None

    def digest(self, description: Description) -> str:
        """Of all arrays or images together, as runs of format 1 took it."""
        data, total = self.dataset, hashlib.sha256()
        pair: list[Any] = [data.train.x, data.test.x]
        if isinstance(pair[0], ImageFiles):
            pair = [x.pixels(description.shape, description.wide_white) for x in pair]
        elif data.kind == "images" and not self.signed(description):
            in_bytes = description.white == 255 and pair[0].dtype == pair[1].dtype == np.uint8
            pair = pair if in_bytes else [x.clip(0) / np.float32(description.white) for x in pair]
        for array in (pair[0], data.train.y, pair[1], data.test.y):
            total.update(np.ascontiguousarray(array).data)
        return total.hexdigest()
