"""What `optimizer.passes` and sharding cost, on one process and on two."""

import json
import os
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from torch import nn

import samestep
from benchmarks.figures import Section, Spread, ratio, three_digits
from benchmarks.internals import pass_size
from benchmarks.jobs import Job
from benchmarks.plan import Plan
from benchmarks.processes import apart
from benchmarks.tasks import Tiny
from benchmarks.trials import race
from benchmarks.workloads import prepare

_PASSES, _WARM_UP, _MOST_LAUNCHES = 4, 2, 5
_DDP = "DDP, two microbatches each"
_WAYS: dict[str, dict[str, Any]] = {
    _DDP: {"microbatch": 128},
    "`passes=4`": {"optimizer": {"passes": 4}},
    "Sharded, two microbatches each": {"microbatch": 128, "shard": True},
    "DDP": {},
    "`passes=2`": {"optimizer": {"passes": 2}},
    "Sharded": {"shard": True},
}


def passes(folder: Path, plan: Plan) -> Section:
    """Four passes on one process, against the same microbatches."""
    settings = {"preset": plan.sized("small", "demo"), "device": "cpu"}
    jobs = {name: prepare(folder / name, name, settings, plan).job for name in plan.recipes}
    jobs["a tiny model"] = Job(Tiny, warm_up=200)
    results, samples = {}, {}
    for name, job in jobs.items():
        task = job.kind(job.kind.resolve(samestep.config(job.kind, **job.settings), None))
        size = pass_size(task.config.batch_size, _PASSES, task.group_size)
        optimizer = job.settings.get("optimizer", {}) | {"passes": _PASSES}
        changes = {"passes": {"optimizer": optimizer}, "microbatches": {"microbatch": size}}
        rivals = {way: replace(job, settings=job.settings | own) for way, own in changes.items()}
        result = race(rivals, folder / f"race-{len(results)}", plan.rounds, plan.sized(1.5, 0.05))
        if result.absent:
            raise next(iter(result.absent.values()))
        text = f"Time of a step of {name} with `passes=4`, against the same microbatches"
        results[text] = ratio(*result.per_step.values())
        samples |= {f"{name}: {way}": times for way, times in result.per_step.items()}
    return Section(results, samples=samples)


class Deep(Tiny):
    """Notes the time after each step, and the bytes that have crossed the loopback interface."""

    class Config(Tiny.Config):
        width: int = 1024
        shard: bool = False
        batch_size = 512
        evaluate = {"every": None, "best": "last"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width, first, last = config.width, self.net[0], self.net[-1]
        blocks = (nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(8))
        self.net = nn.Sequential(
            nn.Linear(first.in_features, width), *blocks, nn.Linear(width, last.out_features)
        )

    def dataset(self, split: str) -> Any:
        return super().dataset(split) if split == "train" else None

    def modules_to_shard(self) -> list[nn.Module]:
        return list(self.net)[1:-1] if self.config.shard else []

    def after_step(self, output: Any) -> None:
        if os.environ["RANK"] == "0":
            counters = psutil.net_io_counters(pernic=True)
            sent = next(each.bytes_sent for name, each in counters.items() if name[:2] == "lo")
            with (self.config.run / "marks").open("a") as file:
                print(json.dumps([time.perf_counter(), sent]), file=file)


def exchange(folder: Path, plan: Plan) -> Section:
    """Each way to share a step between two processes: its time, and the bytes sent."""
    sizes = {"width": plan.sized(1024, 64), "steps": _WARM_UP + plan.sized(12, 2)}
    times: dict[str, list[float]] = {name: [] for name in _WAYS}
    sent: dict[str, list[float]] = {name: [] for name in _WAYS}
    for number in range(min(plan.rounds, _MOST_LAUNCHES)):
        for place, (name, settings) in enumerate(_WAYS.items()):
            seconds, count = apart(folder / f"{number}-{place}", _on_two, sizes | settings)
            times[name].append(seconds)
            sent[name].append(count)
    gradient = sum(p.nbytes for p in Deep(Deep.Config(**sizes)).parameters())
    details = [["Two processes", "Step, ms", "MB sent by each", "In gradients"]]
    for name, each in times.items():
        count = statistics.median(sent[name])
        shown = three_digits(count / 1e6), three_digits(count / gradient)
        details.append([name, Spread.of(each).show("", 1e3), *shown])
    pairs = [("`passes=2`", "DDP"), ("Sharded", "DDP"), ("`passes=4`", _DDP)]
    results = {f"Time of {a}, against {b}": ratio(times[a], times[b]) for a, b in pairs}
    return Section(results, details, times)


def _on_two(folder: Path, settings: dict[str, Any]) -> tuple[float, float]:
    """The seconds of a step, and the bytes that each process sends in it."""
    os.environ["OMP_NUM_THREADS"] = "1"
    run = samestep.train(Deep, run=folder / "run", processes=2, device="cpu", **settings).run
    steps = settings["steps"] - _WARM_UP
    first, *_, last = map(json.loads, (run / "marks").read_text().splitlines()[-steps - 1 :])
    return (last[0] - first[0]) / steps, (last[1] - first[1]) / steps / 2
