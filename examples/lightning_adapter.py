"""Run a plain LightningModule: one optimiser, and map-style data. The rest is refused by name.

    class Mine(LightningTask):
        def make_module(self):
            return MyLightningModule()

samestep train mine.py:Mine batch_size=32 epochs=5

What the Trainer's arguments did becomes settings. Training data is always shuffled, in samestep's
order, and an epoch drops its incomplete last batch.
"""

import inspect
from functools import partial

import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

import samestep

SUPPORTED = {
    "training_step",
    "validation_step",
    "configure_optimizers",
    "train_dataloader",
    "val_dataloader",
}


def refuse(feature, fix="Take it out, or write a samestep.Task of your own"):
    raise samestep.InputError(f"The Lightning adapter does not support {feature}. {fix}.")


class Absent:
    """Stands for the Trainer or for `batch_idx`, and refuses any use."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # Copying and pickling look for these.
            raise AttributeError(attribute)
        refuse(f"{self._name}.{attribute}")

    def _used(self, *_):
        refuse(self._name)

    __hash__ = object.__hash__
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = __add__ = __radd__ = _used
    __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = _used


class AbsentIndex(Absent):
    __bool__ = Absent._used


def hooks_of(module):
    """The names of Lightning's own that the module overrides, under either of its package names."""
    base = next((c for c in type(module).__mro__ if c.__name__ == "LightningModule"), None)
    if base is None:
        refuse(f"a {type(module).__name__} from make_module()", "Return a LightningModule")
    names = {name for name in dir(base) if name[0] != "_"} - set(dir(nn.Module))
    find = inspect.getattr_static
    return {name for name in names if find(module, name) is not find(base, name)}


def log_into(logged, name, value, *positional, reduce_fx="mean", **options):
    """In place of `self.log`. samestep logs a batch's values, and a validation's means."""
    if isinstance(value, nn.Module):
        refuse(f"logging the metric object {name!r}", "Compute it in predict() and score()")
    if reduce_fx not in ("mean", torch.mean):
        refuse(f"the reduce_fx of {name!r}", "Compute it in predict() and score()")
    logged["logged_weight" if name == "weight" else name] = value  # "weight" would scale the loss.


class LightningTask(samestep.Task):
    class Config(samestep.Config):
        schedule = {"name": "constant"}
        precision = "fp32"

    channels_last = False
    ignored_hooks = ()
    """The names of hooks that need not run, such as "test_step"."""

    def make_module(self):
        refuse("a task without make_module(self)", "Define it, to return the LightningModule")

    def loader(self, split):
        """Override this to use the DataLoaders of a LightningDataModule, or any others."""
        hook = f"{split}_dataloader"
        return getattr(self.lightning, hook)() if hook in self.hooks else None

    def __init__(self, config):
        super().__init__(config)
        self.lightning = module = self.make_module()
        self.hooks = hooks_of(module)
        if others := sorted(self.hooks - SUPPORTED - set(self.ignored_hooks)):
            refuse(", ".join(others), "Take each out, or name it in the task's ignored_hooks")
        if not module.automatic_optimization:
            refuse("automatic_optimization=False")
        if missing := {"training_step", "configure_optimizers"} - self.hooks:
            refuse(f"a module without {' and '.join(sorted(missing))}", "Define it")
        module.trainer = Absent("trainer")
        self.in_eval_mode = [name for name, part in self.named_modules() if not part.training]

    def train(self, mode=True):
        """Lightning leaves in eval mode whatever starts so."""
        super().train(mode)
        for name in self.in_eval_mode:
            self.get_submodule(name).training = False
        return self

    def to(self, *arguments, **options):
        self.lightning.to(*arguments, **options)  # Only this updates its `device`.
        return super().to(*arguments, **options)

    def load_weights(self, state):
        """From a .ckpt, or from another run of this task."""
        super().load_weights(
            {f"lightning.{key.removeprefix('lightning.')}": value for key, value in state.items()}
        )

    def dataset(self, split):
        validates = split == "val" and "validation_step" in self.hooks
        if not (split == "train" or validates) or (loader := self.loader(split)) is None:
            return None
        if not isinstance(loader, torch.utils.data.DataLoader):
            refuse(f"a {type(loader).__name__} as the {split} loader", "Return one DataLoader")
        if isinstance(loader.dataset, IterableDataset):
            refuse("an IterableDataset")
        sampler = loader.sampler
        shuffles = type(sampler) is RandomSampler and not sampler.replacement
        if not (shuffles or type(sampler) is SequentialSampler) or len(sampler) != len(
            loader.dataset
        ):
            refuse(f"the sampler {type(sampler).__name__}", "For weights, use sample_weights()")
        if type(loader.batch_sampler) is not BatchSampler or loader.batch_size is None:
            refuse("a batch_sampler, or batch_size=None")
        if loader.worker_init_fn is not None:
            refuse("worker_init_fn", "samestep seeds each sample itself")
        if loader.collate_fn is not default_collate and type(self).collate is samestep.Task.collate:
            refuse("a collate_fn in the loader", "Call it from the task's collate(self, samples)")
        if split == "train" and loader.batch_size != self.config.batch_size:
            refuse("two batch sizes", f"Set batch_size={loader.batch_size}, as the loader has")
        return loader.dataset

    def make_optimizer(self, groups):
        match self.lightning.configure_optimizers():
            case {"lr_scheduler": _} | [{"lr_scheduler": _}] | [[_], [_, *_]]:
                refuse("an lr_scheduler", "Take it out, and use the schedule.* settings")
            case {"optimizer": one} | [{"optimizer": one}] | [[one], []] | [one] | one:
                if not isinstance(one, torch.optim.Optimizer):
                    refuse("several optimisers, or none", "Return one from configure_optimizers")
                return one

    def forward(self, batch):
        """The step computes the loss too, which `loss` then only passes on."""
        module, logged = self.lightning, {}
        step = module.training_step if self.training else module.validation_step
        names = list(inspect.signature(step).parameters)
        if "dataloader_iter" in names:
            refuse("dataloader_iter")
        module.log = partial(log_into, logged)
        try:
            result = step(batch, AbsentIndex("batch_idx")) if len(names) > 1 else step(batch)
        finally:
            del module.log
        loss = result.get("loss") if isinstance(result, dict) else result
        if not self.training:
            loss = logged.get("val_loss", loss)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            refuse(f"a {step.__name__} without a loss", "Return it, or in validation log val_loss")
        return logged | {"loss": loss}

    def loss(self, output, batch):
        return output
