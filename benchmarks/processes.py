"""Child processes that have a time limit and never outlive the benchmark."""

import multiprocessing
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

OUTPUT = "output.txt"
"""The file in a child's folder that has all that it printed."""

_context: Any = multiprocessing.get_context("spawn")


def preload(*modules: str) -> None:
    """Import these once, and fork all later children from that process.

    Not for a GPU: if any import asks CUDA a question, no forked child can use it.
    """
    global _context
    _context = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload(list(modules))


class Failed(Exception):
    """A child raised an error, died or ran out of time."""

    @staticmethod
    def of(error: BaseException) -> "Failed":
        for cause in (error, error.__cause__):
            if isinstance(cause, ModuleNotFoundError):
                return Missing(cause.name)
        failure = Failed(f"{type(error).__name__}: {error}".splitlines()[0])
        failure.add_note("".join(traceback.format_exception(error)))
        return failure

    @property
    def reason(self) -> str:
        """What a table shows in place of a figure."""
        return f"failed ({self})"

    @property
    def details(self) -> str:
        """The reason, and the child's traceback."""
        return "\n".join([self.reason, *getattr(self, "__notes__", [])])


class Missing(Failed):
    """A child needs a package that is not installed."""

    @property
    def reason(self) -> str:
        return f"missing ({self})"


def any_fault(failures: Iterable[Failed]) -> bool:
    """A missing package is no fault: every peer and every recipe is optional."""
    return not all(isinstance(failure, Missing) for failure in failures)


class Child:
    """A process that calls `function(folder, pipe)`, and sends back its result or its error."""

    def __init__(self, folder: Path, function: Callable[[Path, Connection], Any]) -> None:
        self.folder, self._killed = folder, False
        folder.mkdir(parents=True, exist_ok=True)
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(folder, function, theirs))
        self._process.start()
        theirs.close()

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # `wait` reports the child's death.
            self._pipe.send(message)

    def wait(self, seconds: float = 600) -> Any:
        """The next thing that the child sends."""
        if not self._pipe.poll(max(seconds, 0)):
            raise Failed("out of time")
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.kill()
            raise Failed(f"the process died with status {self._process.exitcode}") from None
        if isinstance(answer, Failed):
            raise answer
        return answer

    def kill(self) -> None:
        """SIGKILL, to the child and to its data workers and compilers."""
        if not self._killed:
            self._killed = True
            with suppress(ProcessLookupError):  # It has not made its group yet, or has ended.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.kill()
        self._pipe.close()


def apart(folder: Path, function: Callable[..., Any], *arguments: Any, seconds: float = 600) -> Any:
    """Call `function(folder, *arguments)` in a process of its own."""
    with Child(folder, partial(_call, function, arguments)) as child:
        return child.wait(seconds)


def _call(function: Callable[..., Any], arguments: tuple, folder: Path, _pipe: Connection) -> Any:
    return function(folder, *arguments)


def _serve(folder: Path, function: Callable[[Path, Connection], Any], pipe: Connection) -> None:
    os.setsid()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # Data workers start as they usually do.
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    os.environ["SAMESTEP_CACHE"] = str(folder.parent / "cache")
    with (folder / OUTPUT).open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    try:
        pipe.send(function(folder, pipe))
    except Exception as error:
        pipe.send(Failed.of(error))


def _die_with_parent() -> None:
    """A child that went on compiling would hold the GPU's memory, and slow the next benchmark."""
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
