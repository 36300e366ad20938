"""Breaks into a wait of this process that a stop signal or `faults.timeout` should end."""

import signal
import threading
import time
from contextlib import suppress
from types import FrameType

import psutil

from samestep.cluster.exits import abort
from samestep.cluster.whereabouts import of_thread, whereabouts
from samestep.cluster.world import World
from samestep.errors import RunError
from samestep.loading.loader import BatchOverdue
from samestep.processes import WaitEnded, current_token

BUSY_CORES = 0.05  # More than a waiting process uses, with all its heartbeats.
_ROUND_SECONDS = 1.0
_STOP_ROUNDS = 3  # A batch that is merely on its way may still arrive after a stop signal.
_DEAF_SECONDS = 10.0


class Lookout:
    """A thread beside the main one, in which it raises an exception by means of a signal.

    It applies the timeout only to a process that is alone. Several have the `Watchdog`.
    Time is counted in rounds, so that a process that was suspended is not condemned.
    """

    def __init__(self, world: World, timeout: float) -> None:
        self._world, self._timeout = world, timeout
        self._stop, self._main = current_token(), threading.get_ident()
        self._thread = threading.Thread(target=self._watch, name="lookout", daemon=True)
        self._done = threading.Event()
        self._due: BaseException | None = None
        self._stopping = self._quiet = self._ticks = 0
        self._cpu_seconds = 0.0

    def __enter__(self) -> None:
        if hasattr(signal, "SIGURG") and threading.current_thread() is threading.main_thread():
            # A signal that programs rarely use, and that does nothing without a handler.
            self._previous = signal.signal(signal.SIGURG, self._raise_what_is_due)
            self._thread.start()

    def __exit__(self, *_error: object) -> None:
        self._done.set()
        if self._thread.ident is not None:
            signal.signal(signal.SIGURG, self._previous or signal.SIG_DFL)

    def _watch(self) -> None:
        while not self._done.wait(_ROUND_SECONDS):
            if self._stop_is_held_up():
                self._interrupt(WaitEnded())
            if self._world.size == 1 and self._is_stuck():
                message = (
                    f"The run has not moved for {self._timeout:.0f} s, so it ends."
                    f"{of_thread(self._main).explanation} If that can take so long, raise "
                    "faults.timeout."
                )
                self._interrupt(RunError(message))
                if not self._done.wait(_DEAF_SECONDS) and self._due is not None:
                    abort(message)  # The wait is inside a library, which does not return.

    def _stop_is_held_up(self) -> bool:
        held_up = self._stop and self._stop.signals and of_thread(self._main).kind == "data"
        self._stopping = self._stopping + 1 if held_up else 0
        return self._stopping >= _STOP_ROUNDS

    def _is_stuck(self) -> bool:
        """A batch has to come in time. All else may take long, if it is computing and not idle."""
        ticks, self._ticks = self._ticks, self._world.ticks
        if self._ticks != ticks:
            self._quiet = 0
            return False
        kind = of_thread(self._main).kind
        excused = kind == "debugger" or (self._world.patience and kind != "data")
        self._quiet = 0 if excused else self._quiet + 1
        if self._quiet == 1:
            self._cpu_seconds = _cpu_seconds()
        if (self._quiet - 1) * _ROUND_SECONDS < self._timeout:
            return False
        self._quiet = 0
        return kind == "data" or _cpu_seconds() - self._cpu_seconds < BUSY_CORES * self._timeout

    def _interrupt(self, error: BaseException) -> None:
        self._due = error
        signal.pthread_kill(self._main, signal.SIGURG)

    def _raise_what_is_due(self, _number: int, frame: FrameType | None) -> None:
        error, self._due = self._due, None
        reading = whereabouts(frame).kind == "data"
        if isinstance(error, RunError):
            raise BatchOverdue(error) if reading else error
        if error is not None and reading:
            raise error


def _cpu_seconds() -> float:
    """Of this process and its descendants, without the thread that asks."""
    own = psutil.Process()
    total = -time.thread_time()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total
