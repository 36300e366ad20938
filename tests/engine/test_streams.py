"""An `IterableDataset` as the training data."""

import random
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from devices import EXACT
from helpers import assert_same_run, records, saved_steps, start, summary, wait_until
from tasks import Plain, Points, switch
from torch.utils.data import IterableDataset, get_worker_info

import samestep

pytest.importorskip("torchdata")


class Forgetful(IterableDataset):
    """This reader's share of 60 samples, with noise, and in another order in each epoch."""

    shares, noise = True, 0.1

    def __init__(self):
        self.points, self.epoch, self.done = Points(60, 0), 0, 0
        self.rank = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(60), 60)
        if self.shares:
            order = order[self.rank[0] :: self.rank[1]]
        if self.shares and (worker := get_worker_info()):
            order = order[worker.id :: worker.num_workers]
        for index in order[self.done :]:
            self.done += 1
            sample = self.points[index]
            yield sample | {"x": sample["x"] + torch.rand(6) * self.noise}
        self.done = 0


class Remembering(Forgetful):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Unshared(Remembering):
    shares, noise = False, 0


class Augmented(Remembering):
    shares = False


class Generated(IterableDataset):
    """Its readers differ only in their random numbers."""

    def __iter__(self):
        while True:
            yield {"x": torch.randn(6), "label": random.randrange(3), "index": 0}


class Unsaveable(Remembering):
    def state_dict(self):
        return {"done": self.done, "file": Path}


class Empty(IterableDataset):
    def __iter__(self):
        return iter(())


class Streaming(Plain):
    class Config(Plain.Config):
        stream: str = "Remembering"
        steps = 20
        workers = 0

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("seen", torch.zeros(20, config.batch_size, dtype=torch.int64))

    def dataset(self, split):
        return globals()[self.config.stream]() if split == "train" else super().dataset(split)

    def forward(self, batch):
        return super().forward(batch), batch["index"]

    def loss(self, output, batch):
        return super().loss(output[0], batch)

    def after_step(self, output):
        self.seen.index_copy_(0, (self.step[None] - 1) % 20, output[1][None])


def seen(run):
    return samestep.load(run, "last").seen.flatten().tolist()


def test_batches_are_the_streams_samples_in_order_and_its_epochs_are_counted():
    run = samestep.train(Streaming).run
    epochs = [random.Random(epoch).sample(range(60), 60)[:56] for epoch in range(3)]
    assert seen(run) == [index for epoch in epochs for index in epoch][:160]
    assert [record["epoch"] for record in records(run)] == [0] * 7 + [1] * 7 + [2] * 6


@pytest.mark.parametrize(
    ("words", "stop"),
    [
        ([], 3),
        ([], 7),
        (["stream=Forgetful", "microbatch=3"], 9),
        (["workers=2"], 3),
        (["workers=2"], 6),
        (["workers=2", "stream=Forgetful"], 11),
        pytest.param(["processes=2", "workers=2"], 9, marks=pytest.mark.slow),
    ],
)
def test_a_stream_goes_on_from_what_was_consumed(toy, words, stop):
    samestep.train(Streaming, *words, run="straight")
    samestep.train(Streaming, *words, run="resumed", stop_after=stop)
    toy(INIT=3)
    samestep.train("resumed")
    assert_same_run("straight", "resumed")
    assert set(Counter(seen("resumed")[:48]).values()) == {1}


def test_a_stream_with_a_state_is_not_read_again(toy):
    samestep.train(Streaming, steps=7, run="a", stop_after=5)
    toy(READ_LOG="read.txt")
    samestep.train("a")
    assert set(map(int, Path("read.txt").read_text().split())).isdisjoint(seen("a")[:40])


@pytest.mark.slow
def test_a_killed_run_on_a_stream_ends_with_the_same_bits(toy):
    words = f"{__file__}:Streaming", "workers=2", "checkpoint.every=3"
    samestep.train(*words, run="straight")
    toy(HANG=[11])
    process = start("train", *words, "run=killed")
    wait_until(lambda: 9 in saved_steps("killed") and any(Path().glob("hanging-*")), process)
    process.kill()
    process.wait()
    toy()
    samestep.train("killed")
    assert summary("killed")["starts"][-1]["step"] == 9
    assert_same_run("straight", "killed")


def test_a_step_that_runs_out_of_memory_gets_the_same_samples_again(toy):
    straight = seen(samestep.train(Streaming, run="straight").run)
    toy(LATE_OOM=[5])
    assert seen(samestep.train(Streaming, run="halved").run) == straight


def test_a_branch_keeps_the_place_in_the_stream():
    samestep.train(Streaming, "checkpoint.keep_every=9", run="a")
    assert_same_run("a", samestep.branch("a", 9, run="b").run)


@pytest.mark.slow
def test_a_fault_in_scoring_on_one_process_still_saves_every_stream():
    with pytest.raises(Exception, match="no score"):
        samestep.train(FailingToScore, "evaluate.every=5", processes=2, run="a")
    assert saved_steps("a") == [5]


class FailingToScore(Streaming):
    def score(self, rows):
        if self.step == 5:
            raise ValueError("no score")
        return {}


def test_other_numbers_of_readers_and_replay_are_refused():
    samestep.train(Streaming, run="a", stop_after=3)
    with pytest.raises(samestep.InputError, match="Give processes=1 workers=0"):
        samestep.train("a", workers=2)
    with pytest.raises(samestep.InputError, match="stream"):
        samestep.replay("a", 2)
    assert samestep.train("a", workers="auto").status == "finished"
    with pytest.raises(samestep.InputError, match="an evaluation counts each sample once"):
        samestep.evaluate("a", split="train")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["epochs=2"], "epochs=2. Give steps= instead"),
        (["checkpoint.every=1ep"], "checkpoint.every=1ep. Give a number of steps"),
        (["stream=Empty"], "ends before it has given 8 samples"),
        (["stream=Unsaveable"], "stream.*file"),
        (["stream=Unshared", "workers=2"], "data workers all read the same samples"),
        pytest.param(
            ["stream=Unshared", "processes=2"],
            "processes all read the same",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_cannot_work_with_a_stream_is_refused_before_step_1(words, message):
    with pytest.raises(samestep.InputError, match=message):
        samestep.train(Streaming, *words, run="a")
    assert records("a") == []


@pytest.mark.parametrize(("stream", "warns"), [("Augmented", True), ("Generated", False)])
def test_readers_that_agree_only_in_part_draw_a_warning(caplog, stream, warns):
    samestep.train(Streaming, stream=stream, workers=2, steps=2)
    assert ("the same samples of the stream" in caplog.text) == warns


def verdicts(kind, *words):
    return {f.name: (f.level, f.message) for f in samestep.check(kind, *words) if f.level != "ok"}


def test_check_passes_a_sound_stream():
    assert verdicts(Streaming, "workers=2") == {}


@pytest.mark.parametrize(
    ("words", "name", "level", "message"),
    [
        (["stream=Forgetful"], "stream", "warning", "reads the stream again"),
        (["stream=Augmented", "processes=2"], "sharing", "warning", "processes seem to read"),
        (["stream=Unshared"], "sharing", "warning", "processes all read the same"),
        (["stream=Unshared", "processes=2"], "sharing", "fault", "processes all read the same"),
        (["stream=Unshared", "workers=2"], "sharing", "fault", "workers all read the same"),
    ],
)
def test_check_names_a_streams_weakness(words, name, level, message):
    found = verdicts(Streaming, *words)[name]
    assert (found[0], message in found[1]) == (level, True)


@pytest.mark.slow
def test_check_notices_that_a_shuffled_hugging_face_stream_loses_samples_at_a_resume(toy):
    datasets = pytest.importorskip("datasets")
    points = Points(200, 0)

    class Hub(Streaming):
        def dataset(self, split):
            if split != "train":
                return None
            columns = {"x": points.x.tolist(), "label": [0] * 200, "index": range(200)}
            stream = datasets.Dataset.from_dict(columns).to_iterable_dataset(4)
            stream = stream.shuffle(seed=0, buffer_size=20) if switch("SHUFFLE") else stream
            return stream.with_format("torch")

    assert "stream" not in verdicts(Hub)
    samestep.train(Hub, run="straight")
    samestep.train(Hub, run="resumed", stop_after=9)
    assert_same_run("straight", samestep.train(Hub, run="resumed").run)
    toy(SHUFFLE=True)
    assert "A resume is not exact" in verdicts(Hub)["stream"][1]


@pytest.mark.gpu
def test_a_stream_feeds_a_graph_and_resumes_exactly():
    words = *EXACT, "cuda_graph=true", "workers=1"
    samestep.train(Streaming, *words, run="resumed", stop_after=9)
    assert_same_run(samestep.train(Streaming, *words).run, samestep.train("resumed").run)
    assert seen("resumed")[:56] == random.Random(0).sample(range(60), 60)[:56]
