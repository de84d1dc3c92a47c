"""Image files, which are decoded only when their pixels are needed, and the range of pixels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mpiunlearn.common.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

WHITES = (255, 4095, 65535)
OVERSHOOT = 0.25
DEFAULT_SIZE = [32, 32]
LARGEST_KEPT_SIDE = 64
MOST_SAMPLED = 200
LARGEST_IN_MEMORY = 256 << 20
# For each of Pillow's layouts of 16-bit colour: the one that gives the low bytes, and in which channels.
LOW_BYTES: dict[str, tuple[str, list[int]]] = {
    f"{mode};16{order}": (f"{mode};16{other}", list(range(len(mode))))
    for mode in ("RGB", "RGBA")
    for order, other in ("BL", "LB", "NB")
} | {"LA;16B": ("RGBA", [1, 1, 1, 3])}
ORIENTATION, TURNED = 0x0112, (5, 6, 7, 8)


def white_of(pixels: np.ndarray) -> int | None:
    """The value of white: 1 or one of WHITES, give or take a resize's overshoot. None if standardised."""
    low, high = float(pixels.min()), float(pixels.max())
    white = 1 if high <= 1.5 else next((white for white in WHITES if high <= white * (1 + OVERSHOOT)), WHITES[-1])
    return white if low >= 0 or (low > -OVERSHOOT * white and high > (1 - OVERSHOOT) * white) else None


@dataclass(frozen=True)
class ImageFiles:
    paths: np.ndarray

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, which: Any) -> "ImageFiles":
        return ImageFiles(self.paths[which])

    @classmethod
    def joined(cls, parts: Sequence["ImageFiles"]) -> "ImageFiles":
        return cls(np.sort(np.concatenate([part.paths for part in parts])))

    def contents(self) -> Iterator[bytes]:
        for path in self.paths:
            with _reading(path):
                yield Path(path).read_bytes()

    def traits(self) -> dict[str, Any]:
        """The `size`, `channels` and `wide_white` that these files call for. Only a sample of them is decoded."""
        sizes, modes, deep = zip(*map(_header, self.paths), strict=True)
        kept = len(set(sizes)) == 1 and max(sizes[0]) <= LARGEST_KEPT_SIDE
        wide = _sample([path for path, is_wide in zip(self.paths, deep, strict=True) if is_wide])
        rich = [path for path, mode in zip(self.paths, modes, strict=True) if mode[0] not in "1LIF"]
        decoded = (np.asarray(_decode(path, WHITES[0])) for path in (rich if kept else _sample(rich)))
        traits = {"size": list(sizes[0]) if kept else DEFAULT_SIZE}
        channels = 3 if any((pixels != pixels[..., :1]).any() for pixels in decoded) else 1
        return traits | {"channels": channels} | ({"wide_white": max(map(_wide_white, wide))} if wide else {})

    def pixels(self, shape: Sequence[int], wide_white: int, cropped: bool = False) -> np.ndarray:
        """Bytes, N x C x H x W. `wide_white` is the white of files with more than 8 bits."""
        from PIL import ImageOps

        channels, rows, columns = shape
        x = np.empty((len(self), *shape), dtype=np.uint8)
        for index, path in enumerate(self.paths):
            image = _decode(path, wide_white)
            image = ImageOps.fit(image, (columns, rows)) if cropped else image.resize((columns, rows))
            x[index] = np.asarray(image.convert("L")) if channels == 1 else np.asarray(image).transpose(2, 0, 1)
        return x

    def refuse_damaged(self) -> None:
        """Find a damaged file now rather than in some round. For JPEG and PNG this is quicker than decoding."""
        for path in self.paths:
            with _opened(path) as image:
                if image.format == "PNG":
                    image.verify()
                elif image.draft("L", (1, 1)):
                    image.load()
                else:
                    _decode(path, WHITES[-1])

    def fit_in_memory(self, shape: Sequence[int]) -> bool:
        return 4 * len(self) * int(np.prod(shape)) <= LARGEST_IN_MEMORY


@dataclass(frozen=True)
class LazyImages:
    """Stands in for an array of images that is too large to hold. `np.asarray` reads and scales the files."""

    lazy: ClassVar[bool] = True
    dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    ndim: ClassVar[int] = 4

    files: ImageFiles
    sample_shape: Sequence[int]
    read: Callable[[ImageFiles], np.ndarray]
    stamp: Callable[[np.ndarray], np.ndarray]
    stamped: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.sample_shape

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, which: np.ndarray | slice) -> "LazyImages":
        return replace(self, files=self.files[which], stamped=self.stamped[which])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        x = self.read(self.files)
        if self.stamped.any():
            x[self.stamped] = self.stamp(x[self.stamped])
        return x if dtype is None else x.astype(dtype, copy=False)


def joined(parts: Sequence[Any]) -> Any:
    """`np.concatenate` for one experiment's arrays, which leaves lazy images unread."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if not all(isinstance(part, LazyImages) for part in parts):
        return np.concatenate(parts)
    files = ImageFiles(np.concatenate([part.files.paths for part in parts]))
    return replace(parts[0], files=files, stamped=np.concatenate([part.stamped for part in parts]))


def _sample(paths: list[str]) -> list[str]:
    return paths[:: len(paths) // MOST_SAMPLED + 1]


@contextmanager
def _reading(path: str) -> Iterator[None]:
    from PIL import Image  # most ranks can do without Pillow

    try:
        yield
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({error})") from error


@contextmanager
def _opened(path: str) -> Iterator["Image"]:
    from PIL import Image

    with _reading(path), Image.open(path) as image:
        yield image


def _header(path: str) -> tuple[tuple[int, int], str, bool]:
    """The size, the mode, and whether values are whole numbers of more than 8 bits."""
    with _opened(path) as image:
        is_wide = image.mode[0] == "I" or _layout(image) in LOW_BYTES
        # Asking a PNG file for its orientation decodes it, and only a small oblong's matters.
        matters = image.height != image.width and max(image.size) <= LARGEST_KEPT_SIDE
        turned = matters and image.format != "TIFF" and image.getexif().get(ORIENTATION) in TURNED
        return (image.size if turned else (image.height, image.width)), image.mode, is_wide


def _wide_white(path: str) -> int:
    with _opened(path) as image:
        pixels = _wide_colours(path)[..., :3] if _layout(image) in LOW_BYTES else np.asarray(image)
        return _holding(pixels.max())


def _layout(image: Any) -> Any:
    """Pillow's name for the way in which the pixels of a file that it has yet to decode are stored."""
    options = image.tile[0].args if image.tile else None
    return options[0] if isinstance(options, tuple) and options else options


def _wide_colours(path: str) -> np.ndarray:
    """All 16 bits of a colour file. Pillow keeps the high bytes, so a second pass tells it the other byte order."""
    from PIL import ImageOps

    with _opened(path) as image:
        high = np.asarray(ImageOps.exif_transpose(image), np.uint16)
    with _opened(path) as image:
        file: Any = image
        layout, channels = LOW_BYTES[_layout(file)]
        file.tile = [
            tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:])) for tile in file.tile
        ]
        return high << 8 | np.asarray(ImageOps.exif_transpose(image))[..., channels]


def _holding(value: float) -> int:
    return next((white for white in WHITES if value <= white), WHITES[-1])


def _decode(path: str, wide_white: int) -> "Image":
    from PIL import Image, ImageOps

    with _opened(path) as stored:
        # Where white takes all 16 bits, the high bytes are enough.
        needs_low_bytes = _layout(stored) in LOW_BYTES and wide_white != WHITES[-1]
        image = ImageOps.exif_transpose(stored)
        if needs_low_bytes:
            pixels = np.array(image)
            pixels[..., :3] = _in_bytes(_wide_colours(path)[..., :3], wide_white)
            image = Image.fromarray(pixels)
        elif image.mode[0] in "IF":
            image = Image.fromarray(_in_bytes(np.asarray(image), wide_white))
        if not image.has_transparency_data:
            return image.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _in_bytes(pixels: np.ndarray, wide_white: int) -> np.ndarray:
    """Pillow would clip wider pixels, not scale them. An image far brighter than `wide_white` gets its own."""
    own = white_of(pixels) if pixels.dtype.kind == "f" else _holding(pixels.max())
    if own is None or not np.isfinite(pixels).all():
        raise ValueError("it has negative or missing values; save such data as a .npz file")
    narrow = pixels.dtype.kind == "f" and own <= 255
    white = own if narrow or pixels.max() > 2 * wide_white else wide_white
    return (pixels * (255 / white)).round().clip(0, 255).astype(np.uint8)
