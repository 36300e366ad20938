"""Frozen weights: the large tensors that stay the same, stored once for all checkpoints.

Each is a file named by its digest, in both frozen-1/ and frozen-2/ beside the step folders, so
that no single file is vital to every checkpoint.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from samestep.atomic import partial_name, sync
from samestep.run.files import staging
from samestep.run.tensors import digest_of, plain_copy, write_tensors

log = logging.getLogger(__name__)

FOLDERS = ("frozen-1", "frozen-2")
SMALLEST_TENSOR_BYTES = 1 << 16
SMALLEST_TOTAL_BYTES = 1 << 22


def freezing_in(parts: Mapping[str, Any]) -> list[list[str]]:
    """Names of parameters. The last list is frozen now, and the one before has never trained."""
    return parts.get("optimizer", {}).get("samestep.freezing", [[], []])


def copies_of(digest: str, folder: Path) -> list[Path]:
    return [folder / name / f"{digest}.safetensors" for name in FOLDERS]


def read_copy(path: Path) -> Tensor:
    return load_file(path)["tensor"]


def is_sound(path: Path) -> bool:
    try:
        return digest_of(read_copy(path)) == path.stem
    except (OSError, SafetensorError, KeyError, RuntimeError):
        return False


class FrozenWeights:
    """Finds a run's frozen weights, and keeps their files.

    Only the content can tell: a momentum encoder changes although it has no gradient.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests: dict[str, str | None] = {}
        """By name. None once a tensor has changed, since storing it twice would not pay."""
        self._freezing: list[list[str]] = []
        self._checked: dict[Path, tuple[int, int] | None] = {}

    def watch(self, model: Mapping[str, Tensor], freezing: list[list[str]]) -> None:
        """Note the tensors at a start, and mend the files of those that are stored already."""
        self._unchanged(model, freezing)
        stored = self.stored()
        for name, digest in self._digests.items():
            if digest and digest in stored and self._put(digest, model[name]):
                log.warning(f"Replaced a damaged or missing copy of the frozen weight {name}.")

    def store(self, model: Mapping[str, Tensor], freezing: list[list[str]]) -> dict[str, str]:
        """Put on the disk what has not changed since it was last seen. Returns digests by name."""
        frozen = self._unchanged(model, freezing)
        if sum(model[name].nbytes for name in frozen) < SMALLEST_TOTAL_BYTES:
            return {}
        for name, digest in frozen.items():
            self._put(digest, model[name])
        return frozen

    def stored(self) -> set[str]:
        files = (path for name in FOLDERS for path in (self._folder / name).glob("*.safetensors"))
        return {path.stem for path in files}

    def prune(self, digest: str, users: int) -> None:
        """Leave a weight that no longer stays the same with no more copies than it has `users`."""
        copies = copies_of(digest, self._folder)
        if users == 1 and all(path.exists() for path in copies):
            copies.sort(key=is_sound, reverse=True)
        elif users:
            return
        for path in copies[users:]:
            with suppress(OSError):
                path.unlink()

    def _unchanged(self, model: Mapping[str, Tensor], freezing: list[list[str]]) -> dict[str, str]:
        if freezing != self._freezing:  # What has changed so far may have been frozen since.
            self._digests = {name: digest for name, digest in self._digests.items() if digest}
            self._freezing = freezing
        large = {name: t for name, t in model.items() if t.nbytes >= SMALLEST_TENSOR_BYTES}
        unchanged = {}
        for name, tensor in large.items():
            if name not in self._digests:
                self._digests[name] = digest_of(tensor)
            elif (digest := self._digests[name]) and digest == digest_of(tensor):
                unchanged[name] = digest
            else:
                self._digests[name] = None
        return unchanged

    def _put(self, digest: str, tensor: Tensor) -> bool:
        """Make both copies sound, and say whether one was not."""
        copies = copies_of(digest, self._folder)
        lacking = [path for path in copies if not self._is_in_place(path)]
        for path in lacking:
            with staging(self._folder / partial_name()) as staged:
                write_tensors({"tensor": plain_copy(tensor)}, staged / path.name, None)
                sync(staged / path.name)
                if not path.parent.is_dir():
                    path.parent.mkdir()
                    sync(self._folder)
                (staged / path.name).replace(path)
            sync(path.parent)
        self._checked |= {path: _stamp(path) for path in copies}
        return bool(lacking)

    def _is_in_place(self, path: Path) -> bool:
        """A file is read once at each start, and again only if something has touched it."""
        stamp = _stamp(path)
        return stamp is not None and (stamp == self._checked.get(path) or is_sound(path))


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns
