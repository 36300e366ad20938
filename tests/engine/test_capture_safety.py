"""The engine's own step is fit for a CUDA graph, as far as a CPU can show."""

import pytest
from helpers import assert_passes_check
from tasks import Contrastive, Convolutional, Masked

import samestep
from samestep.checks.sandbox import StepSandbox
from samestep.engine.capture import disagreement, effect
from samestep.engine.runtime import single_process_runtime


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Convolutional, Contrastive, Masked])
def test_the_tasks_of_the_gpu_tests_can_be_captured(kind):
    findings = assert_passes_check(kind, optimizer={"sam_rho": 0.05, "clip_norm": 1, "ema": 0.9})
    assert findings["resume"].level == "ok"


def test_the_comparison_with_a_replay_notices_another_steps_randomness():
    task = Convolutional(samestep.config(Convolutional, device="cpu"))
    data = task.dataset("train")
    sandbox = StepSandbox(task, data, single_process_runtime(task, {}), on_device=True)
    start = sandbox.state.copy()

    def taken(number):
        return effect(sandbox.step, start, number, sandbox.feed.copy(3))

    assert disagreement(taken(3), taken(3), exact=True) is None
    assert disagreement(taken(3), taken(4), exact=True).startswith("its loss is")
