"""Recognise an export, and read what it says of itself."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

FACTS_FILE = "mpiunlearn.json"
ALWAYS_THERE = {"model", "classes", "input_shape", "preprocessing"}


def export_facts(path: Path) -> dict[str, Any] | None:
    """The metadata of a file or folder that `export` wrote. None for anything else."""
    try:
        if path.is_dir():
            facts = json.loads((path / FACTS_FILE).read_bytes())
        elif path.is_file():
            with safe_open(path, "numpy") as file:
                facts = {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
        else:
            return None
    except (OSError, ValueError, SafetensorError):
        return None
    return facts if isinstance(facts, dict) and facts.keys() >= ALWAYS_THERE else None
