"""The engine's own step is fit for a CUDA graph, as far as a CPU can show."""

import pytest
from helpers import assert_passes_check
from tasks import Contrastive, Convolutional, Masked

import samestep
from samestep.checks.sandbox import StepSandbox, choices_alone
from samestep.engine.step.graph import disagreement, effect
from samestep.engine.stepper import order_of


@pytest.mark.parametrize("kind", [Convolutional, Contrastive, Masked])
def test_the_tasks_of_the_gpu_tests_can_be_captured(kind):
    findings = assert_passes_check(kind, optimizer={"sam_rho": 0.05, "clip_norm": 1, "ema": 0.9})
    assert findings["resume"].level == "ok"


def test_the_comparison_with_a_replay_notices_another_steps_randomness():
    task = Convolutional(samestep.config(Convolutional, device="cpu"))
    data = task.dataset("train")
    bench = StepSandbox(task, data, order_of(task, data), choices_alone(task, {}), on_device=True)
    start = bench.state.copy()

    def taken(number):
        return effect(bench.step, bench.step, bench.state, start, number, bench.batches(3))

    assert disagreement(taken(3), taken(3), exact=True) is None
    assert disagreement(taken(3), taken(4), exact=True).startswith("its loss is")
