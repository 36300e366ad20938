"""Locks and signs of life, without `flock`, which some cluster file systems lack.

A token is a file whose first line names a process, which touches it as a heartbeat. A lock is a
folder that holds one token.
"""

import errno
import json
import os
import secrets
import shutil
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

HEARTBEAT_SECONDS = 5.0
STALE_SECONDS = 90.0  # Longer than NFS caches a file's attributes.


class Owner(NamedTuple):
    """The process that a token names."""

    name: str
    runs: bool | None
    """None if it cannot be seen from here, as on another host. Then only its heartbeat tells."""
    beat: float
    """When it last touched the token, by the file server's clock."""

    def is_working(self, now: float) -> bool:
        """False also for a process that is only suspended."""
        return self.runs is not False and now - self.beat < STALE_SECONDS


def owner_of(token: Path) -> Owner | None:
    """None if the token is gone, or was cut short by a power loss."""
    try:
        with token.open("rb") as file:  # NFS fetches the attributes of a file that is opened.
            owner, beat = json.loads(file.readline()), os.fstat(file.fileno()).st_mtime
        host, pid, born = str(owner["host"]), int(owner["pid"]), float(owner["born"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    except OSError as error:
        if error.errno == errno.ESTALE:
            return None
        raise
    is_visible = host == socket.gethostname() and owner.get("view") in (None, _view())
    return Owner(f"process {pid} on {host}", _runs_here(pid, born) if is_visible else None, beat)


def body_of(token: Path) -> bytes:
    """What its owner has written below the first line."""
    return token.read_bytes().partition(b"\n")[2]


def write_token(token: Path, body: bytes = b"") -> None:
    """Add `body` to a token of this process, which is made if need be."""
    pid = os.getpid()
    owner = {"host": socket.gethostname(), "pid": pid, "born": _born(pid), "view": _view()}
    with token.open("ab") as file:
        file.write(body if file.tell() else f"{json.dumps(owner)}\n".encode() + body)


class Heartbeat:
    """Touches a token until `end`, which removes it."""

    def __init__(self, token: Path) -> None:
        self._token, self._ended = token, threading.Event()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def end(self) -> None:
        self._ended.set()
        with suppress(OSError):
            self._token.unlink()

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._token)


class FolderLock:
    """`.lock` in a folder."""

    def __init__(self, folder: Path) -> None:
        self._lock = folder / ".lock"
        self._token = self._lock / secrets.token_hex(8)

    def take(self, must_wait: Callable[[Path, float], bool]) -> float:
        """Take the lock, and return the time by the file server's clock.

        `must_wait(token, now)` judges another process's token. It raises, or waits a little and
        returns True, or returns False, and then the token is removed.
        """
        staged = self._lock.with_name(f".lock-{self._token.name}")
        own = staged / self._token.name
        try:
            staged.mkdir(parents=True)
            write_token(own)
            while True:
                os.utime(own)
                now = own.stat().st_mtime
                if self._becomes_the_lock(staged):
                    self._heartbeat = Heartbeat(self._token)
                    return now
                # Only a dead owner's token is removed, so two takers cannot both get through.
                with suppress(FileNotFoundError):
                    for token in self._lock.iterdir():
                        if not must_wait(token, now):
                            token.unlink()
                with suppress(OSError):
                    self._lock.rmdir()
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def is_ours(self) -> bool:
        """False once it was taken over, as from a process that was suspended."""
        return self._token.exists()

    def release(self) -> None:
        self._heartbeat.end()
        with suppress(OSError):
            self._lock.rmdir()

    def _becomes_the_lock(self, staged: Path) -> bool:
        try:
            staged.rename(self._lock)  # Fails while the lock holds anyone's token.
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST) or self._lock.is_dir():
                return False
            raise
        return True


def _view() -> str:
    """Which processes this one sees. Linux may hide other users' and other containers'."""
    try:
        return f"{os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return ""


def _born(pid: int) -> float:
    """Tells a process from a later one with its number. Setting the clock does not change it."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def _runs_here(pid: int, born: float) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and abs(_born(pid) - born) < 2
    except psutil.NoSuchProcess:
        return False
