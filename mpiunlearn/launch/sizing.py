"""How many ranks a run gets if its config does not say: one for each client, unless the machine cannot hold that."""

import os

import psutil
import torch

from mpiunlearn.experiment.config import Config
from mpiunlearn.experiment.owners import clients_of

MOST_RANKS_PER_CORE = 24
MEMORY_PER_RANK = 150e6
GPU_MEMORY_PER_RANK = 750e6
"""Most of it is the rank's CUDA context."""


def sized(config: Config, hosts: int = 1) -> Config:
    """The config with `ranks` set, if the clients must share them. Each host is taken to be like this one."""
    if config.ranks or config.transport == "memory":
        return config
    if config.failures.on_crash == "unlearn":
        return config  # a rank's death would erase all its clients, which only the user can accept
    cores, gpus = _cores(), 0 if config.device == "cpu" else torch.cuda.device_count()
    most = min(MOST_RANKS_PER_CORE * cores, psutil.virtual_memory().total / MEMORY_PER_RANK)
    if gpus:
        most = min(most, gpus * torch.cuda.get_device_properties(0).total_memory / GPU_MEMORY_PER_RANK)
    clients = clients_of(config)
    if clients <= most * hosts:
        return config
    return config.model_copy(update={"ranks": min(clients, (gpus or cores) * hosts)})


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
