"""Two processes: the graph in pieces with the exchanges between them, and a sharded model."""

import re
import sys

import jobs
import pytest
import torch
from helpers import assert_same_run, last_state, summary

import samestep

pytestmark = pytest.mark.gpu

EXACT = ["device=cuda", "deterministic=true", "compile=false", "steps=5"]
EAGER, GRAPH, PASSES = "cuda_graph=false", "cuda_graph=true", "optimizer.passes=3"
# On two processes a sum has only one order, so the graph has DDP's bits.
CAPTURED = {
    "busy": ["Convolutional", "optimizer.ema=0.9", "optimizer.clip_norm=1"],
    "sam": ["Masked", "optimizer.sam_rho=0.05", "microbatch=2", "precision=fp16"],
    "whole-batch": ["Contrastive"],
    "phases": ["Adversarial", "TOY_EVERY=1"],
    "ragged": ["Ragged", "samples=24"],
    "passes": ["Convolutional", PASSES],
    "whole-batch-passes": ["Contrastive", PASSES],
}
SHARDED = ["Stacked", *EXACT, "precision=fp32", "optimizer.ema=0.5", "TOY_NAN=[2]"]
TIMED = ["Clocked", "device=cuda", "compile=false", "steps=2", "val_samples=0"]
EAGERLY = {
    "statistics": (["Normed"], "sync_batch_norm exchanges statistics inside the forward pass"),
    "exchange": (["Exchanging"], r"tasks\.py:\d+ exchanges with other processes"),
    "lopsided": (["Lopsided"], "the processes differ in the parameters that they use"),
    "spoilt": (["Lopsided", "TOY_SPOIL=1"], r"capturing failed at tasks\.py:\d+: not in a capture"),
    "exact": (["Plain", "deterministic=true"], "a graph adds the gradients in another order"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    simulated = "simulated_gpu" if "simulated_gpu" in sys.modules else ""
    if not simulated and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices, or the simulated one")
    cases = {}
    for name, case in CAPTURED.items():
        cases[f"eager/{name}"] = [*case, *EXACT, EAGER]
        cases[f"graph/{name}"] = [*case, *EXACT, GRAPH]
    cases["resumed"] = [*CAPTURED["busy"], *EXACT, GRAPH, "stop_after=2"]
    cases["resumed#again"] = [*CAPTURED["busy"], *EXACT, GRAPH, "TOY_INIT=3"]
    for name, (case, _) in EAGERLY.items():
        cases[name] = [*case, "device=cuda", "compile=false", "steps=3"]
    cases |= {"sharded": [*SHARDED, "stop_after=3"], "sharded#again": [*SHARDED, "TOY_INIT=3"]}
    cases |= {"slow-host": [*TIMED, "TOY_EAGER=2"], "slow-graph": [*TIMED, "TOY_EAGER=0.5"]}
    folder = tmp_path_factory.mktemp("graphs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        jobs.under_torchrun(folder, 2, cases, simulated)
    return folder


def has_a_graph(run):
    return "cuda_graph" in re.findall(r"thread\(s\): (.*)", (run / "log.txt").read_text())[-1]


@pytest.mark.parametrize("case", CAPTURED)
def test_the_pieces_give_the_bits_of_the_eager_step(trained, case):
    assert has_a_graph(trained / "graph" / case) and not has_a_graph(trained / "eager" / case)
    assert_same_run(trained / "eager" / case, trained / "graph" / case)


def test_a_run_in_pieces_resumes_bit_for_bit(trained):
    assert [start["step"] for start in summary(trained / "resumed")["starts"]] == [0, 2]
    assert_same_run(trained / "graph/busy", trained / "resumed")


@pytest.mark.parametrize("case", ["passes", "whole-batch-passes"])
def test_passes_have_the_same_bits_in_one_graph_on_one_process(trained, case):
    jobs.train({"one": [*CAPTURED[case], *EXACT, GRAPH, "processes=1"]})
    assert_same_run(trained / "graph" / case, "one")


@pytest.mark.parametrize("case", EAGERLY)
def test_all_processes_fall_back_together_and_say_why(trained, case):
    run = trained / case
    assert re.search(f"because {EAGERLY[case][1]}", (run / "log.txt").read_text())
    assert summary(run)["status"] == "finished" and not has_a_graph(run)
    assert all(tensor.isfinite().all() for tensor in last_state(run).values())


def test_a_sharded_model_trains_and_skips_a_step_as_the_whole_one_does(trained):
    jobs.train({"one": [*SHARDED, "processes=1"]})
    whole, sharded = (samestep.load(run, "last") for run in ("one", trained / "sharded"))
    torch.testing.assert_close(sharded.state_dict(), whole.state_dict(), rtol=0, atol=1e-4)
    assert summary(trained / "sharded")["val"] == pytest.approx(summary("one")["val"], abs=1e-4)
    assert summary(trained / "sharded")["skipped_steps"] == 1


def test_auto_takes_the_graph_only_where_it_beats_ddp(trained):
    assert has_a_graph(trained / "slow-host") and not has_a_graph(trained / "slow-graph")
    assert (
        "500.0 ms with DDP, and 1000.0 ms as a graph"
        in (trained / "slow-graph/log.txt").read_text()
    )
