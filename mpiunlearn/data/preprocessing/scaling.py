"""Input normalisation: from the config, from public data, or fitted on sums that a restart can take again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from mpiunlearn.common.settings import Settings

GREY = ([0.125], [0.3125])
COLOUR = ([0.5], [0.25])
ROUNDING = 1e-14
SLACK = 16.0
MOMENTS = ("count", "sum", "squares")
FEWEST_VALUES = 5
LARGEST = float(np.finfo(np.float32).max)

Sums = dict[str, list[float]]


class Statistics(Settings):
    mean: list[float] | dict[str, float]
    """What is subtracted: one number, one for each channel or feature, or a table's columns by name."""
    std: list[PositiveFloat] | dict[str, PositiveFloat]
    """What the difference is then divided by, in the same form."""


Normalise = Literal["auto", "none"] | Statistics


def sums_of(x: np.ndarray) -> Sums:
    """The count, sum and sum of squares of each feature or channel, over the values that are not missing."""
    sums: Sums = {key: [] for key in MOMENTS}
    for feature in range(x.shape[1]):
        values = x[:, feature].astype(np.float64).ravel()
        values = values[~np.isnan(values)].clip(-LARGEST, LARGEST)
        # fsum rounds once, so neither the order of the rows nor the processor matters.
        for key, value in zip(MOMENTS, (len(values), math.fsum(values), math.fsum(values**2)), strict=True):
            sums[key].append(float(value))
    return sums


def pooled(parts: Sequence[Sums]) -> Sums:
    """The sums of several clients' rows together. They have the same bits in any order."""
    return {key: list(map(math.fsum, zip(*(part[key] for part in parts), strict=True))) for key in MOMENTS}


@dataclass(frozen=True)
class Scaling:
    """(x - mean) / std per channel or feature, where an image's white is 1 and a missing value counts as the mean.

    The `constant` features never varied where the scaling was taken, so they have no known scale: a value more
    than `slack` from the mean counts as the mean too.
    """

    mean: list[float]
    std: list[float]
    constant: list[int] = field(default_factory=list)
    slack: float = 0.0

    @classmethod
    def fit(cls, sums: Sums) -> "Scaling":
        """The precise mean and deviation. Exports publish them, so the sums must be of public data."""
        count, total, squares = (np.array(sums[key], np.float64) for key in MOMENTS)
        mean = total / np.maximum(count, 1)
        variance = squares / np.maximum(count, 1) - mean**2
        varies = variance > ROUNDING * mean**2
        return cls(mean.tolist(), np.sqrt(np.where(varies, variance, 1)).tolist(), np.flatnonzero(~varies).tolist())

    @classmethod
    def coarse(cls, sums: Sums) -> "Scaling":
        """For clients' rows: the deviation rounded to a power of two, and the mean to a quarter of that.

        Exports publish the scaling, and two precise ones, from before and after an erasure, would give the record.
        """
        precise = cls.fit(sums)
        means, deviations, constant = [], [], []
        for feature, (count, total, squares) in enumerate(zip(*(sums[key] for key in MOMENTS), strict=True)):
            # Flags of 0 and 1 need no scale, and any would tell whether somebody has a rare one.
            mean, deviation = 0.0, 1.0
            is_flag = count >= FEWEST_VALUES and total == squares
            if count < FEWEST_VALUES or (feature in precise.constant and not is_flag):
                constant.append(feature)
            elif not is_flag:
                deviation = 2.0 ** round(math.log2(precise.std[feature]))
                mean = round(4 * precise.mean[feature] / deviation) * deviation / 4
            means.append(mean)
            deviations.append(deviation)
        return cls(means, deviations, constant)

    @classmethod
    def of_features(cls, x_test: np.ndarray) -> "Scaling":
        """As `fit`, for a public array. A constant feature, such as a corner pixel, keeps its small values."""
        x = x_test.astype(np.float64)
        varies = np.ptp(x, 0) > 0
        return cls(x.mean(0).tolist(), np.where(varies, x.std(0), 1).tolist(), np.flatnonzero(~varies).tolist(), SLACK)

    def apply(self, x: np.ndarray) -> np.ndarray:
        if x.dtype == np.uint8:
            x = x / np.float32(255)
        mean, std = self._broadcast(x)
        scaled = (x - mean) / std
        if self.constant:
            still = scaled[:, self.constant]
            scaled[:, self.constant] = np.where(abs(still) > self.slack, 0, still)
        if x.ndim == 2:
            scaled[np.isnan(scaled)] = 0
        return np.ascontiguousarray(scaled, dtype=np.float32)

    def undo(self, x: np.ndarray) -> np.ndarray:
        mean, std = self._broadcast(x)
        return x * std + mean

    def _broadcast(self, x: np.ndarray) -> list[np.ndarray]:
        return [np.array(v, x.dtype).reshape(-1, *[1] * (x.ndim - 2)) for v in (self.mean, self.std)]


IDENTITY = Scaling([0.0], [1.0])
