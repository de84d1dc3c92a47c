"""The certificate of a request: its receipt as one printable page for a person who does not have this tool."""

import hashlib
from collections import defaultdict
from functools import cache
from typing import TYPE_CHECKING, Any

from mpiunlearn.data.files.image_ids import file_name
from mpiunlearn.protocol.events import EventType
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder, publish
from mpiunlearn.store.migrations.receipts import SCALING_SUMS
from mpiunlearn.store.receipts import read_receipts, receipt_file
from mpiunlearn.store.records import Purged, Receipt, Status
from mpiunlearn.store.requests import on_record, purging, scripted_for

if TYPE_CHECKING:
    import jinja2


@cache
def _template() -> "jinja2.Template":
    import jinja2

    loader = jinja2.PackageLoader("mpiunlearn.store", ".")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("certificate.html")


def write_certificates(folder: RunFolder, status: Status, purged: Purged) -> None:
    """Write those that are missing or outdated. Each says how things stand now, so a later purge changes it."""
    receipts = read_receipts(folder)
    due = purging(folder, [receipt.id for receipt in receipts])
    purge_due_at = max((receipt.end_tick for receipt in receipts if receipt.id in due), default=0)
    for receipt in receipts:
        source = receipt_file(folder, receipt.id)
        page = _template().render(
            receipt=receipt,
            receipt_sha256=hashlib.sha256(source.read_bytes()).hexdigest(),
            purged=receipt.end_tick <= purged.everything,
            purge_due=receipt.end_tick <= purge_due_at,
            **_about_the_request(folder, status, receipt),
            **_about_what_remains(folder, receipt, receipts),
        )
        target = source.with_suffix(".html")
        if not target.exists() or target.read_bytes() != page.encode():
            publish(target, page.encode(), durable=True)


def _about_the_request(folder: RunFolder, status: Status, receipt: Receipt) -> dict[str, Any]:
    manifest = folder.manifest
    names = manifest.client_names or [f"client {client}" for client in range(manifest.clients)]
    holders = defaultdict(list)
    for client, model in sorted(receipt.models.items()):
        holders[model].append(names[client])
    asked = next((asked for asked in on_record(folder) if asked.name == receipt.id), None)
    ids = list(map(str, receipt.ids or ()))
    # An event may name an image by its whole path, whose folder is its class.
    shown = list(map(file_name, ids)) if manifest.ids_are_paths else ids
    return {
        "run": folder.path.name,
        "parent": manifest.parent,
        "config": manifest.config,
        "asked": asked,
        "ids": shown,
        "folders_remain": shown != ids,
        "unsearched": [names[client] for client in asked.unsearched] if asked else [],
        "scripted": _is_scripted(folder, receipt),
        "owner": "every client" if receipt.client is None else names[receipt.client],
        "returned": receipt.cause.departs and receipt.client in {client.id for client in status.active},
        "holders": dict(holders),
        "spent_less": [f"{names[c]} (ε = {each:g})" for c, each in receipt.epsilons.items() if each != receipt.epsilon],
    }


def _about_what_remains(folder: RunFolder, receipt: Receipt, receipts: list[Receipt]) -> dict[str, Any]:
    data, end = folder.manifest.data, receipt.end_tick
    counts = data["class_counts"] if receipt.client is None else [data["class_counts"][receipt.client]]
    summed = (name for later in receipts if later.end_tick >= end for sums in later.sums.values() for name in sums)
    return {
        "earlier": sum(tick < end for tick in checkpoints.ticks(folder)),
        "provable": not receipt.stripped and set(receipt.models) <= set(checkpoints.clients_at(folder, end)),
        "covered": any(later.exact and later.end_tick > end for later in receipts),
        "counted": any(map(any, counts)),
        "scaled": "data.normalise" in data["from_clients"] and SCALING_SUMS.isdisjoint(summed),
    }


def _is_scripted(folder: RunFolder, receipt: Receipt) -> bool:
    if receipt.cause == EventType.FORGET:
        return receipt.serial < len(folder.manifest.events)
    return receipt.client in scripted_for(folder, None, EventType.LEAVE)
