"""The original's ablations, and its checkpoints of them."""

import json

import pytest
import torch

import samestep
from samestep import InputError
from samestep.recipes.grounding import Grounding

SIZES = {"embedding": 4, "lstm": 4, "encoder": 8}
DEEP = {"layers": 3, "heads": 6}
MODELS = {
    "ImgGrnd": ("imggrnd", {}, ""),
    "VidGrnd": ("vidgrnd", {}, "obj"),
    "VidGrnd with positions": ("vidgrnd", {"objects": {"positions": True}}, "obj"),
    "VidGrnd 3L6H": ("vidgrnd", {"objects": DEEP}, "obj"),
    "multimodal alone": (
        "vognet",
        {"objects": {"layers": 0}, "multimodal": {"positions": False}},
        "obj mul",
    ),
    "multimodal with positions": ("vognet", {"objects": {"layers": 0}}, "obj mul"),
    "VOGNet 3L6H": ("vognet", {"objects": DEEP, "multimodal": DEEP}, "obj mul"),
}


def built(relations, model="vognet", network=None, **settings):
    torch.manual_seed(0)
    config = Grounding.Config(
        data=relations, model=model, network=SIZES | (network or {}), **settings
    )
    task = Grounding(Grounding.resolve(config, None)).eval()
    return task, task.collate([task.dataset("val")[index] for index in range(2)])


def import_file(checkpoint, task, **settings):
    torch.save(checkpoint, "model.pth")
    settings = {"vocabulary": task.config.vocabulary, "unknown_word": None} | settings
    return samestep.import_run("grounding", "model.pth", out="run", **settings)


@pytest.mark.parametrize("setting", ["sep", "spat"])
@pytest.mark.parametrize("name", MODELS)
def test_each_released_ablation_has_the_originals_layers_and_comes_back(relations, name, setting):
    model, network, stored = MODELS[name]
    task, batch = built(relations, model, network, setting=setting, keep_faults=["padding"])
    checkpoint = task.original_checkpoint({})
    tops = {key.partition(".")[0] for key in checkpoint["model_state_dict"]}
    assert {top for top in tops if top.startswith("pe_")} == {
        f"pe_{s}_sub_enc" for s in stored.split()
    }
    assert len([top for top in tops if top.endswith("_txf")]) == len(stored.split())
    assert {"srl_simple_lin", "lin_tmp", "seg_verb_classf"} < tops
    imported = samestep.load(import_file(checkpoint, task))
    torch.testing.assert_close(imported(batch), task(batch), rtol=0, atol=0)
    again = samestep.export("run", "again.pth", layout="original")
    torch.testing.assert_close(
        torch.load(again)["model_state_dict"], checkpoint["model_state_dict"], rtol=0, atol=0
    )


def test_three_layers_of_six_heads_share_one_position_bias(relations):
    task, _ = built(relations, "vognet", {"objects": DEEP}, keep_faults=["padding"])
    state, functional = task.original_checkpoint({})["model_state_dict"], torch.nn.functional

    def apply(function, name, x, *shape):
        return function(x, *shape, state[f"{name}.weight"], state.get(f"{name}.bias"))

    x = first = torch.randn(2, 5, 16)
    positions = torch.randn(2, 5, 5)
    biases = apply(
        functional.linear, "pe_obj_sub_enc.0", positions[:, :, None] - positions[:, None]
    ).relu()
    for number in range(3):
        own, forward = (
            f"obj_txf.encoder.layers.{number}.{part}" for part in ("selfattn", "feedforward")
        )
        parts = (apply(functional.linear, f"{own}.layer.w{n}", x).chunk(6, -1) for n in "qkv")
        heads = [
            ((q @ k.mT + b) / 4).softmax(-1) @ v
            for q, k, v, b in zip(*parts, biases.unbind(-1), strict=True)
        ]
        x = x + apply(functional.linear, f"{own}.layer.wo", torch.cat(heads, -1))
        x = apply(functional.layer_norm, f"{own}.layernorm", x, [16])
        hidden = apply(functional.linear, f"{forward}.layer.linear1", x).relu()
        x = x + apply(functional.linear, f"{forward}.layer.linear2", hidden)
        x = apply(functional.layer_norm, f"{forward}.layernorm", x, [16])
    torch.testing.assert_close(
        task.net.objects(first, positions, torch.ones(2, 5, dtype=torch.bool)), x
    )


def test_a_corrected_model_keeps_its_outputs_in_the_original_and_when_fine_tuned(relations):
    task, batch = built(relations, network={"roles": 3}, setting="svsq")
    checkpoint = task.original_checkpoint({})
    state = checkpoint["model_state_dict"]
    older = {"layernorm.weight": "layernorm.gamma", "layernorm.bias": "layernorm.beta"}
    for new, old in older.items():
        state = {key.replace(new, old): value for key, value in state.items()}
    run = import_file(checkpoint | {"model_state_dict": state}, task, unknown_word="ball")
    torch.testing.assert_close(samestep.load(run)(batch), task(batch))
    settings = {"setting": "svsq", "steps": 1, "optimizer": {"lr": 0}, "workers": 0}
    tuned = samestep.train("grounding", data=relations, init_from=run, **settings).task
    torch.testing.assert_close(tuned(batch), task(batch))
    assert tuned.config.unknown_word == "ball"


@pytest.mark.parametrize(
    ("settings", "recorded", "message"),
    [
        ({"vocabulary": None}, {}, "vocabulary=dic_anet.json"),
        ({"vocabulary": ["a", "b"]}, {}, "words, and vocabulary= has 2"),
        ({"unknown_word": "UNK"}, {}, "UNK is not in the vocabulary"),
        ({}, {"mdl": {"mul_tx": {"cross_frm": True}}}, "mdl.mul_tx.cross_frm=True"),
    ],
)
def test_what_cannot_be_imported_is_refused_in_two_lines(relations, settings, recorded, message):
    task, _ = built(relations)
    checkpoint = task.original_checkpoint({}) | {"cfgtxt": json.dumps(recorded)}
    with pytest.raises(InputError, match=message) as refusal:
        import_file(checkpoint, task, **settings)
    assert len(str(refusal.value).splitlines()) == 2
