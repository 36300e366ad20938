"""The table, the report and a tracker on runs that the engine wrote."""

import json
import re
import statistics
from pathlib import Path

import pytest
import torch
from helpers import cli, records
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import samestep


class Line(samestep.Task):
    class Config(samestep.Config):
        steps = 6
        batch_size = 4
        workers = 0
        log = {"every": 1}

    def __init__(self, config):
        super().__init__(config)
        self.net = torch.nn.Linear(1, 1)

    def dataset(self, split):
        return None if split == "test" else torch.linspace(0, 1, 8)[:, None]

    def forward(self, batch):
        return self.net(batch)

    def loss(self, output, batch):
        return (output - 2 * batch).square().mean()


@pytest.mark.slow
def test_runs_of_several_seeds_end_in_one_table_and_one_report():
    losses = [samestep.train(Line, seed=seed).metrics["loss"] for seed in (0, 1)]
    rows = json.loads(cli("runs", "--json").stdout)
    assert [(row["status"], row["step"], row["steps"]) for row in rows] == [("finished", 6, 6)] * 2
    assert rows[0]["over_seeds"]["mean"]["loss"] == pytest.approx(statistics.mean(losses))
    assert "mean of 2 seeds" in cli("runs").stdout
    assert cli("report", "runs").returncode == 0
    assert "mean of 2 seeds" in Path("runs/report.html").read_text("utf-8")


def test_a_run_writes_its_report_when_it_stops_and_tensorboard_follows_the_resume():
    settings = {"run": "a", "log": {"tensorboard": True}}
    samestep.train(Line, stop_after=3, **settings)
    assert re.search("stopped.*step 3 of 6", Path("a/report.html").read_text("utf-8"))
    samestep.train(Line, **settings)
    page = Path("a/report.html").read_text("utf-8")
    assert re.search("finished.*step 6 of 6.*The bottleneck.*Restarted once", page)

    events = EventAccumulator("a/tensorboard").Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events] == pytest.approx([r["loss"] for r in records("a")])
