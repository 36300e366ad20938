"""Looking at runs: `runs` and `report`. Neither imports torch or the runs' tasks."""

import os
from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.reporting.html import write_report
from samestep.reporting.overview import describe, find_runs
from samestep.run.folder import RunFolder


def runs(folder: str | os.PathLike[str] = "runs") -> list[dict[str, Any]]:
    """One dict of JSON values for each run in `folder` and its subfolders, sorted by name.

    run, name: its path, and that path from the folder that holds all of them.
    task, settings: the task, and the settings that decide what is computed, by dotted key.
    status, error: running, stopped, finished, failed, killed or unreadable; and the cause.
    step, steps, best_step, skipped_steps: done, planned, best and skipped.
    origin: the `run` and `step` that a branch goes on from; None for other runs.
    val, test: the scores of the best step. `test` is empty until that split has been evaluated.
    group: a number shared by the runs that differ only in their seed.
    over_seeds: `seeds`, `mean` and `deviation` of the group's finished runs; None if under two.
    over_folds: the same over the finished runs that differ only in `fold` and `seed`, with each
        one's fold in `folds`; None if under two folds.
    """
    return describe(_runs_in(folder))


def report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write one HTML file about these runs, or folders of runs, and return its path.

    By default that is `report.html` in the run or folder, if one is named; beside the runs, if
    they share a folder; and otherwise in the current folder.
    """
    given = [Path(os.path.expanduser(run)) for run in runs or ["runs"]]
    found: dict[Path, RunFolder] = {}
    for path in given:
        for folder in _runs_in(path) or [RunFolder(path).require()]:
            found.setdefault(folder.path.resolve(), folder)
    folders = list(found.values())
    # One damaged run among several gets a row. Alone, it leaves nothing to report.
    if len(folders) == 1 and (row := describe(folders)[0])["status"] == "unreadable":
        raise InputError(row["error"])

    if out is None:
        homes = {path.parent for path in given} if len(given) > 1 else set(given)
        out = homes.pop() if len(homes) == 1 else Path()
    target = Path(os.path.expanduser(out))
    if os.path.isdir(target):
        target /= "report.html"
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is an HTML file, so --out must end in .html, unlike {out}.")
    write_report(folders, target)
    return target


def _runs_in(folder: str | os.PathLike[str]) -> list[RunFolder]:
    path = Path(os.path.expanduser(folder))
    if not os.path.isdir(path):
        raise InputError(f"There is no folder {path}. Name a run, or a folder that holds runs.")
    return list(find_runs(path))
