"""The settings and presets of `hand`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

import samestep
from samestep.recipes.common.settings import FractionBelowOne
from samestep.recipes.hand.data import Augment

_Commas = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
_Box = Annotated[tuple[float, float, float, float], _Commas]
_Intrinsics = Annotated[tuple[PositiveFloat, PositiveFloat, float, float], _Commas]


def _for_each_stage(value: Any) -> Any:
    depths = value if isinstance(value, list | tuple) else [value]
    return 3 * depths if len(depths) == 1 else depths


_Depths = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], BeforeValidator(_for_each_stage)]


class Config(samestep.Config):
    """The settings of `hand`."""

    data: Path
    """FreiHAND as downloaded, or photos that each have a JSON file of labels beside them."""
    holdout: FractionBelowOne | None = None
    """The share of training samples that is kept for validation. null is 0 if there is a
    labelled evaluation set and no groups, else 0.05."""
    groups: str | None = None
    """Hold out whole groups, such as people: folder for each photo's folder, the name of a key in
    its JSON file, or a table of path and subject."""
    backbone: str = "fastvit_ma36.apple_in1k"
    """The name of any timm model."""
    pretrained: bool | Path = True
    """true downloads the backbone's weights, a file supplies them, false starts at random."""
    image_size: Annotated[int, Field(ge=32, le=1024)] = 224
    """The side of the crop, in pixels."""
    drop_path: FractionBelowOne = 0.2
    """Stochastic depth in the backbone."""
    dropout: FractionBelowOne = 0.1
    """Attention dropout and stochastic depth in the mesh decoder."""
    head_gain: PositiveFloat = 1.0
    """Scales the 2D and 3D outputs. Below 1 they start small and settle sooner."""
    decoder_depth: _Depths = (1, 1, 1)
    """Transformer blocks in each of the decoder's three stages. One number sets them all."""
    norm_eps: PositiveFloat | None = None
    """The ε of the decoder's LayerNorm. null is 1e-5, as published, but 1e-6 in the presets
    small, demo and original, and in runs of samestep 0.1."""
    pixels: Literal["backbone", "original"] = "backbone"
    """backbone gives it RGB, normalised as it was pretrained; original, BGR / 255 − 0.5."""
    augment: Augment = Augment()
    with_replacement: bool = False
    """Draw each batch at random, instead of shuffling each epoch."""
    vertices: NonNegativeInt | None = None
    """Vertices in the mesh. null is as many as the data has; 0 predicts joints alone."""
    trained_on: str | None = None
    """Set from the data: a fingerprint of the photos that the run was started with."""

    faces: Annotated[Path | None, samestep.Free] = None
    """An OBJ or MANO file to take the faces from. null is the data's faces.obj, if any."""
    mano: Annotated[Path | None, samestep.Free] = None
    """MANO_RIGHT.pkl, for the faces, and for the joints of an imported model."""
    box: Annotated[_Box | None, samestep.Free] = None
    """For predict: [left, top, right, bottom] of the hand in pixels. null is the photo."""
    intrinsics: Annotated[_Intrinsics | None, samestep.Free] = None
    """For predict: [fx, fy, cx, cy] in pixels. null is a centred camera."""

    epochs = 100
    optimizer = {"lr": 2e-4, "weight_decay": 0.01, "clip_norm": 1.0}  # type: ignore[assignment]
    schedule = {"name": "step", "warmup": "2.5%", "milestones": ["50%"]}  # type: ignore[assignment]
    evaluate = {"best": "last"}  # type: ignore[assignment]
    faults = {"bad_samples": 20}  # type: ignore[assignment]


# For runs of a few hundred steps, which cannot learn every angle and both hands.
_SHORT = {
    "batch_size": 16,
    "drop_path": 0.0,
    "dropout": 0.0,
    "head_gain": 0.25,
    "augment": {"rotation": 30, "mirror": False, "colour": 0.5},
    "schedule": {"name": "cosine", "warmup": "5%"},
    "evaluate": {"every": "20%"},
}
_ORIGINAL = {
    "batch_size": 256,
    "microbatch": 32,
    "steps": 51_200,
    "with_replacement": True,
    "precision": "fp16",
    "optimizer": {"lr": 5e-4},
    "schedule": {"warmup": "2.498%"},  # 1,279 steps
}
PRESETS: dict[str, dict[str, Any]] = {
    "small": _SHORT
    | {"backbone": "resnet18.a1_in1k", "image_size": 96}
    | {"steps": 700, "optimizer": {"lr": 1e-3}},
    "demo": _SHORT
    | {"backbone": "test_resnet", "pretrained": False, "image_size": 64}
    | {"steps": 500, "optimizer": {"lr": 2e-3}},
    "original": _ORIGINAL,
    "published": _ORIGINAL | {"pixels": "original"},
}
