"""Trains many cases in one job, since starting the processes takes longer than any of them.

A case is a run's name, with a task of tasks.py or a recipe to demo, and its words.
A word `TOY_NAME=…` sets a switch.
A name `run#anything` continues `run`.
"""

import json
import os
import sys
from pathlib import Path

from helpers import start

import samestep

TASKS = Path(__file__).with_name("tasks.py")


def under_torchrun(folder, processes, cases, first=""):
    """Returns the output. `first` is a module that each process imports before all else."""
    imports = ", ".join(filter(None, [first, "jobs, json, sys"]))
    Path(folder, "job.py").write_text(f"import {imports}\njobs.train(json.loads(sys.argv[1]))\n")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    job = start(
        *["--local-addr=127.0.0.1", f"--nproc-per-node={processes}", "job.py", json.dumps(cases)],
        command=launcher,
        cwd=folder,
    )
    assert job.wait() == 0, job.output()
    return job.output()


def train(cases):
    for run, (kind, *words) in cases.items():
        switches = dict(word.split("=") for word in words if word.startswith("TOY_"))
        words = [word for word in words if not word.startswith("TOY_")]
        call, target = (
            (samestep.demo, kind) if kind.islower() else (samestep.train, f"{TASKS}:{kind}")
        )
        os.environ.update(switches)
        try:
            call(target, "faults.timeout=1min", *words, run=run.partition("#")[0])
        finally:
            for name in switches:
                del os.environ[name]
