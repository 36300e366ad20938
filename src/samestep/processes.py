"""Signals and process lifetimes. Imports nothing heavy, so handlers are in place before torch."""

import errno
import io
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from samestep.escaping import printable

STOPPED = 75  # EX_TEMPFAIL: the exit status of a run that can be continued.

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
]


class WaitEnded(KeyboardInterrupt):
    """What a wait for data raises when it goes on after a stop signal."""


class StopToken:
    """The reasons why a command should stop: signals that it has received, and its time limit.

    While `listening`, the token is the signals' handler. The trainer acts on it between steps.
    """

    def __init__(self, owns_process: bool = False) -> None:
        self.reasons: set[str] = set()
        self.started = time.time()
        self.defers_interrupt = False
        """Whether a first Ctrl-C is only noted. Before the training there is nothing to save."""
        self.call: _Call | None = None
        self._owns_process = owns_process

    def __call__(self, number: int, _frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        if name == "SIGINT":
            if name in self.reasons and self._owns_process:
                os._exit(STOPPED)
            if name in self.reasons or not self.defers_interrupt:
                self.reasons.add(name)
                raise KeyboardInterrupt
            with suppress(OSError):  # Ctrl-C also ends a `tee` that was reading this.
                os.write(2, b"\r\x1b[K" if os.isatty(2) else b"\n")  # Over the progress bar.
                os.write(2, b"Stopping after this step. Press Ctrl-C again to leave at once.\n")
        self.reasons.add(name)

    @property
    def signals(self) -> list[signal.Signals]:
        return [number for number in STOP_SIGNALS if number.name in self.reasons]

    def begin(self, run: Path) -> None:
        """Call before each run. Ends a script's loop over runs if a signal stopped the last."""
        self.defers_interrupt = False
        if self.call is not None:
            return
        self.call = _Call(run, [(f.f_code, line) for f, line in traceback.walk_stack(None)])
        while _unheeded:
            number, stopped = _unheeded.pop()
            if self.call.is_next_after(stopped):
                where = printable(stopped.run)
                print(f"{number.name} stopped {where}, so the loop ends.", file=sys.stderr)
                raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(STOPPED)


class _Call(NamedTuple):
    """A call of `train` or `sweep`: its first run, and the lines of code that led to it."""

    run: Path
    lines: list[tuple[CodeType, int]]

    def is_next_after(self, other: "_Call") -> bool:
        """Whether a loop has gone on to another run. To call the same again is to continue it."""
        # By identity, since a notebook's cell that is run again is equal to what it was.
        ours, theirs = ([(id(code), line) for code, line in call.lines] for call in (self, other))
        return ours == theirs and self.run != other.run and self.run.parent == other.run.parent


_unheeded: list[tuple[signal.Signals, _Call]] = []


@contextmanager
def listening(*, owns_process: bool = False) -> Iterator[StopToken]:
    """Note the stop signals inside this block. An inner block gets the outer one's token.

    A signal was meant for the caller too, whose own handler gets it at the end of the block.
    """
    if (outer := current_token()) is not None:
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
        with _lost_output_ignored():
            yield token
    finally:
        for number, handler in previous.items():
            # A late signal must not turn a process that has saved into one that was killed.
            signal.signal(number, signal.SIG_IGN if owns_process else handler or signal.SIG_DFL)
    for number in token.signals:
        if signal.getsignal(number) not in (signal.SIG_DFL, signal.default_int_handler):
            signal.raise_signal(number)
        elif token.call is not None:  # These two would not let the caller see its result.
            _unheeded.append((number, token.call))


def current_token() -> StopToken | None:
    handler = signal.getsignal(signal.SIGTERM)
    return handler if isinstance(handler, StopToken) else None


@contextmanager
def _lost_output_ignored() -> Iterator[None]:
    """No `print`, ours or the task's, fails because a pipe's reader or the terminal has gone."""

    def write(file: io.FileIO, data: Any) -> int:
        try:
            return io.FileIO.write(file, data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EIO):
                raise
            return memoryview(data).nbytes

    with ExitStack() as stack:
        for stream in (sys.stdout, sys.stderr):
            # Below the stream and its buffer, which others may hold on to.
            buffer = getattr(stream, "buffer", None)
            file = getattr(buffer, "raw", buffer)
            if isinstance(file, io.FileIO) and "write" not in vars(file):
                vars(file)["write"] = partial(write, file)
                stack.callback(vars(file).pop, "write")
                stack.callback(stream.flush)
        yield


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


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """A first Ctrl-C raises only at the end. Blocking would not do: any thread can take it."""
    if (token := current_token()) is None or token.defers_interrupt:
        yield
        return
    token.defers_interrupt = True
    try:
        yield
    finally:
        token.defers_interrupt = False
    if "SIGINT" in token.reasons:
        raise KeyboardInterrupt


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
