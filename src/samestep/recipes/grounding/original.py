"""The checkpoints of TheShadow29/vognet-pytorch."""

import json
import logging
from collections.abc import Mapping
from typing import Any, get_args

from torch import nn

from samestep.recipes.common.weights.original import (
    Layout,
    Rename,
    Unused,
    Weights,
    misfit,
    name_differences,
)
from samestep.recipes.common.weights.transfer import State
from samestep.recipes.grounding.model import Transformer, linear_relu, mlp
from samestep.recipes.grounding.settings import Config, Fault

log = logging.getLogger(__name__)

_EMBEDDING = "lstm_encoder.embed_tokens.weight"
_HEAD_WIDTH = 256
_UNKNOWN_WORD = "UNK"
_MODELS = {"igrnd": "imggrnd", "vgrnd": "vidgrnd", "vog": "vognet"}
_TRANSFORMERS = {
    # Our name: its name in the original's settings, its layers, and their position bias.
    "objects": ("obj_tx", "obj_txf", "pe_obj_sub_enc"),
    "multimodal": ("mul_tx", "mult_txf", "pe_mul_sub_enc"),
}
_RENAMES: list[Rename] = [
    (r"^net\.", ""),
    (r"^language\.embedding", "lstm_encoder.embed_tokens"),
    (r"^language\.layers\.(\d)\.onward\.(\w+)0", r"lstm_encoder.lstm.\g<2>\1"),
    (r"^language\.layers\.(\d)\.reverse\.(\w+)0", r"lstm_encoder.lstm.\g<2>\1_reverse"),
    (r"^language\.word", "lstm_out_feat_proj"),
    (r"^language\.role", "srl_arg_words_out_enc"),
    (r"^proposal", "prop_encoder"),
    (r"^scene", "seg_encoder"),
    (r"^head", "lin2"),
    (r"^verb", "seg_verb_classf"),
    (r"^(objects|multimodal)\.position", lambda m: f"{_TRANSFORMERS[m[1]][2]}.0"),
    (r"further\.(\d+)", lambda m: f"encoder.layers.{int(m[1]) + 1}"),
    (r"^(objects|multimodal)\.(?!encoder)", r"\1.encoder.layers.0."),
    (r"^(objects|multimodal)", lambda m: _TRANSFORMERS[m[1]][1]),
    (r"\.(query|key|value|out)\.", lambda m: f".selfattn.layer.w{m[1][0]}."),
    (r"attention_norm", "selfattn.layernorm"),
    (r"feed_forward_norm", "feedforward.layernorm"),
    (r"feed_forward\.(\d)", lambda m: f"feedforward.layer.linear{int(m[1]) // 2 + 1}"),
]


def _model_name(config: Config) -> str:
    objects, multimodal = (config.transformer(name).layers for name in _TRANSFORMERS)
    return "vog" if multimodal else "vgrnd" if objects else "igrnd"


def _layout(task: Any) -> Layout:
    """The original builds each layer that its model has, whatever its settings switch off."""
    config, net, sizes = task.config, task.net, task.config.network
    width = sizes.encoder
    unused: dict[str, Any] = {
        "srl_simple_lin": linear_relu(3 * width, width),
        "lin_tmp": mlp(3 * width, sizes.head, 1),
    }
    if net.verb is None:
        unused["verb"] = mlp(2 * width, sizes.head, 1)
    for name in _TRANSFORMERS:
        layers, heads = getattr(net, name), config.transformer(name).heads
        if layers is None and _model_name(config) == "vog":
            unused[name] = Transformer(2 * width, 1, heads, 0.0, relative=False, masked=False)
        if name in unused or (layers is not None and layers.position is None):
            unused[f"{name}.position"] = nn.Linear(5, heads)
    return Layout(_RENAMES, unused=unused)


def _recorded(checkpoint: Any) -> dict[str, Any]:
    """The original's own settings, by dotted key."""

    def flat(value: Any, key: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            return {key.lstrip("."): value}
        return {
            k: v for name, item in value.items() for k, v in flat(item, f"{key}.{name}").items()
        }

    try:
        return flat(json.loads(checkpoint.get("cfgtxt", "{}")), "")
    except (TypeError, ValueError) as error:
        raise misfit("its cfgtxt is not JSON", "Save it again without that entry.") from error


def settings_of(checkpoint: Any) -> dict[str, Any]:
    """Without a record of its settings, the file is taken to be one of the paper's main models."""
    weights, recorded = Weights(checkpoint), _recorded(checkpoint)
    network = {
        "embedding": weights.size(_EMBEDDING, 1),
        "lstm": weights.size("lstm_encoder.lstm.weight_hh_l0", 1),
        "encoder": weights.size("prop_encoder.0.weight", 0),
        "head": weights.size("lin2.0.weight", 0),
        "roles": recorded.get("misc.srl_arg_length", 5),
        "words": recorded.get("ds.max_seq_length", 20),
    }
    depths = [weights.count(f"{layers}.encoder.layers.") for _, layers, _ in _TRANSFORMERS.values()]
    model = "vog" if depths[1] else "vgrnd" if depths[0] else "igrnd"
    for (name, (group, _, position)), depth in zip(_TRANSFORMERS.items(), depths, strict=True):
        if depth:
            network[name] = {
                "layers": depth,
                "heads": weights.size(f"{position}.0.weight", 0),
                "positions": recorded.get(f"mdl.{group}.use_rel", model == "vog"),
            }
    if model == "vog" and not recorded.get("mdl.obj_tx.to_use", True):
        network["objects"] = {"layers": 0}
    _refuse_other_attention(recorded)
    proposals = 100 if recorded.get("ds.exp_setting") == "p100" else 5
    widths = (weights.size(f"{name}_encoder.0.weight", 1) for name in ("prop", "seg"))
    return {
        "model": _MODELS[model],
        "setting": recorded.get("ds.conc_type", "spat"),
        "network": network,
        "keep_faults": get_args(Fault),
        "unknown_word": _UNKNOWN_WORD,
        "threshold": recorded.get("train.prob_thresh"),
        "clip_shape": (recorded.get("ds.num_sampled_frm", 10), proposals, *widths),
        "precision": "fp32",
    }


def _refuse_other_attention(recorded: dict[str, Any]) -> None:
    usual = {"obj_tx.one_frm": False, "mul_tx.one_frm": True, "mul_tx.cross_frm": False}
    for key, value in usual.items():
        if recorded.get(f"mdl.{key}", value) != value:
            fix = "No published model does, and the recipe has no such attention."
            raise misfit(f"it was trained with mdl.{key}={not value}", fix)


def load(task: Any, checkpoint: Any) -> Any:
    weights, recorded = Weights(checkpoint), _recorded(checkpoint)
    if (rows := weights.size(_EMBEDDING, 0)) != (words := len(task.config.vocabulary)) + 2:
        raise misfit(
            f"its {_EMBEDDING} is for {rows - 2:,} words, and vocabulary= has {words:,}",
            "Give vocabulary= the dic_anet.json that it was trained with.",
        )
    state = {k.replace(".gamma", ".weight").replace(".beta", ".bias"): weights[k] for k in weights}
    unused = _layout(task).load(task, state)
    if not recorded:
        log.warning("The file does not record its setting. Check that it is the one below.")
    if (clips := recorded.get("ds.val_num_vid_sample", 4)) != 4 and task.config.setting != "svsq":
        log.warning(f"The original scored this model on {clips} clips at a time. Here they are 4.")
    return unused


def checkpoint_of(task: Any, unused: Unused) -> dict[str, Any]:
    config, sizes = task.config, task.config.network
    name_differences(
        {
            "number its words as this run's vocabulary does, from 1": not unused,
            "give it unknown words as 0": config.unknown_word is None,
            "give it no padding, which this run masks": "padding" not in config.keep_faults,
            f"set the hidden width of its heads to {sizes.head}": sizes.head != _HEAD_WIDTH,
        }
    )
    state = _layout(task).export(_with_its_bias_scale(task), unused)
    return {"model_state_dict": state, "cfgtxt": json.dumps(_record_of(task))}


def _with_its_bias_scale(task: Any) -> State:
    """The original divides the position bias by √d."""
    state = task.state_dict()
    for name, layer in task.named_modules():
        if isinstance(layer, Transformer) and layer.masked and layer.position is not None:
            for key in (f"{name}.position.weight", f"{name}.position.bias"):
                state[key] = state[key] * layer.width**0.5
    return state


def _record_of(task: Any) -> Mapping[str, Any]:
    config, (frames, proposals, *_) = task.config, task.clip_shape
    model: dict[str, Any] = {"name": _model_name(config)}
    for name, (group, *_) in _TRANSFORMERS.items():
        layers, heads, positions = config.transformer(name)
        counts = {"n_layers": layers or 1, "n_heads": heads}
        model[group] = {"to_use": layers > 0, "use_rel": positions, **counts}
    data = {"conc_type": config.setting, "exp_setting": "gt5" if proposals <= 5 else "p100"}
    return {
        "ds": data | {"num_sampled_frm": frames, "max_seq_length": config.network.words},
        "mdl": model,
        "misc": {"srl_arg_length": config.network.roles},
        "train": {"prob_thresh": task.threshold},
    }
