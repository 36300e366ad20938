"""The benchmark compares like with like, and its command runs. No time is asserted."""

import ast
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import samestep
from benchmarks import feeding, sampling, scale_out
from benchmarks.engine import stall
from benchmarks.jobs import PEERS, TRAINERS, Job, rewritten_layers
from benchmarks.peers.work import Habits
from benchmarks.plan import Plan
from benchmarks.processes import Missing
from benchmarks.tasks import Tiny
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
SGD = {"name": "sgd", "lr": 0.01}
SETTINGS = {
    "audio": {"optimizer": {"name": "lars", "lr": 0.2}, "dropout": 0.0},
    "mri": {"optimizer": SGD, "grid_size": 16, "model": {"block": 8, "mlp": 20}},
    "video": {"optimizer": SGD, "key_momentum": 0.5},
    "hand": {"optimizer": SGD, "pretrained": False},
    "grounding": {"optimizer": {"name": "adam", "eps": 1e-3}, "network": {"language_dropout": 0}},
}


def repeatable(kind):
    """The same first weights and augmentations, though the peers have other generators."""

    class Repeatable(kind):
        def __init__(self, config):
            torch.manual_seed(0)
            super().__init__(config)
            self.first = torch.nn.utils.parameters_to_vector(self.parameters()).detach()

        def augment(self, batch, rng):
            return super().augment(batch, samestep.Rng(torch.arange(4) + 4 * self.step))

        def movement(self):
            return torch.cat([p.detach().flatten() for p in self.parameters()]) - self.first

    return Repeatable


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_peer_takes_the_steps_that_samestep_takes(name, tmp_path):
    workload, data = WORKLOADS[name], tmp_path / "data"
    data.mkdir()
    workload.write(data, 16)
    settings = {"preset": "demo", "data": data, "batch_size": 4, "steps": 3} | SETTINGS[name]
    ours = Job(repeatable(workload.kind), settings, resident=True)
    jobs = [replace(ours, trainer=peer) for peer in PEERS]
    jobs.append(replace(ours, trainer="plain", habits=Habits(tuned=False), rewritten=False))

    def movement(job, folder):
        ticks = []
        task = job.run(tmp_path / folder, lambda: ticks.append(None))
        assert len(ticks) == 3
        assert all(layer.rewritten == job.rewritten for layer in rewritten_layers(task))
        return task.movement()

    expected = movement(ours, "ours")
    for number, job in enumerate(job for job in jobs if not job.missing):
        assert (movement(job, str(number)) - expected).norm() < 0.01 * expected.norm(), job


@pytest.mark.slow
def test_the_command_reports_what_it_measured_and_what_it_could_not(tmp_path):
    arguments = ["--quick", "tiny", "small", "--recipe", "grounding", "--json", tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "toy sizes" in done.stdout and "| Measure | Result |" in done.stdout
    measures = json.loads((tmp_path / "out").read_text())["measures"]
    for trainer, name in TRAINERS.items():
        missing = Job(Tiny, trainer=trainer).missing
        assert (f"| {name} | {Missing(missing).reason} |" in done.stdout) == bool(missing)
        assert (name in measures["tiny"]["samples"]) == (missing is None)
        assert (f"grounding: {name}" in measures["small"]["samples"]) == (missing is None)


@pytest.mark.slow
def test_loaders_are_timed_beside_the_first_release_where_the_history_has_it(tmp_path):
    section = feeding.feeding(tmp_path, Plan(recipes=("grounding",), rounds=1, quick=True))
    has_history = (tmp_path / "release/src/samestep/data/loader.py").exists()
    assert len(section.samples) == (4 if has_history else 2)
    assert all(0 < seconds < math.inf for (seconds,) in section.samples.values())
    assert [shown != "not measured" for shown in section.results.values()] == [has_history] * 2


@pytest.mark.slow
def test_shards_are_timed_beside_webdataset(tmp_path, monkeypatch):
    pytest.importorskip("webdataset")
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sampling, "apart", lambda folder, call, *rest: call(folder, *rest))
    section = sampling.shards(tmp_path, Plan(rounds=1, quick=True))
    assert not section.failed and all("×" in shown for shown in section.results.values())


@pytest.mark.slow
def test_passes_are_timed_and_their_bytes_counted(tmp_path, monkeypatch):
    ways = {name: way for name, way in scale_out._WAYS.items() if "Sharded," not in name}
    monkeypatch.setattr(scale_out, "_WAYS", ways)
    monkeypatch.setattr(scale_out, "apart", lambda folder, call, *rest: call(folder, *rest))
    plan = Plan(recipes=(), rounds=1, quick=True)
    assert all("×" in shown for shown in scale_out.passes(tmp_path, plan).results.values())
    gradients = {row[0]: float(row[-1]) for row in scale_out.exchange(tmp_path, plan).details[1:]}
    # At least what docs/clusters.md calculates. Other tests use the loopback interface too.
    assert gradients["DDP"] >= 1 and gradients["`passes=4`"] >= 1.5


def test_only_two_modules_import_samesteps_internals():
    public = {"samestep", "samestep.data", "samestep.recipes"}
    public |= {f"samestep.recipes.{name}" for name in WORKLOADS}
    reaching = {
        file.name
        for file in (ROOT / "benchmarks").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom)
        if node.module.startswith("samestep") and node.module not in public
    }
    assert reaching == {"internals.py", "loader_clock.py"}  # which also runs on the first release


def test_a_stall_counts_later_steps_that_the_save_held_up():
    assert stall([1, 1, 1, 9, 1, 1.5, 4, 1, 1]) == 8 + 3
