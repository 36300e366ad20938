"""Each recipe's step on the CPU, under samestep and under its peers."""

import logging
import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks.figures import NOT_MEASURED, Section, Spread, ratio
from benchmarks.jobs import PEERS
from benchmarks.plan import Plan
from benchmarks.processes import Failed, any_fault
from benchmarks.trials import Race, race
from benchmarks.workloads import prepare

log = logging.getLogger(__name__)

_OURS, _REWRITTEN = "samestep", ", rewritten layers"


def small(folder: Path, plan: Plan) -> Section:
    """Each recipe's `small` preset on the CPU, from files."""
    races = {name: _race(folder / name, name, plan) for name in plan.recipes}
    results = {
        f"Speed of {name} `small`, against the fastest peer with plain layers": _speed_up(result)
        for name, result in races.items()
    }
    columns = {
        name: {job: Spread.of(each).show("", 1e3) for job, each in result.per_step.items()}
        | {job: failure.reason for job, failure in result.absent.items()}
        for name, result in races.items()
    }
    details = [["Step of `small`, ms", *columns]] + [
        [job, *(column.get(job, "") for column in columns.values())]
        for job in [_OURS, *(peer + end for end in ("", _REWRITTEN) for peer in PEERS.values())]
        if any(job in column for column in columns.values())
    ]
    samples = {f"{name}: {job}": t for name, r in races.items() for job, t in r.per_step.items()}
    failed = any(any_fault(result.absent.values()) for result in races.values())
    return Section(results, details, samples, failed)


def _race(folder: Path, name: str, plan: Plan) -> Race:
    settings = {"preset": plan.sized("small", "demo"), "device": "cpu"}
    try:
        prepared = prepare(folder, name, settings, plan)
    except Failed as failure:
        log.warning("%s: %s", name, failure.details)
        return Race({}, {_OURS: failure})
    ours = replace(prepared.job, lead_in=prepared.batches_ahead + 1)
    jobs = {_OURS: ours} | {
        title + _REWRITTEN * rewritten: replace(ours, trainer=peer, rewritten=rewritten)
        for rewritten in ([False, True] if prepared.has_rewrites else [False])
        for peer, title in PEERS.items()
    }
    return race(jobs, folder, plan.rounds, plan.sized(0.5, 0.05))


def _speed_up(result: Race) -> str:
    times = result.per_step
    peers = [times[peer] for peer in PEERS.values() if peer in times]
    if not peers or _OURS not in times:
        return NOT_MEASURED
    return ratio(min(peers, key=statistics.median), times[_OURS])
