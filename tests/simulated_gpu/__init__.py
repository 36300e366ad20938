"""A simulated CUDA device, so that the GPU path runs on a machine without one.

    pytest -m gpu                                            # uses it where there is no GPU
    PYTHONPATH=tests python -m simulated_gpu demo steps=20   # any command, in one process

Import it before torch. It needs Linux, g++ and a CUDA 13 build of torch, as PyPI's is; otherwise
the import raises an ImportError that says what is missing.

`runtime.cpp` takes the place of the CUDA runtime, so PyTorch believes in an H100 and runs its own
code for everything but the kernels: device and dtype checks, autocast, the caching and pinned
allocators, streams, generators, `CUDAGraph`, the autograd thread and the deterministic-mode alerts.
`kernels.py` computes the results, and has gloo stand in for NCCL. Each process sees one device.

It cannot show: races between streams (work is done at once), speed, a GPU's rounding or its
atomics, what cuDNN, cuBLAS, cuFFT and fused attention would do or allocate, Triton, or NCCL.

`computing(False)` skips the arithmetic, so that a full-size model can be tried in seconds, with
fused attention too. Its values are then meaningless.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path


def _headers():
    """CUDA's headers come with the packages that torch's CUDA build depends on."""
    wanted = {"nvidia-cuda-runtime": "nvidia/cu13", "triton": "triton/backends/nvidia"}
    if not any("cu13" in requirement for requirement in metadata.requires("torch")):
        raise ImportError(f"torch {metadata.version('torch')} is not a CUDA 13 build")
    try:
        return [metadata.distribution(n).locate_file(f"{p}/include") for n, p in wanted.items()]
    except metadata.PackageNotFoundError as error:
        raise ImportError(f"the package {error.name} is not installed") from error


def _load_runtime():
    if "torch" in sys.modules:
        raise ImportError("torch was imported before simulated_gpu")
    if sys.platform != "linux" or not shutil.which("g++"):
        raise ImportError("it needs Linux and g++")
    source, includes = Path(__file__).with_name("runtime.cpp"), [f"-I{h}" for h in _headers()]
    digest = hashlib.sha256(source.read_bytes() + str(includes).encode()).hexdigest()[:16]
    library = source.parent / "__pycache__" / f"runtime-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        staged = library.with_suffix(f".{os.getpid()}")
        flags = "-O1", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
        command = ["g++", *flags, *includes, source, "-o", staged]
        if (built := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise ImportError(f"g++ failed: {built.stderr}")
        staged.rename(library)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


runtime = _load_runtime()
runtime.sim_calls.restype = ctypes.c_char_p

from simulated_gpu import kernels  # noqa: E402

computing = kernels.computing
kernels.install()


def limit_memory(size=80 << 30):
    """Make the device this many bytes large."""
    runtime.sim_limit(ctypes.c_size_t(size))


def slow_replays(seconds=0.0):
    """Each replay still returns at once, but keeps the device busy for so long."""
    runtime.sim_replay_seconds(ctypes.c_double(seconds))


@contextmanager
def recording():
    """Afterwards the list holds what was sent to the device, as (call, bytes).

    The calls are kernel, upload, download, copy (within the device), wait, replay and exchange. The
    kernels with which PyTorch's `replay` hands its generators' seeds to the device are part of it.
    """
    calls = []
    runtime.sim_record(True)
    try:
        yield calls
    finally:
        lines = (line.split() for line in runtime.sim_calls().decode().splitlines())
        calls += [(call, int(size)) for call, size in lines]
        runtime.sim_record(False)
