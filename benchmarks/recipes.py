"""Each recipe's step on the CPU, under samestep and under its peers."""

import logging
import statistics
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.figures import NOT_MEASURED, Section, Spread, ratio
from benchmarks.internals import usable_cores
from benchmarks.jobs import PEERS
from benchmarks.plan import Plan
from benchmarks.processes import Child, Failed, any_fault
from benchmarks.trials import Race, race
from benchmarks.workloads import prepare

log = logging.getLogger(__name__)

_OURS, _REWRITTEN, _SPINNING = "samestep", ", rewritten layers", "threads that always spin"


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


def busy(folder: Path, plan: Plan) -> Section:
    """The audio demo's step beside busy processes, against threads that always spin."""
    settings = {"preset": "demo", "device": "cpu"}
    ours = prepare(folder, "audio", settings, replace(plan, data=None)).job
    jobs, section = {_OURS: ours, _SPINNING: replace(ours, always_spins=True)}, Section({})
    results = section.results = {}
    section.details = [["Step of the audio demo, ms", *jobs]]
    for count in sorted({0, usable_cores() // 2, usable_cores()}):
        with ExitStack() as stack:
            for number in range(count):
                stack.enter_context(Child(folder / f"busy-{number}", _keep_busy))
            result = race(jobs, folder / str(count), plan.rounds, plan.sized(2.5, 0.05))
        if result.absent:
            raise next(iter(result.absent.values()))
        times, beside = result.per_step, f"beside {count} busy process(es)"
        results[f"Speed {beside}, against {_SPINNING}"] = ratio(times[_SPINNING], times[_OURS])
        section.details.append([beside, *(Spread.of(times[job]).show("", 1e3) for job in jobs)])
        section.samples |= {f"{job}, {beside}": each for job, each in times.items()}
    return section


def _keep_busy(_folder: Path, _pipe: object) -> None:
    while True:
        pass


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
