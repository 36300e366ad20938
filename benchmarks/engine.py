"""The engine's own costs, on the CPU."""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.figures import Section, Spread, ratio
from benchmarks.internals import RunFolder, renumber_checkpoint
from benchmarks.jobs import PEERS, TRAINERS, Job
from benchmarks.plan import Plan
from benchmarks.processes import Failed, Missing, any_fault, apart
from benchmarks.tasks import Bulky, Tiny
from benchmarks.trials import Trial, race

_ONE_THREAD = "samestep, on one thread"


def tiny(folder: Path, plan: Plan) -> Section:
    """The step of a tiny model at batch 32, loading included."""
    jobs = {name: Job(Tiny, trainer=trainer, warm_up=200) for trainer, name in TRAINERS.items()}
    result = race(jobs, folder, plan.rounds, lap_seconds=plan.sized(0.5, 0.05))
    times, results = result.per_step, {}
    for name in PEERS.values():
        failure = result.absent.get("samestep") or result.absent.get(name)
        shown = failure.reason if failure else ratio(times["samestep"], times[name])
        results[f"Time of a tiny model's step, against {name}"] = shown
    return _section(results, "Step of a tiny model, µs", 1e6, times, result.absent)


def checkpoint(folder: Path, plan: Plan) -> Section:
    """How long a 200 MB checkpoint holds training up.

    Nothing pauses between saves, so a write that holds up a later step is counted too.
    """
    every, early, stalls, absent = plan.sized(400, 20), 10, {}, {}
    settings = {"megabytes": plan.sized(200, 20), "pause": 0.004, "checkpoint": {"every": every}}
    jobs = {name: Job(Bulky, settings, trainer) for trainer, name in TRAINERS.items()}
    jobs[_ONE_THREAD] = replace(jobs["samestep"], threads=1)
    for name, job in jobs.items():
        if job.missing:
            absent[name] = Missing(job.missing)
            continue
        with Trial(job, folder / name, first=every - early) as trial:
            trial.wait()
            steps = trial.lap(plan.rounds * every).seconds
        stalls[name] = [stall(steps[i : i + every]) for i in range(0, len(steps), every)]
        if name == "samestep":
            stalls["samestep, the saving step alone"] = steps[early::every]
    measures = {
        "samestep": "Training stalled by a 200 MB checkpoint, against `torch.save`",
        _ONE_THREAD: "The same, when training leaves a core free",
    }
    results = {text: ratio(stalls[name], stalls["plain loop"]) for name, text in measures.items()}
    return _section(results, "Stall for a checkpoint, ms", 1e3, stalls, absent)


def stall(steps: list[float]) -> float:
    """The time lost in the slowest step, and in any other that took twice the usual."""
    usual, slowest = statistics.median(steps), max(steps)
    return sum(seconds - usual for seconds in steps if seconds >= min(2 * usual, slowest))


def resume(folder: Path, plan: Plan) -> Section:
    """The time to resume at step 1,000,000, and at step 10."""
    steps = {f"At step {step:,}": step for step in (10, plan.sized(1_000_000, 1000))}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for name, step in steps.items():
        apart(folder / name, _run_stopped_at, step)
    for _ in range(plan.rounds):
        for name, step in steps.items():
            with Trial(Job(Tiny), folder / name, first=2) as trial:
                times[name].append(sum(trial.wait().seconds))
            if (found := RunFolder(folder / name / "run").read_summary().starts[-1].step) != step:
                raise Failed(f"the run resumed at step {found}, not at {step}")
    early, late = times.values()
    results = {"Time to resume at step 1,000,000, against step 10": ratio(late, early)}
    return _section(results, "From `train` to the end of a step, ms", 1e3, times, {})


def _run_stopped_at(folder: Path, step: int) -> None:
    """Train for 10 steps, then renumber the checkpoint and write the log of a run that long."""
    Job(Tiny, {"stop_after": 10}).run(folder)
    run = RunFolder(folder / "run")
    renumber_checkpoint(run.path, step)
    record = json.loads(run.metrics.read_text().splitlines()[0])
    with run.metrics.open("w") as log:
        log.writelines(json.dumps(record | {"step": n}) + "\n" for n in range(10, step + 1, 10))
    run.write_summary(run.read_summary().model_copy(update={"step": step}))


def scaling(folder: Path, plan: Plan) -> Section:
    """Time and memory with ten times the samples, or ten times the steps."""
    samples, steps = plan.sized((1_000_000, 3_000), (1_000, 30))
    sizes = (samples, steps), (10 * samples, steps), (samples, 10 * steps)
    # With more threads, where the system happens to put them matters more than the size.
    job = Job(Tiny, threads=1)
    jobs = {
        f"{n:,} samples, from step {first:,}": replace(job, settings={"samples": n}, warm_up=first)
        for n, first in sizes
    }
    # Short laps, so that each job stays near its step.
    result = race(jobs, folder, plan.rounds, lap_seconds=0.2)
    if result.absent:
        raise next(iter(result.absent.values()))
    memory = {name: max(lap.megabytes for lap in laps) for name, laps in result.laps.items()}
    (base, *larger), times, results = jobs, result.per_step, {}
    for what, name in zip(("samples", "steps"), larger, strict=True):
        results[f"Time per step with ten times the {what}"] = ratio(times[name], times[base])
        grown = f"{memory[name] - memory[base]:+.1f} MB, on {memory[base]:.0f} MB"
        results[f"Memory with ten times the {what}"] = grown
    return _section(results, "Step of a tiny model on one thread, µs", 1e6, times, {})


def help_text(_folder: Path, plan: Plan) -> Section:
    """`samestep --help`, beside `import torch`."""
    commands = {"`samestep --help`": ["-m", "samestep", "--help"]}
    commands["`import torch`"] = ["-c", "import torch"]
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(plan.rounds):
        for name, arguments in commands.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            times[name].append(time.perf_counter() - started)
    results = {"Time of `samestep --help`, against `import torch`": ratio(*times.values())}
    return _section(results, "A whole process, ms", 1e3, times, {})


def _section(
    results: dict[str, str],
    title: str,
    scale: float,
    times: dict[str, list[float]],
    absent: dict[str, Failed],
) -> Section:
    lines = [[name, Spread.of(each).show("", scale)] for name, each in times.items()]
    lines += [[name, failure.reason] for name, failure in absent.items()]
    return Section(results, [["", title], *lines], times, any_fault(absent.values()))
