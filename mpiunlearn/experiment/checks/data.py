"""What can be found wrong with the data, and with what events ask of it, from its description alone."""

import numpy as np

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.names import listed
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.protocol.events import EventType


def check_data(experiment: Experiment) -> list[str]:
    """Raise InputError for what cannot run, and return warnings for what can."""
    config, data = experiment.config, experiment.description
    if config.data.partition.typical is not None:
        experiment.number_of(config.data.partition.typical, "data.partition.typical")
    sizes = [sum(counts) for counts in data.class_counts]
    _check_requests(experiment, sizes)
    warnings = [*data.notes, *_ignored(experiment), *_raw_samples(experiment)]
    if not _knows_all(experiment):
        return warnings
    _refuse_classes_without_outputs(experiment)
    if absent := [name for name, held in zip(data.classes, np.any(data.class_counts, axis=0), strict=True) if not held]:
        warnings.append(f"no client has samples of these classes: {listed(absent)}")
    if empty := [experiment.name_of(client) for client, size in enumerate(sizes) if not size]:
        warnings.append(f"clients without samples only relay: {listed(empty)}")
    if untested := [experiment.name_of(client) for client, size in enumerate(data.held_out or ()) if not size]:
        warnings.append(f"these clients have too few rows to hold any out, so are not measured: {listed(untested)}")
    return warnings + _check_backdoor(experiment, sizes)


def _knows_all(experiment: Experiment) -> bool:
    return all(map(experiment.description.knows, range(experiment.clients)))


def _refuse_classes_without_outputs(experiment: Experiment) -> None:
    """An exact request leaves outputs only for the classes of those who are there, so nobody may bring another."""
    data, script = experiment.description, experiment.script
    if "data.classes" not in data.from_clients or not experiment.policy.method.exact or experiment.policy.method.final:
        return
    held = np.array(data.class_counts) > 0
    present = set(range(experiment.clients)) - script.latecomers
    outputs, public = np.ones(len(data.classes), bool), np.isin(data.classes, data.public_classes)
    for event in script.events:
        if not event.action.arrives:
            present -= set() if event.action == EventType.FORGET else {event.client}
            outputs = public | held[sorted(present)].any(axis=0)
            continue
        if event.after_death:
            outputs = public | held[sorted(present - {event.client})].any(axis=0)
        present.add(event.client)
        if lost := np.array(data.classes)[held[event.client] & ~outputs].tolist():
            raise InputError(
                f"events.{event.serial}: client {experiment.name_of(event.client)} brings the class {listed(lost)},"
                " for which an earlier request leaves the model no output; list all classes under data.classes"
            )


def _check_backdoor(experiment: Experiment, sizes: list[int]) -> list[str]:
    backdoor = experiment.config.backdoor
    if not backdoor:
        return []
    size = sizes[experiment.number_of(backdoor.client, "backdoor.client")]
    if backdoor.target is not None:
        experiment.description.class_named(backdoor.target, "backdoor.target")
    warning = f"the backdoored client has only {size} samples, so the marker may not take hold"
    if not experiment.config.data.owned:
        warning += f"; data.partition.typical={backdoor.client} gives it a shard of average size"
    return [warning] if size < sum(sizes) / len(sizes) / 4 else []


def _ignored(experiment: Experiment) -> list[str]:
    settings, data = experiment.config.data, experiment.description
    arrays = (
        data.kind != "images" or not (settings.sites or (settings.path and settings.path.is_dir())) or data.own_whites
    )
    table = data.columns or data.kind == "text"
    partition = settings.partition
    channels, *sides = data.shape or [0]
    cases = {
        "data.root is not used, since data.name is mnist-5k; your own data goes under data.path": (
            settings.root and not settings.path and not settings.sites and settings.name == "mnist-5k"
        ),
        "data.image_size is used only for a folder of images": settings.image_size and arrays,
        "data.colour is used only for a folder of images": settings.colour is not None and arrays,
        "data.label, data.text, data.columns and data.levels are used only for tables": (
            not table and (settings.label or settings.text or settings.columns or settings.levels)
        ),
        "data.partition is not used, since each site holds its own data": (
            settings.sites and partition.kind != "given" and partition != type(partition)()
        ),
        "these samples are taken for grey pictures; if they are channels over time, set data.kind=series": (
            (settings.kind, data.kind, channels) == ("auto", "images", 1) and max(sides) >= 4 * min(sides)
        ),
    }
    return [warning for warning, applies in cases.items() if applies]


def _raw_samples(experiment: Experiment) -> list[str]:
    """The settings under which a client's own samples reach others."""
    config, policy = experiment.config, experiment.policy
    oracle = any(method and method.oracle for method in (policy.method, policy.fallback))
    if oracle and config.data.sites:
        raise InputError(
            f"unlearning.method: {config.unlearning.method} is an oracle, which hands the forgotten samples to every"
            " client, but under data.sites only their owner may open them; choose another method"
        )
    cases = {
        f"{config.unlearning.method} is an oracle: every client gets the raw samples that are to be forgotten": oracle,
        "synthetic sets start as raw samples, and go to other clients; traces.synthetic.start=centroids avoids that": (
            "synthetic" in experiment.traces and config.traces.synthetic.start == "real"
        ),
        "sketches start as raw samples, and are sent to another client; traces.sketch.start=centroids avoids that": (
            "sketch" in experiment.traces and config.traces.sketch.start == "real"
        ),
        "data.reference shows every client raw samples from the clients' own data, and those are never forgotten": (
            config.data.reference and config.data.owned and not config.data.sites
        ),
    }
    return [warning for warning, applies in cases.items() if applies]


def _check_requests(experiment: Experiment, sizes: list[int]) -> None:
    config = experiment.config
    for scripted in experiment.script.events:
        serial, client, event = scripted.serial, scripted.client, config.events[scripted.serial]
        if event.action != EventType.FORGET:
            continue
        for name in event.classes if _knows_all(experiment) else ():
            experiment.description.class_named(name, f"events.{serial}.classes")
        if event.samples and experiment.description.knows(client) and max(event.samples) >= sizes[client]:
            raise InputError(
                f"events.{serial}.samples: client {event.client} has {sizes[client]} samples, numbered from 0"
            )
