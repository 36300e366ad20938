"""What `auto` makes of machines with GPUs, as far as a CPU can show."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import summary
from tasks import PLAIN, Mixing, Plain

import samestep
from samestep.cluster import rendezvous


@pytest.fixture(params=["0", "1"])
def old_driver(monkeypatch, request):
    """PyTorch counts GPUs without starting CUDA, which then fails, as it does here."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", request.param)


def test_a_driver_that_is_too_old_means_the_cpu_and_a_warning_with_the_fix(old_driver, capsys):
    result = samestep.train(Plain, steps=1)
    assert (result.status, summary(result.run)["starts"][0]["processes"]) == ("finished", 1)
    assert capsys.readouterr().err.count("Update the NVIDIA driver") == 1
    assert samestep.evaluate(result.run) == result.metrics


def test_a_driver_that_is_too_old_refuses_device_cuda(old_driver):
    with pytest.raises(samestep.InputError, match=r"Update the NVIDIA driver.*device=cpu"):
        samestep.train(Plain, device="cuda")


@pytest.mark.slow
def test_more_gpus_than_a_batch_has_groups_for_stay_idle(monkeypatch, capsys):
    """The ranks themselves see no GPU, and train on the CPU."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    result = samestep.train(Mixing, batch_size=4, steps=1)
    assert (result.status, summary(result.run)["starts"][0]["processes"]) == ("finished", 2)
    assert "only 2 of the 8 GPUs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("affinity", "granted", "cores"),
    [
        (8, {"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "32"}, 8),
        (128, {"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "32"}, 8),
        (6, {"SLURM_CPUS_ON_NODE": "24"}, 6),
        (128, {"SLURM_CPUS_ON_NODE": "24"}, 6),
    ],
    ids=["bound", "unbound", "bound by default", "unbound by default"],
)
def test_under_srun_a_rank_has_the_cores_of_its_task(monkeypatch, affinity, granted, cores):
    tasks = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_NODEID": "0"}
    for name, value in (tasks | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"} | granted).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    assert rendezvous.own_cores() == cores


@pytest.mark.parametrize(
    ("cores", "warns"),
    [([], True), (["slurm.cpus=8"], False), (["slurm.options=--cpus-per-gpu=8"], False)],
)
def test_gpus_without_cores_get_a_warning(capsys, cores, warns):
    samestep.submit(PLAIN, "slurm.gpus=4", *cores, dry_run=True)
    assert ("Add slurm.cpus=" in capsys.readouterr().err) == warns


def test_nccls_own_error_is_shown():
    class Task(Plain):
        def forward(self, batch):
            raise torch.distributed.DistBackendError("NCCL error: Duplicate GPU detected")

    with pytest.raises(samestep.RunError, match="Duplicate GPU detected"):
        samestep.train(Task)


@pytest.mark.slow
@pytest.mark.parametrize(
    "message",
    [
        "FIND was unable to find an engine to execute this computation after trying 0 plans.",
        "GET was unable to find an engine to execute this computation",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "CUDA error: out of memory",
        "MPS backend out of memory (MPS allocated: 9.01 GB)",
    ],
)
def test_every_spelling_of_running_out_of_memory_halves_the_microbatch(message, capsys):
    class Task(Plain):
        fits = 4

        def forward(self, batch):
            if len(batch["x"]) > self.fits:
                raise RuntimeError(message)
            return super().forward(batch)

    assert samestep.train(Task, steps=1).status == "finished"
    assert "now microbatch=4" in capsys.readouterr().err
    Task.fits = 0
    with pytest.raises(samestep.RunError) as failure:
        samestep.train(Task, steps=1, run="never")
    assert message in str(failure.value)


def test_the_tests_for_the_cpu_and_their_processes_see_no_gpu():
    code = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "-1"
    assert not torch.cuda.is_available()


def test_a_run_leaves_the_environment_as_it_was(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    samestep.train(Plain, run=Path("run"), steps=1, compile=True)
    assert "TORCHINDUCTOR_CACHE_DIR" not in os.environ
