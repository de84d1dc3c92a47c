"""Which traces an experiment records, and which it may come to need."""

from collections.abc import Iterable

from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.traces.registry import Kinds, by_name, reference_to


def recorded(experiment: Experiment) -> Kinds:
    """The kinds of trace that clients record while they train, by name."""
    return by_name(experiment.traces)


def known(experiment: Experiment) -> Kinds:
    """The recorded kinds and those of the method and the fallback, by name."""
    return by_name([*experiment.traces, *(trace for method in experiment.policy.methods for trace in method.traces)])


def unrecorded(experiment: Experiment, available: Iterable[str]) -> list[str]:
    """The traces with history that it needs, and that a training with these did not record."""
    others = by_name(available)
    return [reference_to(k) for name, k in recorded(experiment).items() if name not in others and not k.history_free]
