"""What each process of a training job does."""

import logging
import shutil
import traceback
from contextlib import ExitStack, suppress
from typing import NamedTuple

from samestep.api.opening import describe_start, make_room, open_run, save_settings
from samestep.api.resolution import Request
from samestep.cluster.rendezvous import join, placement
from samestep.cluster.world import World
from samestep.configuration.values import absolute, map_paths
from samestep.durations import to_seconds
from samestep.engine.runtime import pick_device
from samestep.engine.session import Session
from samestep.engine.weights import build
from samestep.errors import InputError, RunError
from samestep.processes import signals
from samestep.reporting.terminal import FILE_ONLY, copied_to
from samestep.run.folder import RunFolder, Summary
from samestep.run.lock import Lock
from samestep.task import Task

log = logging.getLogger(__name__)


class Ending(NamedTuple):
    summary: Summary
    task: Task | None
    """With its best weights, if this process finished the run."""


def train_here(request: Request, fresh: bool) -> Ending:
    """Train in this process: alone, or as one of a job that a launcher has started."""
    place, folder = placement(), request.folder
    local = (place.local_rank, place.local_size) if place else (0, 1)
    device = pick_device(request.config, *local)
    timeout = to_seconds(request.config.faults.timeout)
    with join(place, device, folder.path, timeout) as group, ExitStack() as stack:
        lock = None

        def open_folder() -> dict | None:
            nonlocal lock
            if fresh:
                make_room(request)
            if _is_finished(request):  # Without the lock, so that a read-only run stays as it is.
                return None
            lock = _claim(folder, stack)
            config, finished = open_run(request)
            if finished:
                return None
            save_settings(request, config)
            describe_start(request)
            return map_paths(config, absolute)

        if (values := group.from_main(open_folder)) is None:
            log.info(
                f"{folder.path} is finished. A longer steps= extends it, and --fresh starts again."
            )
            return Ending(group.from_main(folder.read_summary), None)
        with group.patient():
            task = build(request.target.kind, request.target.kind.Config.model_validate(values))
        summary = Session(task, folder, group, device, lock).run()
        _agree_on_signals(group)
        return Ending(summary, task if summary.status == "finished" else None)


def _is_finished(request: Request) -> bool:
    folder = request.folder
    return folder.exists() and folder.read_summary().status == "finished" and open_run(request)[1]


def _claim(folder: RunFolder, stack: ExitStack) -> Lock:
    """Take the folder's lock until `stack` closes, and put any failure on its record."""
    is_new = not folder.path.exists()

    def tidy(*_error: object) -> None:
        if is_new and not folder.exists():
            shutil.rmtree(folder.path, ignore_errors=True)

    def note(_kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, Exception):
            log.info("".join(traceback.format_exception(error)), extra=FILE_ONLY)
            with suppress(RunError):
                lock.check()
                mark_failed(folder, error)

    lock = stack.enter_context(Lock(folder.path))
    stack.push(tidy)
    stack.enter_context(copied_to(folder.log))
    stack.push(note)
    return lock


def mark_failed(folder: RunFolder, error: Exception) -> None:
    """A run that had stopped, and was then refused a start, is still just stopped."""
    with suppress(InputError, RunError):
        if folder.exists() and (summary := folder.read_summary()).status == "running":
            folder.write_summary(
                summary.model_copy(update={"status": "failed", "error": str(error)})
            )


def _agree_on_signals(group: World) -> None:
    signals.received.update(*group.share(set(signals.received)))
