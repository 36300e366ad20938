"""The whole step as one CUDA graph, on the toy tasks."""

import pytest
import torch
from devices import EXACT
from helpers import assert_same_run, last_state, losses, summary
from tasks import Contrastive, Convolutional, Masked, Plain

import samestep

pytestmark = pytest.mark.gpu

VARIANTS = [
    (Convolutional, []),
    (Convolutional, ["optimizer.name=sgd", "precision=fp16"]),
    (Convolutional, ["optimizer.name=lars", "optimizer.ema=0.9", "optimizer.clip_norm=1"]),
    (Convolutional, ["optimizer.sam_rho=0.05", "microbatch=4"]),
    (Contrastive, ["microbatch=4"]),
    (Masked, ["microbatch=1"]),
]


@pytest.mark.parametrize(("kind", "words"), VARIANTS)
def test_the_graph_gives_the_bits_of_the_eager_step_also_after_a_resume(toy, kind, words):
    samestep.train(kind, *EXACT, *words, run="eager", cuda_graph=False)
    samestep.train(kind, *EXACT, *words, run="graph", cuda_graph=True, stop_after=5)
    toy(INIT=3)
    samestep.train(kind, *EXACT, *words, run="graph", cuda_graph=True)
    assert_same_run("eager", "graph")


def test_a_non_finite_step_inside_the_graph_changes_nothing():
    class Poisoned(Convolutional):
        def loss(self, output, batch):
            return super().loss(output, batch)["loss"] / (self.step != 4)

    before = last_state(samestep.train(Poisoned, *EXACT, cuda_graph=True, stop_after=3).run)
    run = samestep.train(Poisoned, *EXACT, cuda_graph=True, stop_after=4).run
    torch.testing.assert_close(last_state(run), before, rtol=0, atol=0)
    assert summary(run)["skipped_steps"] == 1


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this PyTorch needs the call")
def test_sam_is_captured_without_the_deprecated_registration_of_generators(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "register_generator_state", None, raising=False)
    result = samestep.train(Convolutional, *EXACT, "optimizer.sam_rho=0.05", cuda_graph=True)
    assert result.status == "finished"


def test_a_gpu_computes_what_a_cpu_does():
    runs = [
        samestep.train(Plain, run=name, device=name, precision="fp32", processes=1).run
        for name in ("cpu", "cuda")
    ]
    torch.testing.assert_close(*(last_state(run, "model") for run in runs), rtol=0, atol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_compute_what_one_does():
    runs = [samestep.train(Masked, run=f"on{n}", precision="fp32", processes=n).run for n in (1, 2)]
    assert [loss for _, loss in losses(runs[1])] == pytest.approx(
        [loss for _, loss in losses(runs[0])], abs=1e-4
    )
