"""The requests of formats 1 and 2."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpiunlearn.store.folder import RunFolder, read_json


def stored_requests(folder: RunFolder) -> Iterator[tuple[dict[str, Any], Path]]:
    """Each request's document, and its file. Format 1 noted a leave as an empty file."""
    for path in folder.control.glob("leave-*-*"):
        cause, client, incarnation = path.name.split("-")
        yield {"cause": cause, "client": client, "serial": incarnation, "at": ""}, path
    for path in folder.requests.glob("*.json"):
        yield read_json(path), path


def purges_by_default(folder: RunFolder) -> bool:
    """Whether a purge is due after a request that does not say.

    In format 2, one `forget --purge` held for all requests, and nothing recorded that a purge was complete. So the
    purges of such a run count as done until it is next launched, which repeats them by today's rules.
    """
    asked = folder.manifest.config["unlearning"]["purge"] or (folder.requests / "purge").exists()
    return asked and folder.manifest.format_version >= 3
