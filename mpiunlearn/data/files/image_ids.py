"""What a request calls an image in a site's folder.

An image's id is its path, such as `melanoma/17.png`. That gives its class away, so a request is stored under the
file's name alone. If other folders have a file of that name, a *tag* tells them apart, as in `17.png#c`: the first
digits of the hash of the file's bytes, and no more of them than that takes.
"""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

import numpy as np

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.files.ids import AS_ID, RecordId
from mpiunlearn.data.files.images import ImageFiles


def file_name(name: RecordId) -> str:
    """An image's id without its folders."""
    return posixpath.basename(str(name).removeprefix(AS_ID))


def split_tag(name: str) -> tuple[str, str]:
    """A name without its tag, and the tag. No tag has a dot, and every image's name has a suffix."""
    start, found, tag = name.rpartition("#")
    return (start, tag) if found and tag and "." not in tag else (name, "")


class ImageIds:
    """Looks up a site's images, given their `ids` and their `files` in the same order."""

    def __init__(self, ids: np.ndarray, files: ImageFiles) -> None:
        self._ids, self._files = ids, files
        self._by_file_name = defaultdict[str, list[int]](list)
        for row, path in enumerate(ids):
            self._by_file_name[file_name(path)].append(row)

    def rows(self, name: RecordId) -> list[int]:
        """The images that this may mean: a path, a path without its class folder, or a file's name."""
        path, tag = split_tag(str(name).removeprefix(AS_ID))
        rows = [row for row in self._by_file_name.get(file_name(path), ()) if path in self._spellings(row)]
        return [row for row in rows if not tag or self._hash(row).startswith(tag)]

    def held(self, asked: Iterable[RecordId]) -> Iterator[str]:
        """Those of these names that mean an image. One that could mean several is refused."""
        for name in asked:
            rows = self.rows(name)
            if len(rows) > 1 and not split_tag(str(name))[1]:
                raise InputError(f"{name} could mean the image {' or '.join(self._ids[rows[:4]])}; give its whole path")
            if rows:
                yield str(name)

    def to_store(self, asked: Iterable[RecordId]) -> list[str]:
        """Names for these images that hold no folder, and go on meaning the same ones as files are deleted."""
        erased = dict.fromkeys(row for name in asked for row in self.rows(name))
        names = []
        for row in erased:
            name = file_name(self._ids[row])
            namesakes = [other for other in self._by_file_name[name] if other != row]
            names.append(f"{name}#{self._tag(row, namesakes, erased)}" if namesakes else name)
        return list(dict.fromkeys(names))

    def _tag(self, row: int, namesakes: list[int], erased: Container[int]) -> str:
        own, length = self._hash(row), 1
        for other in namesakes:
            shared = len(posixpath.commonprefix([own, self._hash(other)]))
            if shared < len(own):
                length = max(length, shared + 1)
            elif other not in erased:
                raise InputError(
                    f"--ids: {self._ids[row]} and {self._ids[other]} have the same name and bytes, so only their"
                    " folders tell them apart, and a request holds no folder; name both"
                )
        return own[:length]

    def _spellings(self, row: int) -> tuple[str, str, str]:
        *above, _, name = self._ids[row].split("/")
        return self._ids[row], "/".join([*above, name]), name

    def _hash(self, row: int) -> str:
        [content] = self._files[[row]].contents()
        return hashlib.sha256(content).hexdigest()
