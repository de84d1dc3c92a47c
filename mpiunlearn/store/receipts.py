"""One receipt per served request: who was forgotten, when and how, and the hashes that `verify` checks.

A plain hash of a model or a trace can confirm a guess about a record that went into it and is erased later. So the
receipt of a request that purges holds salted hashes. The salt lies in the request's checkpoint, and goes with it.
"""

import hashlib
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mpiunlearn.store import checkpoints
from mpiunlearn.store.folder import RunFolder, publish, read_json, write_json
from mpiunlearn.store.migrations.receipts import upgraded_receipt
from mpiunlearn.store.records import Account, Receipt, RequestStatus, Status
from mpiunlearn.store.requests import ids_by_serial, ids_digest, purging
from mpiunlearn.store.status import Records

# Each field of a receipt, and that of the stayers' accounts which fills it.
BY_CLIENT = {"sketches": "sketch_sha256", "sums": "sums_sha256", "models": "model_sha256", "computed_on": "computed_on"}
BY_CLIENT |= {"epsilons": "epsilon"}


def receipt_file(folder: RunFolder, request: str) -> Path:
    return folder.receipts / f"{request}.json"


def salt_file(folder: RunFolder, receipt: Receipt) -> Path:
    return checkpoints.directory(folder, receipt.end_tick) / f"{receipt.id}.salt"


def write_receipts(folder: RunFolder, status: Status, records: Records) -> None:
    """Write the receipt of each served request that has none, or one that lacks some stayer's part."""
    if any(client.id not in records for client in status.active):
        return  # a launch is starting, and some have yet to say what they hold
    to_salt = purging(folder, [request.id for request in status.served])
    for request in status.served:
        accounts, earlier = _accounts(request, records), _earlier_receipt(folder, request)
        # A printed certificate names the fingerprint of this file, so one that is complete is never written again.
        if not accounts or (earlier and _is_complete(earlier, request)):
            continue
        receipt = _new_receipt(folder, status, request, accounts, earlier)
        if receipt.models and request.id in to_salt:
            receipt = _salt(folder, receipt)
        if _without_ids(folder, receipt) != earlier:
            write_receipt(folder, receipt)


def _accounts(request: RequestStatus, records: Records) -> dict[int, Account]:
    rows = ((client, row) for client in request.served_by for row in records[client].requests)
    return {client: row.own for client, row in rows if row.id == request.id and row.own.finished}


def _earlier_receipt(folder: RunFolder, request: RequestStatus) -> Receipt | None:
    """The stored one, unless the request has been served again since."""
    path = receipt_file(folder, request.id)
    stored = _read(folder, path) if path.exists() else None
    return stored if stored and stored.end_tick == request.end_tick else None


def _is_complete(receipt: Receipt, request: RequestStatus) -> bool:
    return receipt.salted or receipt.stripped or receipt.models.keys() >= set(request.served_by)


def _new_receipt(
    folder: RunFolder, status: Status, request: RequestStatus, accounts: dict[int, Account], earlier: Receipt | None
) -> Receipt:
    facts = folder.stamp()
    for name, key in BY_CLIENT.items():
        # A stayer that has since left may no longer publish its part.
        kept = getattr(earlier, name) if earlier else {}
        facts[name] = kept | {client: getattr(own, key) for client, own in accounts.items() if getattr(own, key)}
    if status.delta:
        facts["epsilons"] = {client.id: client.epsilon for client in status.clients} | facts["epsilons"]
        facts |= {"epsilon": max(facts["epsilons"].values()), "delta": status.delta}
    finished = datetime.fromtimestamp(max(own.finished or 0 for own in accounts.values()), UTC)
    # There are no hashes if a branch has inherited the accounts of a purged run.
    return Receipt.like(
        request, served_at=finished.isoformat(timespec="seconds"), stripped=not facts["models"], **facts
    )


def write_receipt(folder: RunFolder, receipt: Receipt) -> None:
    write_json(receipt_file(folder, receipt.id), _without_ids(folder, receipt).plain(), indent=1)


def _without_ids(folder: RunFolder, receipt: Receipt) -> Receipt:
    if not receipt.ids:
        return receipt
    digest = ids_digest(folder, receipt.id, receipt.ids)
    return replace(receipt, ids=msgspec.UNSET, records=len(receipt.ids), ids_sha256=digest)


def _salt(folder: RunFolder, receipt: Receipt) -> Receipt:
    if not (path := salt_file(folder, receipt)).exists():
        publish(path, secrets.token_hex(32).encode(), durable=True)
    return replace(_rehashed(receipt, partial(_salted, path.read_bytes())), salted=True)


def _salted(salt: bytes, digest: str) -> str:
    return hashlib.sha256(salt + digest.encode()).hexdigest()


def _rehashed(receipt: Receipt, change: Callable[[str], str]) -> Receipt:
    return replace(
        receipt,
        sketches={client: change(digest) for client, digest in receipt.sketches.items()},
        sums={client: {name: change(each) for name, each in sums.items()} for client, sums in receipt.sums.items()},
        models={client: change(digest) for client, digest in receipt.models.items()},
    )


def unsalted(folder: RunFolder, receipt: Receipt) -> Receipt:
    """With the plain hashes that its checkpoint knows. A hash that fits none of them stays, and so fails any check."""
    if not receipt.salted or not salt_file(folder, receipt).exists():
        return receipt
    digests: list[str | None] = []
    for saved in checkpoints.without_arrays(folder, receipt.end_tick).values():
        account = saved.facts.requests.get(receipt.id, Account())
        digests += [account.sketch_sha256, account.model_sha256, *account.sums_sha256.values()]
    salt = salt_file(folder, receipt).read_bytes()
    plain = {_salted(salt, digest): digest for digest in digests if digest}
    return replace(_rehashed(receipt, lambda digest: plain.get(digest, digest)), salted=False)


def strip_receipts(folder: RunFolder, end: int) -> None:
    """Take the plain hashes out of the receipts from before this tick, and any ids out of all."""
    for path in folder.receipts.glob("*.json"):
        stored = _read(folder, path)
        receipt = _without_ids(folder, stored)
        if receipt.end_tick < end and not receipt.salted:
            receipt = replace(_rehashed(receipt, lambda _: ""), stripped=True)
        if receipt != stored:
            write_receipt(folder, receipt)


def _read(folder: RunFolder, path: Path) -> Receipt:
    return Receipt.parse(upgraded_receipt(read_json(path), folder), path)


def read_receipts(folder: RunFolder) -> list[Receipt]:
    """In the order in which they were served, with their ids filled in."""
    receipts = [_read(folder, path) for path in sorted(folder.receipts.glob("*.json"))]
    ids = ids_by_serial(folder) if any(receipt.records for receipt in receipts) else {}
    for receipt in receipts:
        if receipt.records and not receipt.ids:
            receipt.ids = ids.get(receipt.serial, [])
    return sorted(receipts, key=lambda receipt: receipt.end_tick)


def drop_receipts_after(folder: RunFolder, tick: int) -> None:
    """Delete the receipts of the requests that a run resumed from this tick serves again."""
    for receipt in read_receipts(folder):
        if receipt.end_tick > tick:
            receipt_file(folder, receipt.id).unlink()
            receipt_file(folder, receipt.id).with_suffix(".html").unlink(missing_ok=True)
