"""Each recipe's step, under samestep and under its peers."""

import re
import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import samestep
from benchmarks.figures import Row, Section, Spread, ratio, ratios
from benchmarks.internals import count_workers
from benchmarks.jobs import PEERS, Job, rewritten_layers
from benchmarks.peers.work import Habits
from benchmarks.plan import Plan
from benchmarks.trials import Race, apart, race
from benchmarks.workloads import WORKLOADS

_OURS, _DETERMINISTIC, _FROM_FILES = "samestep", "samestep, deterministic", "samestep, from files"
_REWRITTEN = ", rewritten layers"
_BEST_ON_A_GPU = Habits(half=torch.bfloat16, compile=True)


def gpu(folder: Path, plan: Plan) -> Section:
    """Each recipe at its published size on a GPU; loading; deterministic=true."""
    races = {}
    if plan.gpu or plan.quick:
        for name in plan.recipes:
            jobs = _gpu_jobs(folder / name, name, plan)
            races[name] = race(jobs, folder / name, plan.rounds, plan.sized(0.5, 0.05), plan.gpu)
    section = _section(gpu_rows(races), "GPU step, ms", races)
    if races:
        section.details.append(["samestep chose", *(_chosen(folder / n / _OURS) for n in races)])
    return section


def gpu_rows(races: Mapping[str, Race]) -> list[Row]:
    times = {name: result.per_step for name, result in races.items()}
    rows = [
        _mean_speed_up(times, "plain loop", "the plain loop", least=4),
        _mean_speed_up(times, "Lightning", "Lightning at its best with plain layers", least=1.7),
    ]
    for name, result in (races or {"each recipe": Race({}, {})}).items():
        rows += _rows_of_a_recipe(name, result)
    return rows


def small(folder: Path, plan: Plan) -> Section:
    """Each recipe's `small` preset on the CPU, from files."""
    races, rows = {}, []
    for name in plan.recipes:
        settings = {"preset": plan.sized("small", "demo"), "device": "cpu"}
        ours, has_rewrites = _prepared(folder / name, name, settings, plan)
        jobs = {_OURS: ours} | _peers(ours, dict.fromkeys(PEERS, Habits()), has_rewrites)
        races[name] = race(jobs, folder / name, plan.rounds, plan.sized(0.5, 0.05))
        row = Row(f"CPU, {name} `small`, against the fastest peer with plain layers", "≥ 1.2×")
        times = races[name].per_step
        if (peer := _fastest(times, list(PEERS.values()))) and _OURS in times:
            row = row.judge(ratio(times[peer], times[_OURS]), at_least=1.2)
        rows.append(row)
    return _section(rows, "CPU step of `small`, ms", races)


def _gpu_jobs(folder: Path, name: str, plan: Plan) -> dict[str, Job]:
    workload = WORKLOADS[name]
    settings = plan.sized(workload.published, {"preset": "demo"})
    settings = settings | {"device": "cuda" if plan.gpu else "cpu"}
    from_files, has_rewrites = _prepared(folder, name, settings, plan)
    ours = replace(from_files, resident=True, lead_in=1)
    habits = dict.fromkeys(PEERS, _BEST_ON_A_GPU) | {"plain": workload.original}
    if not plan.gpu:
        habits = {peer: replace(each, half=None, compile=False) for peer, each in habits.items()}
    jobs = {_OURS: ours} | _peers(ours, habits, has_rewrites)
    jobs[_DETERMINISTIC] = replace(ours, settings=ours.settings | {"deterministic": True})
    # Video from files is limited by decoding, which has its own measure.
    return jobs if name == "video" else jobs | {_FROM_FILES: from_files}


def _peers(ours: Job, habits: Mapping[str, Habits], has_rewrites: bool) -> dict[str, Job]:
    return {
        PEERS[peer] + _REWRITTEN * rewritten: replace(
            ours, trainer=peer, habits=habits[peer], rewritten=rewritten
        )
        for rewritten in ([False, True] if has_rewrites else [False])
        for peer in PEERS
    }


def _prepared(folder: Path, name: str, settings: dict[str, Any], plan: Plan) -> tuple[Job, bool]:
    """samestep's job from files, and whether the recipe has rewritten layers."""
    workload = WORKLOADS[name]
    settings = settings | (workload.always or {}) | {"data": plan.data or folder / "data"}
    if plan.data is None:
        apart(folder / "data", workload.write, plan.sized(workload.samples, 40))
    workers, has_rewrites = apart(folder / "cache", _fill_the_cache, workload.kind, settings)
    # Each worker loads two batches ahead.
    return Job(workload.kind, settings, lead_in=2 * workers + 1), has_rewrites


def _fill_the_cache(_folder: Path, kind: Any, settings: dict[str, Any]) -> tuple[int, bool]:
    task = kind(kind.resolve(samestep.config(kind, **settings), None))
    task.dataset("train")
    return count_workers(task), bool(rewritten_layers(task))


def _chosen(folder: Path) -> str:
    """What the run said of its precision, compiling and graph."""
    said = re.search(r"thread\(s\): (.*)\.", (folder / "output.txt").read_text())
    return said[1] if said else ""


def _fastest(times: Mapping[str, list[float]], names: list[str]) -> str | None:
    present = [name for name in names if name in times]
    return min(present, key=lambda name: statistics.median(times[name]), default=None)


def _mean_speed_up(
    times: Mapping[str, Mapping[str, list[float]]], peer: str, title: str, least: float
) -> Row:
    """Only a mean of all five recipes gets a verdict."""
    row = Row(f"GPU step against {title}, geometric mean", f"≥ {least}×")
    each = {name: ratios(t[peer], t[_OURS]) for name, t in times.items() if {peer, _OURS} <= {*t}}
    if not each:
        return row
    means = Spread.of([statistics.geometric_mean(one) for one in zip(*each.values(), strict=True)])
    if len(each) < len(WORKLOADS):
        return replace(row, result=f"{means.show()}, of {', '.join(each)} only")
    return row.judge(means, at_least=least)


def _rows_of_a_recipe(name: str, result: Race) -> list[Row]:
    same = Row(f"GPU, {name}: time against the fastest peer with the same layers", "≤ 1.03×")
    waiting = Row(f"GPU, {name}: time lost by loading from files", "≤ 10%")
    exact = Row(f"GPU, {name}: time with `deterministic=true`", "none")
    times, jobs = result.per_step, [*result.laps, *result.absent]
    if ours := times.get(_OURS):
        alike = [job for job in jobs if job.endswith(_REWRITTEN)] or list(PEERS.values())
        if peer := _fastest(times, alike):
            same = same.judge(ratio(ours, times[peer]), at_most=1.03)
        if _FROM_FILES in times:
            lost = Spread.of([1 - share for share in ratios(ours, times[_FROM_FILES])])
            waiting = replace(waiting, result=lost.show("%", 100), met=lost.median <= 0.1)
        if _DETERMINISTIC in times:
            exact = replace(exact, result=ratio(times[_DETERMINISTIC], ours).show())
    return [same, exact] if name == "video" else [same, waiting, exact]


def _section(rows: list[Row], title: str, races: Mapping[str, Race]) -> Section:
    columns = {
        name: {job: Spread.of(each).show("", 1e3) for job, each in result.per_step.items()}
        | result.absent
        for name, result in races.items()
    }
    order = [_OURS, *(p + end for end in ("", _REWRITTEN) for p in PEERS.values())]
    details = [[title, *columns]] + [
        [job, *(column.get(job, "") for column in columns.values())]
        for job in (*order, _DETERMINISTIC, _FROM_FILES)
        if any(job in column for column in columns.values())
    ]
    samples = {f"{name}: {job}": t for name, r in races.items() for job, t in r.per_step.items()}
    return Section(rows, details, samples, any(result.failed for result in races.values()))
