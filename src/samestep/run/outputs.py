"""The one writer of predictions, pictures and exports: drafted out of sight, then moved in."""

import errno
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from samestep.atomic import partial_name, replacing, sync
from samestep.errors import InputError
from samestep.run.files import staging, writing


class Inputs:
    """The files and folders that a command reads, which its output `out` must not replace.

    An output may lie in such a folder, so those written there are listed in a file in `ledgers`.
    They may be replaced for as long as nobody has edited them.
    """

    def __init__(self, paths: Iterable[Path], out: Path, ledgers: Path) -> None:
        self._paths = {_real(path) for path in paths}
        self._ledger = ledgers / xxhash.xxh3_64_hexdigest(os.fsencode(_real(out)))

    def add(self, paths: Iterable[Path]) -> None:
        self._paths.update(map(_real, paths))

    def protect(self, files: Iterable[Path]) -> None:
        """Refuse to replace these files, if one is an input."""
        ours = set(self._ledger.read_text().split()) if os.path.isfile(self._ledger) else set()
        for file in filter(Path.is_file, files):
            if _real(file) in self._paths:
                raise InputError(
                    f"{file} is an input of this run or command, and would be overwritten. Give "
                    "--out another path."
                )
            if (folder := self._folder_of(file)) and _stamp(file) not in ours:
                raise InputError(
                    f"{file} would be overwritten. It lies in the input {folder}, and is not an "
                    "earlier prediction or export as far as is known. Give --out another path, or "
                    "delete the file."
                )

    def note_written(self, files: Iterable[Path]) -> None:
        if stamps := [_stamp(file) for file in files if self._folder_of(file)]:
            with suppress(OSError):  # Without the list, they count as inputs.
                self._ledger.parent.mkdir(parents=True, exist_ok=True)
                with self._ledger.open("a") as ledger:
                    print(*stamps, file=ledger)

    def _folder_of(self, file: Path) -> Path | None:
        folders = (*_real(file).parents, *map(_real, file.parents))
        return next((folder for folder in folders if folder in self._paths), None)


class Draft:
    """A stand-in for `out` and the folder around it. Write to `path`, into it, or beside it."""

    def __init__(self, out: Path, hidden: Path) -> None:
        self._out, self._hidden = out, hidden
        self.path = hidden / out.name
        self.restart([])

    def restart(self, copies_of: Iterable[Path]) -> None:
        """Drop what has been written, and begin with copies of these real files."""
        shutil.rmtree(self._hidden)
        (self.path if self._out.is_dir() else self._hidden).mkdir(parents=True)
        for file in copies_of:
            copy = self._hidden / file.relative_to(self._out.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)

    def places(self) -> dict[Path, Path]:
        """Where each written file and folder belongs. `out` comes last, as it may name the rest."""
        written = sorted(self._hidden.rglob("*"), key=self.path.__eq__)
        return {path: self._out.parent / path.relative_to(self._hidden) for path in written}

    def publish(self) -> None:
        places = self.places()
        for file in filter(Path.is_file, places):
            self._correct_paths_in(file)
        with writing(self._out):
            for path, place in places.items():
                if path.is_dir() and not path.is_symlink():
                    place.mkdir(parents=True, exist_ok=True)
                else:
                    _move(path, place)

    def _correct_paths_in(self, file: Path) -> None:
        """A table may list the files that were written with it, under their hidden folder."""
        hidden = os.fsencode(self._hidden)
        if file.is_symlink() or not file.stat().st_size:
            return
        with file.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as text:
            if text.find(b"\0") >= 0 or text.find(hidden) < 0:
                return
        file.write_bytes(file.read_bytes().replace(hidden, os.fsencode(self._out.parent)))


@contextmanager
def drafting(out: Path, inputs: Inputs | None = None) -> Iterator[Draft]:
    """What the block writes takes its place if the block succeeds and no input is in the way."""
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with staging(_room_for(out) / partial_name()) as hidden:
            try:
                yield (draft := Draft(out, hidden))
            except InputError as error:  # It should name the user's file, not our copy.
                error.args = (str(error).replace(str(hidden), str(out.parent)),)
                raise
            places = draft.places().values()
            if inputs is not None:
                inputs.protect(places)
            draft.publish()
    if inputs is not None:
        inputs.note_written(filter(Path.is_file, places))


def _room_for(out: Path) -> Path:
    """On the mount of `out`, since a rename cannot cross mounts."""
    if _is_stream(out):
        return Path(tempfile.gettempdir())
    return out if out.is_dir() else _real(out).parent


def _move(file: Path, place: Path) -> None:
    if _is_stream(place):
        with file.open("rb") as source, place.open("wb") as stream:
            shutil.copyfileobj(source, stream)
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    if place.exists():
        sync(file)  # Or a power loss could leave neither.
    try:
        file.replace(_real(place))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with replacing(_real(place)) as nearby:
            shutil.copy(file, nearby)


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _stamp(file: Path) -> str:
    status = file.stat()
    identity = (str(_real(file)), status.st_size, status.st_mtime_ns)
    return xxhash.xxh3_64_hexdigest(ascii(identity).encode())
