"""`replay`: any step's batch, and the cause of a step that was skipped."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from samestep.api.resolution import layers_of, saved_request
from samestep.checks.diagnosis import Diagnosis, diagnose
from samestep.checks.repeating import collates_randomly
from samestep.checks.sandbox import StepSandbox
from samestep.data import progress
from samestep.data.sampling.views import source_of
from samestep.engine.identity import note_training_data
from samestep.engine.progress import Progress
from samestep.engine.runtime import Runtime, recorded_processes, single_process_runtime
from samestep.engine.weights import build, give_first_weights
from samestep.errors import InputError
from samestep.loading.division import BatchSplit
from samestep.loading.feed import order_of
from samestep.loading.splits import dataset_of, is_stream
from samestep.nested import map_tensors, tensors_in
from samestep.optim.schedules import schedule_of, total_steps
from samestep.randomness import borrowing_generators
from samestep.reporting.terminal import messages
from samestep.run.checkpoints import Checkpoint, DamagedCheckpoint
from samestep.run.folder import RunFolder
from samestep.run.metrics import read_metrics
from samestep.run.steps import saved_steps
from samestep.task import Task, overrides

log = logging.getLogger(__name__)


@dataclass
class Replay:
    """A step's batch and, if the step was skipped, the cause."""

    step: int
    """The step's number, from 1."""
    indices: list[int]
    """The samples of the global batch, as indices of the training set."""
    sources: list[str | None]
    """Their files, where the dataset names them."""
    batch: Any = field(repr=False)
    """The global batch as `forward` got it, after `augment`."""
    culprits: list[int] = field(default_factory=list)
    """For a skipped step: the indices of the samples that went non-finite."""
    layer: str | None = None
    """For a skipped step: the first module that did, or the task's own "forward" or "loss"."""
    stage: str | None = None
    """For a skipped step: "data", "forward", "loss" or "backward"."""
    diagnosis: str | None = None
    """For a skipped step: all this in words."""


def replay(run: str | os.PathLike[str], /, step: int, *words: str, **settings: Any) -> Replay:
    """Rebuild a step's batch. If the step was skipped, train up to it again and find out why.

    The run folder is not changed. Settings hold for this call: `data=` finds data that has moved.
    """
    with borrowing_generators(), messages():
        asked = saved_request(run, layers_of(words, settings))
        asked.folder.refuse_if_imported()
        folder, task = asked.folder, build(asked.target.kind, asked.config)
        record, dataset = folder.read_record(), dataset_of(task, "train")
        if is_stream(dataset):
            raise InputError(
                f"{folder.path} trains on a stream, whose batches do not follow from the step's "
                "number, so they cannot be replayed. Those of samestep.data.Shards can."
            )
        if (origin := record.origin) and 1 <= step <= origin.step:
            raise InputError(
                f"Step {step} was taken before this branch began. Replay it in {origin.run}."
            )
        if record.samples is not None and note_training_data(record, dataset):
            fix = "Name that with data=" if hasattr(asked.config, "data") else "Put that back"
            raise InputError(f"The training data is not what {folder.path} trained on. {fix}.")
        order = order_of(task, dataset)
        total = total_steps(asked.config, order.steps_per_epoch)
        if not 1 <= step <= total:
            raise InputError(f"There is no step {step}. This run has steps 1 to {total}.")
        skipped = any(r["step"] == step and r.get("skipped") for r in read_metrics(folder.metrics))
        needs_state = skipped or overrides(task, "augment")
        start = _nearest_checkpoint(folder, step) if needs_state else None
        runtime = _runtime(task, record.choices)
        size = runtime.microbatch or order.batch_size
        divided = size < order.batch_size or recorded_processes(record.choices) > 1
        if divided and not runtime.passes and collates_randomly(task, dataset):
            log.warning(
                "collate draws random numbers, and the run collated its batch in parts. The "
                "samples here are the same, but the batch has other draws."
            )
        with runtime.applied():
            if needs_state and start is None:
                give_first_weights(task)
            schedule = schedule_of(task, order.steps_per_epoch, _plateaus(folder))
            sandbox = StepSandbox(task, dataset, runtime, schedule=schedule)
            if start is not None:
                sandbox.state.load_state_dict(start.read())
            if not skipped:
                return _rebuild(sandbox, step)
            done = start.progress["step"] if start else 0
            for number in progress(range(done + 1, step), f"Training from step {done}"):
                sandbox.take(number)
            result = _rebuild(sandbox, step)
            sandbox.feed.divide(runtime.microbatch, runtime.passes)
            return _explained(result, diagnose(sandbox, step))


def _runtime(task: Task, recorded: dict[str, Any]) -> Runtime:
    """With a pass for each of the run's ranks: it fits, and BatchNorm sees what it saw."""
    runtime, ranks = single_process_runtime(task, recorded), recorded_processes(recorded)
    if runtime.microbatch is None and ranks > 1 and not task.sync_batch_norm:
        split = BatchSplit(task.config.batch_size, task.group_size, ranks)
        return replace(runtime, microbatch=split.of_ranks()[0][1])
    return runtime


def _rebuild(sandbox: StepSandbox, step: int) -> Replay:
    passes = sandbox.augmented(step) if sandbox.feed.split.passes else []
    sandbox.feed.divide(None)
    indices = sandbox.feed.peek(step).indices
    sources = [source_of(sandbox.feed.dataset, index) for index in indices]
    return Replay(step, indices, sources, _with_rows_of(passes, sandbox.augmented(step)[0]))


def _with_rows_of(passes: list[Any], whole: Any) -> Any:
    """The batch with the very draws of its passes, unless they are padded to other shapes."""
    with suppress(RuntimeError, ValueError):
        joined = list(map(torch.cat, zip(*map(tensors_in, passes), strict=True)))
        if [t.shape for t in joined] == [t.shape for t in tensors_in(whole)]:
            return map_tensors(lambda _: joined.pop(0), whole)
    return whole


def _nearest_checkpoint(folder: RunFolder, step: int) -> Checkpoint | None:
    for earlier in reversed([s for s in saved_steps(folder.checkpoints) if s < step]):
        try:
            return Checkpoint.of(folder, earlier).verify()
        except DamagedCheckpoint as error:
            log.warning(str(error))
    return None


def _plateaus(folder: RunFolder) -> list[int]:
    """A run saves when it finds one, so its newest checkpoint has them all."""
    for step in reversed(saved_steps(folder.checkpoints)):
        with suppress(DamagedCheckpoint):
            saved = Checkpoint.of(folder, step).progress
            return Progress.model_validate(saved).plateau.milestones
    return []


def _explained(result: Replay, found: Diagnosis | None) -> Replay:
    if found is None:
        return replace(
            result,
            diagnosis=f"Step {result.step} was skipped, but is finite when taken again here. The "
            "code has changed, the run used other hardware or several processes, or its kernels "
            "are not repeatable.",
        )
    blamed = {result.indices[row]: result.sources[row] for row in found.rows}
    text = f"Step {result.step} was skipped. {found}"
    if len(found.rows) == len(result.indices) > 1:
        suspects = (
            "the data and augment" if found.stage == "data" else "the weights and the learning rate"
        )
        text += f" Every sample is affected, so look at {suspects}."
    elif blamed:
        named = (
            f"{index} ({source})" if source else f"{index}" for index, source in blamed.items()
        )
        text += f" It starts with sample {', '.join(named)}."
    return replace(
        result, culprits=list(blamed), layer=found.layer, stage=found.stage, diagnosis=text
    )
