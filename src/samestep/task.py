"""The one class that a user writes."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import Subset, default_collate

from samestep import settings
from samestep.errors import InputError
from samestep.npz import write_rows
from samestep.randomness import Rng
from samestep.state_dicts import load_foreign


@dataclass(frozen=True)
class InferenceNetwork:
    """The network that `export` writes to ONNX. Every input and output has the batch first."""

    module: nn.Module
    """The module to export."""
    inputs: Mapping[str, Tensor]
    """Example inputs by name, in the order that `module` takes them, with a batch of 2 or more."""
    outputs: Sequence[str]
    """The names of the tensors that `module` returns."""
    preprocessing: str = ""
    """How to turn a file into the inputs and read the outputs. Stored in the file's metadata."""


class Task(nn.Module):
    """A model with its data and its loss. `dataset`, `forward` and `loss` are enough.

    A training step calls `augment`, `forward`, `loss`, the optimiser, then `after_step`.
    An evaluation, in eval mode and without gradients, calls `predict` on each batch, then `score`.

    The `state_dict` is the whole state of the model, so whatever changes belongs in a buffer.
    `__init__` must not read the training data, since a trained run is loaded without it: what the
    model must know about the data goes through `resolve`.
    """

    Config: ClassVar[type[settings.Config]] = settings.Config
    """The task's settings. A nested subclass adds settings and overrides defaults."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Named sets of settings, chosen with `preset=NAME`.

    `samestep demo` uses "demo". A run without a GPU points to the first "small" or "small-…".
    """

    commands: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    """Functions to run as `samestep TARGET NAME`. Typer makes their arguments into options."""

    whole_batch_loss: bool = False
    """The loss couples samples. `loss` then gets the global batch's outputs, which must be
    tensors with one row per sample, and a `batch` whose entries are gathered when read."""

    sync_batch_norm: bool = False
    """BatchNorm takes its statistics over all processes."""

    group_size: int = 1
    """The number of consecutive training samples that always reach one forward pass together."""

    validation_loss: bool = True
    """Evaluation also runs `forward` and `loss`. Turn it off where that metric means nothing."""

    channels_last: bool = True
    """Convolution weights may be laid out channels-last, which is usually faster."""

    step: Tensor
    """The step being taken, from 1. Between steps, the last one taken. int64, on the device."""

    progress: Tensor
    """`step` as a share of the run's length. float32, on the device."""

    def __init__(self, config: Any) -> None:
        """A subclass calls this first, and then builds its model."""
        super().__init__()
        for name in ("step", "progress"):
            if hasattr(self, name):
                raise InputError(
                    f"{type(self).__name__} defines {name!r}, but samestep keeps a tensor in "
                    f"self.{name}. Give yours another name."
                )
        self.config = config
        """The run's settings, as an instance of `Config`."""
        self.register_buffer("step", torch.zeros((), dtype=torch.int64), persistent=False)
        self.register_buffer("progress", torch.zeros(()), persistent=False)

    # Training

    def dataset(self, split: str) -> Any:
        """A map-style dataset for "train", "val" or "test", or None where there is none.

        For "val" and "test", a dict of datasets gives each a name. For "train", an
        `IterableDataset` is a stream, whose resume is only as exact as its `state_dict`.

        The global random generators are seeded for each call of `__getitem__`. A dataset may have:

        - `fingerprint`: text that changes when the data does. A resume compares it.
        - `index_at(positions, seed)`: its own order, as a pure function from an array of places in
          an endless sequence to indices.
        - `source(index)`: the name of a sample's file, for messages.
        - `for_evaluation()`: the same samples without augmentation, to evaluate this split.
        - `if_slow`: a sentence on how to read it faster, shown if training waits for data.
        - `scored_on`: what the report says that its scores rest on, such as "40 subjects".
        - `gallery`: the indices of training samples that an evaluation holds as references.
        """
        raise InputError(f"{type(self).__name__} needs a method dataset(self, split).")

    def forward(self, batch: Any) -> Any:
        """Anything that `loss` understands."""
        raise InputError(f"{type(self).__name__} needs a method forward(self, batch).")

    def loss(self, output: Any, batch: Any) -> Tensor | Mapping[str, Any]:
        """The batch's mean loss: a scalar, or a dict with "loss" and other scalars to log.

        A mean over something other than samples returns its denominator as "weight".
        """
        raise InputError(f"{type(self).__name__} needs a method loss(self, output, batch).")

    def augment(self, batch: Any, rng: Rng) -> Any:
        """Augment a training microbatch on the device, outside autocast and without gradients."""
        return batch

    def after_step(self, output: Any) -> None:
        """Update state that gradients do not, given the global batch's detached outputs."""

    def sample_weights(self) -> Any:
        """One weight per training sample, to draw with replacement. None shuffles each epoch."""
        return None

    def collate(self, samples: list[Any]) -> Any:
        """Make a batch. It runs in the data workers, so it must not use the model."""
        return default_collate(samples)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Optimiser groups: "params", and optionally "name", "lr_scale" and "weight_decay".

        "optimizer" is "muon", another optimizer.name, or a function from groups to an optimiser.
        Groups with a "phase" get their own gradient and update, in that order and at each multiple
        of "every" steps. `forward` and `loss` then get its name as their last argument.
        """
        trained = [p for p in self.parameters() if p.requires_grad]
        return [
            {"name": "decay", "params": [p for p in trained if p.ndim >= 2]},
            {"name": "no_decay", "params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
        ]

    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
        """Any optimiser over `groups`, or None for optimizer.name's.

        Its groups hold the peak learning rates, which the schedule multiplies, and the decay.
        """
        return None

    def modules_to_shard(self) -> Iterable[nn.Module]:
        """For a model too large for one device: its blocks, each of which is called as a module.

        On several processes, each then keeps only a part of every parameter, gradient and
        optimiser state. A block's weights are whole while it runs, and the rest during a pass.
        """
        return ()

    def learning_rate_factor(self, step: int, steps: int) -> float:
        """What the peak learning rate is multiplied by in `step`, from 1 to `steps`.

        It takes the place of all `schedule` settings, and must depend on nothing that changes.
        """
        raise NotImplementedError

    # Starting a run

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        """Look at the data once, and return `config.replace(...)` with what the model must know.

        `source` is the config of the `init_from` run, or None. The result is saved with the run.
        """
        return config

    def initialize(self) -> None:
        """Set first values that are costly or need the data: pretrained weights, fitted buffers.

        Called before `load_weights` when a run starts at step 0, and never to resume or predict.
        """

    def load_weights(self, state: dict[str, Tensor]) -> None:
        """Take the weights of `init_from`. Override it to take a part of another task."""
        load_foreign(self, state)

    # Evaluating and predicting

    def predict(self, batch: Any) -> Mapping[str, Any]:
        """A dict of tensors or lists, each with one entry per sample."""
        return {}

    def score(self, rows: Mapping[str, Any]) -> Mapping[str, float | None]:
        """Scores from `predict`'s entries, joined in dataset order on the CPU.

        A score that is None or NaN is undefined, and left out.
        """
        return {}

    def predict_dataset(self, inputs: list[Path]) -> Any:
        """The dataset for `samestep predict`, from the files and folders that the user names."""
        raise InputError(
            f"{type(self).__name__} cannot read new files. Give it a method "
            "predict_dataset(self, inputs) that returns a dataset, or use samestep evaluate."
        )

    def prediction_name(self, split: str) -> str:
        """The `out` of an evaluation's `write_predictions`, inside the run's predictions/."""
        return f"{split}.npz"

    def write_predictions(self, rows: Mapping[str, Any], samples: Subset, out: Path) -> None:
        """Write `rows` to `out`. Row i belongs to `samples.dataset[samples.indices[i]]`.

        The default is an .npz of the rows and their "indices" ("_indices", if the rows have that
        name). An entry whose samples differ in shape is stored sample by sample, as `NAME/ROW`.
        """
        write_rows(rows, samples.indices, out)

    def write_pictures(self, rows: Mapping[str, Any], samples: Subset, folder: Path) -> None:
        """Write PNG files for the report, after the run's last evaluation and in `evaluate`."""

    def write_samples(self, folder: Path) -> None:
        """Write PNG, WAV and TXT files for the report and the trackers, at each validation.

        It runs on the main process, with the evaluation's weights and always the same seed.
        """

    # Sharing

    def inference_network(self) -> InferenceNetwork:
        """The network to export to ONNX."""
        raise InputError(
            f"{type(self).__name__} does not say what to export to ONNX. Give it a method "
            "inference_network(self), or export a .safetensors file."
        )

    @staticmethod
    def original_settings(checkpoint: Any) -> Mapping[str, Any]:
        """For `samestep import`: the settings that fit a checkpoint of the task's original program.

        `checkpoint` is all that the file holds, with a stand-in for each object that is not plain
        data. The user's settings overrule these.
        """
        return {}

    def load_original(self, checkpoint: Any) -> dict[str, Tensor | None]:
        """Take the weights of that checkpoint, and return what `original_checkpoint` will need."""
        raise NotImplementedError

    def original_checkpoint(self, unused: Mapping[str, Tensor | None]) -> Any:
        """What `export --layout original` saves. `unused` is from `load_original`, or empty."""
        raise InputError(
            f"{type(self).__name__} has no original program whose layout it could write. Export a "
            ".safetensors file, or give it a method original_checkpoint(self, unused)."
        )

    @classmethod
    def write_demo_data(cls, folder: Path) -> None:
        """Fill an empty folder for `samestep demo`, which renames it and passes it as `data`."""
        raise InputError(
            f"{cls.__name__} has no demo. Give it a classmethod write_demo_data(cls, folder)."
        )


def small_presets(kind: type[Task]) -> list[str]:
    """Those that are sized for a CPU, the recommended one first."""
    return [name for name in kind.presets if name.partition("-")[0] == "small"]


def has_original(kind: type[Task]) -> bool:
    return kind.load_original is not Task.load_original


def overrides(task: Task, method: str) -> bool:
    """Whether the task has its own version of an optional method, perhaps as an attribute."""
    in_class = getattr(type(task), method) is not getattr(Task, method)
    return in_class or accepts_arguments_of(method, vars(task).get(method))


def implements(task: Task, method: str) -> bool:
    """For a method that is newer than some tasks, which may use its name for something else."""
    return overrides(task, method) and accepts_arguments_of(method, getattr(task, method))


def accepts_arguments_of(method: str, value: Any) -> bool:
    """Whether `value` can be called as the engine calls that method of `Task`."""
    return accepts(value, len(inspect.signature(getattr(Task, method)).parameters) - 1)


def accepts(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except (TypeError, ValueError):
        return False
    return True
