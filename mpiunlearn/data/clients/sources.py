"""Who holds which raw rows: sites that each have a file, or data in one place that is dealt out."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mpiunlearn.common.errors import InputError
from mpiunlearn.common.seeds import EVERYONE, generator
from mpiunlearn.data.clients.partition import partition
from mpiunlearn.data.files.columns import Holds, Table
from mpiunlearn.data.files.dataset import Dataset, Rows
from mpiunlearn.data.files.images import ImageFiles
from mpiunlearn.data.files.reading import about, load_dataset, load_public, load_site
from mpiunlearn.data.names import client_names, in_order, listed, misleading_name
from mpiunlearn.data.preprocessing.demands import Demands
from mpiunlearn.data.preprocessing.derivation import Derivation
from mpiunlearn.data.preprocessing.description import Description
from mpiunlearn.data.preprocessing.first_description import describe
from mpiunlearn.data.preprocessing.survey import Survey, refuse_mixtures, summary, without_people
from mpiunlearn.data.settings import DataSettings


class Sites:
    """A site's file is opened when that client's rows are first asked for."""

    holds = None

    def __init__(self, settings: DataSettings, known: Description | None) -> None:
        if known and isinstance(settings.sites, dict):
            if set(settings.sites) != set(known.client_names):
                raise InputError(f"data.sites: this run's sites are {listed(known.client_names)}")
            settings = settings.model_copy(
                update={"sites": {name: settings.sites[name] for name in known.client_names}}
            )
        self.settings, self.known = settings, known
        self._opened: dict[int, Dataset] = {}

    def of(self, client: int) -> Dataset:
        """A client's training rows and its own held-out ones."""
        assert self.known
        if client not in self._opened:
            site = load_site(self.settings, client, self.known.codes[client])
            self._opened[client] = site.under_classes(self.known.classes)
        return self._opened[client]

    @cached_property
    def _public(self) -> Dataset:
        public = load_public(self.settings)
        assert public
        return public

    @cached_property
    def _order(self) -> np.ndarray:
        return generator(0, EVERYONE, "reference").permutation(len(self._public.test))

    def test(self, without: Sequence[int] = ()) -> tuple[Rows, list[str]]:
        """The public test rows, and the classes that their labels stand for."""
        return self._public.test[np.sort(self._order[self.settings.reference :])], self._public.classes

    def reference(self) -> Rows | None:
        return self._public.test[self._order[: self.settings.reference]] if self.settings.test else None

    def test_digest(self) -> str:
        return self._public.test.digest(self._public.classes)

    def derivation(self, surveys: Sequence[Survey], public_classes: list[str], demands: Demands) -> Derivation:
        public = self._public if self.settings.test else None
        surveys, test = without_people(self.settings, surveys, _survey_of_test(self.settings, public))
        return Derivation(self.settings, surveys, public, test, public_classes, demands)

    def describe(self, surveys: Sequence[Survey], demands: Demands) -> Description:
        """From the sites' surveys, in the clients' order. Only the public test set is opened."""
        settings = self.settings
        if settings.test and settings.reference >= len(self._public.test):
            raise InputError(
                f"data.reference asks for all of the {len(self._public.test)} samples of data.test, or more"
            )
        stated = [str(name) for name in settings.classes or ()]
        public_classes = stated or (in_order(self._public.classes) if settings.test else [])
        self.known = describe(self.derivation(surveys, public_classes, demands), settings.site_names)
        return self.known


class Pool:
    """`known` is an earlier description, since when some owners may have taken their rows away."""

    def __init__(self, settings: DataSettings, clients: int, seed: int, known: Description | None) -> None:
        if known:
            settings = settings.model_copy(update={"kind": known.kind})
        classes, codes = (known.classes, known.codes[0] if known.codes else ()) if known else (None, ())
        self.settings, self.clients, self.known = settings, clients, known
        self.dataset = data = load_dataset(settings, classes, codes, known.split_seeds if known else {})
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

    def test(self, without: Sequence[int] = ()) -> tuple[Rows, list[str]]:
        """If it was held out of owners' samples, those of the clients `without` are left out."""
        test, owners = self.dataset.test, self._test_owners
        return test if owners is None or not without else test[~np.isin(owners, without)], self.dataset.classes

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

    def derivation(self, surveys: Sequence[Survey], public_classes: list[str], demands: Demands) -> Derivation:
        settings, data = self.settings, self.dataset
        public = None if self._test_owners is not None else replace(data, test=data.test.anonymous())
        test = _survey_of_test(settings, public, None if settings.test else self.holds)
        surveys, test = without_people(settings, surveys, test)
        return Derivation(settings, surveys, public, test, public_classes, demands)

    def _public_classes(self) -> list[str]:
        """Those that the data lists, or else those of the test set and of the samples that no client gets."""
        data = self.dataset
        if data.lists_classes:
            return data.classes
        labels = set(data.test.y.tolist() if self._test_owners is None else ())
        labels |= set(() if self.settings.owned else np.delete(data.train.y, self._used).tolist())
        return in_order(data.classes[label] for label in labels)

    def describe(self, _: Sequence[Survey], demands: Demands) -> Description:
        settings, data, surveys = self.settings, self.dataset, []
        with about("data.path", settings.path or settings.name):
            refuse_mixtures(settings, data.train, self._own_test())
            for client in range(self.clients):
                own = self.of(client)
                if settings.owned:
                    refuse_mixtures(settings, own.train, own.test)
                surveys.append(summary(settings, data, own.train, own.test, self.holds))
        found = describe(self.derivation(surveys, self._public_classes(), demands), self.names)
        self.dataset = data.under_classes(found.classes)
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
        return replace(found, codes=[list(data.codes)], held_out=found.held_out if data.by_row else None)


def _survey_of_test(
    settings: DataSettings, public: Dataset | None, holds: dict[str, Holds] | None = None
) -> Survey | None:
    if public is None:
        return None
    nothing = public.test[public.test.y < 0]
    with about("data.test", settings.test or settings.path or settings.name):
        if settings.test:
            refuse_mixtures(settings, public.test, nothing)
        return summary(settings, public, public.test, nothing, holds)
