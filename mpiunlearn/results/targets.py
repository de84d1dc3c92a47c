"""Where `export` and `predict` may write, and how: whole, and as ordinary files that can be handed on."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mpiunlearn.common.documents import flattened
from mpiunlearn.common.errors import InputError, RunError
from mpiunlearn.experiment.config import path_keys
from mpiunlearn.store.folder import RunFolder


def inputs_of(config: Mapping[str, Any]) -> dict[str, Path]:
    """The files and folders that a run's config names, by key."""
    values = flattened(config)
    return {key: Path(values[key]) for key in path_keys(config)}


def checked_target(target: Path, inputs: Mapping[str, Path]) -> Path:
    """The place that `--to` means once links are followed. It may be none of `inputs`, and in no run's folder."""
    place = Path(os.path.realpath(target.expanduser()))
    for name, path in inputs.items():
        if os.path.exists(place) and os.path.exists(path) and place.samefile(path):
            raise InputError(f"--to: {target} is {name}, which must not be overwritten; name a new file or folder")
    for folder in (place, *place.parents):
        if _is_a_run(RunFolder(folder)):
            raise InputError(
                f"--to: {target} lies in the run folder {folder}, whose files only the run writes and purges;"
                " name a place outside it"
            )
    return place


def _is_a_run(folder: RunFolder) -> bool:
    return os.path.isfile(folder.manifest_file) and os.path.isfile(folder.config_file)


@contextmanager
def drafting(folder: Path, target: Path) -> Iterator[Path]:
    """A scratch folder within `folder`, from which finished files can be renamed into place."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as draft:
            yield Path(draft)
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror or error}") from error


def write_file(target: Path, content: bytes) -> None:
    with drafting(target.parent, target) as draft:
        (draft / target.name).write_bytes(content)
        (draft / target.name).replace(target)
