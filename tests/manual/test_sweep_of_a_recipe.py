"""A researcher's sweep, from the command line: killed, started again, and read."""

import json
import os
import signal
import statistics
from pathlib import Path

import pytest
from helpers import assert_same_run, saved_steps, start, summary, wait_until
from manual import stand_ins

import samestep

pytestmark = pytest.mark.slow

RATES, SEEDS, STEPS = ("3e-3", "1e-3", "3e-4"), (0, 1), 24
SETTINGS = ["data=recordings", "preset=demo", "batch_size=8", f"steps={STEPS}", "log.every=1"]
GRID = ["--sweep", f"optimizer.lr={','.join(RATES)}", "--sweep", "seed=0,1"]


def test_a_killed_sweep_continues_and_ends_in_one_table_and_one_report(command):
    stand_ins.recordings(Path("recordings"))
    words = ["train", "audio", *SETTINGS, "checkpoint.every=2", "run=sweep", *GRID]
    names = [f"optimizer.lr={rate},seed={seed}" for rate in RATES for seed in SEEDS]
    third = Path("sweep", names[2])

    def table():
        return {row["name"]: row for row in json.loads(command("runs", "sweep", "--json")[1])}

    process = start(*words)
    wait_until(lambda: saved_steps(third), process)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    statuses = {name: row["status"] for name, row in table().items()}
    assert statuses == dict(zip(names, ["finished", "finished", "killed"], strict=False))
    saved = saved_steps(third)[-1]

    status, _, errors = command(*words)
    assert status == 0, errors
    starts = [[each["step"] for each in summary(f"sweep/{name}")["starts"]] for name in names]
    assert starts == [[0], [0], [0, saved], [0], [0], [0]]
    assert_same_run(third, samestep.train("audio", *SETTINGS, "optimizer.lr=1e-3", seed=0).run)

    rows = table()
    assert {name: (row["status"], row["step"]) for name, row in rows.items()} == dict.fromkeys(
        names, ("finished", STEPS)
    )
    for pair in zip(names[::2], names[1::2], strict=True):
        scores = [summary(f"sweep/{name}")["val"]["knn_accuracy"] for name in pair]
        together = rows[pair[0]]["over_seeds"]
        assert together["mean"]["knn_accuracy"] == pytest.approx(statistics.mean(scores))
        assert together["deviation"]["knn_accuracy"] == pytest.approx(statistics.stdev(scores))
    printed = command("runs", "sweep")[1]
    assert (printed.count("finished"), printed.count("mean of 2 seeds")) == (6, 3)

    page = Path(command("report", "sweep")[1].strip()).read_text("utf-8")
    assert all(name in page for name in names)
    assert (page.count("mean of 2 seeds"), page.count("Restarted once")) == (3, 1)
