"""Unlearning methods, one per file, and what writing one of your own takes."""

from mpiunlearn.common.settings import Settings
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.steps import descend
from mpiunlearn.methods.base import Method, Situation
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.plan import Phase
from mpiunlearn.traces.base import Trace

__all__ = ["Method", "Phase", "Samples", "Settings", "Situation", "Trace", "Turn", "descend"]
