"""Checkpoints of formats 1 and 2."""

from typing import Any


def migrated_learning(facts: dict[str, Any]) -> dict[str, Any]:
    """Those releases could derive only the scaling again, and the first recorded the options of sketches alone."""
    changes = {"encoding": facts["scaling"]} if facts.get("scaling") else {}
    if "sketch" in facts:
        changes["options"] = {"sketch": facts["sketch"]}
    return facts | changes
