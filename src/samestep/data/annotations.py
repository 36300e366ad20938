"""One table or list that names files: which column holds what, and which rows can be used."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.data.cells import is_missing
from samestep.data.collection import split_names
from samestep.data.files import Files, Kind
from samestep.data.kinds import KindFilter
from samestep.data.messages import some
from samestep.data.strings import folded
from samestep.data.table_rows import TableRows
from samestep.data.tables import Table, read_table
from samestep.data.text import read_json, read_jsonl
from samestep.errors import InputError

log = logging.getLogger(__name__)

USUAL_COLUMNS = {
    "path": (
        "path file filename filepath files paths wav_path audio_path video_path image_path "
        "wav audio video image scan volume fname"
    ),
    "label": "label labels class class_name category target",
    "group": (
        "subject subject_id participant_id participant patient patient_id speaker speaker_id "
        "client_id group"
    ),
    "split": "split",
    "fold": "fold",
}
# In a medical study, "group" is the diagnosis.
VOLUME_COLUMNS = USUAL_COLUMNS | {
    "label": USUAL_COLUMNS["label"] + " diagnosis dx group",
    "group": USUAL_COLUMNS["group"].removesuffix(" group") + " ptid subj",
}
_TIME = r"(time|t|event|segment)?({})(time|frame|sample)?(s|secs?|seconds|ms)?"
_START, _END = _TIME.format("start|begin|onset"), _TIME.format("end|stop|offset")
_SAMPLED_ROWS = 200

Columns = dict[str, list[str]]
"""Cells by role: "path", "label", "group", "split", "fold", and "rows": the numbers of those that
name the file, between spaces."""
Exists = Callable[[str], bool]


class NamesNoFiles(InputError):
    """A table that is about something else, or about files that are elsewhere."""


class Wanted:
    """The columns to look for: those that the user `named` by role, and else the usual ones."""

    def __init__(
        self, kind: Kind, keep_ungrouped: bool, keep_repeats: bool, **named: str | None
    ) -> None:
        self.keep_ungrouped, self.keep_repeats = keep_ungrouped, keep_repeats
        self.named = {role: name for role, name in named.items() if name}
        self.usual = VOLUME_COLUMNS if "volume" in KindFilter(kind).names else USUAL_COLUMNS
        self.expected = [*self.named.values(), *" ".join(self.usual.values()).split()]

    def headers(self, table: Table) -> dict[str, str]:
        chosen = {role: name for role, name in self.named.items() if table.find(name)}
        for role, names in self.usual.items():
            taken = {table.find(name) for name in chosen.values()}
            free = (name for name in names.split() if table.find(name) not in taken)
            if role not in self.named and (found := table.find(*free)):
                chosen[role] = found
        return chosen


class Annotation:
    """The cells of a table, of a JSON list, or of a split's list without a header.

    split: what the file's name says. tests: ways to tell that a cell names a file, cheapest first.
    """

    def __init__(
        self, path: Path, split: str | None, wanted: Wanted, tests: Sequence[Exists]
    ) -> None:
        self.path, self.split, self.wanted = path, split, wanted
        self.table = table = _read(path, wanted)
        self.headers = headers = wanted.headers(table)
        self.times = _time_columns(table)
        self.has_header, self.is_guessed = True, "path" not in headers
        paths = self._find_paths(tests) if self.is_guessed else table[headers["path"]]
        if self.has_header and not len(table):
            raise InputError(f"{path} has a header ({some(table.columns)}) but no rows.")
        self.columns = {role: table[name] for role, name in headers.items() if role != "path"}
        self.columns["path"] = paths
        if not self.has_header:
            self.columns = {role: [headers[role], *cells] for role, cells in self.columns.items()}

    def __len__(self) -> int:
        return len(self.columns["path"])

    @property
    def used(self) -> dict[str, str]:
        return self.headers | dict(zip(("start", "end"), self.times, strict=False))

    def source(self, row: int) -> str:
        row -= not self.has_header
        return self.table.source(row) if row >= 0 else f"{self.path}, first row"

    def describe(self) -> None:
        if not self.has_header:
            what = "a file and its label" if "label" in self.columns else "a file"
            log.info("%s: no header, and %s in each row.", self.path, what)
            return
        roles = self.used if self.wanted.keep_repeats else self.headers
        used = [f"{role} from {name!r}" for role, name in roles.items()]
        taken = {self.table.find(name) for name in roles.values()}
        others = [name for name in self.table.columns if name and name not in taken]
        rest = f" Its other columns are: {some(others, 30)}." if others else ""
        log.info("%s: %s.%s", self.path, ", ".join(used), rest)
        if self.times and not self.wanted.keep_repeats:
            log.warning(
                "%s: the times in %r and %r are not used. Each row stands for its whole file, "
                "which is right only if the files are already cut to those times.",
                *(self.path, *self.times),
            )

    def _find_paths(self, tests: Sequence[Exists]) -> list[str]:
        """The cells of the one column, whatever its name, that names the most files."""
        table, headers = self.table, self.headers
        taken = {table.find(name) for name in headers.values()}
        names = [name for name in table.columns[:100] if name]
        step = 1 + len(table) // _SAMPLED_ROWS
        for exists in tests:
            # Without a header, a first label such as "speaker" may pass for one.
            free = [n for n in names if (n not in taken or exists(n)) and n not in self.times]
            cells = {name: self._cut_clips(table[name], exists) for name in free}
            for rows in (slice(None, None, step), slice(None)):
                hits = {n: sum(map(exists, {n, *cells[n][rows]})) for n in free}
                best = [name for name in free if hits[name] == max(hits.values()) > 0]
                if len(best) == 1:
                    return self._take_paths(best[0], cells[best[0]], exists)
            if best:
                break
        kind = InputError if best else NamesNoFiles
        raise kind(
            f"{self.path}: cannot tell which column names the files. Its columns are: "
            f"{some(table.columns, 30)}. Call that column 'path'."
        )

    def _take_paths(self, name: str, cells: list[str], exists: Exists) -> list[str]:
        if exists(name) or (not self.headers and re.search(r"^\d+$|\d\d|/|\.\w{2,4}$", name)):
            others = [other for other in self.table.columns if other != name]
            if not self.split or len(others) > 1:
                raise InputError(f"{self.path} has no header. Add a first line such as: path,label")
            self.has_header = False
            self.headers.clear()
            self.headers.update({"label": others[0]} if others else {})
        elif cells != self.table[name]:
            self.times = ()
        self.headers["path"] = name
        return cells

    def _cut_clips(self, cells: list[str], exists: Exists) -> list[str]:
        """A clip that was cut from `ID` is often saved as `ID_000007_000017`."""
        with suppress(InputError):
            if self.times:
                start, end = (self.table.numbers(name).tolist() for name in self.times)
                clips = map("{}_{:06.0f}_{:06.0f}".format, cells, start, end)
                return [c if exists(c) else cell for c, cell in zip(clips, cells, strict=True)]
        return cells


@dataclass(frozen=True)
class Rows:
    """The rows of one annotation, or of one for each split."""

    parts: Sequence[Annotation]

    def __str__(self) -> str:
        return some([part.path for part in self.parts])

    def source(self, row: int) -> str:
        return _source_among(self.parts, row)

    def has(self, role: str) -> bool:
        return any(role in part.columns for part in self.parts)

    def cells(self, role: str) -> list[str]:
        absent = "n/a" if role == "group" else ""
        return [c for part in self.parts for c in part.columns.get(role) or [absent] * len(part)]

    def require(self, names: Iterable[str]) -> None:
        """A test split's table often lacks the labels, so one table with a column is enough."""
        tables = [part.table for part in self.parts if part.has_header]
        for name in names:
            if tables and not any(table.find(name) for table in tables):
                tables[0][name]  # Refuses it, and lists the columns.

    def usable(self, files: Files, most_exist: bool) -> tuple[Files, Columns]:
        """Of `files`, one for each row, those that exist and have a split, with their cells."""
        roles = [role for role in USUAL_COLUMNS if role != "path" and self.has(role)]
        cells = {role: self.cells(role) for role in roles} | {"split": self._splits()}
        columns = {role: _without_missing(column) for role, column in cells.items()}
        if not any(columns["split"]):
            del columns["split"]
        each = self._rows_of_each(files, columns, most_exist)
        rows = [own[0] for own in each]
        if "group" in cells and not self.parts[0].wanted.keep_ungrouped:
            self._refuse_blank_groups(rows, cells["group"], columns.get("label"))
        if len(rows) < len(files):
            files = files.take(rows)
            columns = {role: [column[row] for row in rows] for role, column in columns.items()}
        if "split" in columns:
            columns["split"] = list(split_names(columns["split"], lambda i: self.source(rows[i])))
        if "label" in columns and not all(part.has_header for part in self.parts):
            columns["label"] = _with_brackets(columns["label"])
        return files, columns | {"rows": [" ".join(map(str, own)) for own in each]}

    def of_files(self, columns: Columns) -> TableRows | None:
        """For the files that `columns` describe. A list without a header has no other columns."""
        if "rows" not in columns or not all(part.has_header for part in self.parts):
            return None
        used = {role: name for part in self.parts[::-1] for role, name in part.used.items()}
        table = self.parts[0].table if len(self.parts) == 1 else _Joined(self.parts, used)
        return TableRows(table, (list(map(int, own.split())) for own in columns["rows"]), used)

    def _splits(self) -> list[str]:
        """A table's name gives its split. Where none is `train`, a `dev` may divide itself."""
        by_name = any(part.split == "train" for part in self.parts)
        splits = []
        for part in self.parts:
            own = part.columns.get("split", [])
            if part.split and (by_name or len(set(map(folded, set(own)))) < 2):
                if len(set(own)) > 1:
                    log.warning(
                        "%s is all %s by its name, so its column of splits is not used. "
                        "To use that, give data=%s.",
                        *(part.path, part.split, part.path),
                    )
                own = [part.split] * len(part)
            splits += own or [""] * len(part)
        return splits

    def _rows_of_each(self, files: Files, columns: Columns, most_exist: bool) -> list[list[int]]:
        found: dict[str, list[int]] = {}
        may_repeat = self.parts[0].wanted.keep_repeats and all(p.has_header for p in self.parts)
        absent, unsplit, repeated = [], [], list[int]()
        for row, (name, size) in enumerate(zip(files.names, files.sizes.tolist(), strict=True)):
            if size < 0:
                absent.append(row)
            elif "split" in columns and not columns["split"][row]:
                unsplit.append(row)
            elif (own := found.setdefault(name, [row]))[0] != row:
                (own if may_repeat else repeated).append(row)
                self._refuse_two_values(name, own[0], row, columns, may_repeat)

        def listed(rows: list[int]) -> str:
            shown = [f"{files.names[row] or 'no path'} ({self.source(row)})" for row in rows[:5]]
            return some(shown + [""] * (len(rows) - len(shown)))

        if not found or (most_exist and len(absent) > len(files) / 2):
            raise InputError(
                f"{len(absent):,} of {len(files):,} rows name a file that does not exist: "
                f"{listed(absent)}. Paths must be absolute, or relative to the table's folder. "
                "Or give data= a folder that holds both the table and the files."
            )
        for rows, why in (
            (absent, "the file does not exist"),
            (unsplit, "the split is empty"),
            (repeated, "the file is listed already"),
        ):
            if rows:
                share = f"{len(rows)} of {len(files)}"
                log.warning("Skipped %s rows because %s: %s.", share, why, listed(rows))
        return list(found.values())

    def _refuse_two_values(
        self, name: str, first: int, row: int, columns: Columns, may_repeat: bool
    ) -> None:
        for role, cells in columns.items():
            if not (may_repeat and role == "label") and folded(cells[row]) != folded(cells[first]):
                fix = "Give all its rows the same." if may_repeat else "Keep one row."
                if role == "label" and any(part.times for part in self.parts):
                    fix = "Here a file has one label: cut each event into a file of its own."
                raise InputError(
                    f"{self.source(row)} gives {name} the {role} {cells[row]!r}, but "
                    f"{self.source(first)} gives it {cells[first]!r}. {fix}"
                )

    def _refuse_blank_groups(
        self, rows: list[int], groups: list[str], labels: list[str] | None
    ) -> None:
        """A blank often means "as above", and would let one person into two splits."""
        if all(groups) or all(map(is_missing, set(groups))):
            return
        if blank := [row for row in rows if not groups[row] and (not labels or labels[row])]:
            name = next(part.headers["group"] for part in self.parts if "group" in part.headers)
            raise InputError(
                f"{self.source(blank[0])}: the column {name!r} is blank, in {len(blank):,} of "
                f"{len(rows):,} rows, so one person's files could land in two splits. Fill it in "
                "on every row, and write n/a for a file that belongs with no other."
            )


class _Joined(Table):
    """The tables of the splits as one. `used` gives one name to each role's columns."""

    def __init__(self, parts: Sequence[Annotation], used: dict[str, str]) -> None:
        self.path, self._tables = parts[0].path, [part.table for part in parts]
        self._own_names = [{used[role]: own for role, own in p.used.items()} for p in parts]
        renamed = {own for names in self._own_names for own in names.values()}
        others = (name for table in self._tables for name in table.columns if name not in renamed)
        self.columns = list(dict.fromkeys([*used.values(), *others]))

    def __len__(self) -> int:
        return sum(map(len, self._tables))

    def __getitem__(self, name: str) -> list[str]:
        if not (spelled := self.find(name)):
            return self._tables[0][name]  # Refuses it, and lists the columns.
        cells: list[str] = []
        for table, names in zip(self._tables, self._own_names, strict=True):
            own = table.find(names.get(spelled, spelled))
            cells += table[own] if own else [""] * len(table)
        return cells

    def source(self, row: int) -> str:
        return _source_among(self._tables, row)


def _source_among(parts: Sequence[Annotation | Table], row: int) -> str:
    for part in parts:
        if row < len(part):
            return part.source(row)
        row -= len(part)
    raise IndexError(row)


def _read(path: Path, wanted: Wanted) -> Table:
    if path.suffix.lower() == ".jsonl":
        return _from_records(path, [record for _, record in read_jsonl(path)])
    if path.suffix.lower() == ".json":
        return _from_records(path, read_json(path))
    return read_table(path, wanted.expected)


class _Records(Table):
    def source(self, row: int) -> str:
        return f"{self.path}, entry {row + 1}"


def _from_records(path: Path, records: Any) -> Table:
    """A JSON list of objects, whose keys are the columns, or of paths."""
    if not isinstance(records, list) or not records:
        raise NamesNoFiles(f"{path} is not a list with an entry for each file. Give a table.")
    records = [one if isinstance(one, dict) else {"path": one} for one in records]
    keys = list(dict.fromkeys(key for record in records[:_SAMPLED_ROWS] for key in record))

    def text(value: Any) -> str:
        parts = value if isinstance(value, list) else [] if value is None else [value]
        return ",".join(map(str, parts)).replace("\0", "")

    rows = ([text(record.get(key)) for key in keys] or [""] for record in records)
    return _Records(path, keys or ["path"], enumerate(rows, 1))


def _time_columns(table: Table) -> tuple[str, ...]:
    """The names of a column of start times and one of end times, if there are both."""
    keys = {re.sub(r"[\W_]", "", folded(name)): name for name in table.columns}
    found = [[keys[key] for key in keys if re.fullmatch(side, key)] for side in (_START, _END)]
    return tuple(names[0] for names in found) if all(found) else ()


def _without_missing(cells: list[str]) -> list[str]:
    missing = set(filter(is_missing, set(cells))) - {""}
    return ["" if cell in missing else cell for cell in cells] if missing else cells


def _with_brackets(labels: list[str]) -> list[str]:
    """A list of answers may spell the template `Holding [something]` as `Holding something`."""
    known = sorted(set(labels))
    full = {folded(re.sub(r"[][]", "", label)): label for label in known if "[" in label}
    spelling = {label: full.get(folded(label), label) for label in known}
    return [spelling[label] for label in labels]
