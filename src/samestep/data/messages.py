"""What the user sees while data is read: progress, and short lists of names."""

import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sized
from itertools import islice
from typing import TypeVar

from samestep.escaping import printable

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 10


def some(items: Collection[object], most: int = 5, separator: str = ", ") -> str:
    """The first few of `items`, and how many more there are."""
    shown = separator.join(shorten(str(item), 400) for item in islice(items, most))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def shorten(text: str, most: int = 80) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def progress(iterable: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items of `iterable`, showing progress on standard error.

    A terminal gets a bar. Anything else gets a plain line every ten seconds, so quick work is
    silent there.
    """
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    show = _bar if sys.stderr is not None and sys.stderr.isatty() else _lines
    return show(iterable, printable(description), total)


def _bar(iterable: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    from rich import progress as rich
    from rich.console import Console

    with rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        yield from bar.track(iterable, total, description=description)


def _lines(iterable: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    start = shown = time.monotonic()
    for done, item in enumerate(iterable, 1):
        yield item
        now = time.monotonic()
        if now - shown >= SECONDS_BETWEEN_LINES:
            shown = now
            left = (now - start) * (total - done) / done if total else 0
            rest = f" of {total:,}, about {left:,.0f} s left" if total else ""
            print(f"{description}: {done:,}{rest}", file=sys.stderr, flush=True)
    if shown != start:
        print(f"{description}: {done:,} done in {now - start:,.0f} s", file=sys.stderr, flush=True)
