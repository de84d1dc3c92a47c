"""Read a folder of images: [train|test/][client/]class/image."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mpiunlearn.data.dataset import Dataset
from mpiunlearn.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")
DEFAULT_SIDE = 32
LARGEST_KEPT_SIDE = 64


def load_folder(root: Path, side: int | None) -> Dataset:
    files = sorted(path.relative_to(root) for path in _images(root))
    splits = {path.parts[0].lower() for path in files}
    test_folder = next((name for name in TEST_FOLDERS if name in splits), None)
    test = [path for path in files if path.parts[0].lower() == test_folder]
    train = [path for path in files if path.parts[0].lower() not in TEST_FOLDERS]
    if not train:
        raise InputError(f"data.path: {root} holds no training images ({' '.join(sorted(SUFFIXES))})")
    folders = [path.parts[path.parts[0].lower() in TRAIN_FOLDERS : -1] for path in train]
    for path, parts in zip(train, folders, strict=True):
        if len(parts) not in (1, 2) or len(parts) != len(folders[0]):
            raise InputError(f"data.path: {root / path}: all images must lie in class/, or all in client/class/")
    if loose := [path for path in test if len(path.parts) < 3]:
        raise InputError(f"data.path: {root / loose[0]} is in no class's folder")
    names, labels = np.unique([path.parent.name for path in train + test], return_inverse=True)
    x = _pixels([root / path for path in train + test], side)
    owners = np.array([parts[0] for parts in folders]) if len(folders[0]) == 2 else None
    count = len(train)
    return Dataset(x[:count], labels[:count], x[count:], labels[count:], names.tolist(), owners)


def _images(folder: Path) -> list[Path]:
    found = []
    for path in folder.iterdir():
        if path.name.startswith((".", "__MACOSX")):
            continue
        if path.is_dir():
            found += _images(path)
        elif path.suffix.lower() in SUFFIXES:
            found.append(path)
    return found


def _pixels(paths: list[Path], side: int | None) -> np.ndarray:
    """Small images of one size keep it; all others are resized to a square."""
    if side is None:
        first = _read(paths[0])
        if max(first.size) > LARGEST_KEPT_SIDE or any(_read(path).size != first.size for path in paths):
            side = DEFAULT_SIDE
    images = (_read(path).resize((side, side)) if side else _read(path) for path in paths)
    x = np.stack([np.asarray(image) for image in images]).transpose(0, 3, 1, 2)
    return x[:, :1] if (x == x[:, :1]).all() else x


def _read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"data.path: {path} cannot be read as an image ({error})") from error
