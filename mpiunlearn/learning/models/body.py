"""The frozen part of a model. The clients of a process share one copy of it, and of the features that it gives."""

import copy
import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from mpiunlearn.common.plugins import import_object
from mpiunlearn.learning.models.building import Shape, build_module, example_for
from mpiunlearn.learning.models.head import features_of, find_head
from mpiunlearn.learning.models.hub import locate, stamp
from mpiunlearn.learning.models.settings import ModelSettings


@dataclass(frozen=True)
class Recipe:
    """All that a body depends on. `seed` is that of the initial weights."""

    model: ModelSettings
    shape: Shape
    classes: int
    kind: str
    seed: int
    device: torch.device
    bfloat16: bool

    def __hash__(self) -> int:
        return hash((self.model.label, self.shape, self.seed))

    def build(self, seed: int) -> nn.Module:
        return build_module(self.model, self.shape, self.classes, seed, self.kind)


class Body:
    """`module` is the whole initial model, and never changes. With a `head`, nothing else trains."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.module = recipe.build(recipe.seed).to(recipe.device).eval()
        self.example = example_for(self.module, recipe.shape, recipe.kind)
        head = find_head(self.module, self.example.to(recipe.device)) if recipe.model.trainable == "head" else None
        self.head = head.name if head and head.final else None
        self._features: dict[tuple[int, bytes], Tensor] = {}

    @cached_property
    def digest(self) -> bytes:
        """Of the frozen parameters, which checkpoints do not hold."""
        total = hashlib.sha256()
        for parameter in self.module.parameters():
            if not parameter.requires_grad:
                total.update(parameter.contiguous().numpy(force=True).data)
        return total.digest()

    @property
    def width(self) -> int:
        """How many features enter the head."""
        head: Any = self.module.get_submodule(self.head or "")
        return head.in_features

    def part(self, seed: int) -> nn.Module:
        """What a client trains: the head alone, or a model whose frozen parameters are this body's."""
        frozen = {id(parameter): parameter for parameter in self.module.parameters() if not parameter.requires_grad}
        part = copy.deepcopy(self.module.get_submodule(self.head or ""), frozen)
        if seed != self.recipe.seed:
            drawn = self.recipe.build(seed).get_submodule(self.head or "")
            for ours, theirs in zip(part.parameters(), drawn.parameters(), strict=True):
                if ours.requires_grad:
                    ours.data = theirs.data
        return part

    def whole(self, part: nn.Module) -> nn.Module:
        """A model of its own, with this part in it."""
        if not self.head:
            return copy.deepcopy(part)
        return copy.deepcopy(self.module, {id(self.module.get_submodule(self.head)): copy.deepcopy(part)})

    def features(self, sample: Tensor) -> Tensor:
        """What enters the head. Each sample is computed once, whichever sets and clients it turns up in."""
        assert self.head is not None
        device, head = self.recipe.device, self.module.get_submodule(self.head)
        key = torch.get_num_threads(), hashlib.sha256(sample.contiguous().numpy().data).digest()
        if key not in self._features:
            with torch.autocast(device.type, torch.bfloat16, enabled=self.recipe.bfloat16):
                self._features[key] = features_of(self.module, head, sample.to(device))
        return self._features[key]

    def discard(self, rows: Tensor, keep: Tensor) -> None:
        """Forget that these features were ever computed."""
        gone, kept = ({row.tobytes() for row in each.numpy(force=True)} for each in (rows, keep))
        gone -= kept
        self._features = {k: row for k, row in self._features.items() if row.numpy(force=True).tobytes() not in gone}


def shared_body(recipe: Recipe) -> Body:
    """A file that was replaced, or a factory that a notebook defined anew, gives another body."""
    model = recipe.model
    origin = locate(model) if model.pretrained else import_object(model.name) if ":" in model.name else None
    return _body(recipe, origin, stamp(model.weights) if model.weights and model.weights.exists() else None)


@lru_cache(maxsize=2)
def _body(recipe: Recipe, *sources: object) -> Body:
    return Body(recipe)
