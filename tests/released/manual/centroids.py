import torch
from pydantic import PositiveInt

from mpiunlearn.methods import Method, Phase, Settings, Situation, Trace, Turn


class ClassSums(Trace):
    history_free = True

    class Options(Settings):
        steps: PositiveInt = 100

    def prepare(self) -> None:
        data = self.client.data
        members = torch.nn.functional.one_hot(data.y.cpu(), self.client.classes)
        rounded = (data.x.flatten(1).cpu() * self.options.steps).round().long()
        self.tensors = {"sums": members.T @ rounded, "counts": members.sum(0) * self.options.steps}


class Centroids(Method):
    """Make a linear model predict the class whose mean is nearest."""

    traces = (ClassSums,)
    scopes = ("client", "class", "sample")
    exact = True

    def phases(self, situation: Situation) -> list[Phase]:
        return [Phase("centroids", 1, self.solve, combine="none", restart=True, sum="class_sums")]

    def solve(self, turn: Turn) -> None:
        means = torch.tensor(turn.total["sums"] / turn.total["counts"].clip(1)[:, None])
        turn.network.parameters.copy_(torch.cat([means.flatten(), -means.square().sum(1) / 2]))
