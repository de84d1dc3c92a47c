"""Everything that can be found wrong with an experiment before a rank starts."""

import numpy as np
import torch

from mpiunlearn.errors import InputError
from mpiunlearn.experiment import Experiment
from mpiunlearn.learning.models import DEFAULT_WIDTH
from mpiunlearn.methods.base import Situation
from mpiunlearn.methods.policy import phases_of, tolerates_staggering
from mpiunlearn.protocol.plan import Request
from mpiunlearn.traces import TRACES


def check(experiment: Experiment) -> list[str]:
    """Raise InputError for what cannot run, and return warnings for what can."""
    config = experiment.config
    named = {
        "backdoor.client": config.backdoor and config.backdoor.client,
        "data.partition.typical": config.data.partition.typical,
    }
    for key, client in named.items():
        if isinstance(client, int) and client >= experiment.clients:
            raise InputError(f"{key}: there is no client {client}; they are numbered 0 to {experiment.clients - 1}")
    _check_methods(experiment)
    sizes = [sum(counts) for counts in experiment.description.class_counts]
    _check_requests(experiment, sizes)
    _check_model(experiment)
    warnings = [*_check_classes(experiment), *_check_sketches(experiment), *_ignored(experiment)]
    given = config.data.partition.kind == "given"
    if experiment.federation.dataset.owners is not None and not given:
        warnings.append("the data names its owners, but is dealt out anew; data.partition.kind=given keeps them")
    if given and config.data.reference:
        warnings.append("data.reference takes samples from the clients' own data, and those are never forgotten")
    if empty := [str(client) for client, size in enumerate(sizes) if not size]:
        warnings.append(f"clients without samples only relay: {', '.join(empty)}")
    if config.backdoor and sizes[config.backdoor.client] < sum(sizes) / len(sizes) / 4:
        warnings.append(
            f"the backdoored client has only {sizes[config.backdoor.client]} samples, so the marker may not take hold;"
            f" data.partition.typical={config.backdoor.client} gives it a shard of average size"
        )
    return warnings


def _check_classes(experiment: Experiment) -> list[str]:
    data = experiment.description
    trained = np.any(data.class_counts, axis=0)
    if not trained[experiment.federation.dataset.y_test].any():
        raise InputError("data.path: the test split has none of the training classes; it must be labelled like them")
    absent = [name for name, present in zip(data.classes, trained, strict=True) if not present]
    return [f"no client has samples of these classes: {', '.join(absent[:20])}"] if absent else []


def _ignored(experiment: Experiment) -> list[str]:
    data, model, unused = experiment.config.data, experiment.config.model, experiment.federation.dataset.unused
    cases = {
        f"not used from {data.path}: {', '.join(unused[:20])}": unused,
        "data.root is not used, since data.name is mnist-5k; your own data goes under data.path": (
            data.root and not data.path and data.name == "mnist-5k"
        ),
        "data.image_size is used only for a folder of images": data.image_size
        and not (data.path and data.path.is_dir()),
        f"model.options are not used by {model.name}": model.options and model.name in DEFAULT_WIDTH,
    }
    return [warning for warning, applies in cases.items() if applies]


def _check_methods(experiment: Experiment) -> None:
    config, policy = experiment.config, experiment.policy
    for key, method in (("unlearning.method", policy.method), ("unlearning.fallback", policy.fallback)):
        if method and method.needs_reference and not config.data.reference:
            raise InputError(f"{key}: this method needs reference data; hold some out, as with data.reference=500")
        for phase in phases_of(method, Situation(config.rounds, 1)) if method else ():
            if phase.combine == "adopt" and phase.actors not in ("leaver", "builder"):
                raise InputError(
                    f"{key}: the phase {phase.name!r} adopts one model, so its actor is the leaver or the builder"
                )
            if phase.gather and (phase.actors != "builder" or not method or phase.gather not in method.traces):
                raise InputError(
                    f"{key}: the phase {phase.name!r} can gather only one of the method's traces, at the builder"
                )
    if policy.fallback:
        spare = policy.fallback
        if spare.needs_leaver or spare.has_own_learner or any(TRACES[name].shared for name in spare.traces):
            raise InputError("unlearning.fallback: a fallback must need nothing from the leaver, as rebuild or retrain")
    staggered = config.unlearning.start == "on_arrival"
    if staggered and not tolerates_staggering(phases_of(policy.method, Situation(config.rounds, 1))):
        raise InputError(f"unlearning.start: {config.unlearning.method} needs all clients to start together")


def _check_sketches(experiment: Experiment) -> list[str]:
    if "sketch" not in experiment.policy.method.traces:
        return []
    data, smallest = experiment.description, experiment.config.traces.sketch.smallest_cluster
    most = np.max(data.class_counts, axis=0)
    left_out = [name for name, count in zip(data.classes, most, strict=True) if 0 < count < smallest]
    if most.max() < smallest:
        raise InputError(
            f"traces.sketch.smallest_cluster: no client has {smallest} samples of a class, so all sketches are empty"
        )
    lost = f"no client has {smallest} samples of these classes, so no sketch holds them: {', '.join(left_out[:20])}"
    return [lost] if left_out else []


def _check_requests(experiment: Experiment, sizes: list[int]) -> None:
    config, method = experiment.config, experiment.policy.method
    for serial, event in enumerate(config.events):
        if event.action != "forget":
            continue
        if event.scope not in method.scopes:
            raise InputError(f"events.{serial}: {config.unlearning.method} cannot serve a {event.scope}-level request")
        experiment.classes_of(Request("forget", 0, serial))
        if event.client is not None and max(event.samples, default=-1) >= sizes[event.client]:
            raise InputError(
                f"events.{serial}.samples: client {event.client} has {sizes[event.client]} samples, numbered from 0"
            )


def _check_model(experiment: Experiment) -> None:
    client, name = experiment.client(0, torch.device("cpu")), experiment.config.model.name
    try:
        shape = tuple(client.network.logits(torch.zeros(2, *client.shape)).shape)
        if shape == (2, client.classes):
            client.network.gradient(torch.zeros(2, *client.shape), torch.zeros(2, dtype=torch.int64))
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise InputError(f"model.name: {name} does not run on samples of shape {client.shape}: {cause}") from error
    if shape != (2, client.classes):
        raise InputError(
            f"model.name: {name} must give one logit for each of {client.classes} classes, not {shape[1:]}"
        )
