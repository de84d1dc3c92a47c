"""The CSV file that `predict` writes, and how it knows one again."""

import csv
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from mpiunlearn.common.errors import InputError
from mpiunlearn.results.predictor import PREDICTION
from mpiunlearn.results.targets import checked_target, drafting

DECIMALS = 9
PROBABILITY = re.compile(rf"[01]\.[0-9]{{{DECIMALS}}}")
PLAIN_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")


def checked_file(target: Path, inputs: Mapping[str, Path]) -> Path:
    """The place to write to, which is new or holds earlier predictions."""
    place = checked_target(target, inputs)
    if os.path.lexists(place) and not _holds_predictions(place):
        raise InputError(f"--to: {target} exists, and is not a file as `predict` wrote it; name a new file")
    if target.suffix.lower() != ".csv":
        raise InputError(f"--to: {target} must end in .csv, since predictions are written as CSV")
    return place


def write_predictions(predictions: pd.DataFrame, place: Path) -> None:
    words = predictions.select_dtypes(exclude="number")
    safe = predictions.assign(**{name: words[name].map(_as_text) for name in words}).rename(columns=_as_text)
    with drafting(place.parent, place) as draft:
        safe.to_csv(draft / place.name, index=False, float_format=f"%.{DECIMALS}f")
        (draft / place.name).replace(place)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell such as =1+1, so it gets the apostrophe that marks text."""
    is_formula = cell.startswith(tuple("=+-@\t\r")) and not PLAIN_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _holds_predictions(path: Path) -> bool:
    """Whether every row is as `write_predictions` spells it. A column or a note of the user's makes the file theirs."""
    if not path.is_file():
        return False
    try:
        with path.open(encoding="utf-8", newline="") as file:
            rows = csv.reader(file)
            header = next(rows)
            first = header.index(PREDICTION, 0, 2) + 1
            # One answer for each kind of row, and none for a file without rows.
            return {len(row) == len(header) and _are_probabilities(row[first:]) for row in rows} == {True}
    except (OSError, ValueError, StopIteration, csv.Error):
        return False


def _are_probabilities(cells: list[str]) -> bool:
    return all(map(PROBABILITY.fullmatch, cells)) and math.isclose(sum(map(float, cells)), 1, abs_tol=1e-5)
