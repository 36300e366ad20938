"""Messages and progress, on standard error and in the run's log.txt."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from samestep.durations import describe_seconds
from samestep.reporting.scores import without_breakdowns

log = logging.getLogger("samestep")

FILE_ONLY = {"file_only": True}  # As `extra`, keeps a message off the terminal.

_LINE_SECONDS = 10.0
_RIVALS = ("random", "baseline", "covariates")
_TIMED = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")


class _Handler(logging.Handler):
    """A handler that drops repeated messages about the data, which a start lists several times."""

    def __init__(self, write: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self.write = write
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(("samestep.data", "samestep.recipes")):
            if record.getMessage() in self._said:
                return
            self._said.add(record.getMessage())
        self.write(record)


def _print(record: logging.LogRecord) -> None:
    if not getattr(record, "file_only", False):
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a live progress bar puts itself in its place.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def messages(shown: bool = True) -> Iterator[None]:
    """Show samestep's messages inside this block. Only the main process of a job does."""
    if any(isinstance(handler, _Handler) and handler.write is _print for handler in log.handlers):
        yield
        return
    handler, level, propagate = _Handler(_print), log.level, log.propagate
    handler.setLevel(logging.INFO if shown else logging.ERROR)
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    streams = [getattr(other, "stream", None) for other in logging.root.handlers]
    log.propagate = propagate and sys.stderr not in streams  # Or each would show twice.
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextmanager
def copied_to(path: Path) -> Iterator[None]:
    """Append the messages to a run's log.txt inside this block."""

    def append(record: logging.LogRecord) -> None:
        # A full disk is reported by the next write that matters.
        with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(_TIMED.format(record), file=file)

    log.addHandler(handler := _Handler(append))
    try:
        yield
    finally:
        log.removeHandler(handler)


def shortened(path: Path) -> Path:
    """From the working folder, if it lies inside."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def describe_scores(scores: Mapping[str, float], details: bool = False) -> list[str]:
    """One text for each score, with its `NAME_low`, `NAME_high` and its rivals' folded in.

    Breakdowns, named `NAME/PART`, are left out unless `details` are asked for.
    """
    return [f"{name} {scores[name]:.4g}{aside}" for name, aside in _folded(scores, details).items()]


def describe_validation(scores: Mapping[str, float]) -> str:
    """One short line: the intervals and baselines wait for the end of the run."""
    defined = {name: value for name, value in scores.items() if math.isfinite(value)}
    return ", ".join(f"{name} {defined[name]:.4g}" for name in _folded(defined, details=False))


def _folded(scores: Mapping[str, float], details: bool) -> dict[str, str]:
    """The scores that stand by themselves, each with the text of its interval and its rivals."""
    texts, folded = dict.fromkeys(scores, ""), set()
    for name in scores:
        low, high = f"{name}_low", f"{name}_high"
        if low in scores and high in scores:
            texts[name] += f" [{scores[low]:.3g}, {scores[high]:.3g}]"
            folded |= {low, high}
        if rivals := [key for rival in _RIVALS if (key := f"{rival}_{name}") in scores]:
            texts[name] += f" ({', '.join(f'{key} {scores[key]:.4g}' for key in rivals)})"
            folded.update(rivals)
    shown = scores if details else without_breakdowns(scores)
    return {name: texts[name] for name in shown if name not in folded}


class ProgressDisplay:
    """A live bar on a terminal, and elsewhere a plain line now and then."""

    def __init__(self, first: int, total: int, batch_size: int) -> None:
        self._total, self._batch_size = total, batch_size
        self._started = self._shown = (time.monotonic(), first)
        self._bar = None
        if sys.stderr.isatty():
            # Imported here, because every command imports this module and few draw a bar.
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = BarColumn(bar_width=14), TextColumn("{task.description}", markup=False)
            # Drawn only between steps, and with the cursor left on, for the sake of breakpoint().
            self._bar = Progress(
                *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False
            )
            self._line = self._bar.add_task("", total=total, completed=first)
            self._bar.start()
            self._bar.console.show_cursor()

    def update(self, step: int, epoch: float, loss: float, learning_rate: float) -> None:
        now, (then, since) = time.monotonic(), self._shown
        due = now - then > (0.25 if self._bar else _LINE_SECONDS)
        if not (due or step in (self._started[1] + 1, self._total)):
            return
        self._shown = now, step
        left = (now - self._started[0]) / (step - self._started[1]) * (self._total - step)
        speed = (step - since) * self._batch_size / max(now - then, 1e-9)
        text = (
            f"step {step}/{self._total}  epoch {epoch:.1f}  loss {loss:.4g}  "
            f"lr {learning_rate:.2g}  {speed:,.0f} samples/s  {describe_seconds(left)} left"
        )
        if self._bar:
            self._bar.update(self._line, completed=step, description=text, refresh=True)
        else:
            log.info(text)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
