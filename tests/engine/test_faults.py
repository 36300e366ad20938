import json
import os
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, last_state, losses, records, summary
from oracle import fresh
from tasks import Busy, Plain, Points

import samestep
from samestep.engine import memory, setup
from samestep.engine.state import State
from samestep.run import lock


@pytest.fixture(params=["host", "device"])
def guard(request, monkeypatch):
    """A GPU decides on a skip without asking the host. That code runs on a CPU too."""
    on_device = request.param == "device"
    monkeypatch.setattr(
        setup, "State", lambda task, runtime, _, done: State(task, runtime, on_device, done)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "sgd", "lars"])
@pytest.mark.parametrize("bad", [1, 4])
def test_a_non_finite_step_changes_nothing(toy, guard, name, bad):
    settings = {"optimizer": {"name": name, "ema": 0.9, "sam_rho": 0.05}, "run": "a"}
    toy(NAN=[bad])
    if bad > 1:
        before = last_state(samestep.train(Busy, stop_after=bad - 1, **settings).run)
    after = last_state(samestep.train(Busy, stop_after=bad, **settings).run)
    if bad > 1:
        torch.testing.assert_close(after, before, rtol=0, atol=0)
    else:
        torch.testing.assert_close(
            last_state("a", "model"), fresh(Busy).state_dict(), rtol=0, atol=0
        )
        assert not any(value.any() for key, value in after.items() if key.startswith("optimizer"))
    result = samestep.train(Busy, **settings)
    assert (result.step, summary("a")["skipped_steps"], result.task.updates) == (12, 1, 11)
    assert [r["step"] for r in records("a") if r.get("skipped") and r["loss"] is None] == [bad]
    assert all(tensor.isfinite().all() for tensor in last_state("a").values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "sgd", "lars"])
def test_deciding_on_the_device_gives_the_same_run(toy, monkeypatch, name):
    toy(NAN=[1, 5])
    samestep.train(Busy, run="host", optimizer={"name": name})
    monkeypatch.setattr(
        setup, "State", lambda task, runtime, _, done: State(task, runtime, True, done)
    )
    samestep.train(Busy, run="device", optimizer={"name": name})
    # The rate is then a float32 tensor, and Adam magnifies that rounding where a gradient is ~0.
    assert [loss for _, loss in losses("device")] == pytest.approx(
        [loss for _, loss in losses("host")], abs=1e-4
    )


def test_a_non_finite_gradient_of_a_finite_loss_is_skipped_too():
    class Kinked(Plain):
        def loss(self, output, batch):
            kink = (output.sum() * 0 + (self.step != 3)).sqrt()
            return super().loss(output, batch)["loss"] + kink

    assert summary(samestep.train(Kinked).run)["skipped_steps"] == 1


def test_bad_steps_in_a_row_fail_the_run_even_across_a_resume(toy):
    toy(NAN=[2, 3, 5, 6, 7])
    samestep.train(Plain, "faults.bad_steps=3", run="a", stop_after=6)
    with pytest.raises(samestep.RunError, match=r"3 steps in a row.*replay .* --step 5"):
        samestep.train("a")
    assert (summary("a")["status"], summary("a")["skipped_steps"]) == ("failed", 5)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_sample_is_named_with_its_file(toy, workers):
    toy(UNREADABLE=[17])
    with pytest.raises(
        samestep.InputError, match=r"sample 17 \(train/17.dat\).*bad header.*faults.bad_samples"
    ):
        samestep.train(Plain, workers=workers)


@pytest.mark.slow
def test_tolerated_samples_are_replaced_alike_on_every_run_and_listed(toy):
    toy(UNREADABLE=[17, 30])
    samestep.train(Busy, "faults.bad_samples=2", run="a", epochs=2)
    samestep.train(Busy, "faults.bad_samples=2", run="b", epochs=2, workers=2, stop_after=9)
    samestep.train("b", workers=0)
    assert_same_run("a", "b")
    assert sorted(sample["source"] for sample in summary("b")["bad_samples"]) == [
        "train/17.dat",
        "train/30.dat",
    ]
    with pytest.raises(samestep.InputError, match="more than the 1 that"):
        samestep.train(Busy, "faults.bad_samples=1", run="c")


def test_evaluation_leaves_unreadable_samples_out_and_says_so(toy, capsys):
    toy(UNREADABLE_VAL=[0, 20])
    result = samestep.train(Plain)
    assert (
        result.metrics["count"] == 19
        and "leaves out sample 20 (val/20.dat)" in capsys.readouterr().err
    )
    assert [sample["index"] for sample in summary(result.run)["left_out"]] == [0, 20]


def test_out_of_memory_halves_the_microbatch_and_a_resume_remembers_it(toy, capsys):
    samestep.train(Busy, run="expected", microbatch=2)
    toy(MEMORY=3)
    samestep.train(Busy, run="a", stop_after=5)
    assert "now microbatch=2" in capsys.readouterr().err
    toy()
    samestep.train(Busy, run="a")
    assert_same_run("expected", "a")


@pytest.mark.slow
def test_out_of_memory_in_mid_run_takes_the_step_again(toy):
    expected = losses(samestep.train(Plain, "optimizer.sam_rho=0.1", run="expected").run)
    toy(LATE_OOM=[5])
    samestep.train(Plain, "optimizer.sam_rho=0.1", run="a", workers=1)
    assert [loss for _, loss in losses("a")] == pytest.approx(
        [loss for _, loss in expected], abs=1e-5
    )
    assert json.loads(Path("a/run.json").read_text())["choices"]["microbatch"] == 2


def test_a_given_microbatch_is_not_changed(toy):
    toy(MEMORY=3)
    with pytest.raises(samestep.RunError, match="microbatch=2"):
        samestep.train(Plain, microbatch=4)


def test_a_forward_pass_that_would_fill_the_hosts_memory_is_halved(monkeypatch, capsys):
    class Greedy(Plain):
        def forward(self, batch):
            self.held = len(batch["x"])
            return super().forward(batch)

    tasks = []
    monkeypatch.setattr(Greedy, "initialize", lambda self: tasks.append(self))
    monkeypatch.setattr(memory, "_free_bytes", lambda: 5)
    monkeypatch.setattr(memory, "_resident", lambda: vars(tasks[0]).pop("held", 0))
    samestep.train(Greedy)
    assert "now microbatch=2" in capsys.readouterr().err


def test_the_tasks_own_error_comes_through_and_marks_the_run(toy):
    toy(RAISE=[5])
    with pytest.raises(KeyError, match="own error"):
        samestep.train(Plain, run="a", workers=1)
    assert (summary("a")["status"], summary("a")["step"]) == ("failed", 4)
    assert "KeyError" in Path("a/log.txt").read_text()
    toy()
    assert samestep.train(Plain, run="a").status == "finished"
    assert [step for step, _ in losses("a")] == list(range(1, 13))


def test_a_fault_in_scoring_does_not_cost_the_training(toy):
    toy(SCORES={"12": "high"})
    with pytest.raises(samestep.InputError, match="single numbers"):
        samestep.train(Plain, run="a")
    toy()
    assert samestep.train("a").status == "finished"
    assert summary("a")["starts"][-1]["step"] == 12


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("members", "settings", "message"),
    [
        ({"dataset": lambda self, split: Stream()}, {}, "IterableDataset"),
        (
            {"dataset": lambda self, split: torch.utils.data.DataLoader(Points(9, 0))},
            {},
            "Return its .dataset",
        ),
        (
            {"make_optimizer": lambda self, groups: torch.optim.LBFGS(self.parameters())},
            {},
            "closure",
        ),
        ({"make_optimizer": lambda self, groups: [None, None]}, {}, "for a GAN"),
        ({"loss": lambda self, output, batch: output.sum(1)}, {}, "a scalar"),
        ({"loss": lambda self, output, batch: {"total": output.sum()}}, {}, 'under "loss"'),
        ({"loss": lambda self, output, batch: output.sum().detach()}, {}, "does not depend"),
        ({"predict": lambda self, batch: {"mean": batch["x"].mean()}}, {}, "one entry per sample"),
        ({"group_size": 3}, {}, "multiple"),
        ({}, {"batch_size": 65}, "batch_size=64 or less"),
        ({}, {"microbatch": 1}, "too few for BatchNorm"),
        ({}, {"schedule": {"warmup": 13}}, "Shorten the warm-up"),
        ({}, {"cuda_graph": True, "device": "cpu"}, "not a CUDA GPU"),
        ({}, {"processes": 2, "device": "cpu"}, "top level of a file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_before_the_first_step(members, settings, message):
    kind = type("Broken", (Busy,), members | {"__qualname__": "test.<locals>.Broken"})
    with pytest.raises(samestep.InputError, match=message):
        samestep.train(kind, run="a", **settings)
    assert records("a") == []
    assert samestep.train(Plain, run="a").status == "finished"


@pytest.mark.parametrize("name", ["config.yaml", "report.html", "code/a.py", "predictions/val.npz"])
def test_a_folder_with_other_peoples_files_is_not_overwritten(name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    with pytest.raises(samestep.InputError, match=f"would overwrite: {Path(name).parts[0]}"):
        samestep.train(Plain, run=".")
    assert Path(name).read_text() == "mine"


def test_a_run_is_neither_put_in_a_files_place_nor_moved_from_under_the_user():
    Path("notes").write_text("mine")
    with pytest.raises(samestep.InputError, match="a file stands where a folder is needed"):
        samestep.train(Plain, run="notes")
    samestep.train(Plain, run=".")
    with pytest.raises(samestep.InputError, match="working folder"):
        samestep.train(Plain, run=".", fresh=True)


def owned_by(host, age):
    token = Path("a/.lock/token")
    token.parent.mkdir(parents=True)
    token.write_text(json.dumps({"host": host, "pid": os.getpid(), "born": -100}))
    os.utime(token, (time.time() - age,) * 2)
    return token


def test_a_second_writer_is_refused():
    samestep.train(Plain, run="a", stop_after=2)
    with lock.Lock(Path("a")), pytest.raises(samestep.InputError, match=f"process {os.getpid()}"):
        samestep.train(Plain, run="a", fresh=True)
    assert summary("a")["status"] == "stopped"


@pytest.mark.parametrize(
    ("host", "age"), [(socket.gethostname(), 0), ("node7", 1000)], ids=["here", "elsewhere"]
)
def test_a_dead_writers_lock_is_taken_over(host, age):
    owned_by(host, age)
    assert samestep.train(Plain, run="a").status == "finished"
    assert not Path("a/.lock").exists()


@pytest.mark.slow
def test_a_writer_on_another_host_is_known_by_its_heartbeat():
    beat = threading.Timer(0.5, owned_by("node7", 5).touch)
    beat.start()
    with pytest.raises(samestep.InputError, match="node7"), lock.Lock(Path("a")):
        pass


def test_a_writer_that_lost_its_lock_publishes_nothing():
    class Ousted(Plain):
        def after_step(self, output):
            if self.step == 5:
                next(Path("a/.lock").iterdir()).unlink()

    with pytest.raises(samestep.RunError, match="taken over"):
        samestep.train(Ousted, run="a")
    assert list(Path("a/checkpoints").iterdir()) == []
