"""Why a request of formats 1 and 2 was not exact."""

from mpiunlearn.store.migrations.manifest import SHAPED_THE_MODEL


def without_values(reasons: list[str]) -> list[str]:
    """Those releases quoted the level or class that only the forgotten data had."""
    told = (SHAPED_THE_MODEL if "only because of data that is forgotten" in why else why for why in reasons)
    return list(dict.fromkeys(told))
