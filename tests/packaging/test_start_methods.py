"""Data workers that are not forked: the default on macOS and Windows, and from Python 3.14."""

import os
import pickle
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import assert_all_end, records, start, summary, wait_until
from manual import stand_ins
from tasks import BUSY
from torch.utils._pytree import tree_leaves

from samestep.api.opening import resolved
from samestep.api.resolution import request
from samestep.api.targets import recipes
from samestep.engine.weights import build
from samestep.loading import loader
from samestep.loading.reading import EvaluationReader
from samestep.loading.splits import dataset_of
from samestep.recipes.grounding.demo import write_relations


@pytest.fixture
def training(toy):
    """`training(method)` is a run that has taken a few steps, and the processes it has started."""
    Path("slow").touch()
    toy(SLOW={"from": 3, "while": "slow"})

    def begin(method):
        program = f"import multiprocessing as m, samestep.cli; m.set_start_method({method!r}); "
        command = [sys.executable, "-c", program + "samestep.cli.main()"]
        words = ["run=a", "workers=1", "steps=500", "val_samples=0"]
        process = start("train", BUSY, *words, command=command)
        wait_until(lambda: len(records("a")) >= 3, process)
        return process, psutil.Process(process.pid).children(recursive=True)

    return begin


@pytest.mark.slow
def test_spawned_workers_outlive_a_signal_to_the_group_so_that_the_run_saves(training):
    process, children = training("spawn")
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait() == 75, process.output()
    assert summary("a")["status"] == "stopped" and "Traceback" not in process.output()
    assert_all_end(children)


@pytest.mark.slow
def test_workers_of_a_fork_server_end_when_their_run_is_killed(training):
    process, children = training("forkserver")
    process.kill()
    process.wait()
    assert len(children) == 3  # The server, its worker and the resource tracker.
    assert_all_end(children)


DATA = {
    "audio": (stand_ins.recordings, {}),
    "video": (stand_ins.videos, {}),
    "mri": (stand_ins.study, {"data": "data/labels.csv", "label": "sex"}),
    "hand": (stand_ins.freihand, {"pretrained": False}),
    "grounding": (lambda folder: write_relations(folder, {"train": 64, "val": 4}), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", recipes())
def test_what_a_recipe_sends_to_a_worker_reads_the_same_there(recipe, monkeypatch):
    monkeypatch.setattr(loader, "_start_method", lambda: "spawn")
    write, settings = DATA[recipe.partition(".")[0]]
    write(Path("data"))
    asked = request(recipe, [{"data": "data", "preset": "small"} | settings])
    task = build(asked.target.kind, resolved(asked))
    for dataset in (dataset_of(task, "train"), dataset_of(task, "val")[""]):
        here = EvaluationReader(dataset, loader.collate_of(task), [0, 1], 2, None, 0)
        expected = here(0)
        found = pickle.loads(pickle.dumps(here))(0)
        assert found.indices == [0, 1]
        for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            assert torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other
