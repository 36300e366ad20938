"""Each recipe's step at its published size, under samestep and under its peers."""

import logging
from dataclasses import replace

import torch

from benchmarks import internals
from benchmarks.figures import NOT_MEASURED
from benchmarks.gpu import tables
from benchmarks.gpu.part import Part
from benchmarks.jobs import Job
from benchmarks.peers.work import Habits
from benchmarks.processes import Failed
from benchmarks.trials import Race, folder_of, race
from benchmarks.workloads import PREPARING, WORKLOADS, Prepared, Workload, prepare

log = logging.getLogger(__name__)

_CORES_TO_COMPILE = 4
_GIGABYTES = 18
"""Of one job. The largest reserves 11 on the simulated GPU, which has no cuDNN workspaces."""


def run(part: Part, recipe: str, compiled: bool) -> None:
    """An uncompiled job has the GPU to itself. Compiling takes minutes, so those jobs share it."""
    workload, plan = WORKLOADS[recipe], part.plan
    settings = plan.sized(workload.published, workload.toy) | {"device": "cuda"}
    try:
        prepared = prepare(part.folder, recipe, settings, plan, part.budget.share(waiting=1))
    except Failed as failure:
        log.warning("%s: %s", recipe, failure.details)
        part.keep_output(recipe, part.folder / PREPARING)
        for name in tables.COMPILED if compiled else tables.UNCOMPILED:
            part.add_failure(name, failure)
        return
    ours = _our_job(prepared, compiled, warm_up=plan.sized(20, 2))
    if compiled:
        jobs, at_once = _compiled_jobs(ours, prepared), plan.sized(_how_many_fit(), 2)
    else:
        jobs, at_once = _uncompiled_jobs(ours, prepared, workload, plan.quick), 1
    if recipe == "video" and plan.data is None and jobs.pop(tables.FROM_FILES, None):
        part.add(tables.FROM_FILES, f"{NOT_MEASURED} (it needs real videos: give --data)")
    names = list(jobs)
    heats = [names[first : first + at_once] for first in range(0, len(names), at_once)]
    for number, heat in enumerate(heats, 1):
        seconds = part.budget.share(waiting=len(heats) - number)
        racing = {name: jobs[name] for name in heat}
        result = race(racing, part.folder, plan.rounds, plan.sized(1, 0), seconds, together=True)
        for name in heat:
            part.keep_output(f"{recipe}: {name}", folder_of(part.folder, name))
            _add(part, name, name, result)
            if name == tables.LIGHTNING_COMPILED and not prepared.has_rewrites:
                _add(part, tables.LIGHTNING_ALIKE, name, result)


def _add(part: Part, row: str, job: str, result: Race) -> None:
    if job in result.absent:
        part.add_failure(row, result.absent[job])
        return
    run = folder_of(part.folder, job) / "run"
    part.add(
        row, internals.settings_chosen(run) if run.exists() else "", seconds=result.per_step[job]
    )


def _our_job(prepared: Prepared, compiled: bool, warm_up: int) -> Job:
    # With `auto`, too little memory would quietly divide our batch, and not that of a peer.
    fixed = {"microbatch": prepared.batch_size, "compile": compiled}
    settings = prepared.job.settings | fixed
    return replace(prepared.job, settings=settings, resident=True, warm_up=warm_up)


def _peer(ours: Job, trainer: str, compiled: bool, rewritten: bool) -> Job:
    """At its best, with the half precision that samestep takes on this GPU."""
    has_bf16 = torch.cuda.get_device_capability()[0] >= 8
    half = torch.bfloat16 if has_bf16 else torch.float16
    habits = Habits(half, loss_scaling=not has_bf16, compile=compiled)
    return replace(ours, trainer=trainer, habits=habits, rewritten=rewritten)


def _uncompiled_jobs(
    ours: Job, prepared: Prepared, workload: Workload, quick: bool
) -> dict[str, Job]:
    # Batches that were loaded ahead hide a slow loader, so the laps are long beside their number.
    steps = ours.least_steps if quick else max(2 * prepared.batches_ahead, ours.warm_up)
    return {
        tables.OURS: ours,
        tables.PLAIN: replace(ours, trainer="plain", habits=workload.original, rewritten=False),
        tables.LIGHTNING: _peer(ours, "lightning", compiled=False, rewritten=False),
        tables.FROM_FILES: replace(
            ours, resident=False, warm_up=steps, least_steps=steps, lead_in=0
        ),
        tables.DETERMINISTIC: replace(ours, settings=ours.settings | {"deterministic": True}),
    }


def _compiled_jobs(ours: Job, prepared: Prepared) -> dict[str, Job]:
    jobs = {
        tables.OURS_COMPILED: ours,
        tables.LIGHTNING_COMPILED: _peer(ours, "lightning", compiled=True, rewritten=False),
        tables.LIGHTNING_ALIKE: _peer(ours, "lightning", compiled=True, rewritten=True),
        tables.ACCELERATE_ALIKE: _peer(ours, "accelerate", compiled=True, rewritten=True),
    }
    if not prepared.has_rewrites:
        del jobs[tables.LIGHTNING_ALIKE]
    return jobs


def _how_many_fit() -> int:
    """A job that waits for its turn keeps all its memory."""
    gigabytes = torch.cuda.get_device_properties(0).total_memory / 1e9
    by_cores = internals.usable_cores() // _CORES_TO_COMPILE
    return max(1, min(int(gigabytes // _GIGABYTES), by_cores))
