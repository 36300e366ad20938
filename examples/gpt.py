"""A small GPT on a mixture of code in tar shards and prose in a text file, with Muon and AdamW.

samestep demo examples/gpt.py:Gpt run=runs/gpt
samestep branch runs/gpt --step 200 run=runs/gpt-short steps=300

The second command cools the model down from the middle of the first. The demo's data is Python's
own library and manual. Yours goes into data=, as code/train/*.tar, code/val/*.tar and prose.txt.
"""

import io
import random
import tarfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import samestep
from samestep.data import Shards, mix

PADDING = 256


def window(sample, context):
    """`context + 1` bytes from anywhere in a document, padded if it is shorter."""
    start = random.randrange(max(1, len(sample["txt"]) - context))
    tokens = list(sample["txt"][start : start + context + 1])
    return torch.tensor(tokens + [PADDING] * (context + 1 - len(tokens)))


class Pages:
    def __init__(self, text, transform, size=1000):
        self.pages = [text[at : at + size] for at in range(0, len(text), size)]
        self.transform = transform

    def __len__(self):
        return len(self.pages)

    def __getitem__(self, index):
        return self.transform({"txt": self.pages[index]})


class Block(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(samestep.Task):
    class Config(samestep.Config):
        data: Path
        weights: tuple[float, float] = (3, 1)
        """Of code and of prose, in the training batches."""
        context: int = 96
        width: int = 64
        depth: int = 4
        batch_size = 32
        steps = 600
        optimizer = {"lr": 0.01, "weight_decay": 0.1, "clip_norm": 1.0}
        # In steps and not in per cent, so that a run of another length begins alike.
        schedule = {"name": "linear", "warmup": 20, "decay": 100}
        checkpoint = {"keep_every": 200}
        evaluate = {"every": 100, "at_start": True}

    def __init__(self, config):
        super().__init__(config)
        self.embedding = nn.Embedding(PADDING + 1, config.width)
        self.positions = nn.Parameter(torch.randn(config.context, config.width))
        self.blocks = nn.Sequential(*(Block(config.width) for _ in range(config.depth)))
        self.head = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, PADDING))

    def parameter_groups(self):
        """Muon suits the hidden matrices. The embeddings, the head and the vectors get AdamW."""
        hidden = [p for p in self.blocks.parameters() if p.ndim == 2]
        rest = [p for p in self.parameters() if p not in set(hidden)]
        return [
            {"name": "muon", "params": hidden, "optimizer": "muon"},
            {"name": "adamw", "params": rest, "weight_decay": 0.0},
        ]

    def dataset(self, split):
        """The last twentieth of the prose is for validation."""
        if split == "test":
            return None
        config, transform = self.config, partial(window, context=self.config.context)
        code = Shards(config.data / "code" / split, transform)
        text = (config.data / "prose.txt").read_bytes()
        cut = len(text) * 19 // 20
        if split == "train":
            return mix([code, Pages(text[:cut], transform)], config.weights)
        return {"code": code, "prose": Pages(text[cut:], transform)}

    def logits(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) + self.positions[: tokens.shape[1]]))

    def forward(self, tokens):
        return self.logits(tokens[:, :-1])

    def loss(self, logits, tokens):
        """Its weight counts the tokens, so the log's weight_per_second is tokens a second."""
        targets = tokens[:, 1:].flatten()
        loss = F.cross_entropy(logits.flatten(0, 1), targets, ignore_index=PADDING)
        return {"loss": loss, "weight": (targets != PADDING).sum()}

    def write_samples(self, folder):
        for name, prompt in {"code": b"    def ", "prose": b"The "}.items():
            tokens = torch.tensor([list(prompt)], device=self.positions.device)
            for _ in range(2 * self.config.context):
                odds = (self.logits(tokens[:, -self.config.context :])[:, -1] / 0.7).softmax(-1)
                tokens = torch.cat([tokens, odds.multinomial(1)], 1)
            text = bytes(tokens[0].tolist()).decode(errors="replace")
            (folder / f"{name}.txt").write_text(text, "utf-8")

    @classmethod
    def write_demo_data(cls, folder):
        from pydoc_data.topics import topics

        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # Topics overlap.
        (folder / "prose.txt").write_text("\n\n".join(paragraphs), "utf-8")
        modules = sorted(Path(random.__file__).parent.glob("[a-z]*.py"))
        for number in range(20):
            shard = folder / "code" / ("train" if number else "val") / f"{number:02}.tar"
            shard.parent.mkdir(parents=True, exist_ok=True)
            with tarfile.open(shard, "w") as tar:
                for module in modules[number::20]:
                    for at, page in enumerate(Pages(module.read_bytes(), None).pages):
                        member = tarfile.TarInfo(f"{module.stem}/{at}.txt")
                        member.size = len(page)
                        tar.addfile(member, io.BytesIO(page))
