"""The checkpoints of PeihaoChen/RSPNet: those of pre-training, and its classifiers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from samestep.recipes.common.weights.original import (
    Layout,
    Rename,
    Unused,
    Weights,
    check_classes,
    misfit,
    no_equivalent,
    numbered_classes,
    say_if_numbered,
)

_RESNET: list[Rename] = [
    (r"stem\.(conv|bn)", r"\g<1>1"),
    (r"stage", "layer"),
    (r"body\.(\d)\.(conv|bn)", lambda m: f"{m[2]}{int(m[1]) + 1}"),
    (r"shortcut\.conv", "downsample.0"),
    (r"shortcut\.bn", "downsample.1"),
]
_C3D: list[Rename] = [
    (r"stage([12])\.0\.(conv|bn)", r"\2\1"),
    (r"stage(\d)\.(\d)\.(conv|bn)", lambda m: m[3] + m[1] + "ab"[int(m[2])]),
]
_R2PLUS1D: list[Rename] = [
    (r"stem", "conv1"),
    (r"stage(\d)\.0", lambda m: f"conv{int(m[1]) + 1}.block1"),
    (r"body\.(\d)", lambda m: f"conv{int(m[1]) + 1}"),
    (r"shortcut", "downsampleconv"),
    (r"0\.conv", "spatial_conv"),
    (r"0\.bn", "bn"),
    (r"conv(\d?)\.1\.conv", r"conv\1.temporal_conv"),
    (r"conv(\d?)\.1\.bn", r"bn\1"),
]
_S3DG: list[Rename] = [
    (r"stage1\.0", "feature.sepConv1"),
    (r"stage2\.0\.0", "feature.basicConv3d"),
    (r"stage2\.0\.1", "feature.sep_conv2"),
    (r"stage(\d)\.(\d)\.", lambda m: f"feature.sepInc_{m[1]}{'bcdef'[int(m[2])]}.branch"),
    (r"spatial", "sep_conv.0"),
    (r"temporal", "sep_conv.1"),
    (r"gate", "excitation"),
    (r"\.conv\.", ".conv3d."),
]
_BACKBONES = {
    # Our name: the original's, the rules, and the classifier that its backbone never uses.
    "resnet18": ("resnet18", _RESNET, "fc"),
    "resnet34": ("resnet34", _RESNET, "fc"),
    "resnet50": ("resnet50", _RESNET, "fc"),
    "c3d": ("c3d", _C3D, "linear"),
    "r2plus1d": ("r2plus1d-vcop", _R2PLUS1D, "linear"),
    "s3dg": ("s3dg", _S3DG, "fc"),
}
_PRETRAINING: list[Rename] = [
    (r"^(backbone|heads)", r"encoder_q.\1"),
    (r"^key_", "encoder_k."),
    (r"heads\.appearance", "fc1"),
    (r"heads\.motion", "fc2"),
    (r"(fc[12]\.)(\d)", lambda m: f"{m[1]}{int(m[2]) + 2}"),  # It pools and flattens first.
    (r"^queue\.keys", "queue"),
    (r"^queue\.position", "queue_ptr"),
]
_CLASSIFIER: list[Rename] = [(r"^head\.", "fc.")]
_QUEUE = {r"^queue\.keys": lambda keys: keys.T, r"^queue\.position": lambda place: place[None]}
_PUBLISHED_ON = {101: "", 51: "-hmdb51"}
"""By the number of classes, how the presets for UCF101 and HMDB51 end."""


def _layout(task: Any) -> Layout:
    name = task.config.backbone
    if name not in _BACKBONES:
        raise no_equivalent(f"backbone={name}", f"Train one of {', '.join(_BACKBONES)}")
    _, rules, classifier = _BACKBONES[name]
    pretrains = task.classes is None
    if not pretrains and (task.config.regression or task.config.multilabel or task.config.events):
        raise no_equivalent("network for events, several labels or a quantity", "Train on classes")
    encoders = ["encoder_q.encoder", "encoder_k.encoder"] if pretrains else ["encoder"]
    parts = _PRETRAINING if pretrains else _CLASSIFIER
    unused = {f"{each}.{classifier}": nn.Linear(task.backbone.channels, 1) for each in encoders}
    return Layout([*parts, ("backbone", "encoder"), ("norm", "bn"), *rules], _QUEUE, unused)


def _backbone_settings(checkpoint: Any) -> dict[str, Any]:
    """A file that names no known backbone is tried as the default one, or as the user's."""
    arch = checkpoint.get("arch") if isinstance(checkpoint, Mapping) else None
    settings: dict[str, Any] = {"crop_first": True, "precision": "fp32"}
    for ours, (theirs, *_) in _BACKBONES.items():
        if theirs == str(arch):
            settings |= {"backbone": ours, "image_size": 224 if ours == "s3dg" else 112}
    return settings


def pretraining_settings(checkpoint: Any) -> dict[str, Any]:
    weights = Weights(checkpoint)
    if "fc.weight" in weights and "queue" not in weights:
        raise misfit("its fc.weight is a classifier's", "Import it as video.classify.")
    head = "mlp" if "encoder_q.fc1.4.weight" in weights else "linear"
    return _backbone_settings(checkpoint) | {"head": head, "queue_size": weights.size("queue", 1)}


def classifier_settings(checkpoint: Any) -> dict[str, Any]:
    """The clips of the published fine-tuning, which the file does not record."""
    weights, settings = Weights(checkpoint), _backbone_settings(checkpoint)
    if "queue" in weights:
        fix = "Import it as video, and train video.classify with init_from= that run."
        raise misfit("its queue is from pre-training", fix)
    count, backbone = weights.size("fc.weight", 0), settings.get("backbone")
    if count in _PUBLISHED_ON and backbone in ("resnet18", "c3d", "r2plus1d", "s3dg"):
        settings["preset"] = backbone + _PUBLISHED_ON[count]
    return settings | {"classes": numbered_classes(count)}


def load(task: Any, checkpoint: Any) -> Any:
    weights = Weights(checkpoint)
    if task.classes is not None:
        check_classes(task.classes, weights.size("fc.weight", 0), "fc.weight")
    unused = _layout(task).load(task, weights)
    say_if_numbered(task.classes or ())
    return unused


def checkpoint_of(task: Any, unused: Unused) -> dict[str, Any]:
    state = _layout(task).export(task.state_dict(), unused)
    best = {"best_loss": float("inf")} if task.classes is None else {"best_acc1": 0.0}
    return {"epoch": 0, "arch": _BACKBONES[task.config.backbone][0], "model": state, **best}
