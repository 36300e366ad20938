"""A byte-level language model on one memory-mapped text file, with a document on each line.

samestep train examples/language_model.py:LanguageModel data=corpus.txt
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import samestep

NEWLINE, PADDING = ord("\n"), 256


class Lines:
    """Each line as `context + 1` tokens: a newline to start from, its bytes, then padding."""

    def __init__(self, path, spans, context):
        self.path, self.spans, self.context = path, spans, context

    def __len__(self):
        return len(self.spans)

    def __getitem__(self, index):
        start, stop = self.spans[index]
        # Mapped here, because a stored map would be copied whole into each spawned worker.
        line = np.memmap(self.path, mode="r")[start:stop][: self.context]
        return torch.tensor([NEWLINE, *line.tolist()] + [PADDING] * (self.context - len(line)))


class LanguageModel(samestep.Task):
    class Config(samestep.Config):
        data: Path
        context: int = 256
        width: int = 256
        depth: int = 4
        steps = 5000
        optimizer = {"weight_decay": 0.1, "clip_norm": 1.0}
        schedule = {"warmup": "5%"}

    def __init__(self, config):
        super().__init__(config)
        width = config.width
        self.embedding = nn.Embedding(PADDING + 1, width)
        self.positions = nn.Parameter(torch.randn(config.context, width) * 0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
            for _ in range(config.depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, PADDING + 1, bias=False)
        self.head.weight = nn.init.normal_(self.embedding.weight, std=0.02)  # Tied.
        future = nn.Transformer.generate_square_subsequent_mask(config.context)
        self.register_buffer("future", future, persistent=False)

    def dataset(self, split):
        """The last twentieth of the lines is for validation."""
        text = np.memmap(self.config.data, mode="r")
        ends = np.append(np.flatnonzero(text[:-1] == NEWLINE) + 1, len(text))
        spans = np.stack([np.append(0, ends[:-1]), ends], axis=1)
        train, val = np.split(spans, [len(spans) * 19 // 20])
        chosen = {"train": train, "val": val}.get(split)
        return None if chosen is None else Lines(self.config.data, chosen, self.config.context)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x, self.future, is_causal=True)
        return self.head(self.norm(x))

    def loss(self, logits, tokens):
        """A mean over tokens. Its weight keeps it one across microbatches and processes."""
        targets = tokens[:, 1:].flatten()
        loss = F.cross_entropy(logits.flatten(0, 1), targets, ignore_index=PADDING)
        return {"loss": loss, "weight": (targets != PADDING).sum()}
