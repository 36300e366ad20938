"""`train`, `sweep` and `demo`."""

import logging
import os
import pickle
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from samestep.api.inference import load
from samestep.api.opening import DEMO_DATA
from samestep.api.process import Ending, mark_failed, train_here
from samestep.api.resolution import Request, TargetLike, layers_of, request
from samestep.api.sweeps import expand
from samestep.cluster import slurm
from samestep.cluster.rendezvous import is_main_process, is_restart, lost_a_peer, placement
from samestep.configuration.grid import Grid
from samestep.configuration.values import absolute, map_paths
from samestep.engine.runtime import count_processes
from samestep.errors import InputError, RunError
from samestep.processes import signals
from samestep.reporting.html import write_report
from samestep.reporting.terminal import messages
from samestep.run.folder import RunFolder
from samestep.run.lock import Lock
from samestep.task import Task

log = logging.getLogger(__name__)


@dataclass
class Result:
    """How a call of `train` ended."""

    status: Literal["finished", "stopped", "failed"]
    """"stopped" can be continued. Only a sweep returns "failed"; `train` raises the error."""
    step: int
    metrics: dict[str, float]
    """The validation scores of the best weights."""
    run: Path
    _task: Task | None = field(default=None, repr=False, compare=False)

    @cached_property
    def task(self) -> Any:
        """The task in eval mode: with its best weights, or its last if the run is not finished."""
        if self._task is not None:
            return self._task
        return load(self.run, "best" if self.status == "finished" else "last")


def train(target: TargetLike, /, *words: str, fresh: bool = False, **settings: Any) -> Result:
    """Start a run, or continue it. A finished run is left as it is.

    target: a task's class, a recipe, "file.py:Class", "module:Class", a YAML file or a run folder.
    words, settings: "optimizer.lr=0.1", or `optimizer={"lr": 0.1}`.
    fresh: move the existing run aside and start again.
    """
    with signals.listening(), messages(is_main_process()):
        return _train(request(target, layers_of(words, settings)), fresh, isinstance(target, type))


def sweep(
    target: TargetLike, grid: Grid, /, *words: str, fresh: bool = False, **settings: Any
) -> list[Result]:
    """Train every combination of `grid`, such as `{"seed": [0, 1]}`, in turn.

    `run` names the folder that holds them all. A run that fails does not hold up the others;
    a signal or `time_limit` ends the sweep, and the same call continues it.
    """
    with signals.listening(), messages(is_main_process()):
        requests, results = expand(target, grid, layers_of(words, settings)), []
        for number, each in enumerate(requests, 1):
            if signals.received:
                results.append(Result("stopped", 0, {}, each.folder.path))
                continue
            log.info(f"Run {number} of {len(requests)}: {each.folder.path.name}")
            try:
                result = _train(each, fresh, isinstance(target, type))
                results.append(Result(result.status, result.step, result.metrics, result.run))
            except RunError as error:
                if placement() is not None:  # The other processes may not have failed with us.
                    raise
                log.warning(f"{each.folder.path.name} failed: {error}")
                results.append(
                    Result("failed", each.folder.read_summary().step, {}, each.folder.path)
                )
        return results


def demo(recipe: TargetLike = "audio", /, *words: str, **settings: Any) -> Result:
    """Train on data that the task generates. The data stays in the run folder."""
    with signals.listening(), messages(is_main_process()):
        layers = layers_of(words, settings)
        first = request(recipe, layers, complete=False)
        if "data" not in type(first.config).model_fields:
            raise InputError(f"{first.target.name} has no data setting, so it cannot have a demo.")
        if first.config.data is not None and any("data" in layer for layer in layers):  # type: ignore[attr-defined]
            raise InputError(
                "The demo makes its own data. To use yours: samestep train TARGET data=…"
            )
        preset = [{"preset": "demo"}] if "demo" in first.target.kind.presets else []
        named = request(recipe, [*preset, *layers, {"data": os.sep}])
        run = absolute(named.config.run or Path("runs", f"demo-{named.target.name}-{named.digest}"))
        return _train(named.changed(run=run, data=run / DEMO_DATA), False, isinstance(recipe, type))


def _train(asked: Request, fresh: bool, given_class: bool) -> Result:
    folder = asked.folder
    asked, fresh = asked.changed(run=folder.path), fresh and not is_restart()
    if given_class:
        asked.remember_class()
    signals.training = False
    count = 1 if placement() else count_processes(asked.config)
    try:
        ending = train_here(asked, fresh) if count == 1 else _launch(asked, fresh, count)
    except RuntimeError as error:
        if lost_a_peer(error):
            raise RunError("Another process of the job has ended; see its error.") from error
        if is_main_process():
            _write_report(folder)
        raise
    summary = ending.summary
    if is_main_process():
        _write_report(folder)
        if summary.status == "stopped":
            slurm.requeue_after_warning(signals.received, summary.step > summary.starts[-1].step)
    status: Any = summary.status
    return Result(status, summary.step, summary.val, folder.path, ending.task)


def _launch(asked: Request, fresh: bool, count: int) -> Ending:
    from samestep.cluster.launch import launch

    if not asked.target.importable:
        raise InputError(
            f"{asked.target.kind.__name__} is defined in a function or a notebook, where {count} "
            "processes cannot import it. Move it to the top level of a file, or set processes=1."
        )
    job = {
        "task": asked.target.reference,
        "snapshot": asked.folder.code,
        "config": map_paths(asked.config, absolute),
        "saved": asked.saved,
        "fresh": fresh,
        "launcher": os.getpid(),
        "started": signals.started,
        "command": sys.argv,
    }
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        Path(scratch, "job").write_bytes(pickle.dumps(job))
        try:
            launch(["-P", "-m", "samestep.api.worker", str(Path(scratch, "job"))], count)
        except (InputError, RunError) as error:
            if asked.folder.exists():
                # The main process was killed before it could say so. If another job has the
                # folder, the lock is refused and the folder is left alone.
                with suppress(InputError, RunError), Lock(asked.folder.path):
                    mark_failed(asked.folder, error)
            raise
    return Ending(asked.folder.read_summary(), None)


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
