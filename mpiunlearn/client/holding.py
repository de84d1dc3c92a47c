"""One client's rows as they stand: less what it has forgotten, and under the encoding in force."""

from collections.abc import Callable

from mpiunlearn.common.arrays import Arrays
from mpiunlearn.common.errors import InputError
from mpiunlearn.data.survey import Survey
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.protocol.plan import ALL_CLIENTS, Request
from mpiunlearn.store.records import LearningFacts
from mpiunlearn.store.requests import Asked

OnRecord = Callable[[], list[Asked]]


class Holding:
    """It keeps no rows. Each read opens the client's own file, and notices if that has changed."""

    def __init__(self, experiment: Experiment, number: int, on_record: OnRecord = list) -> None:
        self.experiment, self.id, self._on_record = experiment, number, on_record
        data = experiment.description
        self.applied: list[int] = []
        self._counts: dict[int, int] = {}
        self._on_trust = False
        """Whether traces may have been made of other rows than those behind the digest."""
        self.encoding = data.encoding
        """The one in force, which an exact restart may have derived again."""
        self.digest: str | None = data.digests[number] or None

    def load(self, facts: LearningFacts) -> None:
        self.applied, self.digest = list(facts.applied), facts.rows_sha256

    @property
    def requests(self) -> list[Request]:
        return [Request("forget", self.id, serial) for serial in self.applied]

    def check(self) -> None:
        """Rows that are to be forgotten may be deleted as soon as that has been asked. Nothing else may change."""
        experiment = self.experiment
        now = experiment.digest(self.id, self.requests)
        if now == self.digest:
            return
        self._on_trust = True
        asked = [each for each in self._on_record() if each.event and each.client in (self.id, ALL_CLIENTS)]
        later = experiment.digest(self.id, [*self.requests, *(Request(*each.key) for each in asked)])
        # Without a digest there may be counts, which tell nothing once rows may have been deleted.
        counted = experiment.description.knows(self.id) and not (self.applied or asked)
        if self.digest is None and (not counted or experiment.federation.intact(self.id)):
            self.digest = now
        elif not any(each.remains.get(self.id) == later for each in asked):
            raise InputError(
                f"the data has changed since the run: client {experiment.name_of(self.id)} has other rows."
                " Put them back; a record may be deleted once `mpiunlearn forget` has been given its id"
            )

    def shard(self, client: int) -> Arrays:
        self.check()
        remaining = self.experiment.remaining(self.id, self.requests, self.encoding)
        return self.experiment.planted(remaining, [self.id], self.encoding)

    def count(self) -> int:
        """How many rows remain, for a client that has no need to load them."""
        if (key := len(self.applied)) not in self._counts:
            self._counts[key] = len(self.shard(self.id)["y"])
        return self._counts[key]

    def reference(self) -> Arrays:
        return self.experiment.reference(self.encoding)

    def held_out(self) -> Arrays:
        return self.experiment.test_set(
            self.id, self.experiment.config.evaluation.samples, self.requests, self.encoding
        )

    def survey(self, client: int) -> Survey:
        self.check()
        return self.experiment.survey_after(self.id, self.requests)

    def forget(self, serial: int) -> bool:
        """Whether that may take any training row away."""
        self.check()
        self.applied.append(serial)
        before, self.digest = self.digest, self.experiment.digest(self.id, self.requests)
        return before != self.digest or self._on_trust
