"""A client's last linear layer, for methods that solve it rather than train it."""

import torch
from torch import Tensor, nn

from mpiunlearn.common.errors import InputError
from mpiunlearn.learning.models.features import Extractor
from mpiunlearn.learning.models.head import find_head
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.state import ClientState


class LastLayer:
    """Raises InputError for a model that does not end in one that trains. One output stands for two classes."""

    def __init__(self, client: ClientState) -> None:
        self._client, network, model = client, client.network, client.task.model
        with network.unchanged():
            head = find_head(network.module, client.example)
        if not (head and head.final):
            raise InputError(f"{model.key}: {model.label} does not end in a linear layer")
        layer = network.module.get_submodule(head.name)
        assert isinstance(layer, nn.Linear)
        self._layer, self.inputs, self.outputs = layer, layer.in_features, layer.out_features
        weight_place = network.place_of(layer.weight)
        if weight_place is None:
            raise InputError(f"model.trainable leaves the last linear layer, {head.name}, frozen")
        self.weight_place = weight_place
        """Where its weight lies in `network.weights`: outputs x inputs, row by row."""
        self.bias_place = None if layer.bias is None else network.place_of(layer.bias)

    def features(self, samples: Samples) -> Tensor:
        """What enters the layer under the present weights, a row for each sample."""
        client = self._client
        if client.task.on_features:
            return samples.x
        network, done = client.network, 0
        with network.unchanged(), network.precision():
            extract = Extractor(network.module.eval(), self._layer, client.example)
        rows = torch.empty(len(samples), self.inputs, device=client.device)
        for x in extract.batches(samples):
            # A module that changes itself must meet each batch as it met the first.
            with network.unchanged(), network.precision():
                rows[done : done + len(x)] = extract(x)
            done += len(x)
            client.progress(done, len(samples))
        return rows
