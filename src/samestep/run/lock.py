"""One writer for each run folder, without `flock`, which some cluster file systems lack.

The lock is a folder that holds one file, named by its owner's token and touched as a heartbeat.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from samestep.atomic import remove_partial_files
from samestep.errors import InputError, RunError
from samestep.run.files import guarded, staging, writing

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
STALE_SECONDS = 90.0  # Longer than NFS caches a file's attributes.


class Lock:
    """The right to write a run folder, held inside a `with` block.

    If it is lost, as by a process that was suspended, every write to the folder raises.
    """

    def __init__(self, run: Path) -> None:
        self._run, self._folder = run, run / ".lock"
        self._token = self._folder / secrets.token_hex(8)
        self._released = threading.Event()
        self._held = ExitStack()

    def __enter__(self) -> "Lock":
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "born": _born(os.getpid())}
        with writing(self._run):
            self._run.mkdir(parents=True, exist_ok=True)
            with staging(self._run / f".lock-{self._token.name}") as staged:
                (staged / self._token.name).write_text(json.dumps(owner))
                self._take(staged)
        remove_partial_files(self._run)
        self._held.enter_context(guarded(self._run, self.check))
        threading.Thread(target=self._beat, name="lock heartbeat", daemon=True).start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._held.close()
        self._released.set()
        with suppress(OSError):
            self._token.unlink()
            self._folder.rmdir()

    def check(self) -> None:
        """`writing` calls this. After a long write, call it again before publishing."""
        if not self._token.exists():
            raise RunError(
                f"Another process has taken over {self._run}, or the folder was moved, so this one "
                "ends without writing more."
            )

    def _take(self, staged: Path) -> None:
        own = staged / self._token.name
        while True:
            os.utime(own)
            now = own.stat().st_mtime  # By the file server's clock, which stamps the heartbeats.
            try:
                staged.rename(self._folder)  # Fails while the lock holds anyone's token.
                return
            except OSError:
                if not self._folder.is_dir():
                    raise
            # Only a dead owner's token is removed, so two takers cannot both get through.
            with suppress(FileNotFoundError):
                for token in self._folder.iterdir():
                    if owner := _live_owner(token, now, watch=True):
                        raise InputError(
                            f"{self._run} is being written by {owner}. Wait for it or stop it, or "
                            "name another folder with run=."
                        )
                    token.unlink()
            with suppress(OSError):
                self._folder.rmdir()

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._token)


def is_held(run: Path) -> bool:
    """Whether a live process seems to be writing this run. Does not wait."""
    with suppress(OSError):
        tokens = (run / ".lock").iterdir()
        return any(_live_owner(token, time.time(), watch=False) for token in tokens)
    return False


def _live_owner(token: Path, now: float, watch: bool) -> str | None:
    """The process that holds `token`, if alive. With `watch`, waits for another host's beat."""
    try:
        owner = json.loads(token.read_text())
        host, pid, born = str(owner["host"]), int(owner["pid"]), float(owner["born"])
    except (ValueError, KeyError, TypeError):
        return None  # Cut short by a power loss.
    if host == socket.gethostname():
        alive = _runs_here(pid, born)
    else:
        silent = max(0.0, now - token.stat().st_mtime)
        alive = silent < STALE_SECONDS and (not watch or _still_beats(token, host, silent))
    return f"process {pid} on {host}" if alive else None


def _born(pid: int) -> float:
    """Tells a process from a later one with its number. Setting the clock does not change it."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def _runs_here(pid: int, born: float) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and abs(_born(pid) - born) < 2
    except psutil.NoSuchProcess:
        return False


def _still_beats(token: Path, host: str, silent: float) -> bool:
    log.info(f"The run was last written from {host}; watching whether it still is.")
    first, deadline = token.stat().st_mtime, time.monotonic() + STALE_SECONDS - silent
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 5)
        if token.stat().st_mtime != first:
            return True
    return False
