"""The account of its data with which a run begins: what the readers said, and what they found."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from samestep.data import replacing
from samestep.recipes.common.errors import some_of

log = logging.getLogger(__name__)

ACCOUNT_FILE = "data-account.txt"
_SPLITS = ("train", "val", "test")
_CLASSES_SHOWN, _CLASSES_KEPT = 12, 1000


class _Keeper(logging.Handler):
    """A handler that keeps each message once."""

    def __init__(self, said: list[str]) -> None:
        super().__init__()
        self._said = said

    def emit(self, record: logging.LogRecord) -> None:
        line = "Warning: " * (record.levelno >= logging.WARNING) + record.getMessage()
        if line not in self._said:
            self._said.append(line)


@contextmanager
def noting(notes: list[str]) -> Iterator[list[str]]:
    """Add samestep's messages to `notes` inside this block. They are shown as usual."""
    logger = logging.getLogger("samestep")
    # Any handler would keep Python from printing warnings where logging is not set up.
    unheard = [] if logger.hasHandlers() else [logging.lastResort]
    with ExitStack() as stack:
        for handler in filter(None, [_Keeper(notes), *unheard]):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield notes


@contextmanager
def silently() -> Iterator[None]:
    logger = logging.getLogger("samestep")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield


def give_account(
    run: Path,
    notes: Sequence[str],
    nouns: str,
    splits: Sequence[str | None],
    classes: Counter[tuple[str, str | None]],
    groups: Sequence[str] | None,
    apart: Mapping[str, int],
) -> None:
    """Log the counts, and write them to the run's folder with the `notes`, for the report.

    classes: how often each occurs in each split. "" stands for no label.
    apart: the sizes of further splits, whose files are not among `splits`.
    """
    sizes = Counter(splits) + Counter[str | None](apart)
    names = [name for name in _SPLITS if sizes[name]]
    with noting([]) as counts:
        shares = ", ".join(f"{name} {sizes[name]:,}" for name in names)
        unused = f"; {sizes['']:,} in no split" if sizes[""] else ""
        log.info(f"Data: {sizes.total():,} {nouns}: {shares}{unused}.")
        if groups:
            _count_groups(groups, splits, [name for name in names if name not in apart])
    table = _count_classes(classes, names) if any(name for name, _ in classes) else []
    text = "\n".join([*counts, *notes, *table]) + "\n"
    with replacing(run / ACCOUNT_FILE) as temporary:
        temporary.write_text(text, "utf-8", "backslashreplace")


def _count_groups(groups: Sequence[str], splits: Sequence[str | None], names: list[str]) -> None:
    members = defaultdict(set)
    for group, split in zip(groups, splits, strict=True):
        if group:
            members[split].add(group)
    found = Counter(group for name in names for group in members[name])
    shares = ", ".join(f"{name} {len(members[name]):,}" for name in names)
    log.info(f"Groups: {len(found):,}: {shares}.")
    if shared := sorted(group for group, count in found.items() if count > 1):
        log.warning(
            f"{len(shared):,} groups are in more than one of the data's own splits, which may "
            f"inflate the scores: {some_of(shared)}."
        )


def _count_classes(pairs: Counter[tuple[str, str | None]], names: list[str]) -> list[str]:
    """Log the largest classes. Returns the lines of a table of the classes in each split."""
    sizes = Counter(name for name, _ in pairs.elements())
    unlabelled = sizes.pop("", 0)
    classes = sorted(sizes, key=lambda name: (-sizes[name], name))
    shown = ", ".join(f"{name[:60]} {sizes[name]:,}" for name in classes[:_CLASSES_SHOWN])
    if rest := classes[_CLASSES_SHOWN:]:
        shown += f" and {len(rest):,} more, down to {sizes[rest[-1]]:,}"
    without = f" Without a label: {unlabelled:,}." if unlabelled else ""
    log.info(heading := f"Classes: {len(classes):,}: {shown}.{without}")
    rows = [[*names, "class"]]
    rows += ([*(f"{pairs[c, name]:,}" for name in names), c] for c in classes[:_CLASSES_KEPT])
    lines = ["".join(f"{cell:>9}" for cell in row[:-1]) + f"  {row[-1]}" for row in rows]
    return [heading, "", *lines]
