"""Make a `Predictor` of a run or an export."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.names import client_number
from mpiunlearn.data.preprocessing.encoding import Encoding
from mpiunlearn.data.settings import DataSettings
from mpiunlearn.experiment.exports import export_facts
from mpiunlearn.learning.models.head import logits_in
from mpiunlearn.learning.models.pretrained import load_pretrained
from mpiunlearn.learning.models.settings import ModelSettings
from mpiunlearn.learning.settings import TrainSettings
from mpiunlearn.learning.tasks.classification import Classification
from mpiunlearn.results.left_out import left_out, left_out_warnings
from mpiunlearn.results.predictor import READING_KEYS, Predictor
from mpiunlearn.results.unserved import all_served
from mpiunlearn.store.folder import RunFolder
from mpiunlearn.store.migrations.exports import upgraded_facts
from mpiunlearn.store.stored import client_or_average, last_tick, stored_encoding, stored_experiment


def load_predictor(path: Path, client: int | str | None = None) -> Predictor:
    if RunFolder(path).manifest_file.is_file():
        return _from_run(RunFolder(path), client)
    facts = export_facts(path)
    if facts is None:
        cause = "is neither a run's folder nor an export of mpiunlearn" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}")
    if client is not None:
        raise InputError(f"--client: {path} is an export, which holds one model; name a client only with a run")
    for doubt in left_out_warnings(facts.get("left_out", [])):
        warnings.warn(doubt, stacklevel=3)
    return _from_export(path, upgraded_facts(facts, path))


def _from_run(folder: RunFolder, client: int | str | None) -> Predictor:
    experiment = stored_experiment(folder, initial_weights=False)
    if client is not None:
        client = client_number(experiment.names, experiment.clients, client, "--client")
    with all_served(folder, client) as doubts:
        tick = last_tick(folder)
        doubts += left_out_warnings(left_out(folder, tick))
        state = client_or_average(experiment, folder, tick, client)
        encoding = stored_encoding(experiment, folder, tick)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=4)
    reading = experiment.config.data
    if state.algorithm.averages:
        return _with_module(state.whole_model(), encoding, reading)

    def logits(inputs: np.ndarray) -> Tensor:
        """An ensemble is more than one module."""
        return state.outputs(state.samples({"x": inputs, "y": np.zeros(len(inputs))}))

    return Predictor(encoding, reading, logits)


def _from_export(path: Path, facts: Mapping[str, Any]) -> Predictor:
    try:
        encoding = Encoding(**facts["encoding"])
        reading = DataSettings(**{key: value for key, value in facts["reading"].items() if key in READING_KEYS})
        model = ModelSettings(**facts["model"])
        if path.is_dir():
            module = _module_in_folder(path, model, encoding)
        else:
            module = _module_in_file(path, model, encoding, facts["seed"])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path} is damaged, or the code of its model has changed: {cause}") from error
    return _with_module(module, encoding, reading)


def _module_in_file(path: Path, model: ModelSettings, encoding: Encoding, seed: int) -> nn.Module:
    """The file has every weight, with adapters merged. The seed gives what a module draws and does not store."""
    trainable = "all" if model.trainable == "lora" else model.trainable
    plain = model.model_copy(update={"weights": None, "trainable": trainable})
    task = Classification(encoding, plain, TrainSettings(), seed)
    module = task.body.whole(task.new_module()) if task.body else task.new_module()
    module = module.float()
    module.load_state_dict(load_file(path))
    return module


def _module_in_folder(path: Path, model: ModelSettings, encoding: Encoding) -> nn.Module:
    preparation = model.model_dump(include={"image_size", "colours", "max_tokens"})
    own = ModelSettings(pretrained=str(path.absolute()), **preparation)
    module = load_pretrained(own, encoding.kind, len(encoding.classes))
    if module.left_fresh:
        raise ValueError(f"it lacks {module.left_fresh[0]}")
    return module


def _with_module(module: nn.Module, encoding: Encoding, reading: DataSettings) -> Predictor:
    module.eval()

    def logits(inputs: np.ndarray) -> Tensor:
        return logits_in(module(list(inputs) if encoding.kind == "text" else torch.tensor(inputs)))

    return Predictor(encoding, reading, logits, getattr(module, "prediction_batch", None))
