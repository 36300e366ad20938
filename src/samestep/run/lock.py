"""One writer for each run folder."""

import logging
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from samestep.atomic import remove_partial_files
from samestep.errors import InputError, RunError
from samestep.locks import HEARTBEAT_SECONDS, STALE_SECONDS, FolderLock, Owner, owner_of
from samestep.run.files import guarded, writing

log = logging.getLogger(__name__)


class Lock:
    """The right to write a run folder, held inside a `with` block.

    If it is lost, as by a process that was suspended, every write to the folder raises.
    """

    def __init__(self, run: Path) -> None:
        self._run, self._lock = run, FolderLock(run)
        self._held = ExitStack()

    def __enter__(self) -> "Lock":
        with writing(self._run):
            self._run.mkdir(parents=True, exist_ok=True)
            self._lock.take(self._refuse_a_live_owner)
        self._held.callback(self._lock.release)
        remove_partial_files(self._run)
        self._held.enter_context(guarded(self._run, self.check))
        return self

    def __exit__(self, *_error: object) -> None:
        self._held.close()

    def check(self) -> None:
        """`writing` calls this. After a long write, call it again before publishing."""
        if not self._lock.is_ours():
            raise RunError(
                f"Another process has taken over {self._run}, or the folder was moved, so this one "
                "ends without writing more."
            )

    def _refuse_a_live_owner(self, token: Path, now: float) -> bool:
        owner = owner_of(token)
        if owner and (owner.runs or (owner.is_working(now) and _still_beats(token, owner, now))):
            raise InputError(
                f"{self._run} is being written by {owner.name}. Wait for it or stop it, or name "
                "another folder with run=."
            )
        return False


def is_held(run: Path) -> bool:
    """Whether a live process seems to be writing this run. Does not wait."""
    with suppress(OSError):
        owners = filter(None, map(owner_of, (run / ".lock").iterdir()))
        return any(owner.runs or owner.is_working(time.time()) for owner in owners)
    return False


def _still_beats(token: Path, owner: Owner, now: float) -> bool:
    log.info(f"The run was last written by {owner.name}; watching whether it still is.")
    deadline = time.monotonic() + STALE_SECONDS - max(0.0, now - owner.beat)
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 5)
        if token.stat().st_mtime != owner.beat:
            return True
    return False
