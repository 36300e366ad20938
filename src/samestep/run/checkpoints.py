"""Checkpoints: written in the background, published in one move, and checked when read."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from samestep.atomic import partial_name, sync
from samestep.errors import InputError
from samestep.run.files import read_json, staging, unused_name, writing
from samestep.run.folder import check_format
from samestep.run.frozen import FOLDERS, FrozenWeights, copies_of, freezing_in, is_sound, read_copy
from samestep.run.steps import saved_steps, step_path
from samestep.run.tensors import write_tensors
from samestep.run.trees import put_together, take_apart

log = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
_INCOMPLETE = {"frozen weights": "left out"}


class DamagedCheckpoint(InputError):
    """The error for a checkpoint whose files are missing, cut short or changed."""


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def _seal(manifest: Mapping[str, Any]) -> str:
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True).encode())


class Checkpoint:
    """A checkpoint on disk, made of parts such as "model" and "optimizer"."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = read_json(path / _MANIFEST)
        except InputError as error:
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged. {error}") from error
        if isinstance(manifest, dict):
            check_format(manifest.get("format"), path)
        if not isinstance(manifest, dict) or manifest.get("checksum") != _seal(manifest):
            raise self._damaged(_MANIFEST, "does not match its checksum")
        self.progress: dict[str, Any] = manifest["progress"]
        self._parts: dict[str, Any] = manifest["parts"]
        self.frozen: dict[str, str] = manifest.get("frozen", {})
        """The digests of the model's tensors that are stored beside the checkpoint, by name."""
        self._sound_copies: dict[str, Path] = {}

    def verify(self, parts: Iterable[str] | None = None) -> "Checkpoint":
        """Neither safetensors nor `torch.load` would notice a flipped bit."""
        for part in self._parts.keys() & (self._parts if parts is None else parts):
            file, expected = self.path / f"{part}.safetensors", self._parts[part]
            try:
                if (size := file.stat().st_size) != expected["bytes"]:
                    raise self._damaged(file.name, f"has {size} bytes, not {expected['bytes']}")
                if _checksum(file) != expected["xxh3_64"]:
                    raise self._damaged(file.name, "does not match its checksum")
            except FileNotFoundError:
                raise self._damaged(file.name, "is missing") from None
            if part == "model":
                for name in self.frozen:
                    self._sound_copy(name)
        return self

    def read(self, parts: Iterable[str] | None = None) -> dict[str, Any]:
        return {
            part: put_together(entry["tree"], self._tensors(part))
            for part, entry in self._parts.items()
            if parts is None or part in parts
        }

    def weights(self, raw: bool = False) -> dict[str, Any]:
        """The model's checked state, with the run's moving average unless it is to be `raw`."""
        wanted = ["model"] if raw else ["model", "ema"]
        parts = self.verify(wanted).read(wanted)
        model, average = parts["model"], parts.get("ema", {})
        return model | {key: tensor.to(model[key].dtype) for key, tensor in average.items()}

    def _tensors(self, part: str) -> dict[str, Tensor]:
        tensors = load_file(self.path / f"{part}.safetensors")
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
    """Whether this is a checkpoint's model.safetensors that leaves out the frozen weights."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() == _INCOMPLETE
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


class Saver:
    """The writer of checkpoints, one at a time on a thread. Training waits only for a copy."""

    def __init__(self, folder: Path, before_publishing: Callable[[], None]) -> None:
        self._folder, self._before_publishing = folder, before_publishing
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._copies: dict[tuple[str, str], Tensor] = {}
        self._frozen = FrozenWeights(folder)
        with writing(folder):
            folder.mkdir(exist_ok=True)
        for leftover in folder.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def watch(self, parts: Mapping[str, Any]) -> None:
        """Note the state at a start, so that the very first save can tell what is frozen."""
        model: dict[str, Tensor] = {}
        take_apart(parts["model"], model)
        with writing(self._folder):
            self._frozen.watch(model, freezing_in(parts))

    def save(
        self,
        parts: Mapping[str, Any],
        progress: dict[str, Any],
        keep: Callable[[list[int]], Iterable[int]],
    ) -> None:
        """Once it is safely written, `keep` chooses which of the saved steps stay."""
        self.wait()
        staged = {}
        for part, value in parts.items():
            tensors: dict[str, Tensor] = {}
            tree = take_apart(value, tensors)
            staged[part] = tree, {name: self._copy(part, name, t) for name, t in tensors.items()}
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._pending = self._thread.submit(self._write, staged, freezing_in(parts), progress, keep)

    def _copy(self, part: str, name: str, tensor: Tensor) -> Tensor:
        """Contiguous and unshared, as safetensors needs, in memory that the next save reuses."""
        copy = self._copies.get((part, name))
        if copy is None or copy.shape != tensor.shape or copy.dtype != tensor.dtype:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self._copies[part, name] = copy
        return copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)

    def wait(self) -> None:
        """Let the save in hand finish, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def poll(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(
        self,
        parts: Mapping[str, tuple[Any, dict[str, Tensor]]],
        freezing: list[list[str]],
        progress: dict[str, Any],
        keep: Callable[[list[int]], Iterable[int]],
    ) -> None:
        final = step_path(self._folder, progress["step"])
        with writing(final):
            # A warm-up's first step has a rate of zero, and so leaves every weight as it was.
            too_early = progress["step"] <= 1 and not any(freezing)
            frozen = {} if too_early else self._frozen.store(parts["model"][1], freezing)
            with staging(final.with_name(partial_name())) as staged:
                entries = {
                    part: _write_part(staged, part, *value, frozen if part == "model" else {})
                    for part, value in parts.items()
                }
                manifest = {"format": 1, "progress": progress, "parts": entries}
                if frozen:
                    manifest |= {"format": 2, "frozen": frozen}
                manifest["checksum"] = _seal(manifest)
                (staged / _MANIFEST).write_text(json.dumps(manifest))
                sync(staged / _MANIFEST)
                sync(staged)
                self._before_publishing()
                staged.rename(final)
                sync(self._folder)
            steps = saved_steps(self._folder)
            for step in set(steps) - set(keep(steps)):
                # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
                old = step_path(self._folder, step)
                hidden = old.rename(old.with_name(partial_name()))
                # NFS keeps a file that is open elsewhere. The next start clears what is left.
                shutil.rmtree(hidden, ignore_errors=True)
            if outdated := self._frozen.stored() - set(frozen.values()):
                self._prune(outdated)

    def _prune(self, outdated: set[str]) -> None:
        """Of the frozen weights that the newest checkpoint does not use."""
        users: Counter[str] = Counter()
        for step in saved_steps(self._folder):
            try:
                users.update(set(Checkpoint(step_path(self._folder, step)).frozen.values()))
            except InputError:
                return  # It may be unreadable for a moment only, and need any of them.
        for digest in outdated:
            self._frozen.prune(digest, users[digest])


def _write_part(
    folder: Path, part: str, tree: Any, tensors: dict[str, Tensor], frozen: Mapping[str, str]
) -> dict[str, Any]:
    path = folder / f"{part}.safetensors"
    own = {name: tensor for name, tensor in tensors.items() if name not in frozen}
    write_tensors(own, path, _INCOMPLETE if frozen else None)
    sync(path)
    return {"bytes": path.stat().st_size, "xxh3_64": _checksum(path), "tree": tree}
