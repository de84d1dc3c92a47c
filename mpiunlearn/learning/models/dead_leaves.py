"""Made-up images whose small patches resemble those of photographs: discs of random colour, dropped on each other.

See "Occlusion Models for Natural Images" and "Learning to See by Looking at Noise".
"""

import numpy as np

SIZE, DISCS = 32, 150
SMALLEST, LARGEST = 2.25, 30.0
"""The discs' radii, in pixels."""
COLOURFULNESS = 0.4
"""How much a disc's channels differ, where the discs' brightness varies by 1."""
NOISE = 0.05


def dead_leaves(channels: int, rng: np.random.Generator) -> np.ndarray:
    """One image, as channels x SIZE x SIZE, with values of about mean 0 and deviation 1."""
    # With a density of 1 / radius**3, the image looks alike at all scales.
    squared_radii = 1 / rng.uniform(LARGEST**-2, SMALLEST**-2, DISCS)
    squared_radii[-1] = np.inf  # the background
    centres = rng.uniform(0, SIZE, (2, DISCS))
    colours = rng.normal(size=(DISCS, 1)) + COLOURFULNESS * rng.normal(size=(DISCS, channels))
    # Four points a pixel, which softens the edges.
    points = np.arange(0.25, SIZE, 0.5)[:, None]
    down, across = (points - centres[0]) ** 2, (points - centres[1]) ** 2
    topmost = (down[:, None] + across[None] < squared_radii).argmax(2)
    image = colours[topmost].reshape(SIZE, 2, SIZE, 2, channels).mean((1, 3))
    return image.transpose(2, 0, 1) + NOISE * rng.normal(size=(SIZE, SIZE))
