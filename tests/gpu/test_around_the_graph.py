"""What a step sends to the device beside the replay, and how its time is booked."""

import gc
import time

import pytest
import torch
from devices import EXACT, assert_only_copies_surround_a_replay
from helpers import assert_same_run, records, summary
from tasks import Convolutional, Plain
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision import tv_tensors

import samestep

pytestmark = pytest.mark.gpu


def test_with_everything_on_only_the_batch_and_one_small_copy_each_way_travel(simulation):
    words = "optimizer.sam_rho=0.05", "optimizer.ema=0.9", "precision=fp16", "microbatch=4"
    with simulation.recording() as calls:
        samestep.train(Convolutional, *EXACT, *words, cuda_graph=True, stop_after=4, workers=1)
    assert_only_copies_surround_a_replay(calls, 2 * [4 * 6 * 4, 4 * 8, 4 * 5, 4 * 8])


def test_the_workers_batches_are_pinned():
    pinned, copy = [], torch.Tensor.copy_

    def noting(target, source, non_blocking=False):
        if target.is_cuda and source.is_cpu and source.shape == (8, 6):
            pinned.append(source.is_pinned() and non_blocking)
        return copy(target, source, non_blocking)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", noting)
        samestep.train(Plain, *EXACT, cuda_graph=True, workers=1)
    assert pinned[-12:] == [True] * 12


def test_a_forked_worker_leaves_the_devices_garbage_alone():
    class Task(Plain):
        def dataset(self, split):
            garbage = [torch.zeros(8, device="cuda")]
            garbage[0].record_stream(torch.cuda.Stream())  # Freeing it then calls CUDA.
            garbage.append(garbage)
            return super().dataset(split)

        def collate(self, samples):
            gc.collect()
            return super().collate(samples)

    gc.disable()
    try:
        result = samestep.train(Task, *EXACT, workers=1, steps=1, val_samples=0, cuda_graph=False)
    finally:
        gc.enable()
    assert result.status == "finished"


def test_a_graph_gets_each_tensor_as_the_eager_step_does():
    seen = set()

    class Task(Plain):
        def collate(self, samples):
            x = (batch := super().collate(samples))["x"]
            return batch | {
                "transposed": x.T.contiguous().T,
                "sliced": x[:, ::2],
                "bytes": (x[:3, :5] * 9).abs().to(torch.uint8),
                "number": x.sum(),
                "empty": x[:, :0],
                "complex": torch.complex(x, -x).to(torch.complex128),
                "image": tv_tensors.Image(x[None]),
                "leaf": x.clone().requires_grad_(),
            }

        def forward(self, batch):
            if self.training:
                seen.add(str([(type(t), t.stride(), t.requires_grad) for t in batch.values()]))
            total = sum(t.abs().sum() for t in batch.values() if t.dtype != torch.bool)
            return self.net(batch["x"].mul_(2)) * total.float().cos()

    samestep.train(Task, *EXACT, run="eager", cuda_graph=False, workers=0)
    samestep.train(Task, *EXACT, run="graph", cuda_graph=True, workers=0)
    assert len(seen) == 1, seen
    assert_same_run("eager", "graph")


@pytest.mark.parametrize("reading", [0, 0.03])
def test_the_time_that_the_gpu_computes_is_booked_as_the_steps(simulation, reading):
    """Also while the host waits for a batch. These are bounds that no load can break."""

    class Task(Plain):
        def collate(self, samples):
            time.sleep(reading)
            return super().collate(samples)

    simulation.slow_replays(seconds := 0.1)
    run = samestep.train(Task, *EXACT, cuda_graph=True, workers=0).run
    assert summary(run)["seconds"]["step"] >= 0.99 * 12 * seconds
    assert max(record["samples_per_second"] for record in records(run)) <= 1.01 * 8 / seconds


def test_a_step_with_histograms_leaves_the_graph_and_the_bits_alone():
    words = *EXACT, "cuda_graph=true", "steps=6", "optimizer.name=sgd", "optimizer.nesterov=true"
    samestep.train(Convolutional, *words, run="plain")
    samestep.train(Convolutional, *words, "log.histograms=3", "log.tensorboard=true", run="watched")
    assert_same_run("plain", "watched")
    events = EventAccumulator("watched/tensorboard", {"histograms": 0}).Reload()
    names = [name for name in events.Tags()["histograms"] if name.startswith("gradients/")]
    squares = sum(events.Histograms(name)[1].histogram_value.sum_squares for name in names)
    assert squares**0.5 == pytest.approx(records("watched")[5]["grad_norm"], rel=1e-4)
