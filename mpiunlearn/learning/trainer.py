"""What one client has to learn with: a network, data and seeds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from mpiunlearn.common.arrays import nest, under
from mpiunlearn.common.errors import InputError
from mpiunlearn.common.seeds import EVERYONE, generator
from mpiunlearn.data.survey import Survey
from mpiunlearn.learning.adamw import AdamW
from mpiunlearn.learning.body import Body, Recipe, shared_body
from mpiunlearn.learning.models.building import Shape, build_module, example_for
from mpiunlearn.learning.models.head import features_of, find_head
from mpiunlearn.learning.models.settings import ModelSettings
from mpiunlearn.learning.network import SGD, Loss, Network
from mpiunlearn.learning.public_features import public_features
from mpiunlearn.learning.samples import Arrays, Samples
from mpiunlearn.learning.sharing import Commons, SharedNetwork
from mpiunlearn.learning.training import Descent, LocalStep, TrainSettings, alone, local_descent, loss_for

CPU = torch.device("cpu")


class Source(Protocol):
    def shard(self, client: int) -> Mapping[str, np.ndarray]: ...

    def reference(self) -> Arrays: ...

    def survey(self, client: int) -> Survey: ...


@dataclass
class Trainer:
    """What one client has to learn with.

    `share` is this client's part in the average model, and `own_weight` its part in its own.

    `shape` and `kind` describe the data. What `network` takes may differ: text becomes tokens, and under a frozen
    body `network` is the head alone and takes features. `progress` hears how many of a set's features are done.
    """

    id: int
    seed: int
    device: torch.device
    model: ModelSettings
    train: TrainSettings
    shape: Shape
    classes: int
    """How many classes there are."""
    flip: bool
    source: Source
    kind: str = "images"
    share: float = 1.0
    own_weight: float = 1.0
    progress: Callable[[int, int], None] = lambda done, total: None
    commons: Commons | None = None
    _adamw: AdamW | None = None

    @cached_property
    def network(self) -> Network:
        """The client's model."""
        return SharedNetwork(self.commons) if self.commons else self.fresh_network()

    @cached_property
    def data(self) -> Samples:
        """The client's samples, less what has been forgotten."""
        return self.samples(self.source.shard(self.id))

    @property
    def has_data(self) -> bool:
        """Whether `data` has been loaded."""
        return "data" in vars(self)

    @cached_property
    def reference(self) -> Samples:
        return self.samples(self.source.reference())

    @cached_property
    def body(self) -> Body | None:
        """The frozen part, unless everything trains."""
        return None if self.model.trainable == "all" else shared_body(self._recipe(self.model))

    # Inputs.

    @property
    def on_features(self) -> bool:
        """Whether `network` is the head of a frozen body."""
        return self.body is not None and self.body.head is not None

    @property
    def input_kind(self) -> str:
        """What `network` takes: images, features, series or tokens."""
        return "features" if self.on_features else "tokens" if self.kind == "text" else self.kind

    @cached_property
    def example(self) -> Tensor:
        """A batch that `network` takes, made of nobody's data."""
        if self.on_features:
            return example_for(self.network.module, self.network.layout[0][1][1:], "features").to(self.device)
        return example_for(self.network.module, self.shape, self.kind).to(self.device)

    def samples(self, arrays: Mapping[str, Any], public: bool = False) -> Samples:
        """Samples as the data gives them, in the form that `network` takes. `public` ones may be cached on disk."""
        if self.kind == "text":
            module: Any = self.body.module if self.body else self.network.module
            arrays = {"x": module.tokens(arrays["x"]).numpy(), "y": arrays["y"]}
        if not (self.body and self.on_features):
            return Samples.from_arrays(arrays, self.device)
        raw = Samples.from_arrays(arrays, CPU)
        if public and len(raw):
            return Samples(public_features(self.body, raw, self.progress), raw.labels)
        return Samples(self._each(raw, self.body.features), raw.labels)

    # The last layer.

    @cached_property
    def _head_name(self) -> str:
        head = find_head(self.network.module, self.example)
        if not (head and head.final):
            raise InputError(f"{self.model.key}: {self.model.label} does not end in a linear layer")
        return head.name

    @property
    def head(self) -> nn.Linear:
        """The last linear layer. Its tensors are views of `network.weights`; one output stands for two classes."""
        layer = self.network.module.get_submodule(self._head_name)
        assert isinstance(layer, nn.Linear)
        return layer

    @property
    def head_places(self) -> tuple[slice, slice | None]:
        """Where the head's weight (outputs x features, row by row) and its bias, if any, lie in `network.weights`."""
        head, place_of = self.head, self.network.place_of
        if (weight := place_of(head.weight)) is None:
            raise InputError(f"model.trainable leaves the last linear layer, {self._head_name}, frozen")
        return weight, None if head.bias is None else place_of(head.bias)

    def features(self, samples: Samples) -> Tensor:
        """What enters `head` under the present weights, a row per sample. No row depends on another sample."""
        if self.on_features:
            return samples.x
        head, module = self.head, self.network.module.eval()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.network.bfloat16):
            return self._each(samples, lambda sample: features_of(module, head, sample))

    def _each(self, samples: Samples, features: Callable[[Tensor], Tensor]) -> Tensor:
        rows = torch.empty(len(samples), self.head.in_features, device=self.device)
        for index, sample in enumerate(sample for piece in samples.pieces() for sample in piece):
            rows[index] = features(sample)
            self.progress(index + 1, len(samples))
        return rows

    # Training, and all that it changes.

    def local_steps(
        self, data: Samples, round: int, rng: np.random.Generator, observe: Callable[[LocalStep], None] | None = None
    ) -> Tensor:
        """The steps of a training round, and their mean loss."""
        return alone(self.descent(data, round, rng, observe))

    def descent(
        self, data: Samples, round: int, rng: np.random.Generator, observe: Callable[[LocalStep], None] | None = None
    ) -> Descent[Tensor]:
        optimiser, loss = self.optimiser(round), self.loss_on(data)
        return local_descent(self.network, data, self.train, self.flip, rng, observe, optimiser, loss)

    def loss_on(self, data: Samples, smoothing: float = 0.0) -> Loss:
        """Training's loss, with its class weights, for batches from these samples."""
        return loss_for(self.train, data, self.classes, smoothing)

    def optimiser(self, round: int) -> SGD | AdamW:
        """At this round's rate. SGD's momentum starts afresh, and AdamW's moments go on."""
        train, parameters = self.train, self.network.parameters
        if train.optimizer != "adamw":
            return SGD(parameters, train.rate(round), train.momentum, train.weight_decay)
        self._adamw = self._adamw or AdamW(parameters, train.lr, train.weight_decay)
        self._adamw.tensor, self._adamw.lr = parameters, train.rate(round)
        return self._adamw

    def restart(self) -> None:
        """Go back to before the first step. A module that could keep anything is built anew."""
        if self.commons:
            self.network.borrow(self.commons.initial)
        else:
            self.network.install(self._module(self.model, 0))
        self._adamw = None

    def state(self) -> Arrays:
        return {"weights": self.network.array()} | self.beside_weights()

    def beside_weights(self) -> Arrays:
        state = nest("module", self.network.leftovers.state())
        state |= {"body": np.frombuffer(self.body.digest, np.uint8)} if self.body else {}
        return state | nest("optimiser", self._adamw.state() if self._adamw else {})

    def load(self, state: Arrays) -> None:
        if self.body and "body" in state and state["body"].tobytes() != self.body.digest:
            source = f"model.weights: {self.model.weights}" if self.model.weights else self.model.label
            raise InputError(f"{source} no longer gives the frozen weights that the run was trained on")
        self.network.load(state["weights"])
        self.network.leftovers.load(under("module", state))
        self._adamw = None
        if (moments := under("optimiser", state)) and self.train.optimizer == "adamw":
            self._adamw = AdamW(self.network.parameters, self.train.lr, self.train.weight_decay)
            self._adamw.load(moments)

    def drop_data(self, for_good: bool = False) -> None:
        """Hold no samples. Unless it is `for_good`, those that the source still has are read again at once."""
        before = vars(self).pop("data", None)
        vars(self).pop("reference", None)
        if before is not None and self.body and self.on_features:
            self.body.discard(before.x, keep=before.x[:0] if for_good else self.data.x)
        elif before is not None and not for_good:
            _ = self.data

    def rng(self, purpose: str, step: int = 0) -> np.random.Generator:
        return generator(self.seed, self.id, purpose, step)

    # Models.

    def whole_model(self) -> nn.Module:
        """The present model, for inputs as the data gives them: a tensor, or a list of texts."""
        return (self.body.whole(self.network.module) if self.body else self.network.module).eval()

    def fresh_network(self, draw: int = 0, model: ModelSettings | None = None) -> Network:
        """Draw 0 is the network that all clients start from. Other draws differ from it only in what trains.

        Another `model` is built for the inputs that `network` takes.
        """
        model = model or self.model
        bfloat16 = self.train.precision == "bfloat16"
        return Network(self._module(model, draw), self.device, model.chunk, bfloat16, model.trainable != "all")

    def _module(self, model: ModelSettings, draw: int) -> nn.Module:
        if model.trainable != "all":
            body = self.body if model is self.model else None
            return (body or shared_body(self._recipe(model))).part(self._seed(draw))
        if self.on_features:
            return build_module(model, tuple(self.example.shape[1:]), self.classes, self._seed(draw), "features")
        return self._recipe(model).build(self._seed(draw))

    def _recipe(self, model: ModelSettings) -> Recipe:
        bfloat16 = self.train.precision == "bfloat16"
        return Recipe(model, self.shape, self.classes, self.kind, self._seed(0), self.device, bfloat16)

    def _seed(self, draw: int) -> int:
        return int(generator(self.seed, EVERYONE, "initial weights", draw).integers(2**62))
