"""The plan that `mpiunlearn check` prints."""

import os

import torch

from mpiunlearn.client.executors import choose_executor
from mpiunlearn.common.console import say, table
from mpiunlearn.data.files.columns import numeric_columns
from mpiunlearn.data.names import listed
from mpiunlearn.experiment.checks.everything import check
from mpiunlearn.experiment.checks.model import check_first_batch, model_lines
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.learning.device import CPU
from mpiunlearn.learning.models.convnet import ConvNet
from mpiunlearn.protocol.events import EventType
from mpiunlearn.protocol.topology import diameter


def show_plan(experiment: Experiment) -> None:
    unseen = _unseen_sites(experiment)
    warnings = [
        f"{key} was NOT CHECKED: {path} does not exist on this machine. Mend the path, or `run` will refuse it;"
        " it is right only if the file lies on the node where that client will run"
        for key, path in map(experiment.config.data.site, unseen)
    ]
    if len(unseen) == experiment.clients:
        say(*(f"warning: {warning}" for warning in warnings), "no site can be seen from here; run check beside one")
        return
    if unseen:
        seen = {client: experiment.survey(client) for client in range(experiment.clients) if client not in unseen}
        surveys = [seen.get(client) or seen[min(seen)].blank() for client in range(experiment.clients)]
        experiment = Experiment(experiment.config, experiment.graph, surveys=surveys)
    # What was not checked comes last, where it is seen.
    warnings = check(experiment) + warnings
    if experiment.config.data.sites:
        check_first_batch(experiment, [client for client in range(experiment.clients) if client not in unseen])
    config, data, graph = experiment.config, experiment.description, experiment.graph
    sizes = [sum(counts) for counts in data.class_counts]
    fallback = config.unlearning.fallback.method if config.unlearning.fallback else "none"
    steps = config.train.steps_for(max(sizes))
    lines = {
        **_data_lines(experiment),
        "graph": f"{len(graph)} clients, {graph.number_of_edges()} edges, diameter {diameter(graph)},"
        f" {config.mixing} mixing",
        "nodes": listed((f"{name} is client {n}" for n, name in enumerate(graph.graph.get("names", ()))), 64),
        **model_lines(experiment),
        "training": f"{config.rounds} rounds of up to {steps} steps, {config.train.in_words()}",
        "computing": _computing(experiment),
        "unlearning": f"{config.unlearning.method}, with fallback {fallback}",
        "traces": ", ".join(experiment.traces) or "none",
    }
    say(*(f"{name:<11}{text}" for name, text in lines.items() if text))
    attempts = experiment.script.timeline([]).attempts
    rows = []
    for event in experiment.script.events:
        serial = event.serial if event.action == EventType.FORGET else event.incarnation
        jobs = (a.job for a in attempts if any(r.key == (event.action, event.client, serial) for r in a.job.requests))
        phases = [f"{phase.rounds} x {phase.name}" for job in jobs for phase in job.phases]
        unannounced = f"noticed after {config.failures.timeout:g} s" if event.action.is_death else ""
        client = "all" if event.client < 0 else experiment.name_of(event.client)
        rows.append([event.round, client, event.action, ", ".join(phases) or unannounced])
    say(*([table(["round", "client", "action", "then"], rows)] if rows else []), *(f"warning: {w}" for w in warnings))


def _computing(experiment: Experiment) -> str:
    """What the engine picks on this machine."""
    config, client = experiment.config, experiment.client(0)
    ranks = 1 if config.transport == "memory" else config.ranks or experiment.clients
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    executor = choose_executor(experiment, torch.device("cuda", 0) if on_gpu else CPU, -(-experiment.clients // ranks))
    shares = "a rank for each client" if ranks == experiment.clients else f"{ranks} shared rank{'s' * (ranks > 1)}"
    parts = [f"{shares} on the {'GPU' if on_gpu else 'CPU'}", executor.in_words(client)]
    if isinstance(module := client.network.module, ConvNet) and not on_gpu:
        parts.append(module.kernels_in_words())
    return "; ".join(parts)


def _unseen_sites(experiment: Experiment) -> list[int]:
    """A site may lie on the disk of another node, unless all clients are to run in this process."""
    config = experiment.config
    elsewhere = range(experiment.clients if config.data.sites and config.transport == "mpi" else 0)
    return [client for client in elsewhere if not os.path.exists(config.data.site(client)[1])]


def _data_lines(experiment: Experiment) -> dict[str, str]:
    settings, data = experiment.config.data, experiment.description
    sizes = [sum(counts) for counts in data.class_counts]
    shards = [str(size) if data.knows(client) else "?" for client, size in enumerate(sizes)]
    named = [f"{shards[client]} (client {client} is {name})" for client, name in enumerate(data.client_names)]
    source = f"{len(sizes)} sites" if settings.sites else settings.path or settings.name
    shape = f" of shape {'x'.join(map(str, data.shape))}" if data.shape else ""
    pixels = f", white at {data.white}" if data.kind == "images" else ""
    lines = {
        "data": f"{source}: {sum(sizes):,} samples{shape}{pixels}, {len(data.classes)} classes",
        "kind": data.kind + (", standardised with the clients' summed moments" if data.fitted else ""),
        "classes": listed(data.classes, 10),
        "numbers": listed(numeric_columns(data.columns)),
        "categories": listed(f"{name} ({listed(levels, 5)})" for name, levels in data.columns.items() if levels),
        "shards": f"{'sites' if settings.sites else settings.partition.kind}: {listed(named or shards, 64)}",
        "held out": listed(size if data.knows(client) else "?" for client, size in enumerate(data.held_out or ())),
    }
    return {name: text for name, text in lines.items() if text}
