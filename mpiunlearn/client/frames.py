"""A client's message on its way out, and its neighbours' on their way in."""

import math
from collections.abc import Mapping

import msgspec

from mpiunlearn.client.client import Client
from mpiunlearn.client.training import finish_round
from mpiunlearn.common.arrays import pack
from mpiunlearn.common.errors import RunError
from mpiunlearn.data.preprocessing.encoding import Encoding
from mpiunlearn.learning.algorithms.base import Inbox
from mpiunlearn.learning.executors.plain import MessageLayout
from mpiunlearn.protocol.messages import Buffer, Frame
from mpiunlearn.protocol.timeline import Step


def frame(client: Client, step: Step, tick: int, greets_joiner: bool, caches: bool, averaged: int | None) -> Frame:
    """What the client sends to its neighbours in this tick.

    A hub has combined already, and its message stands for `averaged` samples.
    """
    with client.meter("exchange"):
        silent = client.state.algorithm.counts_samples and client.sits_out and averaged is None
        sends = client.has_weights and (greets_joiner or (step.mixes and not silent))
        layout, payload = _message(client, step) if sends else ([], b"")
        traces = client.traces.for_others([]) if caches else {}
        return Frame(
            tick,
            client.generation,
            samples=(averaged or _own_samples(client)) if step.mixes else 0,
            layout=layout,
            tensors=payload,
            cache=pack(traces) if traces else b"",
            greeting=msgspec.json.encode(client.state.task.encoding) if greets_joiner else b"",
        )


def absorb(client: Client, step: Step, frames: Mapping[int, Frame], degree: int, hub: int | None) -> int | None:
    """Combine the neighbours' messages, and return for how many samples the result stands.

    A client that has just joined has nothing to combine, and adopts a neighbour's model.
    """
    with client.meter("exchange"):
        frames = {sender: each for sender, each in frames.items() if len(each.tensors)}
        if not client.has_weights and frames:
            sender, first = next(iter(frames.items()))
            _adopt(client, sender, first.layout, first.tensors, first.greeting)
            client.generation = first.generation
        elif client.has_weights and step.mixes:
            inbox = _inbox(client, step, frames, degree, hub)
            finish_round(client, client.state.algorithm.combine(client.state, inbox))
            return sum(inbox.samples.values())
        return None


def model(client: Client, step: Step) -> bytes:
    """The client's message and the encoding that it goes with, for all others to adopt."""
    return msgspec.msgpack.encode((*_message(client, step), msgspec.json.encode(client.state.task.encoding)))


def adopt_model(client: Client, sender: int, model: Buffer) -> None:
    _adopt(client, sender, *msgspec.msgpack.decode(model, type=tuple[list, memoryview, bytes]))


def _message(client: Client, step: Step) -> tuple[MessageLayout, Buffer]:
    """A model that is not finite is never sent, nor is anything made of it."""
    state = client.state
    message = state.algorithm.message(state)
    distinct = {id(tensor): tensor for tensor in (state.network.peek(), *message.values())}
    floats = (tensor.reshape(-1) for tensor in distinct.values() if tensor.is_floating_point())
    if not math.isfinite(sum(values.dot(values) for values in floats)):
        raise RunError(
            f"client {client.id}'s model is no longer finite, in phase {step.label} after round {step.round};"
            " it was not sent. The rate of that phase is probably too high"
        )
    return client.executor.to_bytes(message)


def _adopt(client: Client, sender: int, layout: MessageLayout, payload: Buffer, encoding: bytes) -> None:
    # The encoding comes first, since it may give the model another shape.
    if encoding:
        client.set_encoding(Encoding(**msgspec.json.decode(encoding)))
    client.state.algorithm.adopt(client.state, sender, client.executor.to_tensors(layout, payload))
    client.has_weights = True


def _inbox(client: Client, step: Step, frames: Mapping[int, Frame], degree: int, hub: int | None) -> Inbox:
    # A crash may have cut short the news of a restart, or of another shape of model.
    size = sum(tensor.nbytes for tensor in client.state.algorithm.message(client.state).values())
    frames = {
        s: each for s, each in frames.items() if (each.generation, len(each.tensors)) == (client.generation, size)
    }
    return Inbox(
        {sender: client.executor.to_tensors(each.layout, each.tensors) for sender, each in frames.items()},
        {sender: each.degree for sender, each in frames.items()} | {client.id: degree},
        {sender: each.samples for sender, each in frames.items()} | {client.id: _own_samples(client)},
        len(step.members),
        hub,
    )


def _own_samples(client: Client) -> int:
    return len(client.state.data) if client.state.algorithm.counts_samples and not client.sits_out else 0
