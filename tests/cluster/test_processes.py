"""Several processes compute what one does."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, last_state, losses, records, summary
from jobs import TASKS, under_torchrun

import samestep

pytestmark = pytest.mark.slow

SGD = ["optimizer.name=sgd", "optimizer.lr=0.1", "val_samples=101"]
CASES = {
    "plain": ["Plain", *SGD],
    "adamw": ["Plain", "optimizer.clip_norm=0.5", "optimizer.ema=0.9", "noise=0.1"],
    "microbatches": ["Plain", *SGD, "microbatch=1", "optimizer.sam_rho=0.1"],
    "weighted": ["Masked", *SGD, "microbatch=2", "optimizer.sam_rho=0.1"],
    "whole-batch": ["Contrastive", *SGD],
    "whole-batch-in-parts": ["Contrastive", *SGD, "microbatch=2", "optimizer.sam_rho=0.1"],
    "unused": ["Gated", *SGD, "microbatch=2"],
    "batch-norm": ["Normed", *SGD, "optimizer.sam_rho=0.1"],
    "batch-norm-and-weights": ["Patchy", *SGD, "batch_size=12"],
    "groups": ["Mixing", *SGD],
    "reentrant": ["Recomputing", *SGD, "microbatch=2"],
    "sparse": ["Embedded", *SGD],
    "unfrozen": ["Thawing", *SGD, "optimizer.ema=0.9"],
    "own-collectives": ["Reducing", *SGD],
    "untrained": ["Plain", "optimizer.lr=0", "val_samples=101"],
}
HALF = ["Patchy", *SGD, "precision=fp16", "batch_size=12"]
# Each of its two large layers fills a DDP bucket.
BUCKETS = ["Busy", "width=2600", "steps=6", "optimizer.name=sgd", "optimizer.lr=0.001"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, (kind, *words) in CASES.items():
            samestep.train(f"{TASKS}:{kind}", *words, run=f"1/{name}")
        samestep.train(f"{TASKS}:Patchy", *HALF[1:], run="1/half")
        samestep.train(f"{TASKS}:Plain", *SGD, run="moving", stop_after=3)
        two = {
            "moving": ["Plain", *SGD, "stop_after=6"],
            "nan": ["Busy", "TOY_NAN=[3]", "TOY_RANK=[1]"],
            "memory": ["Plain", *SGD, "TOY_MEMORY=2"],
            "unreadable": ["Plain", *SGD, "TOY_UNREADABLE=[3,17,30,41]", "faults.bad_samples=4"],
            "half": HALF,
            "damaged": ["Busy", "stop_after=6", "checkpoint.every=3"],
            "sound": ["Busy"],
            "unlabelled": ["Unlabelled", "evaluate.best=last"],
            "exchanges": ["Counting", "microbatch=1", "steps=3", "optimizer.sam_rho=0.1"],
            "signal": ["Busy", "TOY_SIGNAL=[5]", "TOY_RANK=[1]"],  # Last: it ends the loop.
        }
        output = under_torchrun(
            folder, 2, {f"2/{name}": case for name, case in CASES.items()} | two
        )
        Path("damaged/checkpoints/step-00000006/model.safetensors").write_bytes(b"")
        three = {
            "moving": ["Plain", *SGD],
            "damaged": ["Busy"],
            "thawed": ["Thawing", *SGD, "optimizer.ema=0.9", "stop_after=7"],
            "thawed#again": ["Thawing", *SGD, "optimizer.ema=0.9", "TOY_INIT=5"],
            "straight": BUCKETS,
            "resumed": [*BUCKETS, "stop_after=3"],
            "resumed#again": [*BUCKETS, "TOY_INIT=5"],
        }
        under_torchrun(folder, 3, {f"3/{name}": case for name, case in CASES.items()} | three)
    (folder / "output").write_text(output)
    return folder


def assert_close(first, second):
    torch.testing.assert_close(
        last_state(first, "model"), last_state(second, "model"), rtol=0, atol=1e-5
    )
    for ours, theirs in zip(records(first), records(second), strict=True):
        for figure in ("loss", "size", "grad_norm"):
            assert ours.get(figure, 0) == pytest.approx(theirs.get(figure, 0), rel=1e-4)


@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_any_number_of_processes_ends_with_the_same_weights(trained, case, processes):
    one, several = trained / "1" / case, trained / str(processes) / case
    assert summary(several)["starts"][0]["processes"] == processes
    assert_close(one, several)
    assert summary(several)["val"] == pytest.approx(summary(one)["val"], abs=1e-4)


def test_101_validation_samples_score_exactly_alike(trained):
    runs = [trained / count / "untrained" for count in "123"]
    assert summary(runs[0])["val"]["count"] == 101
    assert summary(runs[0])["val"] == summary(runs[1])["val"] == summary(runs[2])["val"]


def test_a_run_resumes_on_another_number_of_processes(trained):
    assert [start["processes"] for start in summary(trained / "moving")["starts"]] == [1, 2, 3]
    assert_close(trained / "1/plain", trained / "moving")


def test_three_processes_resume_bit_for_bit_with_several_buckets(trained):
    assert [start["step"] for start in summary(trained / "resumed")["starts"]] == [0, 3]
    assert_same_run(trained / "straight", trained / "resumed")


def test_three_processes_resume_bit_for_bit_after_unfreezing(trained):
    assert_same_run(trained / "3/unfrozen", trained / "thawed")


def test_a_loss_that_fails_on_another_rank_s_validation_batch_is_named(trained):
    assert "label out of range" in (trained / "unlabelled/log.txt").read_text()
    assert "loss" not in summary(trained / "unlabelled")["val"]


def test_a_metric_that_each_process_would_accumulate_for_itself_is_refused():
    with pytest.raises(samestep.InputError, match=r"predict\(\) adds to seen"):
        samestep.train(f"{TASKS}:Accumulating", processes=2)


def test_validation_scores_the_statistics_that_are_saved(trained):
    assert samestep.evaluate(trained / "sound") == summary(trained / "sound")["val"]


def test_one_process_s_nan_makes_all_skip_the_step(trained):
    assert summary(trained / "nan")["skipped_steps"] == 1
    assert last_state(trained / "nan", "model")["updates"] == 11
    assert [step for step, loss in losses(trained / "nan") if loss is None] == [3]


def test_a_signal_to_one_process_stops_all_at_the_same_step(trained):
    ended = summary(trained / "signal")
    assert (ended["status"], ended["step"]) == ("stopped", 5)


def test_processes_agree_on_a_smaller_microbatch(trained):
    assert json.loads((trained / "memory/run.json").read_text())["choices"]["microbatch"] == 2
    assert_close(trained / "1/plain", trained / "memory")


def test_unreadable_samples_are_replaced_as_on_one_process(trained, toy):
    toy(UNREADABLE=[3, 17, 30, 41])
    samestep.train(f"{TASKS}:Plain", *SGD, "faults.bad_samples=4", run="one")
    assert_close("one", trained / "unreadable")
    assert summary("one")["bad_samples"] == summary(trained / "unreadable")["bad_samples"]


def test_all_fall_back_from_a_damaged_checkpoint_together(trained):
    ended = summary(trained / "damaged")
    assert (ended["status"], ended["starts"][-1]["step"]) == ("finished", 3)


def test_only_one_process_prints(trained):
    output = (trained / "output").read_text()
    assert output.count(" 2/plain\n") == 1 and "find_unused_parameters" not in output


def test_gradients_are_exchanged_once_for_each_pass_over_the_batch(trained):
    # Two passes for SAM, over four microbatches each.
    assert last_state(trained / "exchanges", "model")["exchanges"].tolist() == [2, 2, 2]


def test_in_fp16_shared_statistics_carry_each_processs_weight(trained):
    one, two = ([r["grad_norm"] for r in records(trained / run)] for run in ("1/half", "half"))
    assert None not in one and two == pytest.approx(one, rel=0.01)
