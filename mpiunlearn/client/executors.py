"""Pick the executor for a rank's clients."""

import torch

from mpiunlearn.experiment.execution import has_plugins
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.executors.grouped import GroupedExecutor
from mpiunlearn.learning.executors.plain import Executor
from mpiunlearn.learning.executors.resident import ResidentExecutor
from mpiunlearn.learning.executors.shared import SharingExecutor


def choose_executor(experiment: Experiment, device: torch.device, clients: int) -> Executor:
    if device.type == "cuda":
        return ResidentExecutor(device, has_plugins(experiment))
    if has_plugins(experiment):
        return Executor(device)
    if (size := experiment.config.train.together or 1) > 1:
        return GroupedExecutor(device, size)
    return SharingExecutor(device) if clients > 1 else Executor(device)
