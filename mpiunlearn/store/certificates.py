"""A receipt's readable twin: one printable page for a person who does not have this tool."""

import hashlib
from collections import defaultdict
from functools import cache
from typing import TYPE_CHECKING

from mpiunlearn.protocol.events import EventType
from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder, publish
from mpiunlearn.store.receipts import predates_input_checks, read_receipts, receipt_file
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
    """Each says how things stand now, so a later purge changes it."""
    receipts = read_receipts(folder)
    due = purging(folder, [receipt.id for receipt in receipts])
    purge_due_at = max((receipt.end_tick for receipt in receipts if receipt.id in due), default=0)
    for receipt in receipts:
        _write_certificate(folder, status, receipt, receipts, purged, receipt.end_tick <= purge_due_at)


def _write_certificate(
    folder: RunFolder, status: Status, receipt: Receipt, receipts: list[Receipt], purged: Purged, purge_due: bool
) -> None:
    manifest, source = folder.manifest, receipt_file(folder, receipt.id)
    names = manifest.client_names or [f"client {client}" for client in range(manifest.clients)]
    holders = defaultdict(list)
    for client, model in sorted(receipt.models.items()):
        holders[model].append(names[client])
    active = {client.id for client in status.active}
    returned, data = receipt.cause.departs and receipt.client in active, manifest.data
    settings = manifest.config["data"]
    counts = data["class_counts"] if receipt.client is None else [data["class_counts"][receipt.client]]
    since = (later for later in receipts if later.end_tick >= receipt.end_tick)
    refitted = any(sums.keys() & {"survey", "moments"} for later in since for sums in later.sums.values())
    page = _template().render(
        receipt=receipt,
        asked=next((asked for asked in on_record(folder) if asked.name == receipt.id), None),
        thrifty=[f"{names[c]} (ε = {spent:g})" for c, spent in receipt.epsilons.items() if spent != receipt.epsilon],
        owner="every client" if receipt.client is None else names[receipt.client],
        run=folder.path.name,
        parent=manifest.parent,
        holders=dict(holders),
        earlier=sum(tick < receipt.end_tick for tick in checkpoints.ticks(folder)),
        provable=not receipt.stripped and set(receipt.models) <= set(checkpoints.clients_at(folder, receipt.end_tick)),
        purged=receipt.end_tick <= purged.everything,
        purge_due=purge_due,
        returned=returned,
        counted=any(map(any, counts)),
        scaled="data.normalise" in data["from_clients"] and not refitted,
        scripted=_is_scripted(folder, receipt),
        dealt=not settings.get("sites") and settings["partition"]["kind"] != "given",
        covered=any(later.exact and later.end_tick > receipt.end_tick for later in receipts),
        unchecked=predates_input_checks(folder, receipt),
        pretrained=manifest.config["model"].get("pretrained") or manifest.config["model"]["weights"],
        receipt_sha256=hashlib.sha256(source.read_bytes()).hexdigest(),
    )
    target = source.with_suffix(".html")
    if not target.exists() or target.read_bytes() != page.encode():
        publish(target, page.encode(), durable=True)


def _is_scripted(folder: RunFolder, receipt: Receipt) -> bool:
    if receipt.cause == EventType.FORGET:
        return receipt.serial < len(folder.manifest.events)
    return receipt.client in scripted_for(folder, None, EventType.LEAVE)
