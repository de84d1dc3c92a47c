"""A frozen body's features of a client's own rows, which its checkpoints keep from one launch to the next."""

import numpy as np
import torch

from mpiunlearn.common.arrays import Arrays, nest, under
from mpiunlearn.learning.components import Component, Origin
from mpiunlearn.learning.models.body import Body
from mpiunlearn.learning.models.features import Progress
from mpiunlearn.learning.samples import Samples


class KeptFeatures(Component):
    """It holds the features of the rows that were last asked for, and no others.

    They are found again by each input's digest, and only under the same body, processor and threads.
    """

    origin, prefixes = Origin.OWN_ROWS, ("features/",)

    def __init__(self) -> None:
        self._stored: Arrays = {}
        self._body: Body | None = None
        self._digests: list[bytes] = []
        self._rows = torch.empty(0)

    def __bool__(self) -> bool:
        return bool(self._stored or self._digests)

    def of(self, inputs: Samples, body: Body, progress: Progress) -> Samples:
        """These samples' features. Only those that are not kept go through the body."""
        before = set(self._digests)
        if self._stored and self._stored["body"].tobytes() == body.fingerprint():
            digests = [digest.tobytes() for digest in self._stored["digests"]]
            body.remember(digests, torch.tensor(self._stored["rows"]))
            before.update(digests)
        self._digests, self._rows = body.features(inputs, progress)
        self._body, self._stored = body, {}
        body.discard(before - set(self._digests))
        return Samples(self._rows, inputs.labels)

    def arrays(self) -> Arrays:
        if self._body and self._digests and not self._stored:
            self._stored = {
                "body": np.frombuffer(self._body.fingerprint(), np.uint8),
                "digests": np.array([np.frombuffer(digest, np.uint8) for digest in self._digests]),
                "rows": self._rows.numpy(force=True),
            }
        return nest("features", self._stored)

    def load(self, arrays: Arrays) -> None:
        self._stored = under("features", arrays)

    def reset(self) -> None:
        if self._body:
            self._body.discard(self._digests)
        self._stored, self._body, self._digests, self._rows = {}, None, [], torch.empty(0)
