"""Everything that can be found wrong with an experiment before a rank starts."""

from importlib.util import find_spec

from mpiunlearn.common.errors import InputError
from mpiunlearn.experiment import tracing
from mpiunlearn.experiment.config import MOST_ROUNDS
from mpiunlearn.experiment.data_checks import check_data
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.experiment.graphs import check_graph
from mpiunlearn.experiment.model_checks import check_model
from mpiunlearn.experiment.privacy_checks import check_privacy, check_solving
from mpiunlearn.methods.base import Situation
from mpiunlearn.methods.exactness import derive
from mpiunlearn.methods.policy import phases_of, tolerates_staggering
from mpiunlearn.protocol.plan import Phase, Request
from mpiunlearn.traces.registry import Kinds, by_name


def check(experiment: Experiment) -> list[str]:
    """Raise InputError for what cannot run, and return warnings for what can."""
    if (ranks := experiment.config.ranks or 0) > experiment.clients:
        mend = "lower it, or raise graph.clients"
        raise InputError(
            f"ranks: {ranks} is more than the {experiment.clients} clients, and each rank needs one; {mend}"
        )
    experiment.config.traces.check(tracing.known(experiment))
    warnings = [*check_solving(experiment), *check_privacy(experiment)]
    warnings += [*_check_methods(experiment), *check_data(experiment), *check_model(experiment)]
    warnings += _check_watching(experiment)
    return warnings + check_graph(experiment.graph, experiment.description.client_names)


def _check_watching(experiment: Experiment) -> list[str]:
    if experiment.config.logging.tensorboard and not find_spec("tensorboard"):
        raise InputError("logging.tensorboard needs the package: pip install 'mpiunlearn[tensorboard]'")
    leavers = {request.client for request in experiment.scripted_requests() if request.departs}
    canaries = experiment.canaries()
    if canaries and experiment.config.events and canaries.client not in leavers:
        name = experiment.name_of(canaries.client)
        return [f"canary.client: no event takes client {name} away, so its canaries test none of the events"]
    return []


def _check_methods(experiment: Experiment) -> list[str]:
    config, policy, warnings = experiment.config, experiment.policy, []
    situation = Situation(config.rounds, 1)
    for key, method in zip(("unlearning.method", "unlearning.fallback"), policy.methods, strict=False):
        if method.needs_reference and not config.data.reference:
            source = "name a public data.test, and take some of it" if config.data.sites else "hold some out"
            raise InputError(f"{key}: this method needs reference data; {source}, as with data.reference=500")
        phases = phases_of(method, situation)
        for phase in phases:
            if flaw := _flaw_of(phase, by_name(method.traces), method.scopes):
                raise InputError(f"{key}: the phase {phase.name!r} {flaw}")
        if flaw := derive(method, phases, [Request("leave", 0, -1)], experiment.description)[1]:
            warnings.append(f"{key}: {flaw}; its receipts will say `exact: false`")
    if policy.fallback and not policy.fallback.can_stand_in:
        raise InputError("unlearning.fallback: a fallback must need nothing from the leaver, as rebuild or retrain")
    if config.unlearning.start == "on_arrival" and not tolerates_staggering(phases_of(policy.method, situation)):
        raise InputError(f"unlearning.start: {config.unlearning.method} needs all clients to start together")
    return warnings


def _flaw_of(phase: Phase, traces: Kinds, scopes: tuple[str, ...]) -> str | None:
    if phase.rounds > MOST_ROUNDS:
        return f"has {phase.rounds:,} rounds, and may have {MOST_ROUNDS:,}"
    if phase.combine == "adopt" and phase.actors not in ("leaver", "builder"):
        return "adopts one model, so its actor is the leaver or the builder"
    if phase.offer and not (phase.gather or phase.sum):
        return "has an offer, so it needs a name to `gather` or `sum` that under"
    if phase.check and not (phase.sum in traces and phase.combine == "adopt" and phase.rounds == 1):
        return "has a check, so it must be one round in which all adopt what the builder makes of a trace's sum"
    gatherers = ("builder",) if "class" in scopes or "sample" in scopes else ("builder", "leaver")
    if phase.gather and (phase.actors not in gatherers or not (phase.offer or phase.gather in traces) or phase.sum):
        return "can gather only one of the method's traces or an offer, at the builder or a client that leaves"
    if phase.sum and (
        phase.actors == "leaver" or (not phase.offer and (phase.needs_leaver or phase.sum not in traces))
    ):
        return "can sum only one of the method's traces, for the builder or the stayers, or an offer, also for everyone"
    return None
