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
    """List the images without opening any. An id is a path in the folder. A `public` set gives its test split."""
    everything = sorted(path.relative_to(root) for path in _files(root))
    images = [path for path in everything if _is_image(path)]
    train, test = _splits(images)
    if public and test:
        train, test, images = test, [], test
    if not train:
        raise InputError(f"it holds no training images ({' '.join(sorted(SUFFIXES))})")
    owners = _owners(train, has_splits=any(len(path.parts) > 2 for path in images))
    if loose := [path for path in test if len(path.parts) < 3]:
        raise InputError(f"{loose[0]} is in no class's folder")
    classes, labels = np.unique([path.parent.name for path in train + test], return_inverse=True)
    files, ids = _files_and_ids(root, train + test)
    rows, trains = Rows(files, labels, ids if with_ids else None), np.arange(len(labels)) < len(train)
    unused = _unused(everything, skipped=set(images) - {*train, *test})
    return Dataset(replace(rows[trains], owners=owners), rows[~trains], classes.tolist(), unused=unused)


def _splits(images: list[Path]) -> tuple[list[Path], list[Path]]:
    """The training images and the test images. Of `test/` and `val/`, the first in TEST_FOLDERS is used."""
    if all(len(path.parts) <= 2 for path in images):
        return images, []  # without a level below them, `train` and `valid` are classes
    tops = {path: path.parts[0].lower() for path in images}
    test_folder = next((name for name in TEST_FOLDERS if name in tops.values()), None)
    train = [path for path in images if tops[path] not in TEST_FOLDERS]
    return train, [path for path in images if tops[path] == test_folder]


def _owners(train: list[Path], has_splits: bool) -> np.ndarray | None:
    """The name of each image's client folder, or None if there is no such level."""
    folders = []
    for path in train:
        in_a_split = has_splits and path.parts[0].lower() in TRAIN_FOLDERS + TEST_FOLDERS
        folders.append(path.parent.parts[1:] if in_a_split else path.parent.parts)
        if len(folders[-1]) not in (1, 2) or len(folders[-1]) != len(folders[0]):
            raise InputError(f"{path}: all images must lie in class/, or all in client/class/")
    return np.array([parts[0] for parts in folders]) if len(folders[0]) == 2 else None


def _unused(everything: list[Path], skipped: set[Path]) -> list[str]:
    """The folders of `skipped` images, and the suffixes of other files that lie among the images."""
    suffixes = {f"*{path.suffix}" for path in everything if not _is_image(path) and len(path.parts) > 1}
    return sorted(suffixes | {f"{path.parts[0]}/" for path in skipped})


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _files_and_ids(root: Path, paths: list[Path]) -> tuple[ImageFiles, np.ndarray]:
    files = ImageFiles(np.array([str(root / path) for path in paths], dtype=object))
    return files, np.array([path.as_posix() for path in paths], dtype=object)


def folder_inputs(root: Path) -> tuple[ImageFiles, np.ndarray]:
    """All images below a folder, whether or not they lie in classes' folders, and their paths in it as ids."""
    paths = sorted(path.relative_to(root) for path in _files(root) if _is_image(path))
    if not paths:
        raise InputError(f"it holds no images ({' '.join(sorted(SUFFIXES))})")
    return _files_and_ids(root, paths)


def _files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.name.startswith((".", "__MACOSX")):
            yield from _files(path) if path.is_dir() else [path]
