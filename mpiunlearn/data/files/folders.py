"""List a folder of images: [train|test/][client/]class/image."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.files.dataset import Dataset, Rows
from mpiunlearn.data.files.images import ImageFiles

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")


def load_folder(root: Path, with_ids: bool = False, public: bool = False) -> Dataset:
    """No image is opened yet. An image's id is its path in the folder. Of a public test set only that is kept."""
    everything = sorted(path.relative_to(root) for path in _files(root))
    files = [path for path in everything if path.suffix.lower() in SUFFIXES]
    # Without a level below them, `train` and `valid` are classes.
    has_splits = any(len(path.parts) > 2 for path in files)
    split = {path: path.parts[0].lower() if has_splits else "" for path in files}
    test_folder = next((name for name in TEST_FOLDERS if name in split.values()), None)
    test = [path for path in files if split[path] == test_folder]
    train = [path for path in files if split[path] not in TEST_FOLDERS]
    if public and test:
        train, test, files = test, [], test
    if not train:
        raise InputError(f"it holds no training images ({' '.join(sorted(SUFFIXES))})")
    folders = [path.parts[split[path] in TRAIN_FOLDERS + TEST_FOLDERS : -1] for path in train]
    for path, parts in zip(train, folders, strict=True):
        if len(parts) not in (1, 2) or len(parts) != len(folders[0]):
            raise InputError(f"{path}: all images must lie in class/, or all in client/class/")
    if loose := [path for path in test if len(path.parts) < 3]:
        raise InputError(f"{loose[0]} is in no class's folder")
    names, labels = np.unique([path.parent.name for path in train + test], return_inverse=True)
    x = ImageFiles(np.array([str(root / path) for path in train + test], dtype=object))
    ids = np.array([path.as_posix() for path in train + test], dtype=object) if with_ids else None
    owners = np.array([parts[0] for parts in folders]) if len(folders[0]) == 2 else None
    rows, trains = Rows(x, labels, ids), np.arange(len(labels)) < len(train)
    unused = {f"{path.parts[0]}/" for path in set(files) - {*train, *test}}
    unused |= {f"*{path.suffix}" for path in everything if path not in split and len(path.parts) > 1}
    return Dataset(replace(rows[trains], owners=owners), rows[~trains], names.tolist(), unused=sorted(unused))


def folder_inputs(root: Path) -> tuple[ImageFiles, np.ndarray]:
    """All images below a folder, whether or not they lie in classes' folders, and their paths in it as ids."""
    paths = sorted(path for path in _files(root) if path.suffix.lower() in SUFFIXES)
    if not paths:
        raise InputError(f"it holds no images ({' '.join(sorted(SUFFIXES))})")
    ids = [path.relative_to(root).as_posix() for path in paths]
    return ImageFiles(np.array([str(path) for path in paths], dtype=object)), np.array(ids, dtype=object)


def _files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.name.startswith((".", "__MACOSX")):
            yield from _files(path) if path.is_dir() else [path]
