"""When a run saves, and which checkpoints it keeps."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.cluster.world import World
from samestep.durations import is_time, to_seconds
from samestep.engine.reporter import MetricsReporter
from samestep.engine.setup import Setup
from samestep.engine.sharding.lending import whole
from samestep.run.folder import RunFolder
from samestep.run.lock import Lock
from samestep.run.saving import Saver, ShardedSaver
from samestep.run.steps import saved_steps
from samestep.run.tensors import digest_of
from samestep.sharded import is_sharded


class Checkpointer:
    """The `checkpoint.*` settings at work.

    Every rank has one. Only the holder of `lock` writes, unless the model is sharded.
    """

    def __init__(
        self, setup: Setup, folder: RunFolder, lock: Lock | None, reporter: MetricsReporter
    ) -> None:
        self._setup, self._folder, self._reporter = setup, folder, reporter
        self._state, self._world = setup.state, setup.step.world
        settings = setup.state.task.config.checkpoint
        timed = is_time(settings.every)
        self._seconds = to_seconds(settings.every) if timed else math.inf
        self._every = None if timed else setup.to_steps(settings.every)
        self._keep, self._keep_every = settings.keep, setup.to_steps(settings.keep_every)
        self._saved_step, self._saved_at = self._state.step, time.monotonic()
        self._decay_start = setup.step.schedule.decay_start
        self._places: dict[int, dict[str, Any]] = {}
        self._lock, self._saver = lock, None
        if lock is not None or setup.runtime.sharded:
            with self._world.patient():
                if self._state.step == 0:
                    first = _digests_without_gradient(self._state.task, self._world)
                    setup.record.first_weights = first
                if lock is not None:
                    self._note_permanent_checkpoints()
                self._saver = self._new_saver()
                self._saver.watch(self._state.state_dict())

    def _new_saver(self) -> Saver:
        folder, world = self._folder.checkpoints, self._world
        if not self._setup.runtime.sharded:
            return Saver(folder, self._before_publishing)
        all_gather = world.for_a_thread().all_gather
        return ShardedSaver(folder, self._before_publishing, world.rank, all_gather)

    def is_due(self) -> bool:
        """By the step, on which all ranks agree."""
        progress = self._state.progress
        return progress.reached(self._every, self._keep_every) or progress.step == self._decay_start

    def is_overdue(self) -> bool:
        """By this rank's clock."""
        unsaved = self._state.step != self._saved_step
        return unsaved and time.monotonic() - self._saved_at > self._seconds

    def gather(self) -> None:
        """Collect where each rank's stream stands. Afterwards one rank can `save` on its own."""
        if (step := self._state.step) not in self._places:
            self._places = {step: self._setup.feed.state_dict(step, self._world.gather)}

    def save(self) -> None:
        """Copy the state, and write it in the background."""
        state = self._state
        if state.step == self._saved_step:
            return
        self._saved_step, self._saved_at = state.step, time.monotonic()
        self.gather()
        if self._saver is not None:
            parts = state.state_dict() | self._places[state.step]
            kept = partial(self._kept, state.progress.best_step)
            with self._world.patient(), self._reporter.timing("checkpoint"):
                self._saver.save(parts, state.progress.model_dump(), kept)

    def rescue(self) -> None:
        """Save after an error in a validation, which the other ranks may not have had."""
        if self._setup.lender is None or self._setup.lender.has_failed:
            self.save()

    def poll(self) -> None:
        """Raise the error of a write that has failed."""
        if self._saver is not None:
            self._saver.poll()

    def wait(self) -> None:
        """On every rank, until the last checkpoint is on the disk."""
        with self._reporter.timing("checkpoint"):
            if self._saver is not None:
                with self._world.patient():
                    self._saver.wait()
            self._world.barrier()

    def close(self) -> None:
        if self._saver is not None:
            self._saver.close()

    def _note_permanent_checkpoints(self) -> None:
        """Before this start's interval, which a new length may change, replaces the last one's."""
        record = self._setup.record
        record.kept = self._permanent(saved_steps(self._folder.checkpoints))
        record.keep_every, record.decay_start = self._keep_every, self._decay_start
        self._folder.write_record(record)

    def _permanent(self, steps: list[int]) -> list[int]:
        record = self._setup.record
        regular = [step for step in steps if record.keep_every and step % record.keep_every == 0]
        return sorted({*record.kept, *regular, *(s for s in steps if s == record.decay_start)})

    def _kept(self, best: int, steps: list[int]) -> list[int]:
        return [*steps[-self._keep :], best, *self._permanent(steps)]

    def _before_publishing(self) -> None:
        assert self._lock is not None
        self._lock.check()
        self._reporter.sync()
        setup = self._setup
        if setup.record.choices["microbatch"] != setup.feed.microbatch:  # Memory ran out.
            runtime = replace(setup.runtime, microbatch=setup.feed.microbatch)
            runtime.note_in(setup.record, self._state.task.config)
            self._folder.write_record(setup.record)


def _digests_without_gradient(model: nn.Module, world: World) -> dict[str, str]:
    return {
        name: digest_of(whole(value, world) if is_sharded(value) else value)
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.requires_grad
    }
