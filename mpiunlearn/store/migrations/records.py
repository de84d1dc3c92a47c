"""The clients' records of formats 1 and 2, most of which are a file for each client."""

from typing import Any

from mpiunlearn.store.migrations.manifest import QUOTES_A_VALUE, SHAPED_THE_MODEL


def upgraded_records(document: dict[str, Any]) -> dict[str, Any]:
    """What a rank's file would hold today."""
    if document["format_version"] >= 3:
        return document
    stamp = {key: document[key] for key in ("format_version", "seed", "versions")}
    records = document.get("clients", [document])
    for record in records:
        record["requests"] = [upgraded_request(row) for row in record["requests"]]
    return stamp | {"clients": records}


def upgraded_request(request: dict[str, Any]) -> dict[str, Any]:
    """It counts its ids, where those releases listed them."""
    counted = {"records": len(request["ids"])} if request.get("ids") else {}
    return without_values({key: value for key, value in request.items() if key != "ids"} | counted)


def without_values(request: dict[str, Any]) -> dict[str, Any]:
    """Its reasons for not being exact no longer quote the level or class that only the forgotten data had."""
    reasons = [SHAPED_THE_MODEL if QUOTES_A_VALUE in why else why for why in request.get("not_exact", ())]
    return request | {"not_exact": list(dict.fromkeys(reasons))} if reasons else request
