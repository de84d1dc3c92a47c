"""Read the metadata of exports from before format 3 as today's."""

from pathlib import Path
from typing import Any

from mpiunlearn.store.folder import check_version
from mpiunlearn.store.migrations.manifest import upgraded_model


def upgraded_facts(facts: dict[str, Any], path: Path) -> dict[str, Any]:
    """Earlier exports spell their encoding out key by key, and name neither the id's column nor the text's."""
    check_version(facts.get("format_version", 1), path)
    if "encoding" in facts:
        return facts
    shape = facts["input_shape"]
    same_keys = ("classes", "mean", "std", "white", "constant", "slack")
    encoding: dict[str, Any] = {key: facts[key] for key in same_keys if key in facts}
    encoding |= {
        "kind": facts.get("kind", "images" if len(shape) == 3 else "features"),
        "shape": shape,
        "columns": dict.fromkeys(facts.get("numbers", [])) | facts.get("levels", {}),
        # Pixels that came standardised were recorded with a white of 1, by which to divide changes nothing.
        "signed": facts.get("white") == 1,
        "wide_white": facts.get("white_of_16_bit_files", 65535),
        "cropped": _crops(facts, path),
    }
    return facts | {"encoding": encoding, "reading": {}, "model": upgraded_model(facts["model"]), "seed": 0}


def _crops(facts: dict[str, Any], path: Path) -> bool:
    """Whether oblong images were cut to a square, which the pretrained model decided."""
    from mpiunlearn.learning.models.building import demands_of
    from mpiunlearn.learning.models.settings import ModelSettings

    own_files = {"pretrained": str(path.absolute()), "revision": None} if path.is_dir() else {}
    return demands_of(ModelSettings(**facts["model"] | own_files)).cropped
