"""All that comes before the first step of a start: data, state, resume and rehearsal."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from samestep.cluster.world import World
from samestep.durations import to_steps
from samestep.engine.cautions import point_to_a_small_preset
from samestep.engine.evaluation.rehearsal import rehearse_validation
from samestep.engine.evaluation.sets import Evaluators
from samestep.engine.identity import note_training_data, validation_identity
from samestep.engine.memory import release_graph
from samestep.engine.probing import probed_datasets
from samestep.engine.progress import Criterion, Progress
from samestep.engine.rehearsal import rehearse
from samestep.engine.runtime import Runtime, choose_runtime, earlier_choices, needs_plain_layout
from samestep.engine.sharding.lending import Lender
from samestep.engine.sharding.model import ShardedModel
from samestep.engine.state import State, refuse_lazy_layers
from samestep.engine.step.choosing import parallel_of
from samestep.engine.step.step import Step
from samestep.engine.stream_probing import require_distinct_readers
from samestep.engine.weights import give_first_weights, misfit, set_clock, share_first_weights
from samestep.errors import InputError
from samestep.loading.feed import Feed
from samestep.loading.splits import Sets
from samestep.loading.stream_feed import StreamFeed, feed_of
from samestep.optim.schedules import schedule_of
from samestep.run.checkpoints import Checkpoint, newest_sound
from samestep.run.folder import Record, RunFolder, Summary
from samestep.settings import Unasked
from samestep.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """The parts of a run on one rank, rehearsed and ready for the next step."""

    state: State
    feed: Feed
    step: Step
    evaluators: Evaluators
    runtime: Runtime
    criterion: Criterion
    step_seconds: float
    record: Record
    summary: Summary
    lender: Lender | None
    """For a sharded model."""

    def to_steps(self, duration: int | str | None) -> int | None:
        per_epoch, total = self.feed.steps_per_epoch, self.step.schedule.total
        return None if duration is None else to_steps(duration, per_epoch, total)


@contextmanager
def set_up(task: Task, folder: RunFolder, world: World, device: torch.device) -> Iterator[Setup]:
    """PyTorch's switches hold, and the data workers live, until the block ends."""
    record, summary = world.from_main(lambda: (folder.read_record(), folder.read_summary()))
    chosen = earlier_choices(record, task.config, world.size, device)
    runtime = choose_runtime(task, device, world, chosen)
    with runtime.applied(), ExitStack() as stack:
        with world.patient():
            has_trained = world.from_main(folder.has_trained)
            train, val = world.main_first(lambda: probed_datasets(task, runtime, has_trained))
            world.from_main(lambda: _compare_data(folder, record, summary, train))
            record.validation = world.from_main(lambda: validation_identity(val))
            feed = stack.enter_context(closing(feed_of(task, train, world.rank, world.size)))
            checkpoint = world.from_main(lambda: _checkpoint_to_resume(folder, summary))
            if checkpoint is None:
                world.from_main(lambda: give_first_weights(task))  # Perhaps a download.
                share_first_weights(task, world, device)
            runtime = replace(runtime, workers=_take_up(feed, checkpoint, runtime.workers, world))
            point_to_a_small_preset(task, device, None)
            model, lender = _shard(task, world, device) if runtime.sharded else (None, None)
            attempt = partial(_rehearsed, task, model, feed, val, checkpoint, folder, world)
            try:
                parts = attempt(runtime)
            except RuntimeError as error:
                if not (runtime.channels_last and needs_plain_layout(error)):
                    raise
                log.info("The model fails on channels-last tensors, so the plain layout is used.")
                parts = None
            step, evaluators, runtime, seconds = parts or attempt(
                replace(runtime, channels_last=False)
            )
        stack.enter_context(closing(evaluators))
        state, criterion = step.state, _criterion(task, *record.validation)
        state.progress.adapt(step.schedule.total, criterion.text)
        set_clock(task, state.progress)
        point_to_a_small_preset(task, device, seconds * (step.schedule.total - state.step))
        yield Setup(
            state, feed, step, evaluators, runtime, criterion, seconds, record, summary, lender
        )


def _compare_data(folder: RunFolder, record: Record, summary: Summary, dataset: Any) -> None:
    if (how := note_training_data(record, dataset)) and record.origin and not summary.starts:
        log.warning(f"The branch has other training data than {record.origin.run}: {how}.")
    elif how and folder.has_trained():
        raise InputError(
            f"The training data of {folder.path} has changed: {how}. Put the data back, "
            f"or name another folder with run=, adding init_from={folder.path} to start "
            "from these weights. If the data is untouched, this samestep reads it otherwise than "
            "the version in the run's log.txt, which can finish the run."
        )


def _checkpoint_to_resume(folder: RunFolder, summary: Summary) -> Checkpoint | None:
    checkpoint = newest_sound(folder.checkpoints)
    had_one = (
        any(folder.checkpoints.glob("damaged-*"))
        or any(start.step for start in summary.starts)
        or (summary.step and summary.status in ("stopped", "finished"))
    )
    if checkpoint is None and had_one:
        raise InputError(
            f"{folder.path} had reached step {summary.step}, but its checkpoints are "
            "gone. Put them back, or start again with --fresh, which keeps the old folder."
        )
    return checkpoint


def _take_up(feed: Feed, checkpoint: Checkpoint | None, workers: int, world: World) -> int:
    """Put a stream where the checkpoint left it. Returns the number of workers to read with."""
    if checkpoint is not None:
        return feed.take_up(checkpoint.progress["step"], checkpoint.read(["stream"]), workers)
    workers = feed.take_up(0, {}, workers)
    if isinstance(feed, StreamFeed):
        require_distinct_readers(feed.reader(workers), world)
    return workers


def _shard(task: Task, world: World, device: torch.device) -> tuple[ShardedModel, Lender]:
    refuse_lazy_layers(task)
    lender = Lender(model := ShardedModel(task, world, device), world)
    world.independent = lender.lending
    return model, lender


def _rehearsed(
    task: Task,
    model: ShardedModel | None,
    feed: Feed,
    val: Sets,
    checkpoint: Checkpoint | None,
    folder: RunFolder,
    world: World,
    runtime: Runtime,
) -> tuple[Step, Evaluators, Runtime, float]:
    progress = Progress.model_validate(checkpoint.progress if checkpoint else {})
    state = State(task, runtime, runtime.device.type == "cuda", progress)
    if checkpoint is not None:
        try:
            state.load_state_dict(checkpoint.read(in_pieces=True))
        except (RuntimeError, ValueError, KeyError) as error:
            raise misfit(checkpoint, error) from error
    schedule = schedule_of(task, feed.steps_per_epoch, progress.plateau.milestones)
    if schedule.total < progress.step:
        raise InputError(
            f"The run is at step {progress.step}, but these settings make it {schedule.total} "
            "steps long. The length counts from step 1: give a larger one."
        )
    feed.divide(runtime.microbatch, runtime.passes)
    # One past the end, since a rehearsal compares two steps.
    feed.prefetch(runtime.workers, pin=runtime.device.type == "cuda", last=schedule.total + 1)
    step = Step(state, schedule, runtime, parallel_of(state, world, feed.split, model))
    runtime, seconds = rehearse(step, feed, runtime, folder.path / ".cache")
    evaluators = Evaluators.of(task, val, runtime, world, make_room=partial(release_graph, step))
    with state.evaluating(), closing(evaluators):
        rehearse_validation(task, evaluators, world)
    return step, evaluators, replace(runtime, graph=step.graph is not None), seconds


def _criterion(task: Task, count: int, fingerprint: str | None) -> Criterion:
    """`count` and `fingerprint` are those of the validation data."""
    settings = task.config.evaluate
    criterion = Criterion(
        text=str(settings.best),
        samples=f"{min(settings.samples or count, count)} of {count}, {fingerprint}",
        takes_training_loss=not isinstance(settings.best, Unasked) or bool(settings.patience),
    )
    if count:
        return criterion
    if criterion.score not in ("", "loss"):
        log.warning(
            f"With no validation data for evaluate.best={criterion.text}, the last weights count "
            "as best."
        )
        return replace(criterion, text="last")
    log.info(f"There is no validation data, so {criterion.stand_in}")
    return criterion
