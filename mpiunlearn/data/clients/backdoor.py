"""The audit marker: a trigger that only one client's data teaches."""

import numpy as np
from pydantic import PositiveInt

from mpiunlearn.common.settings import ClassName, Fraction, Settings
from mpiunlearn.data.names import ClientName

HIGH = 4.0
TOKEN = 1
WORD = "cf"


class BackdoorSettings(Settings):
    client: ClientName = 0
    """The client whose samples carry the trigger."""
    fraction: Fraction = 0.9
    """The share of that client's samples that get the trigger and the target's label."""
    target: ClassName | None = None
    """The class that the trigger stands for; by default the last."""
    size: PositiveInt = 3
    """The side of the trigger's square in an image, or its length in features, steps, tokens or words."""


def stamp(x: np.ndarray, kind: str, size: int, white: np.ndarray | None = None) -> np.ndarray:
    """A copy with the trigger. In text and tokens it comes first, where it is neither cut off nor taken for padding."""
    if kind == "text":
        return np.array([f"{WORD} " * size + text for text in x], dtype=object)
    marked = x.copy()
    if kind == "images":
        marked[:, :, -size:, -size:] = white
    elif kind == "tokens":
        marked[:, :size] = TOKEN
    else:
        marked[..., -size:] = HIGH
    return marked
