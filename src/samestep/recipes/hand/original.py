"""The checkpoints of patienceFromZhou/simpleHand."""

import copy
from typing import Any

from samestep.recipes.common.weights.original import (
    Layout,
    Rename,
    Unused,
    Weights,
    name_differences,
    no_equivalent,
)
from samestep.recipes.common.weights.transfer import State
from samestep.recipes.hand.model import MANO_VERTICES, NORM_EPS

_RENAMES: list[Rename] = [
    (r"^net\.backbone\.net", "backbone"),
    (r"^net\.head", "keypoints_2d_head"),
    (r"^net\.decoder\.upsample", "mesh_head.deconv"),
    (r"^net\.decoder\.position", "mesh_head.pred_final"),
    (r"^net\.decoder\.stages\.(\d)\.(\w+)", lambda m: f"mesh_head.{m[2]}_{int(m[1]) + 1}"),
    (r"^mesh_head\.embedding", "mesh_head.pos_emb"),
    (r"^mesh_head\.narrow", "mesh_head.proj"),
    (r"^mesh_head\.grow_(\d)", r"mesh_head.upsample_\1.upsample"),
    (r"^mesh_head\.block_(\d)", r"mesh_head.encoder_\1.0"),
    (r"^mesh_head\.further_(\d)\.(\d+)", lambda m: f"mesh_head.encoder_{m[1]}.{int(m[2]) + 1}"),
    (r"^(mesh_head\..*)attn\.qkv\.", r"\1token_mixer.in_proj_"),
    (r"^(mesh_head\..*)attn\.proj", r"\1token_mixer.out_proj"),
]


def _layout(task: Any) -> Layout:
    """The original keeps the backbone's ImageNet classifier."""
    backbone = task.net.backbone.net
    (whole := copy.deepcopy(backbone)).reset_classifier(1000)
    own = backbone.state_dict()
    unused = {f"backbone.{k}": v for k, v in whole.state_dict().items() if k not in own}
    return Layout(_RENAMES, unused=unused, ours_alone=("net.regressor",))


def settings_of(checkpoint: Any) -> dict[str, Any]:
    """The backbone's name is not recorded, and taken to be the published one."""
    weights = Weights(checkpoint)
    return {
        "vertices": weights.size("mesh_head.upsample_3.upsample.weight", 0),
        "decoder_depth": [max(1, weights.count(f"mesh_head.encoder_{n}.")) for n in (1, 2, 3)],
        "pixels": "original",
        "norm_eps": NORM_EPS,
        "precision": "fp32",
    }


def load(task: Any, checkpoint: Any) -> Any:
    return _layout(task).load(task, Weights(checkpoint))


def checkpoint_of(task: Any, unused: Unused) -> dict[str, Any]:
    config, backbone, vertices = task.config, task.net.backbone, task.net.vertices
    if not vertices:
        raise no_equivalent("network for joints alone", "Train on meshes")
    mean, std = (", ".join(f"{v:g}" for v in t.flatten()) for t in (backbone.mean, backbone.std))
    name_differences(
        {
            f"give its backbone (RGB − [{mean}]) / [{std}]": config.pixels != "original",
            f"crop to {config.image_size} pixels, and pool the whole map": config.image_size != 224,
            f"make its mesh one of {vertices} vertices": vertices != MANO_VERTICES,
            f"set its decoder's LayerNorm ε to {task.norm_eps:g}": task.norm_eps != NORM_EPS,
        }
    )
    state = _with_gain(task.state_dict(), config.head_gain)
    return {"epoch": 0, "state_dict": _layout(task).export(state, unused)}


def _with_gain(state: State, gain: float) -> State:
    """The original has no `head_gain`, so it goes into the last layers."""
    if gain == 1:
        return state
    last = [key for key in state if key.startswith(("net.head.", "net.decoder.position."))]
    state = state | {key: gain * state[key] for key in last}
    return state | {"net.head.bias": state["net.head.bias"] + (1 - gain) / 2}
