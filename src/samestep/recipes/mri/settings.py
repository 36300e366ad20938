"""The recipe's settings and presets."""

from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

import samestep
from samestep.recipes.common.names import ColumnNames, Names
from samestep.recipes.common.settings import Fraction, FractionBelowOne
from samestep.recipes.common.splits.folds import Folds


class Model(samestep.Group):
    name: Literal["minit", "nit", "cnn"] = "minit"
    """nit attends over the whole volume; minit over each block, then combines the blocks.
    cnn is strided convolutions, and reads only width, depth and dropout."""
    block: PositiveInt = 16
    """For minit: the side of a block, in voxels of the grid."""
    patch: PositiveInt = 4
    """The side of the cube that becomes one token, in voxels of the grid."""
    width: PositiveInt = 256
    """The length of a token, or the channels of the last convolution."""
    depth: PositiveInt = 6
    """How many transformer layers, or convolutions."""
    heads: PositiveInt = 8
    """Attention heads in each layer."""
    mlp: PositiveInt = 309
    """Hidden units in each layer's MLP."""
    pooling: Literal["class", "mean"] = "class"
    """Whether the head reads the class token or the mean of all tokens."""
    dropout: FractionBelowOne = 0.07
    """Inside the layers."""
    embedding_dropout: FractionBelowOne = 0.016
    """Before the first layer."""
    layer_drop: FractionBelowOne = 0.0
    """The chance that a training scan skips a layer."""
    skip_layers: tuple[NonNegativeInt, ...] = ()
    """The layers, from 0, that evaluation leaves out. The original's MINiT skips [1, 5]."""


class Augment(samestep.Group):
    mirror: bool = False
    """Swap left and right in half of the training scans."""
    rotation: Annotated[float, pydantic.Field(ge=0, le=180)] = 0.0
    """Turn each about all three axes, by up to this many degrees."""
    zoom: Annotated[float, pydantic.Field(ge=0, le=0.5)] = 0.0
    """Enlarge or shrink each by up to this share, which also hides the head's size."""
    shift_mm: NonNegativeFloat = 0.0
    """Move each along all three axes, by up to this far."""
    intensity: FractionBelowOne = 0.0
    """Multiply each channel by 1 ± up to this, and add ± up to this."""


class Mixing(samestep.Group):
    mixup: Fraction = 0.149
    """The chance that a pair of training scans is blended."""
    cutmix: Fraction = 0.36
    """The chance that a pair swaps a box instead."""
    alpha: PositiveFloat = 0.98
    """The share that each scan keeps is drawn from Beta(alpha, alpha)."""

    @property
    def enabled(self) -> bool:
        return self.mixup + self.cutmix > 0


class Config(samestep.Config):
    data: Path
    """Class folders, a label table or a BIDS tree."""
    label: str | None = None
    """The column to learn, in the table or participants.tsv. null finds it by its usual names."""
    path_column: str | None = None
    """The table's column of files. null finds it by its usual names."""
    subject_column: str | None = None
    """The table's column of subjects. null finds it by its usual names."""
    tables: bool = True
    """Use the label tables and split lists inside a folder. false reads its subfolders alone."""
    modality: str = "T1w"
    """In a BIDS tree: how the names of the scans end."""
    regression: bool | None = None
    """true learns a quantity such as age. null learns classes, unless they look like a quantity."""
    positive: Annotated[str | None, pydantic.Field(coerce_numbers_to_str=True)] = None
    """Of two classes, the one that sensitivity and F1 are about. null is the second in order."""
    split_seed: NonNegativeInt = 0
    """Decides which subjects are held out. seed does not, so seeds can be compared."""
    folds: Folds = 5
    """How many folds cross-validation has, unless the table has a fold column. The name of a
    column, such as site, leaves out each of its values in turn."""
    fold: Annotated[int, pydantic.Field(ge=0)] | None = None
    """Test on this fold, from 0. samestep mri cross-validate sets it."""
    grid_size: Annotated[int, pydantic.Field(ge=2, le=512)] = 64
    """Scans are resampled to a cubic grid of this many voxels a side."""
    span_mm: PositiveFloat = 224.0
    """The side of that grid. It is the same for every scan, which preserves head size."""
    channels: Annotated[int, pydantic.Field(ge=1, le=64)] = 1
    """The volumes in each file, such as a T1 and a T2 scan along a fourth axis."""
    prepare_arrays: bool = True
    """Resize and standardise .npy files. false takes them as they are, as the original does."""
    balance: bool = True
    """Draw each class equally often."""
    model: Model = Model()
    mixing: Mixing = Mixing()
    augment: Augment = Augment()
    covariates: Annotated[ColumnNames | None, samestep.Free] = None
    """Columns that might explain the label, such as [site,age]. They are scored by themselves, and
    never reach the network. null takes any column of sites or scanners, and [] none."""
    attention: Annotated[bool, samestep.Free] = False
    """With predictions, write each scan's attention map as NIfTI and as a picture."""

    classes: Names = ()
    """Set from the data. For import: their names in order, or a file or folder of them."""
    label_mean: float = 0.0
    """Set from the data, for regression."""
    label_deviation: PositiveFloat = 1.0
    """Set from the data, for regression."""
    trained_on: str | None = None
    """Set from the data: a fingerprint of the scans that the run was started with."""

    epochs = 101
    optimizer = {"lr": 1.16e-4, "weight_decay": 0.125, "sam_rho": 0.05}  # type: ignore[assignment]
    schedule = {"warmup": "5%"}  # type: ignore[assignment]
    faults = {"bad_samples": 10}  # type: ignore[assignment]

    @property
    def volume_shape(self) -> tuple[int, ...]:
        """What the network takes. Several channels are a last axis."""
        return (self.grid_size,) * 3 + (self.channels,) * (self.channels > 1)

    @pydantic.model_validator(mode="after")
    def _parts_fit(self) -> "Config":
        model = self.model
        cuts = [("model.width", model.width, "model.heads", model.heads)]
        if model.name == "minit":
            cuts.append(("grid_size", self.grid_size, "model.block", model.block))
            cuts.append(("model.block", model.block, "model.patch", model.patch))
        else:
            cuts.append(("grid_size", self.grid_size, "model.patch", model.patch))
        if model.name == "cnn" and (model.layer_drop or model.skip_layers):
            raise ValueError("a cnn runs every layer, so leave out layer_drop and skip_layers")
        for whole_name, whole, part_name, part in cuts if model.name != "cnn" else ():
            if whole % part:
                raise ValueError(f"{whole_name}={whole} must be a multiple of {part_name}={part}")
        if not set(model.skip_layers) < set(range(model.depth)):
            raise ValueError(
                f"model.skip_layers must name some, not all, of the layers 0 to {model.depth - 1}"
            )
        if self.mixing.mixup + self.mixing.cutmix > 1:
            raise ValueError("mixing.mixup and mixing.cutmix must add up to at most 1")
        return self


_SMALL: dict[str, Any] = {
    "grid_size": 32,
    "model": {
        "width": 64,
        "depth": 2,
        "heads": 4,
        "mlp": 128,
        "pooling": "mean",
        "dropout": 0.0,
        "embedding_dropout": 0.0,
    },
    "mixing": {"mixup": 0.0, "cutmix": 0.0},
    "batch_size": 8,
    "steps": 300,
    "optimizer": {"lr": 1e-3, "weight_decay": 0.05},
    "schedule": {"warmup": "5%"},
}

PRESETS: dict[str, dict[str, Any]] = {
    "small-study": {
        "model": {"name": "cnn", "width": 64, "depth": 4, "dropout": 0.0},
        "mixing": {"mixup": 0.0, "cutmix": 0.0},
        "augment": {"mirror": True, "rotation": 8, "shift_mm": 6, "intensity": 0.1},
        "batch_size": 8,
        "steps": 600,
        "optimizer": {"lr": 2e-3, "weight_decay": 0.05, "sam_rho": 0.0},
        # A handful of validation subjects would choose by chance.
        "evaluate": {"best": "last"},
    },
    "small": _SMALL,
    "demo": _SMALL | {"positive": "lesion"},
    "nit": {
        "model": {
            "name": "nit",
            "patch": 8,
            "depth": 4,
            "mlp": 234,
            "dropout": 0.315,
            "embedding_dropout": 0.0862,
        },
        "mixing": {"mixup": 0.345, "cutmix": 0.51, "alpha": 0.62},
        "batch_size": 320,
        "optimizer": {"name": "adam", "lr": 1.313e-4, "weight_decay": 0.165},
        # Shares of the 101 epochs, so that a shorter run keeps the schedule's shape.
        "schedule": {"warmup": f"{900 / 101:.3f}%", "start": 1 / 1.313},
    },
    "minit": {
        "model": {"layer_drop": 0.25},
        "batch_size": 192,
        "optimizer": {"name": "adam"},
        "schedule": {"warmup": f"{1600 / 3 / 101:.3f}%", "start": 1 / 1.16},
    },
}
