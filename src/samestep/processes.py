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


class StopSignals:
    """Notes the signals that ask a run to stop. The loop acts on them between steps."""

    def __init__(self) -> None:
        self.received: set[str] = set()
        self.started = time.time()
        self.training = False
        self._listening = False
        self._owns_process = False

    @contextmanager
    def listening(self, *, owns_process: bool = False) -> Iterator[None]:
        """Handle the stop signals inside this block. An inner block joins the outer one."""
        if self._listening:
            yield
            return
        self.received, self.started = set(), time.time()
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._listening, self._owns_process = True, owns_process
        previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        if owns_process and hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            self._listening = self.training = False
            for number, handler in previous.items():
                # A late signal must not turn a process that has saved into one that was killed.
                signal.signal(number, signal.SIG_IGN if owns_process else handler or signal.SIG_DFL)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        if name == "SIGINT":
            if name in self.received and self._owns_process:
                os._exit(STOPPED)
            if name in self.received or not self.training:
                self.received.add(name)
                raise KeyboardInterrupt
            os.write(2, b"\r\x1b[K" if os.isatty(2) else b"\n")  # Over the progress bar.
            os.write(2, b"Stopping after this step. Press Ctrl-C again to leave at once.\n")
        self.received.add(name)


signals = StopSignals()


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
