import math
import runpy
from pathlib import Path

import pytest
from helpers import assert_same_run, assert_survives_a_kill, records

import samestep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def words(example, tmp_path_factory):
    data = tmp_path_factory.mktemp("text")
    runpy.run_path(example("gpt.py"))["Gpt"].write_demo_data(data)
    sizes = ["width=16", "depth=1", "context=16", "batch_size=16", "steps=80", "workers=0"]
    marks = ["schedule.decay=10", "checkpoint.keep_every=40", "evaluate.every=10"]
    return [example("gpt.py:Gpt"), f"data={data}", *sizes, *marks, "optimizer.lr=0.03"]


@pytest.fixture(scope="module")
def trained(words, tmp_path_factory):
    return samestep.train(*words, run=tmp_path_factory.mktemp("run")).run


def test_it_learns_both_sources_and_writes_text(trained):
    first, *_, last = records(trained, "val")
    for score in ("code/loss", "prose/loss"):
        assert first[score] > math.log(256) > 1.7 * last[score]
    sample = (trained / "samples/step-00000080/prose.txt").read_text("utf-8")
    assert (sample[:4], sample.isascii()) == ("The ", True)
    assert records(trained)[-1]["weight_per_second"] > 0


def test_a_cool_down_from_its_middle_equals_a_run_that_was_planned_so(words, trained):
    samestep.branch(trained, 40, run="branched", steps=50)
    assert_same_run(samestep.train(*words, steps=50).run, "branched")
    assert Path("branched/samples/step-00000050/code.txt").exists()


def test_it_ends_with_the_same_bits_after_a_kill(words, trained):
    assert_survives_a_kill(words, trained)


def test_check_finds_no_fault(words, monkeypatch):
    monkeypatch.setattr("samestep.checks.samples._SECONDS", 0.2)
    findings = samestep.check(*words, context=96)  # Shorter windows of code recur.
    assert [finding for finding in findings if finding.level == "fault"] == []
