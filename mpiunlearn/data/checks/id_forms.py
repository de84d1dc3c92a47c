"""Whether an id shows whose it is. Many sites may have a record 17, but only one has north-017."""

import re
import string
from collections.abc import Callable, Collection
from os.path import commonprefix

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def evidently_of(site: str, own: Collection[str], others: Collection[str]) -> Callable[[str], bool]:
    """A test of whether an id can be this site's alone, though some sites cannot be searched.

    `own` are the site's ids, and `others` those of the other sites that can be. An id passes if it is a UUID, has the
    site's name in it, or begins as all of `own` do; but a name or a beginning that `others` have too tells nothing.
    """
    name = _in_words(site)
    name_tells = not site.isdecimal() and not any(name in _in_words(other) for other in others)
    start = commonprefix(list(own)).rstrip(string.digits)  # noqa: RUF071, these are no paths
    start_tells = bool(others) and not any(other.startswith(start) for other in others)

    def is_evident(record: str) -> bool:
        if UUID.fullmatch(record) or (name_tells and name in _in_words(record)):
            return True
        return start_tells and record.startswith(start)

    return is_evident


def _in_words(text: str) -> str:
    """The words and numbers, each between spaces, so that North7 has " north " in it and northeast has not."""
    words = re.findall(r"[0-9]+|[^\W0-9_]+", text.lower())
    return f" {' '.join(words)} "
