"""A task on a mixture of packed shards and packed lists, for the tests of `index_at`."""

import numpy as np
import torch
from tasks import Plain, Points

from samestep.data import Shards, by_length, fold, mix, pack


class Noisy:
    """A transform that draws from a generator of its own, and from torch's."""

    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self, sample):
        number = int(sample["txt"])
        x = torch.arange(6.0).add(number).sin() + 0.1 * torch.randn(6) + self.generator.random()
        return {"x": x, "label": number % 3, "index": number}


class Composed(Plain):
    """Reads the shards in web/. A row is the mean of a pack's samples."""

    def dataset(self, split):
        sources = Shards("web", Noisy()), Points(20, 0, noise=0.1)
        packs = [pack(source, np.arange(len(source)) % 4 + 1, 5) for source in sources]
        mixture = mix(packs, [3, 1])
        batched = by_length(mixture, np.arange(len(mixture)) % 7, self.config.batch_size)
        return dict(zip(("train", "val"), fold(batched, 0, 4), strict=True)).get(split)

    def collate(self, samples):
        rows = [torch.stack([sample["x"] for sample in each]).mean(0) for each in samples]
        firsts = {key: torch.tensor([x[0][key] for x in samples]) for key in ("label", "index")}
        return {"x": torch.stack(rows), **firsts}
