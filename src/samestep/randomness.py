"""Every random number of a run, as a function of the seed and a place in the run."""

import logging
import math
import os
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.derivation import GOLDEN, MIX_ROUNDS, Stream, derive

log = logging.getLogger(__name__)

Shape = int | Sequence[int]


def seed_host(key: int) -> None:
    """Seed Python's, NumPy's and PyTorch's CPU generators."""
    seed_python_and_numpy(key)
    # `torch.manual_seed` also visits every accelerator, at a hundred times the cost.
    torch.default_generator.manual_seed(key)


def seed_python_and_numpy(key: int) -> None:
    random.seed(key)
    # NumPy and PyTorch run the same algorithm on 32 bits of seed, so each gets other bits.
    np.random.seed(key >> 31)


def seed_all(key: int, device: torch.device) -> None:
    """Seed the host's generators and the device's."""
    seed_host(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)
    elif device.type == "mps":
        torch.mps.manual_seed(key)


def host_state() -> tuple[Any, ...]:
    """Of the generators that `seed_host` seeds, in a form that compares with ==."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2], torch.get_rng_state().tolist()


@contextmanager
def generators_kept() -> Iterator[None]:
    """Afterwards the global generators are as they were."""
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        torch.cuda.set_rng_state_all(gpus)


class _Turns:
    """The right of one thread at a time to use the global generators."""

    def __init__(self) -> None:
        self._lock, self._thread = threading.Lock(), threading.local()
        if hasattr(os, "register_at_fork"):  # The thread that would release it is not copied.
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    @property
    def is_mine(self) -> bool:
        return getattr(self._thread, "has_turn", False)

    @contextmanager
    def taken(self) -> Iterator[None]:
        if self._lock.locked():
            log.warning(
                "Waiting for another thread's call of samestep, since threads share the random "
                "generators. Use processes to run side by side."
            )
        with self._lock:
            self._thread.has_turn = True
            try:
                yield
            finally:
                self._thread.has_turn = False


_turns = _Turns()


@contextmanager
def borrowing_generators() -> Iterator[None]:
    """For every public function that seeds the global generators.

    Other threads' calls wait, and the caller gets the generators back as they were: otherwise a
    random search would draw the same settings after each run. A call from inside a task is part
    of that task's run, and changes its streams as any other code there does.
    """
    if _turns.is_mine:
        yield
    else:
        with _turns.taken(), generators_kept():
            yield


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _mix(x: Tensor) -> Tensor:
    for shift, factor in MIX_ROUNDS:
        # int64 shifts keep the sign, so the mask makes this a logical shift.
        x = (x >> shift).bitwise_and_((1 << 64 - shift) - 1).bitwise_xor_(x).mul_(_signed(factor))
    return x


class Rng:
    """Random numbers on the device, for `Task.augment`.

    Every method returns `(samples, *shape)`. A sample's row depends only on the seed, the step,
    its place in the global batch and how many calls came before, so it is the same on any process
    and in any microbatch. Bounds may be tensors that broadcast against the result.
    """

    def __init__(self, keys: Tensor) -> None:
        """`Rng(torch.arange(8))` makes one for 8 samples, to try an augmentation by hand."""
        self._keys = keys
        self._calls = 0

    def _bits(self, shape: Shape) -> Tensor:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self._calls += 1
        streams = _mix(self._keys * _signed(GOLDEN) + derive(Stream.RNG_CALL, self._calls))
        offsets = torch.arange(math.prod(shape), device=streams.device) * _signed(GOLDEN)
        return _mix(streams[:, None] + offsets).reshape(len(streams), *shape)

    def _unit(self, shape: Shape) -> Tensor:
        """Uniform on (0, 1). With 23 bits, adding a half is exact and neither end is reached."""
        return ((self._bits(shape) & (2**23 - 1)).float() + 0.5) / 2**23

    def uniform(
        self, low: float | Tensor = 0.0, high: float | Tensor = 1.0, shape: Shape = ()
    ) -> Tensor:
        """float32, uniform between `low` and `high`."""
        return self._unit(shape) * (high - low) + low

    def normal(
        self, mean: float | Tensor = 0.0, std: float | Tensor = 1.0, shape: Shape = ()
    ) -> Tensor:
        """float32, Gaussian."""
        return torch.erfinv(2 * self._unit(shape) - 1) * (math.sqrt(2) * std) + mean

    def integers(self, low: int | Tensor, high: int | Tensor, shape: Shape = ()) -> Tensor:
        """int64, from `low` up to but not including `high`."""
        return (self._bits(shape) & (2**62 - 1)) % (high - low) + low

    def beta(self, a: float, b: float, shape: Shape = ()) -> Tensor:
        """float32, from the Beta(a, b) distribution."""
        if a <= 0 or b <= 0:
            raise ValueError(f"rng.beta needs positive parameters, not {a} and {b}")
        return torch.sigmoid(self._log_gamma(a, shape) - self._log_gamma(b, shape))

    def _log_gamma(self, alpha: float, shape: Shape) -> Tensor:
        """The logarithm of a Gamma(alpha) draw, by Marsaglia and Tsang (2000).

        A fixed number of tries keeps the shapes fixed. All eight fail less than once in 10¹⁰.
        """
        tries = (*((shape,) if isinstance(shape, int) else shape), 8)
        d = alpha + 1 - 1 / 3
        x = self.normal(shape=tries)
        v = (1 + x / math.sqrt(9 * d)).clamp_min(1e-6) ** 3
        accepted = self._unit(tries).log() < x * x / 2 + d * (1 - v + v.log())
        first = accepted.int().argmax(-1, keepdim=True)
        return (d * v.gather(-1, first).squeeze(-1)).log() + self._unit(shape).log() / alpha
