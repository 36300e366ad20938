"""`train`, `sweep` and `demo`."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from samestep.api.changes import describe_finished
from samestep.api.claiming import claim
from samestep.api.inference import load
from samestep.api.launching import is_continuing, launch_ranks
from samestep.api.opening import DEMO_DATA, describe_start, open_run
from samestep.api.resolution import Request, TargetLike, expand, layers_of, request
from samestep.cluster import slurm
from samestep.cluster.rendezvous import is_main_process, is_restart, join, lost_a_peer, placement
from samestep.configuration.grid import Grid
from samestep.configuration.values import absolute, map_paths
from samestep.data.messages import some
from samestep.durations import to_seconds
from samestep.engine.devices import count_processes, pick_device
from samestep.engine.trainer import fit
from samestep.engine.weights import build
from samestep.errors import InputError, RunError
from samestep.processes import StopToken, listening
from samestep.randomness import borrowing_generators
from samestep.reporting.html import write_report
from samestep.reporting.terminal import messages
from samestep.run.folder import RunFolder, Summary
from samestep.sharded import is_sharded
from samestep.task import Task

log = logging.getLogger(__name__)


@dataclass
class Result:
    """The outcome of a call of `train`."""

    status: Literal["finished", "stopped", "failed"]
    """"stopped" can be continued. Only a sweep returns "failed"; `train` raises the error."""
    step: int
    """The last step taken."""
    metrics: dict[str, float]
    """The validation scores of the best weights."""
    run: Path
    """The run folder."""
    _task: Task | None = field(default=None, repr=False, compare=False)

    @cached_property
    def task(self) -> Any:
        """The task in eval mode: with its best weights, or its last if the run is not finished."""
        if self._task is not None:
            return self._task
        return load(self.run, "best" if self.status == "finished" else "last")


@contextmanager
def training_call() -> Iterator[StopToken]:
    """Around each public function that trains."""
    with borrowing_generators(), listening() as stop, messages(is_main_process()):
        yield stop


def train(target: TargetLike, /, *words: str, fresh: bool = False, **settings: Any) -> Result:
    """Start a run, or continue it. A finished run is left as it is.

    target: a task's class, a recipe, "file.py:Class", "module:Class", a YAML file or a run folder.
    words, settings: "optimizer.lr=0.1", or `optimizer={"lr": 0.1}`.
    fresh: move the existing run aside and start again.
    """
    with training_call() as stop:
        return train_request(
            request(target, layers_of(words, settings)), fresh, isinstance(target, type), stop
        )


def sweep(
    target: TargetLike, grid: Grid, /, *words: str, fresh: bool = False, **settings: Any
) -> list[Result]:
    """Train every combination of `grid`, such as `{"seed": [0, 1]}`, in turn.

    `run` names the folder that holds them all. A run that fails does not hold up the others, and
    an `InputError` that only its start could find is raised after them. A signal or `time_limit`
    ends the sweep, and the same call continues it.
    """
    with training_call() as stop:
        requests, results = expand(target, grid, layers_of(words, settings)), []
        for each in requests:
            if not fresh and each.folder.exists() and each.folder.has_trained():
                open_run(each)  # Refuses other settings now, not after the runs before it.
        refused: dict[str, list[str]] = {}
        for number, each in enumerate(requests, 1):
            folder = each.folder
            if stop.reasons:
                results.append(Result("stopped", 0, {}, folder.path))
                continue
            log.info(f"Run {number} of {len(requests)}: {folder.path.name}")
            try:
                result = train_request(each, fresh, isinstance(target, type), stop)
                results.append(Result(result.status, result.step, result.metrics, result.run))
            except (InputError, RunError) as error:
                if placement() is not None:  # The other processes may not have failed with us.
                    raise
                log.warning(f"{folder.path.name} failed: {error}")
                if isinstance(error, InputError):
                    refused.setdefault(str(error), []).append(folder.path.name)
                else:
                    results.append(Result("failed", folder.read_summary().step, {}, folder.path))
        if refused:
            raise InputError("\n".join(f"{some(names)}: {why}" for why, names in refused.items()))
        return results


def demo(recipe: TargetLike = "audio", /, *words: str, **settings: Any) -> Result:
    """Train on data that the task generates. The data stays in the run folder."""
    with training_call() as stop:
        layers = layers_of(words, settings)
        first = request(recipe, layers, complete=False)
        if "data" not in type(first.config).model_fields:
            raise InputError(f"{first.target.name} has no data setting, so it cannot have a demo.")
        if first.config.data is not None and any("data" in layer for layer in layers):  # type: ignore[attr-defined]
            raise InputError(
                "The demo makes its own data. To use yours: samestep train TARGET data=…"
            )
        preset = [{"preset": "demo"}] if "demo" in first.target.kind.presets else []
        named = request(recipe, [*preset, {"processes": 1}, *layers, {"data": os.sep}])
        run = absolute(named.config.run or Path("runs", f"demo-{named.target.name}-{named.digest}"))
        return train_request(
            named.changed(run=run, data=run / DEMO_DATA), False, isinstance(recipe, type), stop
        )


def train_request(asked: Request, fresh: bool, given_class: bool, stop: StopToken) -> Result:
    folder = asked.folder
    asked, fresh = asked.changed(run=folder.path), fresh and not is_restart()
    if given_class:
        asked.remember_class()
    stop.begin(folder.path)
    try:
        count = 1 if placement() else count_processes(asked.config)
        if count > 1 and asked.config.processes == "auto":
            count, fresh = _ranks_for(count, asked, fresh), False
        if count == 1:
            summary, task = train_rank(asked, fresh, stop)
        else:
            summary, task = launch_ranks(asked, fresh, count, stop), None
    except RuntimeError as error:
        if lost_a_peer(error):
            raise RunError(
                "The connection to the job's other processes has failed. If one of them has ended, "
                f"see its error. The error here: {error}"
            ) from error
        if is_main_process():
            _write_report(folder)
        raise
    if is_main_process():
        _write_report(folder)
        if summary.status == "stopped":
            slurm.requeue_after_warning(stop.reasons, summary.step > summary.starts[-1].step)
    status: Any = summary.status
    return Result(status, summary.step, summary.val, folder.path, task)


def _ranks_for(gpus: int, asked: Request, fresh: bool) -> int:
    """One for each GPU that a batch has samples for. Only a task that has been built can tell."""
    with ExitStack() as stack:
        if (claimed := claim(asked, fresh, stack)) is None:
            return 1
        config = claimed[0]
        most = max(1, config.batch_size // build(asked.target.kind, config).group_size)
        if most < gpus:
            log.warning(
                f"batch_size={config.batch_size} can be divided among only {most} of the {gpus} "
                "GPUs. A larger one uses more of them."
            )
        return min(most, gpus)


@borrowing_generators()
def train_rank(asked: Request, fresh: bool, stop: StopToken) -> tuple[Summary, Task | None]:
    """Train in this process: alone, or as one rank of a job that a launcher has started.

    Also returns the task with its best weights, if this call finished the run and it is whole.
    """
    place, folder, kind = placement(), asked.folder, asked.target.kind
    device = pick_device(asked.config, place)
    timeout = to_seconds(asked.config.faults.timeout)
    with join(place, device, folder.path, timeout) as world, ExitStack() as stack:
        # One node alone may know that this is a restart.
        fresh = all(world.all_gather(fresh and not is_continuing(folder)))
        lock = None

        def open_folder() -> dict | None:
            nonlocal lock
            if (claimed := claim(asked, fresh, stack)) is None:
                # A task may need all its processes to open its data.
                describe_finished(asked, open_run(asked)[0], with_data=world.size == 1)
                return None
            config, lock = claimed
            describe_start(asked)
            return map_paths(config, absolute)

        if (values := world.from_main(open_folder)) is None:
            return world.from_main(folder.read_summary), None
        with world.patient():
            task = build(kind, kind.Config.model_validate(values))
        summary = fit(task, folder, world, device, lock, stop)
        stop.reasons.update(*world.all_gather(set(stop.reasons)))
        is_usable = summary.status == "finished" and not any(map(is_sharded, task.parameters()))
        return summary, task if is_usable else None


def _write_report(folder: RunFolder) -> None:
    """Unless it is up to date, since a finished run is left as it is."""
    if not folder.exists():
        return
    with suppress(OSError):
        if folder.report.stat().st_mtime_ns >= folder.summary.stat().st_mtime_ns:
            return
    try:
        write_report([folder], folder.report)
    except (InputError, RunError) as error:
        log.warning(f"No report was written. {error}")
