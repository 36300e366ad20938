"""Each recipe's demo has the same bits on any number of processes."""

import signal

import jobs
import psutil
import pytest
from helpers import (
    assert_all_end,
    assert_same_run,
    losses,
    saved_steps,
    start,
    summary,
    wait_until,
)

import samestep

RECIPES = ["audio", "audio.classify", "mri", "video", "video.classify", "hand", "grounding"]
WORDS = ["optimizer.passes=4", "log.every=1", "device=cpu"]


@pytest.mark.slow
def test_the_first_steps_of_each_recipe_are_the_same_on_one_and_on_three_processes():
    words = [*WORDS, "stop_after=2", "evaluate.batch_size=2"]
    jobs.under_torchrun(".", 3, {f"3/{recipe}": [recipe, *words] for recipe in RECIPES})
    for recipe in RECIPES:
        one = samestep.train(f"3/{recipe}/config.yaml", run=f"1/{recipe}", stop_after=2)
        assert_same_run(one.run, f"3/{recipe}")


@pytest.mark.full
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_demo_ends_alike_on_1_2_and_3_processes_and_when_it_is_killed_and_moved(recipe):
    for count in (1, 2, 3):
        samestep.demo(recipe, *WORDS, run=f"{count}", processes=count)
    steps = summary("1")["steps"]
    for count, until in ((3, steps // 4), (1, steps // 2)):
        job = start("demo", recipe, *WORDS, "run=moved", f"processes={count}", "checkpoint.every=5")
        wait_until(lambda: max(saved_steps("moved"), default=0) > until, job, 1200)  # noqa: B023
        ranks = psutil.Process(job.pid).children(recursive=True)
        job.kill()
        assert job.wait() == -signal.SIGKILL
        assert_all_end(ranks)
    samestep.demo(recipe, *WORDS, run="moved", processes=2)
    assert [start["processes"] for start in summary("moved")["starts"]] == [3, 1, 2]
    for run in ("2", "3", "moved"):
        assert_same_run("1", run)
        assert summary(run)["val"] == summary("1")["val"]
        assert summary(run)["best_step"] == summary("1")["best_step"]
    for count in (1, 2):
        samestep.demo(recipe, *WORDS[1:], run=f"control-{count}", processes=count, stop_after=10)
    assert losses("control-1") != losses("control-2")
    print(f"\n{recipe}: {steps} steps with the same bits, {summary('1')['val']}")
