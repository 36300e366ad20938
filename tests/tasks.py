"""Small tasks for the engine's tests.

Faults are switched on through the environment, which no run remembers, so that one launch of a
run can have a fault and the next not.
"""

import json
import os
import random
import signal
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep

CLOCK = []


def switch(name, default=None):
    return json.loads(os.environ.get(f"TOY_{name}", "null")) or default


def rank():
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))


class Points:
    """Six numbers, a class of three, and a mask over five outputs. `noise` uses every generator."""

    def __init__(self, count, seed, noise=0.0):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(count, 6, generator=generator)
        self.mask = torch.rand(count, 5, generator=generator) < torch.rand(
            count, 1, generator=generator
        )
        self.noise, self.training = noise, seed == 0
        self.stored = np.random.default_rng()
        self.fingerprint = switch("FINGERPRINT", "first")

    def __len__(self):
        return len(self.x)

    def source(self, index):
        return f"{'train' if self.training else 'val'}/{index}.dat"

    def __getitem__(self, index):
        if index in switch("UNREADABLE" if self.training else "UNREADABLE_VAL", ()):
            raise OSError("bad header")
        if self.training and (log := switch("READ_LOG")):
            with open(log, "a") as file:
                print(index, file=file)
        x = self.x[index].clone()
        if self.noise:
            draws = [random.random(), np.random.rand(), torch.rand(()).item(), self.stored.random()]
            x[:4] += self.noise * torch.tensor(draws)
        label = int(self.x[index, :3].argmax())
        return {"x": x, "label": label, "mask": self.mask[index], "index": index}


class Plain(samestep.Task):
    """No dropout and no batch statistics, so its gradient is the same however it is divided."""

    class Config(samestep.Config):
        samples: int = 64
        val_samples: int = 21
        noise: float = 0.0
        width: int = 16
        data: Path | None = None
        batch_size = 8
        steps = 12
        optimizer = {"lr": 0.02}
        log = {"every": 1}
        evaluate = {"every": None}

    presets = {"wide": {"width": 32, "optimizer": {"lr": 0.5, "momentum": 0.5}, "epochs": 2}}

    def __init__(self, config):
        super().__init__(config)
        if other_seed := switch("INIT"):
            torch.manual_seed(other_seed)
        self.net = self.layers(config.width)

    def layers(self, width):
        return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 5))

    def modules_to_shard(self):
        return [m for m in self.net if isinstance(m, nn.Linear | nn.Conv2d) and switch("SHARD")]

    def dataset(self, split):
        if split == "train":
            return Points(switch("SAMPLES", self.config.samples), 0, self.config.noise)
        return (
            Points(self.config.val_samples, 1)
            if split == "val" and self.config.val_samples
            else None
        )

    def forward(self, batch):
        self.misbehave(len(batch["x"]))
        return self.net(batch["x"])

    def loss(self, output, batch):
        loss = F.cross_entropy(output, batch["label"])
        if self.training and self.at("NAN"):
            loss = loss * float("nan")
        return {"loss": loss, "size": output.abs().mean()}

    def predict(self, batch):
        logits = self.net(batch["x"])
        return {"logits": logits, "label": batch["label"], "index": batch["index"]}

    def score(self, rows):
        right = (rows["logits"].argmax(1) == rows["label"]).double().mean()
        scripted = switch("SCORES", {}).get(str(int(self.step)))
        return {"accuracy": right, "count": len(rows["index"]), "scripted": scripted}

    def at(self, name):
        """Whether the fault `name` is set for this step, and for this process if one is named."""
        steps = switch(name, ())
        return bool(steps) and int(self.step) in steps and switch("RANK", [rank()]) == [rank()]

    def misbehave(self, size):
        if not self.training:
            return
        if size > switch("MEMORY", size) or (self.at("LATE_OOM") and size > 2):
            raise torch.OutOfMemoryError("out of memory")
        if self.at("RAISE"):
            raise KeyError("the task's own error")
        if self.at("SIGNAL"):
            os.kill(os.getpid(), signal.SIGTERM)
        if self.at("HANG"):
            Path(f"hanging-{os.getpid()}").touch()
            time.sleep(600)
        if (slow := switch("SLOW")) and self.step >= slow["from"] and Path(slow["while"]).exists():
            time.sleep(0.2)


class Busy(Plain):
    """Everything that makes a resume hard: dropout, statistics, augmentation, its own state."""

    class Config(Plain.Config):
        noise = 0.1
        schedule = {"warmup": 2}

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("centre", torch.zeros(5))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def layers(self, width):
        hidden = nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3)
        deep = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        return nn.Sequential(*hidden, *deep, nn.Linear(width, 5))

    def augment(self, batch, rng):
        return {**batch, "x": batch["x"] + rng.normal(0, 0.1, 6)}

    def forward(self, batch):
        return super().forward(batch) - self.centre

    def after_step(self, output):
        self.centre.lerp_(output.float().mean(0), 0.1)
        self.updates = self.updates + 1


class Masked(Plain):
    """A mean over a mask. Some samples have nothing in it."""

    def loss(self, output, batch):
        weight = batch["mask"].sum()
        return {"loss": ((output - 1).square() * batch["mask"]).sum() / weight, "weight": weight}


class Contrastive(Plain):
    """Couples samples, reads the batch's labels, and has a parameter that only the loss uses."""

    whole_batch_loss = True

    def __init__(self, config):
        super().__init__(config)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("seen", torch.zeros(config.batch_size, 5))

    def forward(self, batch):
        return {"a": self.net(batch["x"]), "b": self.net(batch["x"].flip(1))}

    def loss(self, output, batch):
        logits = output["a"] @ output["b"].T / self.temperature
        same = (batch["label"][:, None] == batch["label"]).float()
        return F.cross_entropy(logits, same / same.sum(1, keepdim=True))

    def after_step(self, output):
        self.seen.copy_(output["a"])


class Gated(Plain):
    """One layer serves only some samples, so some processes and some steps do not use it."""

    def __init__(self, config):
        super().__init__(config)
        self.rare = nn.Linear(6, 5)

    def forward(self, batch):
        output, rare = self.net(batch["x"]), batch["index"] % 11 == 0
        return output + self.rare(batch["x"]) * rare[:, None] if rare.any() else output


class Normed(Plain):
    sync_batch_norm = True

    def layers(self, width):
        return nn.Sequential(
            nn.Linear(6, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 5)
        )


class Patchy(Normed, Masked):
    """Shares statistics with processes whose samples may all be masked out."""

    def loss(self, output, batch):
        mask = batch["mask"] & (batch["index"] < 20)[:, None]
        result = super().loss(output.float(), batch | {"mask": mask})
        return result | {"loss": result["loss"] / 10}  # fp16 then drops no step.


class Mixing(Plain):
    """Mixes neighbours, with numbers drawn on the device."""

    group_size = 2

    def augment(self, batch, rng):
        pairs = batch["x"].unflatten(0, (-1, 2))
        share = rng.beta(0.5, 0.5, 1)
        return {**batch, "x": share * batch["x"] + (1 - share) * pairs.flip(1).flatten(0, 1)}


class Convolutional(Busy):
    """Fit for a CUDA graph."""

    def layers(self, width):
        image = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width)
        mixed = nn.ReLU(), nn.Conv2d(width, 4, 3, padding=1), nn.Flatten(), nn.Dropout(0.2)
        return nn.Sequential(*image, *mixed, nn.Linear(24, 5))


class Counting(Plain):
    """Counts, for each step, the gloo reductions as large as the gradient."""

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("exchanges", torch.zeros(config.steps))

    def augment(self, batch, rng):
        if not torch.autograd._profiler_enabled():
            self.profiler = torch.profiler.profile(record_shapes=True)
            self.profiler.start()
        return batch

    def after_step(self, output):
        self.profiler.stop()
        size = [[sum(p.numel() for p in self.parameters())]]
        found = [e for e in self.profiler.events() if e.name == "gloo:all_reduce"]
        self.exchanges[self.step - 1] = sum(e.input_shapes == size for e in found)


class Recomputing(Plain):
    def forward(self, batch):
        hidden = self.net[:2](batch["x"])
        return checkpoint(self.net[2], hidden, use_reentrant=True)


class Recurring(Plain):
    """One layer gets its gradient in three pieces."""

    def layers(self, width):
        return nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 5))

    def forward(self, batch):
        hidden = self.net[0](batch["x"])
        for _ in range(3):
            hidden = checkpoint(self.net[1], hidden.tanh(), use_reentrant=True)
        return hidden


class Embedded(Plain):
    """Has a sparse gradient, a sparse buffer and a buffer that `initialize` fills."""

    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(128, 5, sparse=True)
        self.register_buffer("links", torch.eye(5).flip(0).to_sparse())
        self.register_buffer("shift", None)

    def initialize(self):
        self.shift = torch.randn(5)

    def forward(self, batch):
        output = self.net(batch["x"]) + self.table(batch["index"]) + self.shift
        return (self.links @ output.T).T

    def predict(self, batch):
        return super().predict(batch) | {"logits": self(batch)}


class Thawing(Plain):
    """Its first weight trains from step 4, and that layer's bias from step 7 to step 9."""

    def __init__(self, config):
        super().__init__(config)
        self.net[0].requires_grad_(False)

    def forward(self, batch):
        if self.training and self.step == 7:
            self.net[0].bias.requires_grad_(True)
        return super().forward(batch)

    def after_step(self, output):
        if self.step == 3:
            self.net[0].weight.requires_grad_(True)
        if self.step == 9:
            self.net[0].bias.requires_grad_(False)


class Adversarial(Plain):
    """A critic with a gradient penalty, and a generator that learns in every second step."""

    def __init__(self, config):
        super().__init__(config)
        self.critic = self.critic_layers()

    def critic_layers(self):
        return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))

    def parameter_groups(self):
        return [
            {"params": self.critic.parameters(), "phase": "critic"},
            {"params": self.net.parameters(), "phase": "generator", "every": switch("EVERY", 2)},
        ]

    def forward(self, batch, phase):
        if phase == switch("PHASE", phase):
            self.misbehave(len(batch["x"]))
        fake, real = self.net(batch["x"]), batch["mask"].float()  # Neither is detached.
        if phase == "generator":
            return {"fake": self.critic(fake)}
        between = (fake + real).detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return {"fake": self.critic(fake), "real": self.critic(real), "slope": slope.norm(dim=1)}

    def loss(self, output, batch, phase):
        loss = -output["fake"].mean()
        if phase == "critic":
            loss = (output["slope"] - 1).square().mean() - output["real"].mean() - loss
        is_spoilt = self.training and self.at("NAN") and phase == switch("PHASE", phase)
        return loss * float("nan") if is_spoilt else loss


class NoisyAdversarial(Adversarial):
    """With dropout, and statistics over all processes, in both players."""

    sync_batch_norm = True

    def layers(self, width):
        return nn.Sequential(*Normed.layers(self, width), nn.Dropout(0.2))

    def critic_layers(self):
        hidden = nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2)
        return nn.Sequential(*hidden, nn.Linear(8, 1, bias=False))


class Orthogonal(Plain):
    """Muon for the first matrix, and optimizer.name for the rest."""

    def parameter_groups(self):
        first, *rest = self.parameters()
        return [{"params": rest[:1]}, {"params": first, "optimizer": "muon"}, {"params": rest[1:]}]


class Reducing(Plain):
    """Sums over the processes when there are several, as torchmetrics and DETR's loss do."""

    def total(self, count):
        total = torch.tensor(count)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(total)
        return total

    def initialize(self):
        self.total(1)

    def predict(self, batch):
        return super().predict(batch) | {"size": self.total(1).expand(len(batch["x"]))}

    def score(self, rows):
        return {"count": self.total(len(rows["index"])), "size": rows["size"].max()}


class Restless(Busy):
    """Draws from every generator, and changes a buffer, wherever a task can."""

    sync_batch_norm = True

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("last", torch.zeros(6))
        nn.utils.parametrizations.spectral_norm(self.net[4])

    def collate(self, samples):
        return super().collate(random.sample(samples, len(samples)))

    def augment(self, batch, rng):
        noise = torch.randn_like(batch["x"]) * random.random() * np.random.rand()
        x = super().augment(batch, rng)["x"] + 0.1 * (noise + self.last)
        self.last.copy_(x[0])
        return {**batch, "x": x}

    def forward(self, batch):
        return super().forward(batch) * (2 if torch.distributed.is_initialized() else 1)

    def loss(self, output, batch):
        rare = {"rare": output[0, 0]} if batch["index"][0] % 3 == 0 and self.training else {}
        return super().loss(output, batch) | rare

    def after_step(self, output):
        super().after_step(output)
        self.centre += 0.01 * output[len(output) // 2]
        self.net[0].bias += 1e-3 * (torch.randn_like(self.net[0].bias) + self.net[1].running_mean)


class Exchanging(Reducing):
    def forward(self, batch):
        torch.distributed.all_reduce(torch.ones((), device=batch["x"].device))
        return super().forward(batch)


class Ragged(Convolutional):
    """A batch with sample 5 has another shape, as padding to the longest gives."""

    def collate(self, samples):
        padding = torch.zeros(len(samples), 1 + any(sample["index"] == 5 for sample in samples))
        return super().collate(samples) | {"padding": padding}


class Lopsided(Gated):
    """Only the second process uses a layer. With SPOIL, that one cannot be captured."""

    def forward(self, batch):
        if rank() == 1 and switch("SPOIL") and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not in a capture")
        return self.net(batch["x"]) + (self.rare(batch["x"]) if rank() == 1 else 0)


class Clocked(Convolutional):
    """Sets the rehearsal's clock: a replay takes a second, and an eager step EAGER seconds."""

    def __init__(self, config):
        super().__init__(config)
        import_module("samestep.engine.rehearsal").time = SimpleNamespace(
            perf_counter=lambda: CLOCK.append(1) or sum(CLOCK)
        )

    def forward(self, batch):
        CLOCK.append(switch("EAGER") - 1)
        return super().forward(batch)


class Stacked(Plain):
    """To be sharded: nested, tied and checkpointed blocks, a scalar, one row, and a teacher.

    Its evaluation calls the blocks as often as a batch needs, and one process draws with them.
    """

    def __init__(self, config):
        super().__init__(config)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)) for _ in range(4)
        )
        self.blocks[3][0].weight = self.blocks[2][0].weight
        self.gate, self.temperature = nn.Linear(5, 1), nn.Parameter(torch.tensor(0.9))
        self.teacher = nn.Linear(6, config.width).requires_grad_(False)
        self.blocks[1].requires_grad_(False)

    def modules_to_shard(self):
        return [*self.blocks, self.blocks[0][2]]

    def augment(self, batch, rng):
        return batch | {"x": batch["x"] + 0.1 * self.teacher(batch["x"])[:, :6]}

    def forward(self, batch):
        hidden = super().forward(batch)
        for block in self.blocks:
            hidden = hidden + checkpoint(block, hidden, use_reentrant=False)
        return hidden

    def loss(self, output, batch):
        return super().loss(output * self.gate(output).sigmoid() / self.temperature, batch)

    def after_step(self, output):
        student = self.net[0].weight
        self.teacher.weight.data = 0.9 * self.teacher.weight.data + student / float(student.norm())
        self.blocks[1].requires_grad_(bool(self.step >= 3))
        if self.at("FULL_DISK"):
            resource = import_module("resource")
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    def generate(self, x, rounds):
        hidden = self.net(x)
        for number in range(rounds):
            hidden = self.blocks[number % 4](hidden)
        return hidden

    def predict(self, batch):
        drawn = self.generate(batch["x"], int(batch["index"][0]) % 5)
        return super().predict(batch) | {"drawn": drawn}

    def score(self, rows):
        if self.at("BAD_SCORE"):
            raise KeyError("the score's own error")
        return super().score(rows) | {"drawn": rows["drawn"].mean()}

    def predict_dataset(self, inputs):
        return self.dataset("val")

    def write_samples(self, folder):
        x = torch.ones(6, device=self.step.device, requires_grad=True)
        (slope,) = torch.autograd.grad(self.generate(x, 3).sum(), x)
        (folder / "slope.txt").write_text(str(float(slope.sum())))


class Remembering(Plain):
    """A recurrent layer keeps a list of its weights. It also names itself to be sharded."""

    def __init__(self, config):
        super().__init__(config)
        self.memory = nn.LSTM(3, 3, batch_first=True)

    def modules_to_shard(self):
        return [self, self.memory]

    def forward(self, batch):
        return self.net(self.memory(batch["x"].view(-1, 2, 3))[0].flatten(1))


class Viewing(Plain):
    """Its layers return views, which the next change in place."""

    def layers(self, width):
        hidden = nn.Unflatten(1, (2, 3)), nn.Linear(3, width), nn.ReLU(inplace=True)
        return nn.Sequential(*hidden, nn.Linear(width, 4), nn.ReLU(inplace=True), nn.Flatten())


class Misused(Stacked):
    """Does to a sharded model what MISUSE names."""

    def __init__(self, config):
        super().__init__(config)
        self.spare = nn.Parameter(torch.zeros(5))
        self.listed = list(self.parameters())

    def parameter_groups(self):
        is_stale = switch("MISUSE") == "stale"
        return [{"params": self.listed}] if is_stale else super().parameter_groups()

    def forward(self, batch):
        output, block, misuse = super().forward(batch), self.blocks[0], switch("MISUSE")
        if misuse == "calls" and rank() == 1:
            output = block(output)
        elif misuse == "uses" and rank() == 1:
            output = output + self.spare
        elif misuse == "method":
            output = block.forward(output)
        elif misuse == "penalty":
            torch.autograd.grad(block(output).sum(), output, create_graph=True)
        elif misuse == "changes":
            self.teacher.weight.data.mul_(0.9)
        elif misuse == "assigns":
            block[0].weight.data = 0.9 * block[0].weight.data
        return output


class Accumulating(Plain):
    seen = 0

    def predict(self, batch):
        self.seen += len(batch["x"])
        return super().predict(batch)

    def score(self, rows):
        seen, self.seen = self.seen, 0
        return {"seen": seen}


class Unlabelled(Plain):
    """Validation sample 9 has no label."""

    def loss(self, output, batch):
        if not self.training and 9 in batch["index"]:
            raise ValueError("label out of range")
        return super().loss(output, batch)


class Typed(Plain):
    class Config(Plain.Config):
        name: str = "x"
        note: str | None = None
        words: list[str] = []
        sizes: tuple[int, ...] = ()
        stride: Literal[1, 2] = 1
        ratio: float = 1.0
        table: dict[str, float] = {}
        verbose: Annotated[bool, samestep.Free] = False


PLAIN, BUSY, TYPED = (f"{__file__}:{name}" for name in ("Plain", "Busy", "Typed"))
