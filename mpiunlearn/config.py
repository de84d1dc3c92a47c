"""A run's config: the schema, and loading it from a file with overrides."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from mpiunlearn.data.backdoor import BackdoorSettings
from mpiunlearn.data.federation import DataSettings
from mpiunlearn.documents import flattened, locate, overridden, read_mapping, validated
from mpiunlearn.graphs import GraphSettings
from mpiunlearn.learning.models import ModelSettings
from mpiunlearn.learning.training import TrainSettings
from mpiunlearn.methods.policy import MethodChoice, UnlearningSettings
from mpiunlearn.scenario import EventSettings
from mpiunlearn.settings import Settings, canonical
from mpiunlearn.traces import TraceSettings

PATH_KEYS = ("data.root", "data.path", "graph.path", "model.weights")
MOST_ROUNDS = 1_000_000


class EvaluationSettings(Settings):
    every: PositiveInt = 5
    samples: PositiveInt | None = 1000
    audit_samples: PositiveInt | None = 2000


class CheckpointSettings(Settings):
    every: PositiveInt = 10
    keep: PositiveInt = 2


class FailureSettings(Settings):
    timeout: PositiveFloat = 60.0


class Config(Settings):
    format_version: Literal[1] = 1
    seed: int = Field(default=0, ge=0, lt=2**32)
    rounds: int = Field(default=30, ge=0, le=MOST_ROUNDS)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: PositiveInt | None = None
    transport: Literal["mpi", "memory"] = "mpi"
    data: DataSettings = DataSettings()
    graph: GraphSettings = GraphSettings()
    mixing: Literal["metropolis", "fedavg"] = "metropolis"
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    traces: TraceSettings = TraceSettings()
    unlearning: UnlearningSettings = UnlearningSettings()
    backdoor: BackdoorSettings | None = None
    evaluation: EvaluationSettings = EvaluationSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    failures: FailureSettings = FailureSettings()
    events: list[EventSettings] = []

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def load_config(source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Config:
    document, where = (source, "config") if isinstance(source, Mapping) else (read_document(source), source)
    return validated(Config, with_overrides(document, overrides or {}), where)


def read_document(name: str | Path, beside: Path = Path()) -> dict[str, Any]:
    path, folder = locate(name, beside)
    document = read_mapping(path)
    return overridden(document, anchored(document, folder))


def anchored(document: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """The document's paths, by dotted key, with relative ones made to start from `folder`."""
    paths = {key: value for key, value in flattened(document).items() if key in PATH_KEYS and isinstance(value, str)}
    return {key: str(folder / os.path.expanduser(os.path.expandvars(path))) for key, path in paths.items()}


def with_overrides(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides. Choosing another method or data set drops what belonged to the old one."""
    document = dict(document)
    if isinstance(document.get("unlearning"), str):
        document["unlearning"] = {"method": document["unlearning"]}
    for key, schema in (("unlearning", UnlearningSettings), ("unlearning.fallback", MethodChoice)):
        flat, method = flattened(document), overrides.get(f"{key}.method")
        old = flat.get(f"{key}.method", schema.model_fields["method"].default)
        if method is not None and canonical(method, [old]) != old:
            section = document.get(key) if key == "unlearning" else None
            kept = {k: v for k, v in section.items() if k in schema.model_fields} if isinstance(section, dict) else {}
            document = overridden(document, {key: kept})
    if "data.name" in overrides:
        document = overridden(document, {"data.path": None})
    if "graph.kind" in overrides or "graph.path" in overrides:
        document = overridden(document, {"graph.path" if "graph.kind" in overrides else "graph.clients": None})
    return overridden(document, overrides)
