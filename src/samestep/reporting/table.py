"""The tables that `samestep runs` and `samestep cache` print."""

import re
import sys
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from samestep.data.files import cache_folder
from samestep.data.messages import some
from samestep.durations import describe_seconds
from samestep.escaping import printable
from samestep.reporting.overview import Comparison, Row, compare

_STYLES = {"finished": "green", "running": "cyan", "stopped": "yellow"}
_GAP = 2
_LONGEST_SETTING = 40


def print_runs(rows: list[Row]) -> None:
    """Print what `samestep.runs` returned. A pipe gets every column, and no wrapped line."""
    console = _console()
    if not rows:
        print("There are no runs here yet. `samestep demo` makes one.", file=sys.stderr)
    for place, comparison in enumerate(compare(rows)):
        console.print(_text(comparison.task, "bold", before="\n" if place else ""))
        table, hidden = _fitted(comparison, console.width)
        console.print(table)
        if hidden:
            console.print(_text(f"No room for {some(hidden, 10)}; --json has them.", "dim"))
    for row in rows:
        if row["error"]:
            cause = row["error"].strip().partition("\n")[0]
            console.print(_text(f"{row['name']}: {cause}", "red"))


def print_cache(rows: list[Row], pruned: str | None) -> None:
    """Print what `samestep.cache` returned. After pruning, `pruned` heads one more column."""
    console, table = _console(), _table()
    for name in ("folder", "size", *([pruned] if pruned else []), "last used"):
        table.add_column(
            name, overflow="fold", justify="right" if name in ("size", pruned) else "left"
        )
    for row in rows:
        sizes = [row["bytes"], *([row["pruned_bytes"]] if pruned else [])]
        table.add_row(_text(Path(row["folder"]).name), *map(decimal, sizes), _text(_last_use(row)))
    if rows:
        console.print(table)
    size, freed = (decimal(sum(row[key] for row in rows)) for key in ("bytes", "pruned_bytes"))
    total = f"{freed} {pruned}, leaving {size}" if pruned else size
    console.print(_text(f"{total} in {cache_folder()}"), soft_wrap=True)


def _last_use(row: Row) -> str:
    if row["used_by"]:
        return f"now, by {some(row['used_by'], 2)}"
    return "" if row["unused_seconds"] is None else f"{describe_seconds(row['unused_seconds'])} ago"


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 100_000, highlight=False)


def _table() -> Table:
    return Table(box=None, pad_edge=False, padding=(0, _GAP // 2), header_style="dim")


def _fitted(comparison: Comparison, width: int) -> tuple[Table, list[str]]:
    """The table with as many scores as fit, at least one; and the names of the others."""
    header = comparison.header
    first_score = len(header) - len(comparison.scores)
    lines = [
        [_tail(cell) if 2 < at < first_score else cell for at, cell in enumerate(cells)]
        for _, cells in comparison.lines
    ]
    columns = zip(header, *lines, strict=True)
    widths = [max(_text(cell).cell_len for cell in column) + _GAP for column in columns]
    shown = len(header)
    while shown > first_score + 1 and sum(widths[:shown]) - _GAP > width:
        shown -= 1

    table = _table()
    for at, name in enumerate(header[:shown]):
        table.add_column(_text(name), overflow="fold", no_wrap=at in (1, 2, first_score))
    for (row, _), cells in zip(comparison.lines, lines, strict=True):
        texts = [_text(cell) for cell in cells[:shown]]
        texts[1].stylize(_STYLES.get(cells[1], "red"))
        table.add_row(*texts, style=None if row else "bold")
    return table, header[shown:] + comparison.more_scores


def _tail(cell: str) -> str:
    """Long settings are mostly paths, which differ at the end."""
    return cell if len(cell) <= _LONGEST_SETTING else "…" + cell[1 - _LONGEST_SETTING :]


def _text(text: str, style: str = "", before: str = "") -> Text:
    """Users' text as text: no markup, no control codes, nothing that the output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    plain = re.sub(r"[\t\n]", " ", printable(text))
    if not encoding.lower().startswith("utf"):
        plain = plain.replace("±", "+/-")
    return Text(before + plain.encode(encoding, "replace").decode(encoding), style)
