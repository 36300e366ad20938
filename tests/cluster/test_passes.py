"""`optimizer.passes`: the same bits on any number of processes."""

import json
import os
from pathlib import Path

import jobs
import pytest
import torch
from helpers import assert_same_run, cli, last_state, losses, records, summary
from oracle import batches, fresh
from tasks import BUSY, Contrastive, Embedded, Exchanging, Masked, Mixing, Normed, Plain, Restless

import samestep

FOUR = ["optimizer.passes=4", "batch_size=10", "evaluate.every=3"]  # Passes of 3, 3, 2 and 2.
SAM, AVERAGE = "optimizer.sam_rho=0.1", "optimizer.ema=0.5"
CASES = {
    "restless": ["Restless", *FOUR, AVERAGE, "optimizer.clip_norm=0.5", "evaluate.best=max:size"],
    "sam": ["Restless", *FOUR, SAM, "optimizer.name=lars"],
    "seven": ["Convolutional", *FOUR, "optimizer.passes=7", "batch_size=20", "precision=bf16"],
    "scaled": ["Masked", *FOUR, "precision=fp16"],
    "weighted": ["Masked", *FOUR, SAM, "optimizer.passes=10"],
    "whole-batch": ["Contrastive", *FOUR, SAM],
    "a-pass-each": ["Contrastive", *FOUR, "optimizer.passes=3"],
    "unused": ["Gated", *FOUR, "optimizer.weight_decay=0.1"],
    "groups": ["Mixing", *FOUR],
    "reentrant": ["Recurring", *FOUR],
    "unfrozen": ["Thawing", *FOUR, AVERAGE],
    "phases": ["NoisyAdversarial", *FOUR, AVERAGE, "evaluate.best=last"],
    "muon": ["Orthogonal", *FOUR],
    "plateau": ["Busy", *FOUR, "schedule.name=plateau", "schedule.every=1", "schedule.patience=0"],
    "unreadable": ["Plain", *FOUR, "TOY_UNREADABLE=[3,17,30,41]", "faults.bad_samples=4"],
    "skipped": ["Restless", *FOUR, "TOY_NAN=[3]"],
}
CONTROL = {"control": ["Busy", "batch_size=10"]}
UNMOVED = ("restless", "unfrozen", "skipped", "control")
LEFT_OUT = ("split", "samples_per_second", "weight_per_second", "data_wait", "memory_mb")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each case on one process, and moved from 3 to 1 to 2. Some also on 2 and on 3."""
    folder = tmp_path_factory.mktemp("passes")

    def cases(count, *move):
        whole = {f"{count}/{name}": case for name, case in (CASES | CONTROL).items()}
        whole = {run: case for run, case in whole.items() if count == 1 or run[2:] in UNMOVED}
        return whole | {f"moved/{name}": [*case, *move] for name, case in CASES.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        jobs.under_torchrun(folder, 3, cases(3, "stop_after=4"))
        jobs.train(cases(1, "stop_after=8", "TOY_INIT=5"))
        jobs.under_torchrun(folder, 2, cases(2, "TOY_INIT=6"))
    return folder


def log_of(run):
    return [{k: v for k, v in record.items() if k not in LEFT_OUT} for record in records(run)]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_any_number_of_processes_gives_the_same_bits_also_when_it_changes(trained, case):
    one = trained / "1" / case
    unmoved = {"2": [2], "3": [3]} if case in UNMOVED else {}
    for name, counts in (unmoved | {"moved": [3, 1, 2]}).items():
        other = trained / name / case
        assert [start["processes"] for start in summary(other)["starts"]] == counts
        assert_same_run(one, other)
        assert log_of(one) == log_of(other)
        for key in ("val", "best_step", "skipped_steps"):
            assert summary(one)[key] == summary(other)[key]


@pytest.mark.slow
def test_without_passes_each_number_of_processes_differs(trained):
    assert len({losses(trained / count / "control")[-1] for count in "123"}) == 3


@pytest.mark.slow
def test_one_process_scores_what_three_did(trained):
    run = trained / "3/restless"
    assert samestep.evaluate(run) == summary(run)["val"]


@pytest.mark.slow
def test_a_bad_step_of_three_processes_is_replayed_on_one(trained, toy):
    toy(NAN=[3])
    replay = samestep.replay(trained / "3/skipped", 3)
    assert (replay.stage, len(replay.batch["x"])) == ("loss", 10)


def test_a_replayed_batch_has_the_draws_of_each_pass():
    seen = {}

    class Seeing(Restless):
        def forward(self, batch):
            seen.setdefault((int(self.step), self.training), []).append(batch["x"].clone())
            return super().forward(batch)

    run = samestep.train(Seeing, *FOUR, "checkpoint.keep_every=1", steps=3).run
    assert samestep.replay(run, 3).batch["x"].equal(torch.cat(seen[3, True]))


def test_passes_start_from_the_same_buffers_and_are_added_in_order():
    settings = {"batch_size": 9, "schedule": {"name": "constant"}}
    settings["optimizer"] = {"name": "sgd", "lr": 0.125, "momentum": 0.0, "passes": 3}
    task = fresh(Normed, **settings)
    for batch in batches(task):
        start, ends, gradients = [buffer.clone() for buffer in task.buffers()], [], []
        for rows in (slice(0, 3), slice(3, 6), slice(6, 9)):
            torch._foreach_copy_(list(task.buffers()), start)
            part = {name: column[rows].clone() for name, column in batch.items()}
            loss = task.loss(task(part), part)["loss"] * (3 / 9)
            gradients.append(torch.autograd.grad(loss, list(task.parameters())))
            ends.append([buffer.clone() for buffer in task.buffers()])
        torch._foreach_copy_(list(task.buffers()), ends[0])
        for parameter, first, second, third in zip(task.parameters(), *gradients, strict=True):
            parameter.data -= 0.125 * ((first + second) + third)
    run = samestep.train(Normed, **settings).run
    torch.testing.assert_close(last_state(run, "model"), task.state_dict(), rtol=0, atol=0)
    assert "sync_batch_norm cannot apply" in (run / "log.txt").read_text()


@pytest.mark.parametrize("kind", [Plain, Masked, Contrastive, Mixing])
def test_passes_give_the_gradient_and_the_metrics_of_the_whole_batch(kind):
    words = ["optimizer.name=sgd", "optimizer.lr=0.1", "batch_size=10"]
    whole, cut = (samestep.train(kind, *words, *more).run for more in ([], ["optimizer.passes=4"]))
    torch.testing.assert_close(last_state(cut), last_state(whole), rtol=0, atol=1e-5)
    assert log_of(cut) == [pytest.approx(record, rel=1e-4) for record in log_of(whole)]


@pytest.mark.slow
def test_a_run_keeps_its_threads_and_our_launcher_does_not_divide_them():
    words = ["train", BUSY, "optimizer.passes=2", "run=a"]
    unset = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert cli(*words, "processes=2", "stop_after=2", env=unset).returncode == 75
    threads = json.loads(Path("a/run.json").read_text())["choices"]["threads"]
    assert f", {threads} thread(s)" in cli(*words, "run=b", "steps=3", env=unset).stderr
    samestep.train("a", processes=1)
    assert Path("a/log.txt").read_text().count(f", {threads} thread(s)") == 2
    assert torch.get_num_threads() == int(os.environ["OMP_NUM_THREADS"])


def test_running_out_of_memory_fails_instead_of_halving(toy):
    toy(MEMORY=2)
    with pytest.raises(samestep.RunError, match=r"4 samples.*raise optimizer\.passes"):
        samestep.train(Plain, "optimizer.passes=2", run="a")


def test_an_evaluation_has_the_size_of_a_pass_and_does_not_halve_it():
    class Hungry(Plain):
        def predict(self, batch):
            raise torch.OutOfMemoryError("out of memory")

    with pytest.raises(samestep.RunError, match=r"4 samples.*raise optimizer\.passes"):
        samestep.train(Hungry, "optimizer.passes=2")


def test_a_trained_run_is_evaluated_in_any_size_that_fits():
    class Hungry(Plain):
        most = 4

        def predict(self, batch):
            if len(batch["x"]) > self.most:
                raise torch.OutOfMemoryError("out of memory")
            return super().predict(batch)

    result, Hungry.most = samestep.train(Hungry, "optimizer.passes=2"), 1
    for words in ([], ["microbatch=1"], ["batch_size=1"]):
        assert samestep.evaluate(result.run, *words) == pytest.approx(result.metrics)


class Streaming(Plain):
    def dataset(self, split):
        return torch.utils.data.ChainDataset([]) if split == "train" else None


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        (Plain, ["optimizer.passes=9"], "Set optimizer.passes=8 or less"),
        (Mixing, ["optimizer.passes=5"], "groups of 2. Set optimizer.passes=4 or less"),
        (Plain, ["optimizer.passes=2", "microbatch=3"], "passes of 4 samples, more than micro"),
        (Normed, ["optimizer.passes=5"], "too few for BatchNorm.*lower optimizer.passes"),
        (Embedded, ["optimizer.passes=2"], "sparse=False"),
        (Exchanging, ["optimizer.passes=2"], "cannot exchange with other processes"),
        (Streaming, ["optimizer.passes=2"], "A stream gives each number of processes other"),
        pytest.param(
            Plain, ["optimizer.passes=1", "processes=2"], "without work", marks=pytest.mark.slow
        ),
    ],
)
def test_what_passes_cannot_do_is_refused_with_the_fix(kind, words, message):
    with pytest.raises(samestep.InputError, match=message):
        samestep.train(kind, *words)


def test_a_job_with_more_processes_than_passes_is_refused_before_it_waits_in_the_queue():
    with pytest.raises(samestep.InputError, match="some of the 8 processes without work"):
        samestep.submit(BUSY, "optimizer.passes=4", "slurm.nodes=2", "slurm.gpus=4", dry_run=True)


def test_check_takes_a_task_with_more_passes_than_its_own_batches_have_samples():
    findings = samestep.check(Masked, "batch_size=32", "optimizer.passes=16")
    assert [finding for finding in findings if finding.level == "fault"] == []
