"""Writes checkpoints in the background, and publishes each in one move."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep._torch import own_rows
from samestep.atomic import partial_name, sync
from samestep.errors import InputError, RunError
from samestep.run.checkpoints import (
    INCOMPLETE,
    MANIFEST,
    ONE_SHARD,
    Checkpoint,
    checksum_of,
    file_of,
    seal_of,
)
from samestep.run.files import staging, writing
from samestep.run.frozen import FrozenWeights, freezing_in
from samestep.run.steps import saved_steps, step_path
from samestep.run.tensors import write_tensors
from samestep.run.trees import take_apart
from samestep.sharded import is_sharded

Keep = Callable[[list[int]], Iterable[int]]
_Parts = Mapping[str, tuple[Any, dict[str, Tensor]]]


class Saver:
    """The writer of checkpoints, one at a time on a thread. Training waits only for a copy."""

    def __init__(self, folder: Path, before_publishing: Callable[[], None]) -> None:
        self._folder, self._before_publishing = folder, before_publishing
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._copies: dict[tuple[str, str], Tensor] = {}
        self._frozen = FrozenWeights(folder)
        self._prepare_folder()

    def _prepare_folder(self) -> None:
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        for leftover in self._folder.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def watch(self, parts: Mapping[str, Any]) -> None:
        """Note the state at a start, so that the very first save can tell what is frozen."""
        model: dict[str, Tensor] = {}
        take_apart(parts["model"], model)
        with writing(self._folder):
            self._frozen.watch(model, freezing_in(parts))

    def save(self, parts: Mapping[str, Any], progress: dict[str, Any], keep: Keep) -> None:
        """Once it is safely written, `keep` chooses which of the saved steps stay."""
        self.wait()
        staged = {}
        for part, value in parts.items():
            tensors: dict[str, Tensor] = {}
            tree = take_apart(value, tensors)
            own = self._own(part, tensors)
            staged[part] = tree, {name: self._copy(part, name, t) for name, t in own.items()}
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._pending = self._thread.submit(self._write, staged, freezing_in(parts), progress, keep)

    def _own(self, part: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """What this rank writes."""
        return tensors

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
        self, parts: _Parts, freezing: list[list[str]], progress: dict[str, Any], keep: Keep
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
                self._publish(staged, manifest, keep)

    def _publish(self, staged: Path, manifest: dict[str, Any], keep: Keep) -> None:
        (staged / MANIFEST).write_text(json.dumps(manifest | {"checksum": seal_of(manifest)}))
        sync(staged / MANIFEST)
        sync(staged)
        self._before_publishing()
        staged.rename(step_path(self._folder, manifest["progress"]["step"]))
        sync(self._folder)
        steps = saved_steps(self._folder)
        for step in set(steps) - set(keep(steps)):
            # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
            old = step_path(self._folder, step)
            hidden = old.rename(old.with_name(partial_name()))
            # NFS keeps a file that is open elsewhere. The next start clears what is left.
            shutil.rmtree(hidden, ignore_errors=True)
        if outdated := self._frozen.stored() - set(manifest.get("frozen", {}).values()):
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


class ShardedSaver(Saver):
    """One on each rank of a sharded model. Each writes its own rows, and rank 0 the rest.

    `all_gather` gives every rank's value, and must serve this thread alone.
    """

    def __init__(
        self,
        folder: Path,
        before_publishing: Callable[[], None],
        rank: int,
        all_gather: Callable[[Any], list[Any]],
    ) -> None:
        self._rank, self._all_gather, self._sharded = rank, all_gather, set[str]()
        super().__init__(folder, before_publishing)

    def _prepare_folder(self) -> None:
        if self._rank == 0:
            super()._prepare_folder()

    def watch(self, parts: Mapping[str, Any]) -> None:
        """No rank has all of a weight, so frozen ones are written like any other."""

    def _own(self, part: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if any(map(is_sharded, tensors.values())):
            self._sharded.add(part)
        return {
            name: own_rows(t) for name, t in tensors.items() if self._rank == 0 or is_sharded(t)
        }

    def _write(
        self, parts: _Parts, freezing: list[list[str]], progress: dict[str, Any], keep: Keep
    ) -> None:
        final, is_main = step_path(self._folder, progress["step"]), self._rank == 0
        staged = final.with_name(self._all_gather(partial_name())[0])
        try:
            files = self._on_all_ranks(final, lambda: self._write_own(staged, parts))
            entries = dict(files[0])
            for part in self._sharded:
                entries[part] = {"ranks": [own[part] for own in files], "tree": parts[part][0]}
            manifest = {"format": 2, "progress": progress, "parts": entries}
            # The others wait, since the first rank to exit with an error ends the job.
            publish = partial(self._publish, staged, manifest, keep)
            self._on_all_ranks(final, publish if is_main else lambda: None)
        finally:
            if is_main:
                shutil.rmtree(staged, ignore_errors=True)

    def _write_own(self, staged: Path, parts: _Parts) -> dict[str, Any]:
        staged.mkdir(exist_ok=True)
        written = {}
        for part, (tree, tensors) in parts.items():
            if part in self._sharded:
                written[part] = _write_file(staged / file_of(part, self._rank), tensors, ONE_SHARD)
            elif self._rank == 0:
                written[part] = _write_part(staged, part, tree, tensors, {})
        sync(staged)
        return written

    def _on_all_ranks(self, path: Path, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one cannot write, all raise its error."""
        try:
            with writing(path):
                outcome = work()
        except Exception as error:
            outcome = error if isinstance(error, InputError | RunError) else RunError(repr(error))
        outcomes = self._all_gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


def _write_part(
    folder: Path, part: str, tree: Any, tensors: dict[str, Tensor], frozen: Mapping[str, str]
) -> dict[str, Any]:
    own = {name: tensor for name, tensor in tensors.items() if name not in frozen}
    return _write_file(folder / file_of(part), own, INCOMPLETE if frozen else None) | {"tree": tree}


def _write_file(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None
) -> dict[str, Any]:
    write_tensors(tensors, path, metadata)
    sync(path)
    return {"bytes": path.stat().st_size, "xxh3_64": checksum_of(path)}
