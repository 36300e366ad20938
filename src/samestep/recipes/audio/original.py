"""The checkpoints of svkatta/BarlowTwins, whose encoder has the names of `efficientnet_pytorch`."""

import logging
from typing import Any

from torch import nn

from samestep.recipes.audio.features import Hearing
from samestep.recipes.common.weights.original import (
    Layout,
    Rename,
    Unused,
    Weights,
    name_differences,
    no_equivalent,
)

log = logging.getLogger(__name__)

_FIRST_BLOCKS = (0, 1, 3, 5, 8, 11, 15)  # timm counts the blocks of each stage from 0.

_RENAMES: list[Rename] = [
    (r"^encoder\.net\.", "backbone._"),
    (r"^backbone\._bn(\d)", lambda m: f"backbone._bn{int(m[1]) - 1}"),
    (r"blocks\.(\d)\.(\d)\.", lambda m: f"blocks.{_FIRST_BLOCKS[int(m[1])] + int(m[2])}._"),
    # The first block does not expand.
    (r"(blocks\.[1-9]\d*\._bn)(\d)", lambda m: f"{m[1]}{int(m[2]) - 1}"),
    (r"(?<=blocks\.0\._)conv_pw|conv_pwl", "project_conv"),
    (r"conv_pw", "expand_conv"),
    (r"conv_dw", "depthwise_conv"),
    (r"se\.conv_", "se_"),
]


def _layout(config: Any) -> Layout:
    return Layout(
        _RENAMES,
        # The original's spectrograms have time first, and ours the bands.
        rearranged={r"conv_(stem|dw)\.weight": lambda kernels: kernels.mT},
        unused={"bn": nn.BatchNorm1d(config.projector_width, affine=False)},
        ours_alone=("features.",),
    )


def settings_of(checkpoint: Any) -> dict[str, Any]:
    weights = Weights(checkpoint)
    weights.size("backbone._conv_stem.weight", 0)
    width = weights.size("projector.1.weight", 0)
    return {"preset": "published", "projector_width": width, "precision": "fp32"}


def load(task: Any, checkpoint: Any) -> Any:
    unused = _layout(task.config).load(task, Weights(checkpoint))
    log.warning(
        "The original does not say how its spectrograms were made. This run gives the encoder "
        "samestep's log-mel spectrogram, unstandardised."
    )
    return unused


def checkpoint_of(task: Any, unused: Unused) -> dict[str, Any]:
    config, mean, deviation = task.config, task.features.mean, task.features.deviation
    if config.encoder != "efficientnet":
        raise no_equivalent(f"encoder={config.encoder}", "Train with encoder=efficientnet")
    scaling = f"give it log-mel spectrograms less {mean:.6g}, divided by {deviation:.6g}"
    if task.framing.hearing != Hearing():
        scaling += ", at this run's sample rate, band and hop"
    windows = f"average its embeddings of windows of {task.framing.seconds:g} s"
    name_differences(
        {
            scaling: (mean, deviation) != (0, 1),
            windows: not config.whole_clips,
            f"set its projector's width to {config.projector_width}": config.projector_width
            != 8192,
        }
    )
    state = _layout(config).export(task.state_dict(), unused)
    return {"epoch": 0, "model": {f"module.{key}": value for key, value in state.items()}}
