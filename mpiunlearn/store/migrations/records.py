"""The clients' records of formats 1 and 2, most of which are a file for each client."""

from typing import Any


def upgraded_records(document: dict[str, Any]) -> dict[str, Any]:
    """A rank's file. Its records count the ids of a request, where those releases listed them."""
    if document["format_version"] >= 3:
        return document
    stamp = {key: document[key] for key in ("format_version", "seed", "versions")}
    records = document.get("clients", [document])
    for record in records:
        record["requests"] = [with_ids_counted(row) for row in record["requests"]]
    return stamp | {"clients": records}


def with_ids_counted(request: dict[str, Any]) -> dict[str, Any]:
    counted = {"records": len(request["ids"])} if request.get("ids") else {}
    return {key: value for key, value in request.items() if key != "ids"} | counted
