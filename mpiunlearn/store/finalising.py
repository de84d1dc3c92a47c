"""What follows a served request in the run folder: its receipt, the purge if one is due, and its certificate."""

from mpiunlearn.store.certificates import write_certificates
from mpiunlearn.store.folder import FORMAT_VERSION, RunFolder, write_json
from mpiunlearn.store.lock import locked
from mpiunlearn.store.purge import purge
from mpiunlearn.store.receipts import write_receipts
from mpiunlearn.store.requests import read_purged
from mpiunlearn.store.status import is_live, read_records, status_by_clients


def finalise(folder: RunFolder) -> None:
    """Safe to repeat after a kill at any point. Only its last step lets `status` call a purging request served."""
    with locked(folder):
        records = read_records(folder)
        status = status_by_clients(folder, records)
        live = is_live(folder, status)
        write_receipts(folder, status, records)
        purged = purge(folder, status, live)
        write_certificates(folder, status, purged)
        if not live:
            folder.make_private()
        if purged != read_purged(folder):
            write_json(folder.purged_file, {"format_version": FORMAT_VERSION} | purged.plain())
