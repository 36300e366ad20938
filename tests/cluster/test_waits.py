"""No wait outlasts `faults.timeout` or a stop signal, and long work that is sound is left alone."""

import os
import pdb
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import (
    assert_all_end,
    assert_same_run,
    cli,
    records,
    saved_steps,
    start,
    summary,
    wait_until,
)
from tasks import Plain, Points, rank, switch
from torch.utils.data import default_collate, get_worker_info

import samestep
from samestep.cluster import lookout

LONG_SECONDS = 9  # Longer than a job with faults.timeout=1s is given.


def hang():
    Path(f"hanging-{os.getpid()}").touch()
    time.sleep(600)


class Stalling(Points):
    """The reader whose turn comes after TOY_STALL[split] samples never returns."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        last_rank = rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1
        stall = switch("STALL", {}).get("train" if self.training else "val", float("inf"))
        if self.reads > stall and last_rank:
            hang()
        return super().__getitem__(index)


class Starved(Plain):
    def dataset(self, split):
        return Stalling(64, 0) if split == "train" else Stalling(21, 1)


class Astray(Plain):
    """Begins a collective that the other process never joins."""

    def dataset(self, split):
        if switch("ASTRAY") == "barrier":
            dist.barrier()
        if switch("ASTRAY") == "in the background":  # As NCCL does with all of them.
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        return super().dataset(split)


class Thorough(Plain):
    def dataset(self, split):
        time.sleep(LONG_SECONDS if split == "train" and rank() == 0 else 0)
        return super().dataset(split)

    def score(self, rows):
        time.sleep(LONG_SECONDS if self.step == self.config.steps else 0)
        return super().score(rows)


class Lingering(Plain):
    def score(self, rows):
        threading.Thread(target=hang).start()
        return super().score(rows)


@pytest.fixture
def hasty(monkeypatch):
    """Settings for a run in this process, which is watched closely."""
    monkeypatch.setattr(lookout, "_ROUND_SECONDS", 0.05)
    monkeypatch.setattr("samestep.loading.loader._LEAVING_SECONDS", 0.1)
    return ["faults.timeout=1s", "run=a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "stall", "place"),
    [
        (0, {"train": 0}, r"in __getitem__ \(test_waits.py:\d+\)"),
        (0, {"train": 40}, r"in __getitem__ \(test_waits.py:\d+\)"),
        (2, {"train": 0}, "and workers=0 shows where"),
        (1, {"val": 10}, "and workers=0 shows where"),
    ],
)
def test_a_batch_that_never_comes_ends_the_run(hasty, toy, workers, stall, place):
    toy(STALL=stall)
    before = psutil.Process().children()
    with pytest.raises(samestep.RunError, match=f"waiting for a batch, {place}.*faults.timeout"):
        samestep.train(Starved, *hasty, "faults.bad_samples=9", workers=workers)
    assert summary("a")["status"] == "failed" and summary("a")["bad_samples"] == []
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_a_process_alone_that_waits_in_its_own_code_is_ended_and_the_line_named(hasty, toy):
    toy(HANG=[3])
    with pytest.raises(samestep.RunError, match=r"It is in forward \(tasks.py:\d+\)"):
        samestep.train(Plain, *hasty)


@pytest.mark.slow
def test_a_process_that_cannot_be_interrupted_is_ended_all_the_same():
    Path("task.py").write_text(
        "import ctypes\nfrom tasks import Plain\n\n"
        "class Locked(Plain):\n"
        "    def after_step(self, output):\n"
        "        mutex = ctypes.create_string_buffer(64)\n"
        "        for _ in range(2 if self.step == 3 else 0):\n"
        "            ctypes.CDLL(None).pthread_mutex_lock(mutex)\n"
    )
    ended = cli("train", "task.py:Locked", "faults.timeout=1s", timeout=300)
    assert ended.returncode == 1 and "It is in after_step (task.py:8)" in ended.stderr


@pytest.mark.slow
@pytest.mark.parametrize("work", ["computing", "a program", "a breakpoint"])
def test_a_process_alone_may_take_long_over_a_step_if_it_is_not_idle(hasty, monkeypatch, work):
    class Typist:
        def readline(self):
            time.sleep(3)
            return "continue\n"

    class Laborious(Plain):
        def after_step(self, output):
            if self.step == 3 and work == "computing":
                until = time.monotonic() + 3
                while time.monotonic() < until:
                    torch.rand(100_000).sum()
            elif self.step == 3 and work == "a program":
                subprocess.run(["timeout", "3", "sh", "-c", "while :; do :; done"])
            elif self.step == 3:
                debugger = pdb.Pdb(stdin=Typist(), nosigint=True, readrc=False)
                debugger.use_rawinput = False
                debugger.set_trace()

    assert samestep.train(Laborious, *hasty).status == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_preparing_data_and_scoring_may_take_any_time(processes):
    result = samestep.train(Thorough, "faults.timeout=1s", processes=processes, device="cpu")
    assert result.status == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["barrier", "in the background"])
def test_a_collective_that_the_others_never_join_ends_the_job(toy, kind):
    toy(ASTRAY=kind)
    job = start("train", f"{__file__}:Astray", "processes=2", "device=cpu", "faults.timeout=2s")
    assert job.wait(120) == 1 and "Process 0 on " in job.output(), job.output()
    assert "It is in dataset (test_waits.py:" in job.output()


@pytest.mark.slow
def test_a_process_whose_first_batch_never_comes_ends_the_job(toy):
    toy(STALL={"train": 0})
    job = start("train", f"{__file__}:Starved", "processes=2", "device=cpu", "faults.timeout=2s")
    assert job.wait(120) == 1 and "Process 1 on " in job.output(), job.output()
    assert "waiting for a batch" in job.output()


@pytest.mark.slow
def test_a_process_that_does_not_exit_after_its_work_is_not_waited_for():
    job = start("train", f"{__file__}:Lingering", "processes=2", "device=cpu", "faults.timeout=2s")
    assert job.wait(120) == 0, job.output()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "stall", "saved"),
    [
        (["workers=1"], {"train": 40}, [5]),
        (["workers=0", "processes=2", "microbatch=4"], {"train": 20}, [5]),
        (["workers=1"], {"val": 10}, [12]),
        (["workers=0", "processes=2"], {"train": 0}, []),
    ],
)
def test_a_stop_signal_ends_a_wait_for_data_and_the_run_is_saved(toy, words, stall, saved):
    toy(STALL=stall)
    job = start("train", f"{__file__}:Starved", "run=a", "device=cpu", *words)
    wait_until(lambda: list(Path().glob("hanging-*")), job)
    wait_until(lambda: len(records("a")) == max(saved, default=0), job)
    everyone = psutil.Process(job.pid).children(recursive=True)
    job.send_signal(signal.SIGTERM)
    assert job.wait(120) == 75 and "Traceback" not in job.output(), job.output()
    assert saved_steps("a") == saved
    assert_all_end(everyone)
    toy()
    for run in ("a", "straight"):
        samestep.train(Starved, *words, run=run, device="cpu")
    assert_same_run("straight", "a")


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["cannot be pickled", "no room to send", "no room to collate"])
def test_batches_that_cannot_leave_their_worker_are_read_without_workers(caplog, obstacle):
    resource = pytest.importorskip("resource")

    class Bulky(Plain):
        def collate(self, samples):
            if get_worker_info() and obstacle != "cannot be pickled":
                # Shared memory is made of files.
                resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
            extra = {
                "cannot be pickled": lambda: [lambda: None for _ in samples],
                "no room to send": lambda: torch.zeros(len(samples), 10_000),
                "no room to collate": lambda: default_collate([torch.zeros(10_000)] * len(samples)),
            }
            return default_collate(samples) | {"extra": extra[obstacle]()}

    samestep.train(Bulky, run="a", workers=1)
    assert "could not hand over its batch" in caplog.text
    samestep.train(Plain, run="straight", workers=0)
    assert_same_run("straight", "a")
