"""Signals and process lifetimes. Imports nothing heavy, so handlers are in place before torch."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STOPPED = 75  # EX_TEMPFAIL: the exit status of a run that can be continued.

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
]


class StopToken:
    """The reasons why a command should stop: signals that it has received, and its time limit.

    While `listening`, the token is the signals' handler. The trainer acts on it between steps.
    """

    def __init__(self, owns_process: bool = False) -> None:
        self.reasons: set[str] = set()
        self.started = time.time()
        self.defers_interrupt = False
        """Whether a first Ctrl-C is only noted. Before the training there is nothing to save."""
        self._owns_process = owns_process

    def __call__(self, number: int, _frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        if name == "SIGINT":
            if name in self.reasons and self._owns_process:
                os._exit(STOPPED)
            if name in self.reasons or not self.defers_interrupt:
                self.reasons.add(name)
                raise KeyboardInterrupt
            os.write(2, b"\r\x1b[K" if os.isatty(2) else b"\n")  # Over the progress bar.
            os.write(2, b"Stopping after this step. Press Ctrl-C again to leave at once.\n")
        self.reasons.add(name)


@contextmanager
def listening(*, owns_process: bool = False) -> Iterator[StopToken]:
    """Note the stop signals inside this block. An inner block gets the outer one's token."""
    if isinstance(outer := signal.getsignal(signal.SIGTERM), StopToken):
        yield outer
        return
    token = StopToken(owns_process)
    if threading.current_thread() is not threading.main_thread():
        yield token
        return
    previous = {number: signal.signal(number, token) for number in STOP_SIGNALS}
    if owns_process and hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield token
    finally:
        for number, handler in previous.items():
            # A late signal must not turn a process that has saved into one that was killed.
            signal.signal(number, signal.SIG_IGN if owns_process else handler or signal.SIG_DFL)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes started in this block begin with the stop signals held back."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def die_with_parent(parent: int) -> None:
    """End this process as soon as `parent` is gone, even if that was killed outright."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform != "win32":
        threading.Thread(target=watch, name="parent watch", daemon=True).start()


@contextmanager
def stderr_silenced() -> Iterator[None]:
    """Also for what libraries write from C."""
    original, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
        os.close(nowhere)


def raise_open_file_limit() -> None:
    """Every tensor that a data worker hands over holds a file descriptor."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
