"""Finds WebDataset's tar files, and the samples in each."""

import glob
import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from samestep.data.files import list_folder
from samestep.data.strings import StrPath
from samestep.errors import InputError

Members = dict[str, tuple[int, int]]
"""For each suffix of a sample, where its bytes start in the file and how many there are."""

# The rules of the webdataset library.
_KEY_AND_SUFFIX = re.compile(r"((?:.*/|)[^.]+)[.]([^/]*)$")
_METADATA = re.compile(r"__[^/]*__($|/)")

_TAR = re.compile(r"(.*)\.(tar|tar\.(gz|bz2|xz|zstd?|lz4)|tgz)", re.IGNORECASE)
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MOST_PADDING = 2**21  # More zeros than this are what an unfinished download has reserved.


def find_tars(where: StrPath | Iterable[StrPath]) -> list[Path]:
    """In the order given. Those of a folder or a glob are sorted by name."""
    inputs = [where] if isinstance(where, str | os.PathLike) else list(where or ())
    if not inputs:
        raise InputError(f"Shards got {where!r}. Give it tar files, a folder or a pattern.")
    return [path.absolute() for one in inputs for path in _find(os.path.expanduser(one))]


def _find(name: str) -> list[Path]:
    if os.path.isdir(name):
        matches = filter(None, map(_TAR.fullmatch, (files := list_folder(Path(name), None)).names))
        tars = {match[0]: match for match in matches}
        # An archive that has been unpacked in place is no fault.
        found = [x for x, m in tars.items() if m[2] == "tar" or f"{m[1]}.tar" not in tars]
        if not found:
            raise InputError(f"Found no .tar files in {name} or its subfolders. Check the path.")
        return [files.root / each for each in found]
    if os.path.lexists(name):
        return [Path(name)]
    if re.match(r"pipe:|\w{2,}:/", name):
        raise InputError(f"Shards reads only files, not {name}. Download them, or mount the store.")
    if braces := _BRACES.search(name):
        before, after = name[: braces.start()], name[braces.end() :]
        return [
            path for word in _expanded(*braces.groups()) for path in _find(before + word + after)
        ]
    if not (found := sorted(glob.glob(name, recursive=True))):
        raise InputError(f"Found no {name}. Check the path.")
    return list(dict.fromkeys(path for each in found for path in _find(each)))


def _expanded(first: str, last: str, words: str | None) -> Iterable[str]:
    """`{08..10}` and `{a,b}`, as a shell reads them."""
    if words is not None:
        return words.split(",")
    is_padded = any(len(end) > 1 and end[0] == "0" for end in (first, last))
    width, step = max(len(first), len(last)) * is_padded, 1 if int(first) <= int(last) else -1
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))


def samples_in(path: Path) -> list[tuple[str, Members]]:
    """A sample is a run of files whose names agree up to the first dot after the last slash."""
    samples: list[tuple[str, Members]] = []
    for member in _members(path):
        match = _KEY_AND_SUFFIX.match(member.name)
        if not (match and member.isreg()) or _METADATA.match(member.name):
            continue
        key, suffix = match[1], match[2].lower()
        if not samples or samples[-1][0] != key:
            samples.append((key, {}))
        if suffix in samples[-1][1]:
            raise InputError(f"{path} holds {member.name} twice. Give each sample its own key.")
        if member.issparse():
            raise InputError(f"{path} holds the sparse file {member.name}. Pack without --sparse.")
        samples[-1][1][suffix] = member.offset_data, member.size
    return samples


def _members(path: Path) -> Iterator[tarfile.TarInfo]:
    with path.open("rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
                yield from tar
                # tarfile takes a cut or a damaged header for the end.
                if _ends_at(file, tar.offset):
                    return
        except tarfile.TarError:
            file.seek(0)
            if file.read(8).startswith(_COMPRESSED):
                raise InputError(
                    f"{path} is compressed, so its samples cannot be read by index. Decompress it "
                    "to a plain .tar, as with gunzip."
                ) from None
    raise InputError(
        f"{path} is cut short, damaged or no tar file. Copy or write it again, or leave it out."
    )


def _ends_at(file: BinaryIO, offset: int) -> bool:
    """A whole archive ends with two blocks of zeros, and some padding."""
    file.seek(offset)
    rest = file.read(_MOST_PADDING)
    return 2 * tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING and not rest.strip(b"\0")
