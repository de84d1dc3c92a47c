"""`run.json` of formats 1 and 2."""

import json
from pathlib import Path
from typing import Any

DROPPED = ("digest", "fitted", "whites", "supports", "public", "voted", "owned")
SHAPED_THE_MODEL = "the forgotten data had a part in which inputs or outputs the model has"


def upgrade(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The manifest with today's description of the data."""
    if manifest["format_version"] >= 3:
        return manifest
    old, config = manifest["data"], manifest["config"]
    owned = bool(config["data"].get("sites")) or config["data"]["partition"]["kind"] == "given"
    data = {key: value for key, value in old.items() if key not in DROPPED}
    data["client_names"] = old.get("client_names", [])
    data["kind"] = old.get("kind") or ("images" if len(old["shape"]) == 3 else "features")
    data["digests"] = old.get("digests") or [""] * manifest["clients"]
    data["signed"] = old["white"] == 1 if old.get("signed") is None else old["signed"]
    data["own_whites"] = bool(old.get("whites"))
    data["split_seeds"] = {name: position for position, name in enumerate(old["classes"])}
    data["public_classes"] = old["public"]["classes"] if old.get("public") else [] if owned else old["classes"]
    data["from_clients"] = _from_clients(old, data["public_classes"], owned) if not config.get("privacy") else []
    data["served_as_encoded"] = _served(folder)
    # `unlearn` was the default, and so is no sign that anybody asked for it. A resume takes the user's own config.
    config = config | {
        "failures": config["failures"] | {"on_crash": "restart"},
        "model": upgraded_model(config["model"]),
    }
    renamed = {"pending": manifest.get("news", []), "path": manifest.get("path", str(folder))}
    return manifest | renamed | {"data": data, "config": config}


def upgraded_model(model: dict[str, Any]) -> dict[str, Any]:
    """Those releases gave every pretrained model plain colours."""
    return model | {"colours": "plain"} if model.get("pretrained") else model


def _from_clients(old: dict[str, Any], public_classes: list[str], owned: bool) -> list[str]:
    """In doubt a key is named, which costs a request one round."""
    public_columns = old["public"]["columns"] if old.get("public") else {}
    cases = {
        "data.normalise": old.get("fitted"),
        "data.classes": set(old["classes"]) - set(public_classes),
        "data.columns": old.get("columns", {}) != public_columns,
        "data.image_size": old.get("voted") or (owned and not old.get("public")),
    }
    return [key for key, applies in cases.items() if applies]


def _served(folder: Path) -> dict[str, list[str]]:
    """The requests that those releases had begun, which keep their rounds. A reason could quote an erased value."""
    served: dict[str, list[str]] = {}
    for path in (folder / "clients").glob("*.json"):
        document = json.loads(path.read_bytes() or b"{}")
        for record in document.get("clients", [document]):
            begun = (row for row in record.get("requests", ()) if (row.get("start_tick") or 0) < record["tick"])
            served |= {row["id"]: [] for row in begun if row.get("start_tick") is not None}
    for path in (folder / "receipts").glob("*.json"):
        receipt = json.loads(path.read_bytes())
        shaped = any("only because of data that is forgotten" in why for why in receipt.get("not_exact", ()))
        served[receipt["id"]] = [SHAPED_THE_MODEL] if shaped else []
    return served
