"""How earlier releases kept requests."""

from mpiunlearn.store.folder import RunFolder


def leave_markers(folder: RunFolder) -> list[tuple[int, int]]:
    """Each leaver and its incarnation. The first release noted a leave as an empty file."""
    markers = (path.name.split("-") for path in folder.control.glob("leave-*-*"))
    return [(int(client), int(incarnation)) for _, client, incarnation in markers]


def purges_always(folder: RunFolder) -> bool:
    """In format 2, one `forget --purge` held for all requests."""
    return (folder.requests / "purge").exists()


def notes_purges(folder: RunFolder) -> bool:
    """Before format 3, nothing recorded that a purge was complete."""
    return folder.manifest.format_version >= 3
