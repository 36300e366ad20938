"""Takes a run folder for one start, and puts a failure of that start on its record."""

import logging
import shutil
import traceback
from contextlib import ExitStack, suppress

from samestep.api.opening import make_room, open_run, save_settings
from samestep.api.resolution import Request
from samestep.errors import InputError, RunError
from samestep.reporting.terminal import FILE_ONLY, copied_to
from samestep.run.folder import RunFolder
from samestep.run.lock import Lock
from samestep.settings import Config

log = logging.getLogger(__name__)


def claim(request: Request, fresh: bool, stack: ExitStack) -> tuple[Config, Lock] | None:
    """Lock the run's folder until `stack` closes, and return the settings to train with.

    Returns None if the run is finished already.
    """
    if fresh:
        make_room(request)
    if _is_finished(request):  # Without the lock, so that a read-only run stays as it is.
        return None
    is_new = not request.folder.path.exists()
    lock = _lock(request.folder, stack)
    try:
        config, finished = open_run(request)
    except BaseException:
        if is_new and not request.folder.exists():  # A refused first start leaves no folder.
            with suppress(RunError):
                lock.check()
                shutil.rmtree(request.folder.path, ignore_errors=True)
        raise
    if finished:
        return None
    save_settings(request, config)
    return config, lock


def _is_finished(request: Request) -> bool:
    folder = request.folder
    return folder.exists() and folder.read_summary().status == "finished" and open_run(request)[1]


def _lock(folder: RunFolder, stack: ExitStack) -> Lock:
    """Take the folder's lock until `stack` closes, and put any failure on its record."""

    def note(_kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, Exception):
            with suppress(RunError):
                lock.check()
                log.info("".join(traceback.format_exception(error)), extra=FILE_ONLY)
                mark_failed(folder, error)

    lock = stack.enter_context(Lock(folder.path))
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
