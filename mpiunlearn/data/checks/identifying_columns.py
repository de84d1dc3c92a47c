"""Tell the columns that say who a row is about, which must not become inputs, from those that describe them."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

PERSON = r"(patient|pat|subject|person|participant|user|customer|member|student|employee|case|record)"
NAMES_A_PERSON = re.compile(rf"{PERSON}(id|no|nr|num|number|code|key|name)?|(first|last|full|sur)?name|mrn|ssn|pid")
NAMES_AN_ID = re.compile(r"(.*[\W_])?(id|uuid)")
SERIAL = re.compile(r"(\D*[^\W\d]\D*)\d{2,}")
FEW, SEVERAL, MANY = 5, 10, 20


def _is_named_for_people(name: str, distinct: int) -> bool:
    """`patient` may also hold in and out, and `ward_id` a dozen wards."""
    if NAMES_A_PERSON.fullmatch(re.sub(r"[\W_]", "", name)):
        return distinct >= FEW
    return distinct >= MANY and bool(NAMES_AN_ID.fullmatch(name))


def words_identify(name: str, cells: np.ndarray) -> bool:
    """Whether a column of words is named for people, or has many serials, such as p01, with a few rows each."""
    counts = Counter(cells[cells != ""])
    if _is_named_for_people(name, len(counts)):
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
    if _is_named_for_people(name, distinct):
        return True
    pairs_expected = distinct * (distinct - 1) / 2 / (np.ptp(values) + 1)
    return distinct == len(values) and pairs_expected > SEVERAL


def levels_identify(levels: Sequence[Sequence[str]]) -> bool:
    """Whether sites have several words each in a column, and none in common."""
    everywhere = [level for own in levels for level in own]
    return sum(len(own) >= SEVERAL for own in levels) > 1 and len(set(everywhere)) == len(everywhere)
