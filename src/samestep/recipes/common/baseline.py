"""The untrained encoder that a pre-trained one has to beat."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samestep.recipes.common.pictures import draw_embedding_maps
from samestep.recipes.common.scores import number_labels


class RandomEncoder:
    """Embeddings from random weights, which depend on the seed alone.

    It is not a module, so it stays out of a task's parameters and checkpoints. It is built on
    first use, and embeds each sample once however often the run is evaluated.
    """

    def __init__(self, build: Callable[[], nn.Module], seed: int) -> None:
        self._build = build
        self._seed = seed
        self._encoder: nn.Module | None = None
        self._known: dict[Hashable, Tensor] = {}

    def embed(
        self, keys: Sequence[Hashable], run: Callable[[nn.Module], Tensor], device: torch.device
    ) -> Tensor:
        """One row for each key, on the CPU. `run(encoder)` embeds the batch that `keys` name."""
        if any(key not in self._known for key in keys):
            if self._encoder is None:
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(self._seed)
                    self._encoder = self._build().eval().requires_grad_(False)
            rows = run(self._encoder.to(device)).float().cpu()
            self._known.update(zip(keys, rows, strict=True))
        return torch.stack([self._known[key] for key in keys])


def draw_beside_random(rows: Mapping[str, Any], shown: Tensor, folder: Path) -> None:
    """Map the "random_embedding" and the "embedding" of some rows, coloured by "label"."""
    classes, labels = number_labels(rows["label"])
    maps = {"Random encoder": rows["random_embedding"], "Pre-trained": rows["embedding"]}
    maps = {title: embeddings[shown] for title, embeddings in maps.items()}
    draw_embedding_maps(folder / "embeddings.png", maps, labels[shown], classes)
