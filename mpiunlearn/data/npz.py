"""Read a user's `.npz` data set."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from mpiunlearn.data.dataset import Dataset
from mpiunlearn.errors import InputError

KEYS = ("x_train", "y_train", "x_test", "y_test", "client_train", "classes")
COLOURS = (1, 3, 4)


def load_npz(path: Path) -> Dataset:
    try:
        return _dataset(_arrays(path))
    except InputError as error:
        raise InputError(f"data.path: {path}: {error}") from error


def _arrays(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise InputError("not a .npz file or a folder of images")
    arrays = {}
    with np.load(path, allow_pickle=False) as archive:
        for stored in archive.files:
            if stored.lower() not in KEYS:
                continue
            try:
                arrays[stored.lower()] = archive[stored]
            except ValueError as error:
                raise InputError(
                    f"{stored} holds Python objects, which are never unpickled; use .astype(str) or .astype(float)"
                ) from error
            except (zipfile.BadZipFile, zlib.error) as error:
                raise InputError(f"{stored} is damaged ({error})") from error
        needed = KEYS[:4] if {"x_test", "y_test"} & set(arrays) else KEYS[:2]
        if missing := [key for key in needed if key not in arrays]:
            raise InputError(f"no array named {missing[0]}; found {', '.join(archive.files) or 'none'}")
    return arrays


def _dataset(arrays: dict[str, np.ndarray]) -> Dataset:
    x_train, y_train = _inputs(arrays["x_train"], "x_train"), _column(arrays["y_train"], "y_train")
    x_test, y_test = x_train[:0], y_train[:0]
    if "x_test" in arrays:
        x_test, y_test = _inputs(arrays["x_test"], "x_test"), _column(arrays["y_test"], "y_test")
    owners = _column(arrays["client_train"], "client_train") if "client_train" in arrays else None
    for name, column, x in (
        ("y_train", y_train, x_train),
        ("y_test", y_test, x_test),
        ("client_train", owners, x_train),
    ):
        if column is not None and len(column) != len(x):
            raise InputError(f"{name} has {len(column)} entries for {len(x)} samples")
    if x_train.shape[1:] != x_test.shape[1:]:
        raise InputError(f"x_train's samples are {x_train.shape[1:]} but x_test's are {x_test.shape[1:]}")
    labels, classes = _index_labels(np.concatenate([y_train, y_test]), arrays.get("classes"))
    white = _white(x_train) if x_train.ndim == 4 else 1
    if x_train.ndim == 4 and not x_train.dtype == x_test.dtype == np.uint8:
        x_train, x_test = x_train / np.float32(white), x_test / np.float32(white)
    return Dataset(x_train, labels[: len(y_train)], x_test, labels[len(y_train) :], classes, owners, white)


def _inputs(x: np.ndarray, name: str) -> np.ndarray:
    if x.dtype.kind not in "buif" or not 2 <= x.ndim <= 4 or not x.size:
        raise InputError(f"{name} must be numbers, N x features or N images; it is {x.dtype} of shape {x.shape}")
    if x.dtype != np.uint8 or x.ndim == 2:
        x = x.astype(np.float32)
        finite = np.isfinite(x).reshape(len(x), -1).all(1)
        if not finite.all():
            raise InputError(f"{name} has NaN or infinity, first in sample {finite.argmin()}")
    if x.ndim < 4:
        return x if x.ndim == 2 else x[:, None]
    first, last = ((size not in COLOURS, size) for size in (x.shape[1], x.shape[3]))
    if first == last:
        raise InputError(f"{name} has shape {x.shape}, in which either end could be the channels")
    return x if first < last else x.transpose(0, 3, 1, 2)


def _white(x: np.ndarray) -> int:
    """Pixels run up to 1, 255 or 65,535. Standardised ones, which go below zero, stay as they are."""
    if x.dtype != np.uint8 and (x.min() < 0 or x.max() <= 1.5):
        return 1
    return 255 if x.max() <= 255 else 65535


def _column(values: np.ndarray, name: str) -> np.ndarray:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.ndim != 1:
        raise InputError(f"{name} must hold one value per sample; its shape is {values.shape}")
    if values.dtype.kind in "SU":
        return np.char.strip(values.astype(str))
    if not np.isfinite(values).all() or (values != values.astype(np.int64)).any():
        raise InputError(f"{name} has NaN or fractions; it must hold whole numbers or names")
    return values.astype(np.int64)


def _index_labels(labels: np.ndarray, names: np.ndarray | None) -> tuple[np.ndarray, list[str]]:
    values, indices = np.unique(labels, return_inverse=True)
    if names is None:
        return indices, [str(value) for value in values]
    classes = [str(name) for name in names.astype(str).ravel()]
    if labels.dtype.kind == "U":
        if set(values) <= set(classes):
            return np.array([classes.index(value) for value in values])[indices], classes
    elif len(values) == len(classes):
        return indices, classes
    elif values[0] >= 0 and values[-1] < len(classes):
        return labels, classes
    raise InputError(f"the {len(values)} labels do not match the {len(classes)} names in classes")
