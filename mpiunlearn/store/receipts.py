"""One receipt per served request: who was forgotten, when and how, and the hashes that `verify` checks."""

from datetime import UTC, datetime
from typing import Any

from mpiunlearn.store.folder import RunFolder, read_json, write_json
from mpiunlearn.store.status import read_records, read_status

FACTS = (
    "id",
    "client",
    "client_name",
    "cause",
    "classes",
    "samples",
    "round",
    "method",
    "fallback",
    "exact",
    "oracle",
    "start_tick",
    "end_tick",
)


def write_receipts(folder: RunFolder) -> None:
    records = read_records(folder)
    for request in read_status(folder, records)["requests"]:
        path = folder.receipts / f"{request['id']}.json"
        rows = ((client, row) for client in request.get("served_by", ()) for row in records[client]["requests"])
        own = {client: row["own"] for client, row in rows if row["id"] == request["id"] and "finished" in row["own"]}
        if request["outcome"] != "served" or not own:
            continue
        receipt = folder.stamp() | {key: request[key] for key in FACTS if key in request}
        finished = max(entry["finished"] for entry in own.values())
        receipt["served_at"] = datetime.fromtimestamp(finished, UTC).isoformat(timespec="seconds")
        earlier = read_json(path) if path.exists() else {}
        for name, key in (("sketches", "sketch_sha256"), ("models", "model_sha256"), ("computed_on", "computed_on")):
            # A stayer that has since left may no longer publish its part.
            kept = earlier.get(name, {}) if earlier.get("end_tick") == receipt["end_tick"] else {}
            receipt[name] = kept | {str(client): entry[key] for client, entry in own.items() if key in entry}
        if receipt != earlier:
            write_json(path, receipt, indent=1)


def read_receipts(folder: RunFolder) -> list[dict[str, Any]]:
    return sorted((read_json(path) for path in folder.receipts.glob("*.json")), key=lambda receipt: receipt["end_tick"])


def drop_receipts_after(folder: RunFolder, tick: int) -> None:
    """A resumed run serves these requests again."""
    for receipt in read_receipts(folder):
        if receipt["end_tick"] > tick:
            (folder.receipts / f"{receipt['id']}.json").unlink()
