"""The checkpoints of singlaayush/MINIT.

Its loader moves an array's last axis first. The weights are rearranged to match instead, so that
the network here takes the array as it is stored, and attention maps lie on it.
"""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.recipes.common.weights.original import (
    Layout,
    Rename,
    Unused,
    Weights,
    check_classes,
    name_differences,
    no_equivalent,
    numbered_classes,
    say_if_numbered,
)
from samestep.recipes.mri.settings import PRESETS, Config

log = logging.getLogger(__name__)

_LAYERS: list[Rename] = [
    (r"^net\.", ""),
    (r"^layers", "transformer.layers"),
    (r"attention_norm", "0.fn.norm"),
    (r"attention\.qkv", "0.fn.fn.to_qkv"),
    (r"attention\.out", "0.fn.fn.to_out.0"),
    (r"mlp_norm", "1.fn.norm"),
    (r"mlp\.expand", "1.fn.fn.net.0"),
    (r"mlp\.reduce", "1.fn.fn.net.3"),
    (r"^norm", "mlp_head.0"),
    (r"^head", "mlp_head.1"),
    (r"^class_token", "cls_token"),
    (r"^positions", "pos_embedding"),
]
_NIT: list[Rename] = [*_LAYERS, (r"^embedding", "patch_to_embedding")]
_MINIT: list[Rename] = [
    *_LAYERS,
    (r"^embedding", "to_patch_embedding.1"),
    (r"^(?!block_positions|combine)", "vit."),
    (r"^block_positions", "block_embeddings"),
    (r"^combine", "linear"),
]


def _side(cubes: int) -> int:
    return round(cubes ** (1 / 3))


def _last_axis_first(tensor: Tensor, axis: int, each: int = 1) -> Tensor:
    """Along `axis` lies a cube, row-major, with `each` values at a place."""
    n = _side(tensor.shape[axis] // each)
    return tensor.unflatten(axis, (n, n, n, each)).movedim(axis + 2, axis).reshape(tensor.shape)


def _positions(table: Tensor) -> Tensor:
    """(blocks, class token and patches, width)."""
    return torch.cat([table[:, :1], _last_axis_first(table[:, 1:], 1)], 1)


def _layout(task: Any) -> Layout:
    config, width, outputs = task.config, task.config.model.width, task.net.head.out_features
    rearranged: Any = {
        r"\.class_token": lambda token: token[None, None],
        r"\.positions": lambda table: _positions(table[None]),
        r"\.block_positions": lambda table: _last_axis_first(_positions(table), 0),
        r"\.embedding\.weight": partial(_last_axis_first, axis=1, each=config.channels),
        r"\.combine\.weight": partial(_last_axis_first, axis=1, each=outputs),
    }
    if config.model.name == "minit":
        return Layout(_MINIT, rearranged, ours_alone=("reference",))
    distill = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))
    unused: Any = {"distill_token": torch.zeros(1, 1, width), "distill": distill}
    return Layout(_NIT, rearranged, unused, ours_alone=("reference",))


def _skipped_layers(name: str, depth: int) -> tuple[int, ...]:
    """MINiT's evaluation leaves out one layer in four."""
    return tuple(range(1, depth, 4)) if name == "minit" else ()


def settings_of(checkpoint: Any) -> dict[str, Any]:
    """The heads and the pooling are not recorded, and taken to be the published ones."""
    weights = Weights(checkpoint)
    name, inner = ("minit", "vit.") if "block_embeddings" in weights else ("nit", "")
    patches = _side(weights.size(f"{inner}pos_embedding", 1) - 1)
    values = weights.size(
        "vit.to_patch_embedding.1.weight" if inner else "patch_to_embedding.weight", 1
    )
    # The largest cube that fits. With 8 channels or more, the user has to say so.
    patch = max(side for side in range(1, _side(values) + 1) if values % side**3 == 0)
    blocks = _side(weights.size("block_embeddings", 0)) if inner else 1
    depth = weights.count(f"{inner}transformer.layers.")
    model = {
        "patch": patch,
        "width": weights.size(f"{inner}pos_embedding", 2),
        "depth": depth,
        "mlp": weights.size(f"{inner}transformer.layers.0.1.fn.fn.net.0.weight", 0),
        "skip_layers": _skipped_layers(name, depth),
    }
    outputs = weights.size(f"{inner}mlp_head.1.weight", 0)
    return {
        "model": PRESETS[name]["model"] | model | ({"block": patch * patches} if inner else {}),
        "grid_size": patch * patches * blocks,
        "channels": values // patch**3,
        "prepare_arrays": False,
        "precision": "fp32",
        **({"classes": numbered_classes(outputs)} if outputs > 1 else {"regression": True}),
    }


def load(task: Any, checkpoint: Any) -> Any:
    config, weights, layout = task.config, Weights(checkpoint), _layout(task)
    if not config.regression:
        head = layout.rename("net.head.weight")
        check_classes(config.classes, weights.size(head, 0), head)
    unused = layout.load(task, weights)
    say_if_numbered(config.classes)
    log.warning(
        "The original does not say how it oriented and scaled its scans. Only .npy arrays that "
        "were prepared for it reach this network as they would there; other scans are prepared in "
        "samestep's way."
    )
    return unused


def checkpoint_of(task: Any, unused: Unused) -> dict[str, Any]:
    config: Config = task.config
    if config.model.name == "cnn":
        raise no_equivalent("model.name=cnn", "Train nit or minit")
    model, arrays = config.model, "give it arrays that are prepared as samestep prepares scans"
    scale = f"multiply its output by {config.label_deviation:.6g}, and add {config.label_mean:.6g}"
    is_scaled = (config.label_mean, config.label_deviation) != (0, 1)
    name_differences(
        {
            arrays: config.prepare_arrays,
            f"set heads={model.heads} and dim_head={model.width // model.heads}": model.heads != 8,
            "set pool='mean'": model.pooling == "mean",
            f"make its evaluation skip {list(model.skip_layers) or 'no layer, with drophead=0'}": (
                model.skip_layers != _skipped_layers(model.name, model.depth)
            ),
            scale: is_scaled,
        }
    )
    return {"epoch": 0, "model_state_dict": _layout(task).export(task.state_dict(), unused)}
