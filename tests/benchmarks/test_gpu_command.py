"""`python -m benchmarks.gpu`: its results, its tables, and a rehearsal. No time is asserted."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.gpu import __main__ as gpu_command
from benchmarks.gpu import part as part_module
from benchmarks.gpu import tables
from benchmarks.gpu import tests as tests_part
from benchmarks.gpu.part import Budget, Part
from benchmarks.gpu.results import Results, Row
from benchmarks.jobs import Job
from benchmarks.plan import RECIPES, Plan
from benchmarks.tasks import Tiny

BLANK = Row("Some GPU", ["samestep 1"], simulated=False, subject="audio", name="")
SECONDS = {
    tables.OURS: 0.004,
    tables.OURS_COMPILED: 0.002,
    tables.LIGHTNING: 0.012,
    tables.LIGHTNING_COMPILED: 0.003,
    tables.LIGHTNING_ALIKE: 0.0025,
    tables.ACCELERATE_ALIKE: 0.0016,
    tables.FROM_FILES: 0.005,
    tables.DETERMINISTIC: 0.006,
}


def run(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def cells(report):
    """Each line of the tables, by its first cell."""
    lines = [line[2:-2].split(" | ") for line in report.splitlines() if line.startswith("|")]
    return {line[0]: line[1:] for line in lines}


def every_row():
    plain = dict(zip(RECIPES, (0.002, 0.008, 0.008, 0.032, 0.256), strict=True))
    return [
        replace(BLANK, subject=recipe, name=job, seconds=[seconds / 2, seconds, seconds * 3])
        for recipe in RECIPES
        for job, seconds in (SECONDS | {tables.PLAIN: plain[recipe]}).items()
    ]


def test_the_tables_follow_from_the_times():
    found = cells(tables.report(every_row()))
    assert found["samestep"] == ["4.00 (2.00 to 12.0)"] * 5
    # The fifth root of 1 × 4 × 4 × 16 × 128 is 8.
    expected = ["1.00×", "4.00×", "4.00×", "16.0×", "128×", "8.00×"]
    assert found["Speed against the plain loop, at our best"] == expected
    assert found["Speed against the plain loop, uncompiled"][-1] == "4.00×"
    assert found["Speed against Lightning, both uncompiled"][-1] == "3.00×"
    assert found["Speed against Lightning, both at their best"][-1] == "1.50×"
    assert found["Speed against the fastest peer with our layers"][-1] == "0.80×"
    assert found["Time when loading from files"][-1] == "1.25×"
    assert found["Time with `deterministic=true`"][-1] == "1.50×"


def test_a_peer_that_ran_out_of_time_does_not_flatter_us():
    late = {"seconds": [], "text": "failed (out of time)"}
    rows = [
        replace(row, **late) if (row.subject, row.name) == ("mri", "Lightning, compiled") else row
        for row in every_row()
    ]
    found = cells(tables.report(rows))
    assert found["Lightning, compiled"][1] == "failed"
    assert found["mri"] == ["Lightning, compiled", "failed (out of time)"]
    best = ["1.50×", "not measured", "1.50×", "1.50×", "1.50×", "not measured"]
    assert found["Speed against Lightning, both at their best"] == best


def test_simulated_rows_show_no_speed_and_stay_apart_from_real_ones():
    simulated = [replace(row, hardware="Simulated GPU", simulated=True) for row in every_row()]
    real, heading, rest = tables.report(every_row() + simulated).partition("\n\n**Simulated")
    assert heading and real == tables.report(every_row())
    assert cells(rest)["samestep"] == ["ran"] * 5
    assert not re.search(r"\d", "".join(map(str, cells(rest).values())))


def test_a_later_part_adds_to_the_results_even_after_a_kill_in_mid_line(tmp_path):
    results = Results(tmp_path)
    results.add(replace(BLANK, name="a", text="old"))
    results.add(replace(BLANK, name="b", text="kept"))
    results.add(replace(BLANK, name="c", text="cut short"))
    os.truncate(results.file, results.file.stat().st_size - 9)
    Results(tmp_path).add(replace(BLANK, name="a", text="new"))
    assert [(row.name, row.text) for row in results.read()] == [("a", "new"), ("b", "kept")]


def test_jobs_that_use_all_their_time_leave_some_to_the_last_and_keep_the_limit(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(part_module, "time", clock)
    budget, shares = Budget(400), []
    for waiting in (2, 1, 0):
        shares.append(budget.share(waiting))
        clock.now += shares[-1]
    assert shares == pytest.approx([800 / 3, 100, 100 / 3])
    assert budget.share() == pytest.approx(0)


@pytest.mark.slow
def test_each_test_file_is_a_row_and_a_crash_keeps_the_outcomes_before_it(tmp_path):
    start = "import os, pytest\npytestmark = pytest.mark.gpu\ndef test_fine(): pass\n"
    files = {
        "test_crash.py": f"{start}def test_crash(): os._exit(9)\n",
        "test_mixed.py": f"{start}def test_wrong(): assert 'left' == 'right'\n",
        "test_skips.py": "import pytest\n@pytest.mark.gpu\ndef test_skips(): pytest.skip()\n",
        "test_fine.py": start,
    }
    for name, text in files.items():
        Path(name).write_text(text)
    part = Part(Plan(), tmp_path, Budget(600), Results(tmp_path), replace(BLANK, subject="tests"))
    tests_part.run(part, [tmp_path / name for name in files])
    assert [(row.text, row.failed) for row in part.results.read()] == [
        ("failed (pytest ended with status 9): 1 passed, 1 not run", True),
        ("1 passed, 1 failed. Failed: `test_wrong`", True),
        ("failed (no test passed): 1 skipped", True),
        ("1 passed", False),
    ]
    assert "assert 'left' == 'right'" in part.results.log.read_text()
    assert cells(part.results.tables.read_text())["`test_fine.py`"] == ["1 passed"]


@pytest.mark.slow
def test_a_test_that_hangs_is_ended_at_the_limit(tmp_path):
    (file := tmp_path / "test_hangs.py").write_text("import time\ntime.sleep(10_000)\n")
    part = Part(Plan(), tmp_path, Budget(1), Results(tmp_path), replace(BLANK, subject="tests"))
    tests_part.run(part, [file])
    (row,) = part.results.read()
    assert row.failed and row.text.startswith("failed (out of time)")


def test_the_help_lists_every_part():
    listed = re.findall(r"^  ([\w-]+) ", run("--help").stdout.partition("parts:")[2], re.MULTILINE)
    assert listed == list(gpu_command.PARTS)
    assert {*RECIPES, *(f"{name}-compiled" for name in RECIPES)} < set(listed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vidoe"], "there is no part vidoe; choose from tests"),
        (["recordings"], "needs --recordings FOLDER"),
        (["--recordings", "nowhere"], "nowhere does not exist"),
        (["audio", "mri", "--data", "."], "the parts of one recipe"),
        (["--seconds", "nan"], "--seconds must be above 0"),
        (["--tables"], "has no results yet"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_fix(arguments, message, tmp_path):
    done = run(*arguments, "--out", tmp_path / "out")
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.slow
def test_without_a_gpu_it_names_the_way_out_and_writes_nothing(tmp_path):
    done = run("--out", tmp_path / "out", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: ") and "--simulated" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_a_part_runs_on_the_simulated_gpu(tmp_path):
    done = run("--simulated", "grounding", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("**Simulated: no GPU ran this")
    assert done.stdout == (tmp_path / "tables.md").read_text("utf-8")
    assert done.stdout == run("--tables", "--out", tmp_path).stdout
    lightning = "missing" if Job(Tiny, trainer="lightning").missing else "ran"
    found = {job: cells(done.stdout)[job][RECIPES.index("grounding")] for job in tables.UNCOMPILED}
    assert found == dict.fromkeys(tables.UNCOMPILED, "ran") | {tables.LIGHTNING: lightning}
    chosen = {row.name: row.text for row in Results(tmp_path).read()}
    for job in (tables.OURS, tables.FROM_FILES, tables.DETERMINISTIC):
        assert "bf16" in chosen[job] and "cuda_graph" in chosen[job]
    assert "deterministic" in chosen[tables.DETERMINISTIC]
