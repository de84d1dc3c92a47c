"""Stochastic gradient ascent: QuickDrop's procedure on real data (its paper's SGA-OR, section VII-A)."""

from collections.abc import Iterator

from mpiunlearn.learning.samples import Samples
from mpiunlearn.methods.base import ALL_SCOPES
from mpiunlearn.methods.quickdrop import QuickDrop
from mpiunlearn.methods.turn import Turn


class SGA(QuickDrop):
    traces = ()
    scopes = ALL_SCOPES
    oracle = True

    def forget_set(self, turn: Turn) -> Samples:
        return turn.forget_data()

    def recovery_batches(self, turn: Turn) -> Iterator[Samples]:
        return turn.data.forever(turn.client.task.train.batch_size, turn.rng)
