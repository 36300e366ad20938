"""The engine's own step is fit for a CUDA graph, as far as a CPU can show."""

import pytest
from helpers import assert_passes_check
from tasks import Contrastive, Convolutional, Masked


@pytest.mark.parametrize("kind", [Convolutional, Contrastive, Masked])
def test_the_tasks_of_the_gpu_tests_can_be_captured(kind):
    findings = assert_passes_check(kind, optimizer={"sam_rho": 0.05, "clip_norm": 1, "ema": 0.9})
    assert findings["resume"].level == "ok"
