"""Which GPU the tests see. This is settled before torch is imported.

`pytest -m gpu` uses a real GPU where there is one, and else the simulated device, which
SAMESTEP_SIMULATE_GPU=1 asks for in any case. All other tests are written for the CPU, so GPUs are
hidden from them.
"""

import os
import subprocess
import sys
from importlib import import_module
from typing import Literal, NamedTuple

# In another process, since a driver once loaded could not give way to the simulated one.
_ASK_THE_DRIVER = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).cuInit(0))"
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Device(NamedTuple):
    kind: Literal["real", "simulated", "missing", "hidden"]
    description: str


def set_up(markers):
    """`markers` is the expression given to pytest's -m."""
    if markers.split()[:1] != ["gpu"]:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        return Device("hidden", "hidden; `pytest -m gpu` runs the GPU's tests")
    if not os.environ.get("SAMESTEP_SIMULATE_GPU") and _has_a_gpu():
        return Device("real", "real")
    try:
        import_module("simulated_gpu")
    except ImportError as error:
        return Device("missing", f"there is no GPU, and none can be simulated: {error}")
    return Device("simulated", "simulated")


def _has_a_gpu():
    asked = subprocess.run([sys.executable, "-c", _ASK_THE_DRIVER, _DRIVER], capture_output=True)
    return asked.returncode == 0


EXACT = ["device=cuda", "processes=1", "deterministic=true", "compile=false"]


def assert_only_copies_surround_a_replay(calls, batch):
    """Between the last two replays in the simulated device's `calls`.

    `batch` holds the size in bytes of each tensor of a batch.
    """
    *_, start, end = (place for place, (call, _) in enumerate(calls) if call == "replay")
    step = calls[start + 1 : end]
    # The one wait is for the result of the step before, while the device works on this one.
    assert [call for call, _ in step] == ["download", "wait", *["upload"] * (len(batch) + 1)]
    (_, result), _, *uploads, (_, scalars) = step
    assert sorted(size for _, size in uploads) == sorted(batch)
    assert max(result, scalars) <= 128
