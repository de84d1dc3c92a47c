"""What can be found wrong with the model, and with the methods on it, before a rank starts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.names import listed
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.executors.wide_network import LAYERS, can_be_grouped
from mpiunlearn.learning.models.building import DEFAULT_WIDTH
from mpiunlearn.learning.models.hub import locate
from mpiunlearn.learning.models.pretrained import framing_of
from mpiunlearn.learning.models.settings import ModelSettings
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.settings import CROSS_ENTROPY
from mpiunlearn.learning.state import ClientState
from mpiunlearn.methods.base import Method
from mpiunlearn.methods.registry import BUILT_IN, method_class
from mpiunlearn.traces.registry import Kinds, by_name

TRIAL_BYTES = 4 << 20


def check_model(experiment: Experiment) -> list[str]:
    """Raise InputError for a model that cannot train, and return warnings. No site is opened."""
    client, config = experiment.client(0), experiment.config
    if isinstance(weights := client.task.train.class_weights, list) and len(weights) != client.classes:
        raise InputError(f"train.class_weights: there are {client.classes} classes, not {len(weights)}")
    with _blaming_the_model(client.task.model, f"samples of shape {client.task.shape}"):
        _try_a_step(client, Samples(client.example, np.arange(2)))
    if not config.data.sites:
        check_first_batch(experiment, range(experiment.clients), client)
    _check_methods(experiment, client)
    _check_grouping(client)
    return _warnings(experiment, client)


def check_first_batch(experiment: Experiment, readable: Iterable[int], client: ClientState | None = None) -> None:
    """Try the model on real samples, of the first of these clients that has any."""
    client, counts = client or experiment.client(0), experiment.description.class_counts
    owner = next((number for number in readable if sum(counts[number])), None)
    if owner is None:
        return
    x = experiment.federation.own(owner).train.x
    fitting = 2 if client.task.model.pretrained else max(2, TRIAL_BYTES // (4 * int(np.prod(client.task.shape))))
    rows = np.arange(len(x))[: min(client.task.train.batch_size, fitting)]
    if client.task.encoding.kind == "tokens" and len(x):
        rows[-1] = x.reshape(len(x), -1).max(1).argmax()  # the embedding must reach the highest
    with _blaming_the_model(client.task.model, "the data's first batch"):
        if len(rows):
            _try_a_step(client, client.samples(experiment.federation.shard(owner, keep=rows)))


def _check_grouping(client: ClientState) -> None:
    if client.task.train.together and (client.task.body or not can_be_grouped(client.network, client.example)):
        raise InputError(
            f"train.together: {client.task.model.label} cannot be grouped. That takes mlp, cnn, linear or an"
            f" nn.Sequential of {LAYERS}, all of which trains, with no subclass or hook"
        )
    if client.task.train.together and client.task.train.loss != CROSS_ENTROPY:
        raise InputError("train.together: a loss of your own could carry something from one client to the next")


def _try_a_step(client: ClientState, batch: Samples) -> None:
    network, model = client.network, client.task.model
    logits = network.logits(batch.x)
    if logits.shape != (len(batch), client.classes):
        raise InputError(
            f"{model.key}: {model.label} must give one logit for each of {client.classes} classes,"
            f" not {tuple(logits.shape[1:])}"
        )
    loss = client.task.loss(batch)
    try:
        torch.autograd.grad(loss(logits.requires_grad_(), batch.y), logits)
    except Exception as error:
        raise InputError(f"train.loss: {client.task.train.loss} fails on logits and labels: {_cause(error)}") from error
    network.gradient(batch.x, batch.y, loss)


@contextmanager
def _blaming_the_model(model: ModelSettings, inputs: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{model.key}: {model.label} does not run on {inputs}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"


def _check_methods(experiment: Experiment, client: ClientState) -> None:
    unlearning = experiment.config.unlearning
    choices = {"unlearning.method": unlearning, "unlearning.fallback": unlearning.fallback}
    for (key, choice), method in zip(choices.items(), experiment.policy.methods, strict=False):
        if choice and (objection := _objection(experiment, client, method)):
            others = {name: (kind := method_class(name))(kind.Options()) for name in BUILT_IN}
            if key == "unlearning.fallback":
                others = {name: other for name, other in others.items() if other.can_stand_in}
            working = [name for name, other in others.items() if not _objection(experiment, client, other)]
            raise InputError(f"{key}: {choice.method} {objection}; these would work: {', '.join(working)}")
    if objection := _objection_of_traces(experiment, client, by_name(experiment.config.traces.record)):
        raise InputError(f"traces.record: the run {objection}")


def _objection(experiment: Experiment, client: ClientState, method: Method) -> str | None:
    return method.objection(client) or _objection_of_traces(experiment, client, by_name(method.traces))


def _objection_of_traces(experiment: Experiment, client: ClientState, kinds: Kinds) -> str | None:
    objections = (kind(client, experiment.config.traces.options_of(kind)).objection() for kind in kinds.values())
    return next(filter(None, objections), None)


def _warnings(experiment: Experiment, client: ClientState) -> list[str]:
    config, model, train, network = experiment.config, client.task.model, client.task.train, client.network
    idle = sum(p.numel() for p in network.module.parameters() if not p.requires_grad) * (model.trainable == "all")
    framing = framing_of(model) if model.pretrained else None
    ranks = 1 if config.transport == "memory" else config.ranks or experiment.clients
    crowd = config.participation * experiment.clients / ranks
    unused = {
        "data.normalise is": framing and config.data.normalise not in ("auto", "none"),
        "model.options are": model.options and not model.pretrained and model.name in DEFAULT_WIDTH,
        "model.name is": model.pretrained and model.name != ModelSettings().name,
        "model.image_size is": model.image_size and not (model.pretrained and client.task.encoding.kind == "images"),
        "model.max_tokens is": model.max_tokens and client.task.encoding.kind != "text",
    }
    cases = {
        **{f"{key} not used by {model.label}": applies for key, applies in unused.items()},
        "model.lora is used only with model.trainable=lora": model.lora != ModelSettings().lora
        and model.trainable != "lora",
        f"{idle:,} frozen parameters are sent and stored with the rest; name what trains under model.trainable": idle,
        f"{model.label} standardises pixels itself, but these have negative values, as if that were done": framing
        and experiment.description.signed,
        f"{model.label} crops the corner that holds the backdoor's trigger; model.image_size keeps it": (
            framing and config.backdoor and min(framing.size) > min(framing.crop)
        ),
        f"train.together: each pass costs as much as {train.together} clients' steps, but fewer than that train on a"
        " rank in a round; see `ranks`": train.together and train.together > crowd,
        "train.momentum is not used by adamw": train.momentum and train.optimizer == "adamw",
        "train.augment is not used, since a frozen body sees each sample once": train.augment
        and client.task.on_features,
        "SGD at its default rate suits few pretrained models; try train.optimizer=adamw": model.pretrained
        and not {"lr", "optimizer"} & train.model_fields_set,
        f"the schedule ends after round {train.schedule_rounds}, and the later rounds train at train.floor;"
        " train.schedule_rounds sets its length": train.schedule != "constant"
        and (train.schedule_rounds or 0) < config.rounds,
    }
    return [warning for warning, applies in cases.items() if applies]


def model_lines(experiment: Experiment) -> dict[str, str]:
    """What the plan says of the model."""
    client = experiment.client(0)
    model, network = client.task.model, client.network
    module = client.task.body.module if client.task.body else network.module
    total, trains = sum(p.numel() for p in module.parameters()), len(network.parameters)
    fresh = getattr(module, "left_fresh", [])
    return {
        "model": f"{model.label}, {total:,} parameters" + (f", of which {trains:,} train" if trains < total else ""),
        "revision": locate(model)[1] if model.pretrained else "",
        "weights": f"loaded, {'but for these, which are left fresh: ' + listed(fresh, 10) if fresh else 'all of them'}"
        if model.weights or model.pretrained
        else "",
        "body": f"frozen; each sample's {client.example.shape[1]:,} features are computed once"
        if client.task.on_features
        else "",
        "sent": f"{4 * len(network.weights) / 1e6:.3g} MB to each neighbour in a round",
    }
