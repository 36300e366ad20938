"""A batch from a data worker is the batch that was made, in shared memory that is used again."""

import os

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

from samestep.loading.loader import Loader, load

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the readers are local functions")


@pytest.fixture(autouse=True)
def only_workers(monkeypatch):
    """Reading without them would give the right batches too."""
    monkeypatch.setattr(Loader, "_do_without_workers", lambda _, cause: pytest.fail(cause))


TABLE = torch.arange(400_000.0).view(40, -1)


class Tagged(torch.Tensor):
    pass


def of_every_kind(job):
    generator = torch.Generator().manual_seed(job)
    tokens = torch.randint(99, (8, 1000), generator=generator)
    pictures = torch.rand(4, 3, 40, 40, generator=generator)
    numbers = np.arange(job, job + 9000.0)
    return {
        "stacked": default_collate(list(pictures)),
        "from numpy": default_collate(list(pictures.numpy())),
        "small": default_collate([job, job + 1]),
        "scalar": torch.tensor(job, dtype=torch.bfloat16),
        "channels last": pictures.contiguous(memory_format=torch.channels_last),
        "inputs": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "one array twice": [torch.from_numpy(numbers[:3000]), torch.from_numpy(numbers)],
        "one small array twice": [torch.from_numpy(numbers[1:4]), torch.from_numpy(numbers[1:9])],
        "expanded": pictures[0, 0, 0].expand(500, -1),
        "row of a table": TABLE[job],
        "ragged": [torch.full((5000 * (job % 4) + n,), n) for n in range(3)],
        "flags": pictures > 0.5,
        "conjugate": torch.view_as_complex(pictures.view(-1, 2)).conj().resolve_conj(),
        "with gradient": pictures.clone().requires_grad_(),
        "subclass": pictures.clone().as_subclass(Tagged),
        "sparse": torch.eye(3).to_sparse(),
    }


def shared_files():
    return {m.path for m in psutil.Process().memory_maps() if "/torch_" in m.path}


def test_every_kind_of_tensor_arrives_as_it_was_made_even_if_all_are_kept():
    for job, batch in enumerate(list(load(of_every_kind, range(12), 2, pin=False))):
        expected = of_every_kind(job)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
        for name in batch.keys() - {"sparse", "ragged", "one array twice", "one small array twice"}:
            ours, theirs = batch[name], expected[name]
            assert (type(ours), ours.stride()) == (type(theirs), theirs.stride()), name
            assert ours.requires_grad == theirs.requires_grad
        assert batch["stacked"].data_ptr() % 64 == batch["small"].data_ptr() % 64 == 0
        batch["inputs"].zero_()
        assert not batch["targets"][:, :-1].any()


def filled(job):
    return default_collate([torch.full((10_000,), job)] * 2)


@pytest.mark.parametrize("keep", [lambda x: x[1, -3:], lambda x: x.numpy()[0], torch.detach])
def test_a_view_that_is_kept_is_never_written_over(keep):
    batches = enumerate(load(filled, range(40), 1, pin=False))
    kept = {job: keep(batch) for job, batch in batches if job % 7 == 0}
    assert all((part == job).all() for job, part in kept.items())


def test_what_a_worker_keeps_is_never_written_over():
    first = []

    def reader(job):
        first.append(None if first else filled(-1))
        return filled(job), first[0]

    for job, (own, constant) in enumerate(load(reader, range(12), 1, pin=False)):
        assert (own == job).all() and (constant == -1).all()


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_a_few_blocks_carry_all_batches_and_end_with_the_worker():
    before, seen = shared_files(), set()
    for _ in load(filled, range(50), 1, pin=False):
        seen |= shared_files()
    del _
    assert 1 <= len(seen - before) <= 5
    assert shared_files() <= before


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_blocks_that_no_longer_fit_are_given_up():
    before = shared_files()
    for job, batch in enumerate(load(lambda n: torch.ones(5000 * n), range(1, 40), 1, False), 1):
        assert batch.sum() == 5000 * job and len(shared_files() - before) <= 5


def test_a_forked_process_that_drops_its_copy_frees_nothing():
    batches = load(filled, range(12), 1, pin=False)
    first = next(batches)
    if (child := os.fork()) == 0:
        del first
        os._exit(0)
    os.waitpid(child, 0)
    assert [int(batch[0, 0]) for batch in batches] == list(range(1, 12))
    assert not first.any()
