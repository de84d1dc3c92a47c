"""Read a user's `.npz` data set."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.files.dataset import Dataset, Rows
from mpiunlearn.data.settings import DataSettings

# Each array's own name, and then what other tools, such as MedMNIST, call it.
KEYS = {
    "x_train": ("x_train", "train_images", "x"),
    "y_train": ("y_train", "train_labels", "y"),
    "x_test": ("x_test", "test_images"),
    "y_test": ("y_test", "test_labels"),
    "client_train": ("client_train",),
    "classes": ("classes",),
}
ROUNDED = "holds floats that are too large to be exact, so one could stand for several ids; store them as text"
COLOURS = (1, 3, 4)
DIMENSIONS = {"images": (3, 4), "features": (2, 3, 4), "series": (2, 3), "tokens": (2,)}


def load_npz(path: Path, settings: DataSettings, codes: Sequence[int], public: bool) -> Dataset:
    """`codes` are the labels that the names in `classes` stood for, when some may since have been deleted."""
    arrays, unused = _arrays(path, settings, public)
    kind: str = settings.kind
    kind = _kind_of(arrays["x_train"]) if kind == "auto" else kind
    x_train, y_train = checked_samples(arrays["x_train"], "x_train", kind), _column(arrays["y_train"], "y_train")
    x_test, y_test = x_train[:0], y_train[:0]
    if "x_test" in arrays:
        x_test, y_test = checked_samples(arrays["x_test"], "x_test", kind), _column(arrays["y_test"], "y_test")
    owners = _column(arrays["client_train"], "client_train") if "client_train" in arrays else None
    tags = ("id_train", "id_test", "group_train", "group_test")
    ids, test_ids, groups, test_groups = (_ids(arrays[key], key) if key in arrays else None for key in tags)
    for name, column, x in (
        ("y_train", y_train, x_train),
        ("y_test", y_test, x_test),
        ("client_train", owners, x_train),
        ("id_train", ids, x_train),
        ("id_test", test_ids, x_test),
        ("group_train", groups, x_train),
        ("group_test", test_groups, x_test),
    ):
        if column is not None and len(column) != len(x):
            raise InputError(f"{name} has {len(column)} entries for {len(x)} samples")
    if x_train.shape[1:] != x_test.shape[1:]:
        raise InputError(f"x_train's samples are {x_train.shape[1:]} but x_test's are {x_test.shape[1:]}")
    if y_train.dtype.kind != y_test.dtype.kind:
        raise InputError("of y_train and y_test, one holds numbers and the other names")
    numbered = y_train.dtype.kind == "i"
    labels, classes, codes = _index_labels(np.concatenate([y_train, y_test]), arrays.get("classes"), codes)
    y_train, y_test = np.split(labels, [len(y_train)])
    train, test = Rows(x_train, y_train, ids, owners, groups), Rows(x_test, y_test, test_ids, None, test_groups)
    # With three names, the labels 1 and 2 may count from 0 or from 1. Only the other files can tell.
    is_open = "classes" in arrays and numbered and not codes and labels.min() > 0
    return Dataset(
        train,
        test,
        classes,
        kind,
        unused,
        lists_classes="classes" in arrays,
        codes=codes,
        other_codes=range(1, len(classes) + 1) if is_open else (),
        faults=[f"{key} {ROUNDED}" for key in tags if key in arrays and _may_be_rounded(arrays[key])],
    )


def _may_be_rounded(ids: np.ndarray) -> bool:
    return ids.dtype.kind == "f" and bool((np.spacing(np.abs(ids)) > 1).any())


def npz_inputs(path: Path, settings: DataSettings) -> tuple[np.ndarray, np.ndarray | None]:
    """The samples of a file that needs no labels, and their ids. Of a file with a test split, only that is read."""
    arrays, _ = _arrays(path, settings, public=True, labelled=False)
    kind = _kind_of(arrays["x_train"]) if settings.kind == "auto" else settings.kind
    x = checked_samples(arrays["x_train"], "x", kind)
    ids = _ids(arrays["id_train"], "the ids") if "id_train" in arrays else None
    if ids is not None and len(ids) != len(x):
        raise InputError(f"there are {len(ids)} ids for {len(x)} samples")
    return x, ids


def _arrays(
    path: Path, settings: DataSettings, public: bool, labelled: bool = True
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays that mean something, and the names of the others. Of a public test set only that is read."""
    if not zipfile.is_zipfile(path):
        raise InputError("not a table (.csv, .tsv, .parquet), a .npz file or a folder of images")
    arrays, keys = {}, dict[str, tuple[str, ...]](KEYS)
    tags = {role: name.lower() for role, name in (("id", settings.id), ("group", settings.group)) if name}
    for role, stem in tags.items():
        keys |= {f"{role}_train": (f"{stem}_train", stem), f"{role}_test": (f"{stem}_test",)}
    with np.load(path, allow_pickle=False) as archive:
        spelled = {stored.lower(): stored for stored in archive.files}
        found = {key: spelled[name] for key, names in keys.items() for name in reversed(names) if name in spelled}
        if public and "x_test" in found:
            found = {key.replace("_test", "_train"): name for key, name in found.items() if "_train" not in key}
        for key, stored in found.items():
            try:
                arrays[key] = archive[stored]
            except ValueError as error:
                if public and key.startswith(tuple(tags)):
                    continue  # a test set can do without its ids
                raise InputError(
                    f"{stored} holds Python objects, which are never unpickled; use .astype(str) or .astype(float)"
                ) from error
            except (zipfile.BadZipFile, zlib.error) as error:
                raise InputError(f"{stored} is damaged ({error})") from error
        needed = list(KEYS)[: 4 if {"x_test", "y_test"} & set(arrays) else 2] if labelled else ["x_train"]
        if missing := [key for key in needed if key not in arrays]:
            raise InputError(f"no array named {missing[0]}; found {', '.join(archive.files) or 'none'}")
        for role, stem in () if public else tags.items():
            if f"{role}_train" not in arrays:
                raise InputError(f"no array named {stem} (data.{role}); found {', '.join(archive.files)}")
        return arrays, [stored for stored in archive.files if stored not in found.values()]


def _kind_of(x: np.ndarray) -> str:
    """By shape and type alone, so that no sample decides it. A few long rows of numbers are no picture."""
    if x.ndim == 3 and x.dtype != np.uint8:
        channels, steps = x.shape[1:]
        if channels <= 16 and steps >= (4 if channels < 8 else 16) * channels:
            return "series"
    return "features" if x.ndim == 2 else "images"


def checked_samples(x: np.ndarray, name: str, kind: str) -> np.ndarray:
    if x.dtype.kind not in "buif" or not 2 <= x.ndim <= 4 or not x.size:
        raise InputError(f"{name} must be numbers, N x features or N images; it is {x.dtype} of shape {x.shape}")
    if x.ndim not in DIMENSIONS.get(kind, ()):
        raise InputError(f"{name} has shape {x.shape}, which does not go with data.kind: {kind}")
    if kind == "tokens":
        if not np.isfinite(x).all() or (x < 0).any() or (x != x.astype(np.int64)).any():
            raise InputError(f"{name} must hold whole numbers from 0, as data.kind is tokens")
        return x.astype(np.int64)
    if x.dtype != np.uint8 or kind != "images":
        x = x.astype(np.float32)
        finite = np.isfinite(x).reshape(len(x), -1).all(1)
        if not finite.all():
            raise InputError(f"{name} has NaN or infinity, first in sample {finite.argmin()}")
    if kind == "features":
        return x.reshape(len(x), -1)
    if x.ndim < 4:
        return x if (kind, x.ndim) == ("series", 3) else x[:, None]
    first, last = ((size not in COLOURS, size) for size in (x.shape[1], x.shape[3]))
    if first == last:
        raise InputError(f"{name} has shape {x.shape}, in which either end could be the channels")
    return x if first < last else x.transpose(0, 3, 1, 2)


def _ids(values: np.ndarray, name: str) -> np.ndarray:
    return _column(values, name).astype(str).astype(object)


def _column(values: np.ndarray, name: str) -> np.ndarray:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.ndim != 1:
        raise InputError(f"{name} must hold one value per sample; its shape is {values.shape}")
    if values.dtype.kind in "SU":
        words = np.char.strip(_text(values, name))
        if (missing := np.isin(words, ("", "nan", "<NA>"))).any():
            raise InputError(f"{name} has no value for sample {missing.argmax()}")
        return words
    if not np.isfinite(values).all() or (values != values.astype(np.int64)).any():
        raise InputError(f"{name} has NaN or fractions; it must hold whole numbers or names")
    return values.astype(np.int64)


def _text(values: np.ndarray, name: str) -> np.ndarray:
    try:
        return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} holds bytes that are not UTF-8") from error


def _index_labels(
    labels: np.ndarray, names: np.ndarray | None, codes: Sequence[int]
) -> tuple[np.ndarray, list[str], list[int]]:
    values, indices = np.unique(labels, return_inverse=True)
    if names is None:
        return indices, [str(value) for value in values], []
    classes = [str(name) for name in _text(names, "classes").ravel()]
    if labels.dtype.kind == "U":
        if set(values) <= set(classes):
            return np.array([classes.index(value) for value in values])[indices], classes, []
    elif len(codes) == len(classes) and set(values) <= set(codes):
        return np.searchsorted(codes, labels), classes, list(codes)
    elif len(values) == len(classes):
        return indices, classes, values.tolist()
    elif values[0] >= 0 and values[-1] < len(classes):
        return labels, classes, []
    elif values[0] >= 1 and values[-1] == len(classes):
        return labels - 1, classes, list(range(1, len(classes) + 1))
    raise InputError(f"the {len(values)} labels do not match the {len(classes)} names in classes")
