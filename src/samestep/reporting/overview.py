"""Runs side by side: where they stand, how they differ, and their scores over seeds and folds."""

import json
import math
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.configuration.parsing import guess_types
from samestep.configuration.values import computed
from samestep.configuration.yaml_reader import read_yaml
from samestep.data.strings import natural
from samestep.errors import InputError
from samestep.reporting.scores import MAX_SHOWN, without_bounds, without_breakdowns
from samestep.run.folder import RunFolder
from samestep.run.lock import is_held
from samestep.run.scores import read_saved
from samestep.settings import Config

Row = dict[str, Any]

SEARCH_DEPTH = 4
_DEFAULTS = computed(Config())


def find_runs(folder: Path, depth: int = SEARCH_DEPTH) -> Iterator[RunFolder]:
    """The run at `folder`, or those below it, by name. A link counts only if it is to a run."""
    if os.access(folder, os.X_OK) and RunFolder(folder).exists():
        yield RunFolder(folder)
    elif depth and os.access(folder, os.R_OK | os.X_OK):
        with os.scandir(folder) as entries:
            inside = [entry for entry in entries if not entry.name.startswith(".")]
        for entry in sorted(inside, key=lambda entry: natural(entry.name)):
            if entry.is_symlink() or entry.is_dir():
                yield from find_runs(Path(entry), 0 if entry.is_symlink() else depth - 1)


def describe(folders: Sequence[RunFolder]) -> list[Row]:
    """One row of JSON values for each run, in the same order. `samestep.runs` lists the keys."""
    paths = [os.path.abspath(folder.path) for folder in folders]
    parent = os.path.commonpath([os.path.dirname(path) for path in paths]) if paths else ""
    rows = [
        {"run": str(folder.path), "name": Path(path).relative_to(parent).as_posix()} | _read(folder)
        for folder, path in zip(folders, paths, strict=True)
    ]
    for number, group in enumerate(_grouped(rows, _experiments(rows, "seed"))):
        over_seeds = _over(group, "seed")
        for row in group:
            row |= {"group": number, "over_seeds": over_seeds}
    for group in _grouped(rows, experiments(rows)):
        over_folds = _over(group, "fold", "seed")
        for row in group:
            row["over_folds"] = over_folds
    return rows


def read_settings(folder: RunFolder) -> dict[str, Any]:
    """config.yaml by dotted key. The task is not imported, so its code may be gone."""

    def flat(group: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in group.items():
            if isinstance(value, Mapping) and value:
                yield from flat(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    return dict(flat(guess_types(read_yaml(folder.config)), ""))


def _read(folder: RunFolder) -> Row:
    # The lock is looked at on both sides, since a run may start or end meanwhile.
    held = is_held(folder.path)
    try:
        record, summary = folder.read_record(), folder.read_summary()
        criterion = str(read_settings(folder).get("evaluate.best")).partition(":")[2]
    except InputError as error:
        blank = dict.fromkeys(["task", "step", "steps", "best_step", "skipped_steps", "origin"])
        return blank | {
            "status": "unreadable",
            "val": {},
            "test": {},
            "settings": {},
            "error": str(error),
        }
    killed = summary.status == "running" and not (held or is_held(folder.path))
    names = sorted(summary.val, key=lambda name: name != criterion)
    test = read_saved(folder.scores / "test.json")
    # A run that is older than a setting has trained as that setting's default does.
    settings = record.requested | {k: v for k, v in _DEFAULTS.items() if k not in record.requested}
    return {
        "task": record.task,
        "status": "killed" if killed else summary.status,
        "step": summary.step,
        "steps": summary.steps,
        "best_step": summary.best_step,
        "skipped_steps": summary.skipped_steps,
        "origin": record.origin and record.origin.model_dump(),
        "val": {name: summary.val[name] for name in names if math.isfinite(summary.val[name])},
        "test": test.scores if test and test.step == (summary.best_step or summary.step) else {},
        "settings": {key: _portable(value, folder) for key, value in settings.items()},
        "error": summary.error,
    }


def _portable(value: Any, folder: RunFolder) -> Any:
    """A demo's data lies inside each run, which does not make the runs differ."""
    inside = os.path.abspath(folder.path) + os.sep
    is_inside = isinstance(value, str) and value.startswith(inside)
    return f"RUN/{value.removeprefix(inside)}" if is_inside else value


def experiments(rows: Sequence[Row]) -> list[int]:
    """For each run, a number that it shares with its other seeds and folds."""
    return _experiments(rows, "seed", "fold")


def _experiments(rows: Sequence[Row], *varied: str) -> list[int]:
    """For each run, a number that it shares with those that differ in these settings alone.

    A second run with the same values is no new evidence, and a fold of null is not a fold.
    A branch has a past that its settings do not tell, so it goes with branches from the same step.
    """

    def key(row: Row, *hidden: str) -> str:
        blanks = {name: row["settings"].get(name) is None for name in hidden}
        began = row["origin"] and row["origin"]["step"]
        return json.dumps([row["task"], began, row["settings"] | blanks], sort_keys=True)

    keys = zip((key(row, *varied) for row in rows), repeats(map(key, rows)), strict=True)
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(one, len(numbers)) for one in keys]


def repeats(values: Iterable[Hashable]) -> Iterator[int]:
    """For each value, how often it has come before."""
    counts: Counter[Hashable] = Counter()
    for value in values:
        yield counts[value]
        counts[value] += 1


def _grouped(rows: Iterable[Row], keys: Iterable[Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row, key in zip(rows, keys, strict=True):
        groups[key].append(row)
    return list(groups.values())


def _over(group: list[Row], *varied: str) -> dict[str, Any] | None:
    """The scores over the finished runs, if these have several values of the first setting."""
    finished = [row for row in group if row["status"] == "finished"]
    tried = {f"{name}s": [row["settings"].get(name) for row in finished] for name in varied}
    if _distinct(tried[f"{varied[0]}s"]) < 2:
        return None
    scores = {
        name: [row["val"][name] for row in finished]
        for name in score_names(finished)
        if all(name in row["val"] for row in finished)
    }
    return tried | {
        "mean": {name: statistics.mean(values) for name, values in scores.items()},
        "deviation": {name: statistics.stdev(values) for name, values in scores.items()},
    }


def _distinct(values: Iterable[Any]) -> int:
    return len(set(map(repr, values)))


def score_names(rows: Sequence[Row]) -> list[str]:
    return without_bounds(name for row in rows for name in without_breakdowns(row["val"]))


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    return [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}"


def setting_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(setting_text, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


@dataclass
class Comparison:
    """The table of one task's runs, as text. A line without a row is a mean over seeds or folds."""

    task: str
    settings: list[str]
    scores: list[str]
    more_scores: list[str]
    """Those that have no column."""
    lines: list[tuple[Row | None, list[str]]]

    @property
    def header(self) -> list[str]:
        return ["run", "status", "progress", *self.settings, *self.scores]


def compare(rows: Sequence[Row]) -> Iterator[Comparison]:
    """One table for each task, since tasks have settings and scores of their own."""
    for own in _grouped(rows, (row["task"] for row in rows)):
        settings = differing([row["settings"] for row in own])
        settings.sort(key=lambda key: (key == "seed", key == "fold"))
        own.sort(key=lambda row: [_number_or_last(row["settings"].get(key)) for key in settings])
        task, scores = own[0]["task"] or "Unreadable", score_names(own)
        table = Comparison(task, settings, scores[:MAX_SHOWN], scores[MAX_SHOWN:], [])
        for members in _grouped(own, experiments(own)):
            table.lines += _lines(members, table)
        yield table


def _lines(experiment: list[Row], table: Comparison) -> Iterator[tuple[Row | None, list[str]]]:
    for fold in _grouped(experiment, (row["group"] for row in experiment)):
        yield from ((row, _run_cells(row, table)) for row in fold)
        if over := fold[0]["over_seeds"]:
            yield None, _mean_cells(over, fold[0]["settings"] | {"seed": ""}, table)
    if over := experiment[0]["over_folds"]:
        seed = over["seeds"][0] if _distinct(over["seeds"]) == 1 else ""
        yield None, _mean_cells(over, experiment[0]["settings"] | {"seed": seed, "fold": ""}, table)


def _number_or_last(value: Any) -> float:
    """By their folders' names, the learning rates 1e-3 and 3e-3 would come before 3e-4."""
    return value if isinstance(value, int | float) else math.inf


def _run_cells(row: Row, table: Comparison) -> list[str]:
    progress = "/".join(f"{row[key]:,}" for key in ("step", "steps") if row[key] is not None)
    settings = [setting_text(row["settings"].get(key, "")) for key in table.settings]
    scores = [number(row["val"][name]) if name in row["val"] else "" for name in table.scores]
    return [row["name"], row["status"], progress, *settings, *scores]


def _mean_cells(over: Mapping[str, Any], shared: Mapping[str, Any], table: Comparison) -> list[str]:
    mean, deviation = over["mean"], over["deviation"]
    settings = [setting_text(shared.get(key, "")) for key in table.settings]
    scores = [
        f"{number(mean[name])} ± {float(f'{deviation[name]:.2g}'):g}" if name in mean else ""
        for name in table.scores
    ]
    return [f"mean of {_averaged(over)}", "", "", *settings, *scores]


def _averaged(over: Mapping[str, Any]) -> str:
    runs, seeds = len(over["seeds"]), _distinct(over["seeds"])
    if not (folds := _distinct(over.get("folds", ()))):
        return f"{seeds} seeds"
    if runs == folds:
        return f"{folds} folds"
    if runs == seeds * folds:
        return f"{seeds} seeds x {folds} folds"
    return f"{runs} runs in {folds} folds"
