"""A command that tests/warm.py forks sees what it would see in a new interpreter."""

import json
import os
import sys
from pathlib import Path

import pytest
import warm
from helpers import cli, start

PROBE = """
import gc, json, os, signal, sys, tempfile
import numpy, torch
from tasks import Plain

facts = {
    "forked": gc.get_freeze_count() > 100_000,
    "draws": [torch.rand(4).tolist(), numpy.random.rand()],
    "parent": os.getppid(),
    "leads": [os.getsid(0) == os.getpid(), os.getpgrp() == os.getpid()],
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "arguments": sys.argv,
    "path": list(dict.fromkeys(sys.path)),
    "folders": [os.getcwd(), tempfile.gettempdir()],
    "variable": os.environ.get("PROBE"),
}
with open(f"facts{os.environ.get('RANK', '')}.json", "w") as file:
    json.dump(facts, file)

class Probe(Plain): ...
"""


@pytest.fixture(autouse=True)
def probe(pytestconfig):
    if sys.platform != "linux" or pytestconfig.option.cold:
        pytest.skip("every start is cold")
    Path("inner").mkdir()
    Path("inner/probe.py").write_text(PROBE)


def facts(rank=""):
    return json.loads(Path(f"inner/facts{rank}.json").read_text())


@pytest.mark.slow
def test_a_fork_sees_what_a_new_interpreter_sees():
    def seen():
        variables = os.environ | {"PROBE": "set", "TMPDIR": os.getcwd()}
        job = start("config", "probe.py:Probe", "widht=3", cwd="inner", env=variables)
        return {"status": job.wait(), "output": job.output()} | facts()

    first, second = seen(), seen()
    with warm.starts(None):
        cold = seen()
    assert [each.pop("forked") for each in (first, second, cold)] == [True, True, False]
    draws = [each.pop("draws") for each in (first, second, cold)]
    assert all(one != other for one, other in zip(*draws[:2], strict=True))
    assert first == second == cold
    assert (cold["parent"], cold["leads"], cold["status"]) == (os.getpid(), [True, True], 2)


@pytest.mark.slow
def test_a_variable_that_pytorch_reads_on_import_gets_a_new_interpreter():
    done = cli("config", "probe.py:Probe", cwd="inner", env=os.environ | {"OMP_NUM_THREADS": "3"})
    assert done.returncode == 0 and not facts()["forked"]


@pytest.mark.slow
def test_a_forked_launcher_s_ranks_are_forks_and_its_children():
    job = start("train", "probe.py:Probe", "processes=2", "device=cpu", cwd="inner")
    assert job.wait() == 0, job.output()
    assert [(facts(rank)["forked"], facts(rank)["parent"]) for rank in "01"] == [
        (True, job.pid)
    ] * 2
