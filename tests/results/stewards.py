"""What a steward types, and does to the files."""

from pathlib import Path

import h5py
import pandas as pd
from support import command

SMALL = {"rounds": 4, "transport": "memory", "threads": 1, "model": {"name": "mlp", "width": 8}}


def forget(run, *words, code=0):
    outcome = command("forget", run.path, *words)
    assert outcome.exit_code == code, outcome.output
    return outcome.output


def ids_file(run, *ids):
    (path := run.path.parent / "ids.txt").write_text("\n".join(ids))
    return path


def delete_rows(run, site, *ids):
    table = pd.read_csv(path := run.path.parent / f"{site}.csv")
    table[~table.record.isin(ids)].to_csv(path, index=False)


def verified(run, *flags):
    outcome = command("verify", run.path, *flags)
    assert outcome.exit_code == 0, outcome.output
    return outcome.output.count("verified.")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def searchable(path):
    """A file's bytes. Of an HDF5 file, also its attributes and its datasets, unpacked."""
    parts = [path.read_bytes()]

    def collect(_, item):
        parts.append(repr(dict(item.attrs)).encode())
        if isinstance(item, h5py.Dataset):
            parts.append(item[...].tobytes())

    if path.suffix == ".h5" and parts[0]:
        with h5py.File(path) as file:
            collect("", file)
            file.visititems(collect)
    return b"\n".join(parts)


def places_of(run, *needles):
    needles = [needle.encode() if isinstance(needle, str) else needle for needle in needles]
    found = {path: searchable(path) for path in contents(run.path)}
    return {str(path.relative_to(run.path)) for path, text in found.items() if any(each in text for each in needles)}
