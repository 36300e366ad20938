"""Many strings in one buffer, the forms in which names are compared, and fingerprints."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, overload

import numpy as np
import xxhash
from numpy.typing import NDArray

StrPath = str | os.PathLike[str]
Indices = Sequence[int] | NDArray[np.integer]


class Strings(Sequence[str]):
    """An immutable sequence of strings that forked workers can share.

    Reading a string from a list changes its reference count, so each worker ends up with its own
    copy of the list's memory. Here there is one buffer and one array of offsets.
    """

    def __init__(self, items: Iterable[str] = ()) -> None:
        """Copy `items` into the buffer."""
        encoded = [encode(item) for item in items]
        self._buffer = b"".join(encoded)
        self._offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> "Strings": ...
    def __getitem__(self, index: int | slice) -> "str | Strings":
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        at = range(len(self))[index]
        return self._buffer[self._offsets[at] : self._offsets[at + 1]].decode(errors=_ERRORS)

    def __iter__(self) -> Iterator[str]:
        return self._between(pairwise(map(int, self._offsets)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Strings | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Strings({list(self[:5])}{', …' if len(self) > 5 else ''})"

    def take(self, indices: Indices) -> "Strings":
        """The strings at `indices`, in that order."""
        chosen = positions(indices)
        starts, ends = self._offsets[:-1][chosen].tolist(), self._offsets[1:][chosen].tolist()
        return Strings(self._between(zip(starts, ends, strict=True)))

    def _between(self, spans: Iterable[tuple[int, int]]) -> Iterator[str]:
        return (self._buffer[start:end].decode(errors=_ERRORS) for start, end in spans)


# File names that are not valid UTF-8 reach Python as lone surrogates.
_ERRORS = "surrogatepass"


def encode(text: str) -> bytes:
    return text.encode(errors=_ERRORS)


def positions(indices: Indices) -> NDArray[np.int64]:
    """`indices` as an array of positions. A boolean mask gives the positions where it is true."""
    array = np.asarray(indices)
    return np.flatnonzero(array) if array.dtype == bool else array.astype(np.int64)


def composed(text: str) -> str:
    """One spelling for an accent: macOS stores `é` as two characters, most systems as one."""
    return unicodedata.normalize("NFC", text)


def tidy(text: str) -> str:
    """`text` with single spaces, and without the invisible marks that pasting leaves."""
    return " ".join(composed(text).replace("\u200b", "").replace("\ufeff", "").split())


def folded(text: str) -> str:
    """The form in which labels are compared: without regard to letter case and spacing."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def natural(text: str) -> list[Any]:
    """A sort key that puts `9` before `10`."""
    parts = re.split(r"([0-9]{1,18})", folded(text))
    return [[int(part) if i % 2 else part for i, part in enumerate(parts)], text]


def fingerprint(*parts: Any) -> str:
    """A short digest of arrays, sequences of strings and JSON values, for `dataset.fingerprint`.

    Give it what makes the data this data (relative names, sizes, labels) and not its location.
    """
    digest = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind not in "OUT":
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            text = json.dumps(part, sort_keys=True, ensure_ascii=False, default=_plain)
            digest.update(encode(composed(text)) + b"\0")
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Strings | range):
        return list(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"Expected arrays, strings or JSON values, not {type(value).__name__}")
