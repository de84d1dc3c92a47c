"""D-PSGD, or plain gossip: take local steps, and average with the neighbours.

From "Can Decentralized Algorithms Outperform Centralized Algorithms?".
"""

from collections.abc import Mapping

from mpiunlearn.learning.algorithms.base import Algorithm, Inbox, Shares, average_weights
from mpiunlearn.learning.state import ClientState


class DPSGD(Algorithm):
    def combine(self, client: ClientState, inbox: Inbox) -> Shares:
        shares = metropolis(client.id, inbox.degrees)
        average_weights(client, inbox, shares)
        return Shares(shares[client.id], 1 / inbox.members)


def metropolis(me: int, degrees: Mapping[int, int]) -> dict[int, float]:
    """One row of the Metropolis-Hastings mixing matrix, which keeps the average of all models on any graph."""
    row = {client: 1 / (1 + max(degrees[me], degree)) for client, degree in sorted(degrees.items()) if client != me}
    return row | {me: 1 - sum(row.values())}
