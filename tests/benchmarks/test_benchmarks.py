"""The benchmark compares like with like, and its command runs. No time is asserted."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import samestep
from benchmarks import recipes
from benchmarks.engine import stall
from benchmarks.jobs import PEERS, TRAINERS, Job, rewritten_layers
from benchmarks.peers.work import Habits
from benchmarks.plan import Plan
from benchmarks.tasks import Tiny
from benchmarks.trials import Lap, Race
from benchmarks.workloads import WORKLOADS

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


def test_the_command_reports_what_it_measured_and_what_it_could_not(tmp_path):
    arguments = ["--quick", "tiny", "gpu", "--recipe", "grounding", "--json", tmp_path / "out.json"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "toy sizes" in done.stdout
    assert re.search(r"samestep chose \| \w+, 0 data workers", done.stdout)
    assert "| met |" not in done.stdout and "missed" not in done.stdout
    measures = json.loads((tmp_path / "out.json").read_text())["measures"]
    for trainer, name in TRAINERS.items():
        missing = Job(Tiny, trainer=trainer).missing
        assert (f"| {name} | missing |" in done.stdout) == missing
        assert (name in measures["tiny"]["samples"]) != missing
        assert (f"grounding: {name}" in measures["gpu"]["samples"]) != missing
    assert {"grounding: samestep, from files", "grounding: samestep, deterministic"} <= {
        *measures["gpu"]["samples"]
    }


def test_without_a_gpu_its_rows_are_not_measured(tmp_path):
    rows = recipes.gpu(tmp_path, Plan(tuple(WORKLOADS))).rows
    assert len(rows) == 5
    assert {(row.result, row.met) for row in rows} == {("not measured", None)}


def test_gpu_rows_follow_from_the_times():
    def race(plain):
        seconds = {
            "samestep": 2,
            "plain loop": plain,
            "Lightning": 3,
            "Lightning, rewritten layers": 2.5,
            "Accelerate, rewritten layers": 1.6,
            "samestep, from files": 2.5,
            "samestep, deterministic": 3,
        }
        return Race({job: [Lap([each], 0)] for job, each in seconds.items()}, {})

    races = dict(zip(WORKLOADS, map(race, (2, 8, 8, 32, 256)), strict=True))
    assert [(row.result.split()[0], row.met) for row in recipes.gpu_rows(races)[:5]] == [
        ("8.00×", True),  # The fifth root of 1 × 4 × 4 × 16 × 128.
        ("1.50×", False),
        ("1.25×", False),
        ("20.0%", False),
        ("1.50×", None),
    ]
    alone = recipes.gpu_rows({"hand": races["hand"]})[0]
    assert alone.result.endswith("of hand only") and alone.met is None


def test_a_stall_counts_later_steps_that_the_save_held_up():
    assert stall([1, 1, 1, 9, 1, 1.5, 4, 1, 1]) == 8 + 3
