"""Tell the columns that say who a row is about, which must not become inputs, from those that describe them.

A column's name stays whoever is erased, so it may decide that the column is left out. A guess from the values can
change with each erasure, so a new run in which that would matter is refused, and the config must settle it.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

PERSON = r"(patient|pat|subject|person|participant|user|customer|member|student|employee|case|record)"
NAMES_A_PERSON = re.compile(rf"{PERSON}(id|no|nr|num|number|code|key|name)?|(first|last|full|sur)?name|mrn|ssn|pid")
NAMES_AN_ID = re.compile(r"(.*[\W_])?(id|uuid)")
SERIAL = re.compile(r"(\D*[^\W\d]\D*)\d{2,}")
# `student` may hold yes and no, and `patient` in and out.
ANSWERS = {"yes", "no", "y", "n", "true", "false", "in", "out"}
FEW, SEVERAL, MANY = 5, 10, 20


def is_named_for_people(name: str) -> bool:
    return bool(NAMES_A_PERSON.fullmatch(re.sub(r"[\W_]", "", name)))


def _is_named_for_ids(name: str, distinct: int) -> bool:
    """It takes many values, since `ward_id` may hold a dozen wards."""
    return distinct >= MANY and bool(NAMES_AN_ID.fullmatch(name))


def words_identify(name: str, cells: np.ndarray) -> bool:
    """Whether a column of words is named for people, or has many ids or serials, such as p01 with a few rows each."""
    counts = Counter(cells[cells != ""])
    if is_named_for_people(name):
        return not counts.keys() <= ANSWERS
    if _is_named_for_ids(name, len(counts)):
        return True
    if len(counts) < MANY or counts.total() > MANY * len(counts):
        return False
    serials = [SERIAL.fullmatch(word) for word in counts]
    return all(serials) and len({serial[1] for serial in serials if serial}) <= len(counts) / FEW


def numbers_identify(name: str, values: np.ndarray) -> bool:
    """Whether a column of numbers is named for people, or never repeats where a measurement would have to."""
    distinct = len(np.unique(values))
    if not distinct or (values % 1).any():
        return False
    if (is_named_for_people(name) and distinct >= FEW) or _is_named_for_ids(name, distinct):
        return True
    pairs_expected = distinct * (distinct - 1) / 2 / (np.ptp(values) + 1)
    return distinct == len(values) and pairs_expected > SEVERAL


def levels_identify(levels: Sequence[Sequence[str]]) -> bool:
    """Whether sites have several words each in a column, and none in common."""
    everywhere = [level for own in levels for level in own]
    return sum(len(own) >= SEVERAL for own in levels) > 1 and len(set(everywhere)) == len(everywhere)
