"""Write into a config what its defaults stand for today, so that a stored run means the same tomorrow."""

from collections.abc import Mapping
from typing import Any

from mpiunlearn.experiment.config import Config
from mpiunlearn.experiment.execution import with_group_size
from mpiunlearn.learning.models.hub import locate


def pinned(config: Config, earlier: Mapping[str, Any] | None) -> Config:
    """The config that a run records, given the stored config of the run that it resumes or branches from.

    A schedule keeps its length when `rounds` grows, or the rounds already trained would have had other rates.
    """
    train, model = config.train, config.model
    if earlier and earlier["train"].get("schedule") == train.schedule:
        train = train.spanning(earlier["train"]["schedule_rounds"] or 0)
    if train.together is None:
        together = earlier["train"].get("together") if earlier else with_group_size(config).train.together
        train = train.model_copy(update={"together": together})
    if earlier and "winograd" not in model.model_fields_set:
        model = model.model_copy(update={"winograd": earlier["model"].get("winograd", False)})
    if model.pretrained:
        if earlier and not model.revision and earlier["model"].get("pretrained") == model.pretrained:
            model = model.model_copy(update={"revision": earlier["model"]["revision"]})
        if earlier and "colours" not in model.model_fields_set:
            model = model.model_copy(update={"colours": earlier["model"].get("colours", model.colours)})
        model = model.model_copy(update={"revision": locate(model)[1]})
    traces = config.traces
    if earlier and "start" not in traces.synthetic.model_fields_set:
        synthetic = traces.synthetic.model_copy(update={"start": earlier["traces"]["synthetic"]["start"]})
        traces = traces.model_copy(update={"synthetic": synthetic})
    return config.model_copy(update={"train": train, "model": model, "traces": traces})
