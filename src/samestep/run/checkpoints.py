"""Reads checkpoints, and checks them."""

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from samestep.errors import InputError
from samestep.run.files import read_json, unused_name
from samestep.run.folder import RunFolder, check_format
from samestep.run.frozen import FOLDERS, copies_of, is_sound, read_copy
from samestep.run.steps import saved_steps, step_path
from samestep.run.trees import put_together
from samestep.sharded import Pieces

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
INCOMPLETE = {"frozen weights": "left out"}
ONE_SHARD = {"other shards": "left out"}


class DamagedCheckpoint(InputError):
    """The error for a checkpoint whose files are missing, cut short or changed."""


def file_of(part: str, rank: int | None = None) -> str:
    return f"{part}.safetensors" if rank is None else f"{part}.rank-{rank}.safetensors"


def checksum_of(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def seal_of(manifest: Mapping[str, Any]) -> str:
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True).encode())


class Checkpoint:
    """A checkpoint on disk, made of parts such as "model" and "optimizer"."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = read_json(path / MANIFEST)
        except InputError as error:
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged. {error}") from error
        if isinstance(manifest, dict):
            check_format(manifest.get("format"), path)
        if not isinstance(manifest, dict) or manifest.get("checksum") != seal_of(manifest):
            raise self._damaged(MANIFEST, "does not match its checksum")
        self.progress: dict[str, Any] = manifest["progress"]
        self._parts: dict[str, Any] = manifest["parts"]
        self.frozen: dict[str, str] = manifest.get("frozen", {})
        """The digests of the model's tensors that are stored beside the checkpoint, by name."""
        self._sound_copies: dict[str, Path] = {}

    @classmethod
    def of(cls, run: RunFolder, step: int) -> "Checkpoint":
        return cls(step_path(run.checkpoints, step))

    def verify(self, parts: Iterable[str] | None = None) -> "Checkpoint":
        """Neither safetensors nor `torch.load` would notice a flipped bit."""
        for part in self._parts.keys() & (self._parts if parts is None else parts):
            for file, expected in self._files(part).items():
                self._verify_file(file, expected)
            if part == "model":
                for name in self.frozen:
                    self._sound_copy(name)
        return self

    def _files(self, part: str) -> dict[Path, dict[str, Any]]:
        entry = self._parts[part]
        by_rank = enumerate(entry["ranks"]) if "ranks" in entry else [(None, entry)]
        return {self.path / file_of(part, rank): expected for rank, expected in by_rank}

    def _verify_file(self, file: Path, expected: dict[str, Any]) -> None:
        try:
            if (size := file.stat().st_size) != expected["bytes"]:
                raise self._damaged(file.name, f"has {size} bytes, not {expected['bytes']}")
            if checksum_of(file) != expected["xxh3_64"]:
                raise self._damaged(file.name, "does not match its checksum")
        except FileNotFoundError:
            raise self._damaged(file.name, "is missing") from None

    def read(self, parts: Iterable[str] | None = None, in_pieces: bool = False) -> dict[str, Any]:
        """With `in_pieces`, a sharded tensor stays on the disk as `Pieces`, for `copy_into`."""
        return {
            part: put_together(entry["tree"], self._tensors(part, in_pieces))
            for part, entry in self._parts.items()
            if parts is None or part in parts
        }

    def weights(self, raw: bool = False, in_pieces: bool = False) -> dict[str, Any]:
        """The model's checked state, with the run's moving average unless it is to be `raw`."""
        wanted = ["model"] if raw else ["model", "ema"]
        parts = self.verify(wanted).read(wanted, in_pieces)
        model, average = parts["model"], parts.get("ema", {})
        return model | {
            key: value.to(model[key].dtype) if isinstance(value, Tensor) else value
            for key, value in average.items()
        }

    def _tensors(self, part: str, in_pieces: bool) -> dict[str, Any]:
        first, *others = map(load_file, self._files(part))
        tensors: dict[str, Any] = dict(first)
        for name in others[0] if others else ():  # Only rank 0 has the tensors that are whole.
            pieces = [file[name] for file in (first, *others)]
            tensors[name] = Pieces.in_a_row(pieces) if in_pieces else torch.cat(pieces)
        if part == "model":
            tensors |= {name: read_copy(self._sound_copy(name)) for name in self.frozen}
        return tensors

    def _sound_copy(self, name: str) -> Path:
        if (digest := self.frozen[name]) not in self._sound_copies:
            # The checkpoint may be named through a link, from inside its run or from outside.
            folders = dict.fromkeys([self.path.parent, self.path.resolve().parent])
            copies = (path for folder in folders for path in copies_of(digest, folder))
            if (sound := next(filter(is_sound, copies), None)) is None:
                raise DamagedCheckpoint(
                    f"The checkpoint {self.path} lacks its frozen weight {name}: neither "
                    f"{'/ nor '.join(FOLDERS)}/ beside it has a sound {digest}.safetensors. Copy "
                    "those folders along with it; `samestep export` puts whole weights in one file."
                )
            self._sound_copies[digest] = sound
        return self._sound_copies[digest]

    def _damaged(self, name: str, cause: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"The checkpoint {self.path} is damaged: {name} {cause}.")


def is_incomplete(path: Path) -> bool:
    """Whether this is a checkpoint's file that leaves out the frozen weights, or other shards."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() in (INCOMPLETE, ONE_SHARD)
    except (OSError, SafetensorError):
        return False


def newest_sound(folder: Path) -> Checkpoint | None:
    """The checkpoint to resume from. Newer, damaged ones are named and set aside."""
    damaged: dict[Path, str] = {}
    for step in reversed(saved_steps(folder)):
        path = step_path(folder, step)
        try:
            checkpoint = Checkpoint(path).verify()
        except DamagedCheckpoint as error:
            damaged[path] = str(error)
            continue
        for bad, message in damaged.items():
            aside = bad.rename(unused_name(bad.with_name(f"damaged-{bad.name}")))
            log.warning(f"{message} It is set aside as {aside.name}; using {path.name}.")
        return checkpoint
    # They stay in place, so that the next try is refused too instead of starting from nothing.
    if damaged:
        raise InputError(
            " ".join(damaged.values()) + " No checkpoint of this run is sound. Put one back from "
            "a copy, or start again with --fresh, which keeps the old folder."
        )
    return None
