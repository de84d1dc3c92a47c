"""Pick the executor for a rank's clients."""

import torch

from mpiunlearn.experiment import tracing
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.executors.grouped import GroupedExecutor
from mpiunlearn.learning.executors.plain import Executor
from mpiunlearn.learning.executors.shared import SharingExecutor


def choose_executor(experiment: Experiment, device: torch.device, clients: int) -> Executor:
    # A plugin could hold on to a module, or add to it, while other clients use it.
    kinds = [*map(type, experiment.policy.methods), *tracing.known(experiment).values()]
    may_share = clients > 1 and all(kind.__module__.startswith("mpiunlearn.") for kind in kinds)
    if experiment.config.train.together:
        return GroupedExecutor(device, experiment.config.train.together, may_share)
    return SharingExecutor(device) if may_share else Executor(device)
