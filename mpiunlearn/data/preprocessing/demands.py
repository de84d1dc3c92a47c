"""What a model asks of the data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Demands:
    """A pretrained model normalises its own inputs, so it wants them `unscaled`, and image files at its own `side`."""

    unscaled: bool = False
    side: int | None = None
    cropped: bool = False
    """Whether it takes the central square of an oblong image, rather than squeezing the whole."""
