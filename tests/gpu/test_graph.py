"""The whole step as one CUDA graph, on the toy tasks."""

import pytest
import torch
from devices import EXACT
from helpers import assert_same_run, last_state, losses, summary
from tasks import Adversarial, Contrastive, Convolutional, Masked, Orthogonal, Plain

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


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_phases_that_run_in_every_step_are_one_graph(toy, precision):
    toy(EVERY=1)
    for graph in (False, True):
        samestep.train(Adversarial, *EXACT, precision=precision, run=f"{graph}", cuda_graph=graph)
    assert_same_run("False", "True")


@pytest.mark.parametrize(
    ("kind", "cause"), [(Adversarial, "only some steps"), (Orthogonal, "Muon")]
)
def test_a_rare_phase_and_muon_run_eagerly_and_resume_exactly(toy, caplog, kind, cause):
    samestep.train(kind, *EXACT, run="straight")
    assert cause in caplog.text
    samestep.train(kind, *EXACT, run="resumed", stop_after=5)
    toy(INIT=3)
    assert_same_run("straight", samestep.train("resumed").run)


@pytest.mark.parametrize(("phase", "updated"), [("critic", set()), ("generator", {"critic"})])
def test_a_non_finite_phase_inside_the_graph_skips_itself_and_the_later_ones(toy, phase, updated):
    class Poisoned(Adversarial):
        def loss(self, output, batch, name):
            return super().loss(output, batch, name) / ((self.step != 4) | (name != phase))

    toy(EVERY=1)
    runs = (samestep.train(Poisoned, *EXACT, cuda_graph=True, stop_after=n).run for n in (3, 4))
    before, after = (last_state(run, "model") for run in runs)
    assert {key.split(".")[0] for key in after if not after[key].equal(before[key])} == updated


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
