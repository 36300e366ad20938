"""Which GPUs `auto` takes."""

import pytest
import torch
from helpers import summary
from tasks import Plain

import samestep

pytestmark = pytest.mark.gpu


def hardware(result):
    return summary(result.run)["starts"][0]["hardware"]


@pytest.mark.parametrize(
    ("built_for", "runs"),
    [
        (["sm_75", "sm_80"], True),
        (["sm_50", "compute_50"], True),
        (["sm_75", "sm_89", "sm_90a"], False),
        (["sm_100", "compute_120"], False),
    ],
)
def test_a_gpu_without_kernels_in_this_build_is_passed_over(monkeypatch, capsys, built_for, runs):
    torch.cuda.init()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    result = samestep.train(Plain, steps=1, processes=1, cuda_graph=False)
    assert (torch.cuda.get_device_name() in hardware(result)) == runs
    assert ("has no kernels for" in capsys.readouterr().err) != runs


def test_a_demo_takes_one_gpu_and_so_keeps_its_graph(monkeypatch):
    class Task(Plain):
        @classmethod
        def write_demo_data(cls, folder):
            pass

    torch.cuda.init()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", torch.cuda.manual_seed)
    assert hardware(samestep.demo(Task, steps=1, cuda_graph=True)).startswith("1 × ")
