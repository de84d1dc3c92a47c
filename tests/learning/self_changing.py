"""Models whose `forward` changes their own tensors, and recurrent ones."""

import math

import torch
from torch import nn

LIMIT = 0.5
WAYS = ["data", "set_", "in place", "parameter"]


class MaxNorm(nn.Linear):
    """No row of the weight is longer than `LIMIT`, as in EEGNet."""

    def __init__(self, inputs, outputs, way):
        super().__init__(inputs, outputs)
        self.way = way

    def forward(self, x):
        with torch.no_grad():
            bounded = self.weight.renorm(2, 0, LIMIT)
            if self.way == "data":
                self.weight.data = bounded
            elif self.way == "set_":
                self.weight.set_(bounded)
            elif self.way == "in place":
                self.weight.data.copy_(bounded)
            else:
                self.weight = nn.Parameter(bounded)
        return super().forward(x)


class Running(nn.Module):
    """Scales by a running mean, which it then replaces, even in evaluation. Backward needs the old one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("size", torch.ones(()))
        self.register_buffer("count", torch.tensor(1))

    def forward(self, x):
        y = x / self.size
        self.count += 1
        self.size = self.size + (x.detach().abs().mean() - self.size) / self.count
        return y


def constrained(shape, classes, way="data"):
    return nn.Sequential(nn.Flatten(), MaxNorm(math.prod(shape), 12, way), Running(), MaxNorm(12, classes, way))


class Recurrent(nn.Module):
    """Reads an image row by row. It notes whether cuDNN was allowed in each pass."""

    def __init__(self, shape, classes, kind="LSTM"):
        super().__init__()
        self.rnn = getattr(nn, kind)(shape[-1], 6, 2, batch_first=True)
        self.head, self.cudnn = nn.Linear(6, classes), []

    def forward(self, x):
        self.cudnn.append(torch.backends.cudnn.enabled)
        self.rnn.flatten_parameters()
        return self.head(self.rnn(x.flatten(1, -2))[0][:, -1])
