"""`modules_to_shard`: a sharded model trains as a whole one does, and loads anywhere."""

import json
import shutil
from pathlib import Path

import jobs
import psutil
import pytest
import torch
from helpers import (
    assert_all_end,
    assert_same_run,
    cli,
    last_state,
    losses,
    records,
    saved_steps,
    start,
    summary,
    wait_until,
)
from safetensors.torch import load_file
from tasks import Adversarial, Embedded, Orthogonal, Stacked
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import samestep
from samestep.engine.sharding.units import modules_of, refuse_what_is_untested

STACKED = f"{jobs.TASKS}:Stacked"
SGD = ["optimizer.name=sgd", "optimizer.lr=0.1", "TOY_SHARD=1", "steps=6"]
FULL = ["optimizer.clip_norm=0.5", "optimizer.ema=0.5", "optimizer.weight_decay=0.1"]
CASES = {
    "stacked": ["Stacked", *FULL, "evaluate.every=4", "evaluate.batch_size=3", "workers=1"],
    "weighted": ["Masked", *SGD, "microbatch=1"],
    "whole-batch": ["Contrastive", *SGD],
    "whole-batch-in-parts": ["Contrastive", *SGD, "microbatch=2"],
    "batch-norm": ["Normed", *SGD],
    "reentrant": ["Recomputing", *SGD, "microbatch=2"],
    "recurrent": ["Remembering", *SGD],
    "views": ["Viewing", *SGD, "log.histograms=6", "log.tensorboard=true"],
    "skipped": ["Plain", *SGD, "TOY_NAN=[3]"],
    "unlabelled": ["Unlabelled", *SGD, "evaluate.best=last"],
}
BUSY = ["Convolutional", "TOY_SHARD=1", *FULL, "evaluate.every=4", "precision=fp16"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, stacked = tmp_path_factory.mktemp("sharding"), CASES["stacked"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        moved = {"from-1": [*stacked, "stop_after=5"]}
        jobs.train({f"1/{name}": case for name, case in CASES.items()} | moved)
        two = {f"2/{name}": case for name, case in CASES.items()} | {
            "from-1": [*stacked, "TOY_INIT=5"],
            "to-1": [*stacked, "stop_after=5"],
            "straight": BUSY,
            "resumed": [*BUSY, "stop_after=5"],
            "resumed#again": [*BUSY, "TOY_INIT=5"],
        }
        jobs.under_torchrun(folder, 2, two)
        for name in ("to-3", "stopped"):
            shutil.copytree("to-1", name)
        jobs.train({"to-1": [*stacked, "TOY_INIT=5"]})
        jobs.under_torchrun(folder, 3, {"to-3": [*stacked, "TOY_INIT=5"]})
    return folder


def joined(run, part):
    """The newest checkpoint's part, read without samestep."""
    folder = max(Path(run, "checkpoints").glob("step-*"))
    first, *others = map(load_file, sorted(folder.glob(f"{part}.*safetensors")))
    shards = {name: [file[name] for file in (first, *others)] for name in (others or [{}])[0]}
    return first | {name: torch.cat(rows) for name, rows in shards.items()}


def assert_close(whole, sharded):
    for part in ("model", "optimizer"):
        torch.testing.assert_close(joined(sharded, part), joined(whole, part), rtol=0, atol=1e-5)
    for ours, theirs in zip(records(sharded), records(whole), strict=True):
        for figure in ("loss", "grad_norm"):
            assert (ours[figure] or -1) == pytest.approx(theirs[figure] or -1, rel=1e-4)
    assert summary(sharded)["val"] == pytest.approx(summary(whole)["val"], abs=1e-5)
    assert summary(sharded)["best_step"] == summary(whole)["best_step"]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_shards_train_as_the_whole_model_does(trained, case):
    assert_close(trained / "1" / case, trained / "2" / case)
    assert "sharded" in (trained / "2" / case / "log.txt").read_text()


@pytest.mark.slow
def test_a_histogram_counts_the_rows_of_every_shard(trained):
    events = [EventAccumulator(f"{trained}/{n}/views/tensorboard").Reload() for n in (1, 2)]
    names = events[0].Tags()["histograms"]
    assert len(names) > 2
    for name in names:
        whole, sharded = (each.Histograms(name)[0].histogram_value for each in events)
        for key in ("min", "max", "num", "sum", "sum_squares"):
            assert getattr(sharded, key) == pytest.approx(getattr(whole, key), abs=1e-5)
        assert sharded.bucket == whole.bucket


def test_each_process_writes_its_own_rows_and_nothing_is_pickled(trained):
    folder = trained / "2/stacked/checkpoints/step-00000012"
    parts = {f"{p}.rank-{r}.safetensors" for p in ("model", "optimizer", "ema") for r in (0, 1)}
    assert {path.name for path in folder.iterdir()} == {*parts, "manifest.json"}
    assert json.loads((folder / "manifest.json").read_text())["format"] == 2
    first, second = (load_file(folder / f"model.rank-{rank}.safetensors") for rank in (0, 1))
    assert [len(file["blocks.0.0.weight"]) for file in (first, second)] == [4, 3]
    assert first.keys() - second.keys() == {"temperature"}


@pytest.mark.slow
def test_it_resumes_bit_for_bit_on_as_many_processes(trained):
    assert [start["step"] for start in summary(trained / "resumed")["starts"]] == [0, 5]
    assert_same_run(trained / "straight", trained / "resumed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "counts"), [("to-1", [2, 1]), ("to-3", [2, 3]), ("from-1", [1, 2])]
)
def test_it_continues_on_any_other_number(trained, run, counts):
    assert [start["processes"] for start in summary(trained / run)["starts"]] == counts
    assert_close(trained / "1/stacked", trained / run)


@pytest.mark.slow
def test_the_main_process_alone_can_call_the_model_and_differentiate_it(trained):
    whole, sharded = (
        float((trained / count / "stacked/samples/step-00000012/slope.txt").read_text())
        for count in "12"
    )
    assert sharded == pytest.approx(whole, abs=1e-5) and abs(whole) > 1e-3


@pytest.mark.slow
def test_one_process_evaluates_predicts_exports_loads_and_branches_it(trained):
    run = Path(shutil.copytree(trained / "2/stacked", "a"))
    assert samestep.evaluate(run) == summary(run)["val"]
    rows = samestep.predict(run, run / "config.yaml")
    assert rows["drawn"].mean() == summary(run)["val"]["drawn"]
    weights = joined(run, "model") | joined(run, "ema")
    exported = load_file(samestep.export(run, "a.safetensors", weights="last"))
    loaded = samestep.load(run, "last")
    for found in (exported, loaded.state_dict()):
        torch.testing.assert_close(found, weights, rtol=0, atol=0)
    assert loaded.blocks[3][0].weight is loaded.blocks[2][0].weight
    changed = load_file(samestep.export(run, "b.safetensors", weights="last", trained_only=True))
    assert weights.keys() - changed.keys() == {"teacher.bias"}
    shard = run / "checkpoints/step-00000012/model.rank-1.safetensors"
    still = samestep.train(Stacked, init_from=shard, steps=1, optimizer={"lr": 0}, run="b")
    assert still.task.gate.weight.equal(joined(run, "model")["gate.weight"])
    with pytest.raises(samestep.InputError, match="lacks the frozen weights or the other shards"):
        samestep.train(Stacked, init_from=shutil.copy(shard, "."))
    assert_close(trained / "1/stacked", samestep.branch(trained / "stopped", run="c").run)


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["flip", "delete"])
def test_damage_to_any_shard_is_noticed(trained, harm):
    run = Path(shutil.copytree(trained / "stopped", "a"))
    file = run / "checkpoints/step-00000005/optimizer.rank-1.safetensors"
    data = file.read_bytes()
    file.unlink() if harm == "delete" else file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    samestep.train(run)
    assert summary(run)["starts"][-1]["step"] == 4
    assert f"is damaged: {file.name}" in (run / "log.txt").read_text()


@pytest.mark.slow
def test_killing_either_process_during_a_save_loses_nothing():
    words = [STACKED, "processes=2", "width=20000", "steps=40", "checkpoint.every=2"]
    for victim in (0, 1):
        job, before = start("train", *words, "run=a"), max(saved_steps("a"), default=0)
        wait_until(lambda: max(saved_steps("a"), default=0) > before, job)  # noqa: B023
        ranks = sorted(psutil.Process(job.pid).children(), key=lambda process: process.pid)
        while not any(Path("a/checkpoints").glob(f".partial-*/*rank-{1 - victim}*")):
            assert job.poll() is None, job.output()
        ranks[victim].kill()
        assert job.wait(120) == 1
        assert_all_end(ranks)
    for run in "ab":
        samestep.train(*words, run=run, checkpoint={"every": "10min"})
    assert len(summary("a")["starts"]) == 3 and not any(Path("a/checkpoints").glob("[.d]*"))
    assert_same_run("a", "b")


@pytest.mark.slow
def test_no_checkpoint_is_published_unless_every_process_could_write_its_part(toy):
    toy(FULL_DISK=[4], RANK=[1])
    with pytest.raises(samestep.RunError, match=r"Cannot write .*step-00000004"):
        samestep.train(STACKED, processes=2, run="a", checkpoint={"every": 2})
    assert saved_steps("a") == [2]


@pytest.mark.slow
def test_a_fault_in_the_scores_on_one_process_still_saves_the_training(toy):
    toy(BAD_SCORE=[3])
    done = cli("train", STACKED, "processes=2", "run=a", "evaluate.every=3")
    assert done.returncode == 1 and "the score's own error" in done.stderr
    assert saved_steps("a") == [3] and len(losses("a")) == 3 and last_state("a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("stale", r"parameter_groups\(\) still gives the old ones"),
        ("calls", "differ in the sharded modules that they call"),
        ("uses", "in the parameters that they use"),
        ("method", "uses a sharded weight where it is not whole"),
        ("penalty", "differentiates through a sharded module"),
        ("assigns", r"assigns to \.data of a weight whose module is sharded"),
        ("changes", r"changes or freezes Linear\.weight"),
    ],
)
def test_what_fsdp_would_get_wrong_is_refused_before_step_1(toy, misuse, message):
    toy(MISUSE=misuse)
    with pytest.raises(samestep.InputError, match=message):
        samestep.train(f"{jobs.TASKS}:Misused", processes=2, run="a")
    assert losses("a") == []


@pytest.mark.parametrize(
    ("kind", "word", "named"),
    [
        (Stacked, "optimizer.passes=2", "optimizer.passes"),
        (Stacked, "optimizer.sam_rho=0.1", "optimizer.sam_rho"),
        (Stacked, "optimizer.name=lars", "the optimiser lars"),
        (Stacked, "cuda_graph=true", "cuda_graph=true"),
        (Stacked, "compile=true", "compile=true"),
        (Orthogonal, "seed=0", "the optimiser muon"),
        (Adversarial, "seed=0", "phases"),
        (Embedded, "seed=0", "sparse gradients"),
    ],
)
def test_what_is_untested_with_sharding_is_refused_by_name(kind, word, named):
    with pytest.raises(samestep.InputError, match=f"cannot be combined with {named} on several"):
        refuse_what_is_untested(kind(samestep.config(kind, word)))


def test_modules_may_come_in_any_container_but_must_be_the_tasks_own():
    task = Stacked(Stacked.Config())

    def listed(given):
        task.modules_to_shard = lambda: given
        return modules_of(task)

    assert listed(task.blocks) == listed(dict(enumerate(task.blocks))) == list(task.blocks)
    assert listed(task.gate) == [task.gate] and listed(None) == []
    with pytest.raises(samestep.InputError, match="lists blocks, which is never called itself"):
        listed([task.blocks])
    with pytest.raises(samestep.InputError, match="gives a str that is not one of the task's"):
        listed(["blocks"])
