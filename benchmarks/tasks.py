"""Tasks so small that only the trainer's own cost shows."""

import hashlib
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import samestep

_FEATURES, _CLASSES, _ROWS = 16, 4, 4096


class Points:
    """Any number of samples, from one small table."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._inputs = torch.randn(_ROWS, _FEATURES, generator=torch.Generator().manual_seed(0))
        self._labels = self._inputs[:, :_CLASSES].argmax(1)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._inputs[index % _ROWS], self._labels[index % _ROWS]


class Tiny(samestep.Task):
    class Config(samestep.Config):
        samples: int = 50_000
        schedule = {"name": "constant"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.net = nn.Sequential(nn.Linear(_FEATURES, 32), nn.ReLU(), nn.Linear(32, _CLASSES))

    def dataset(self, split: str) -> Points:
        return Points(self.config.samples)

    def forward(self, batch: Any) -> Tensor:
        return self.net(batch[0])

    def loss(self, output: Tensor, batch: Any) -> Tensor:
        return functional.cross_entropy(output, batch[1])


class Bulky(Tiny):
    """Has dropout and a large checkpoint, and notes what each step was given."""

    class Config(Tiny.Config):
        megabytes: int = 200
        pause: float = 0.0
        """Seconds that each step waits, as it would for a GPU."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.net.insert(2, nn.Dropout(0.1))
        bulk = [torch.rand(250_000) for _ in range(config.megabytes)]
        self.bulk = nn.ParameterList(bulk).requires_grad_(False)
        self._batches: dict[int, str] = {}

    def forward(self, batch: Any) -> Tensor:
        time.sleep(self.config.pause)
        self._batches[int(self.step)] = _digest(batch[0])
        return super().forward(batch)

    def after_step(self, output: Tensor) -> None:
        """Weights that never change would be stored only once, while the peers write them all."""
        for tensor in self.bulk:
            tensor.data[0] += 1

    def result(self) -> tuple[dict[int, str], str]:
        """Digests of each step's batch, and of the final weights."""
        return self._batches, _digest(nn.utils.parameters_to_vector(self.net.parameters()))


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest()
