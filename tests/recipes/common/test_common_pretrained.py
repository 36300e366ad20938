import huggingface_hub.constants
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import samestep
from samestep.recipes.common.weights.pretrained import create_backbone, load_pretrained


@pytest.mark.slow
def test_published_weights_load_by_name():
    backbone = create_backbone("timm/resnet18.a1_in1k", extra="hand")
    load_pretrained(backbone, "timm/resnet18.a1_in1k", otherwise="")
    file = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    published = load_file(file)
    for key, value in backbone.state_dict().items():
        assert torch.equal(value, published[key]), key


def test_a_failed_download_names_the_way_out(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    backbone = create_backbone("test_resnet", extra="hand")
    with pytest.raises(samestep.InputError, match=r"could not be downloaded.*Or do without\.$"):
        load_pretrained(backbone, "test_resnet", otherwise="Or do without.")


def test_weights_load_from_a_file_only_if_it_holds_that_model(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, file := tmp_path / "weights.safetensors")
    backbone = create_backbone("test_resnet", extra="hand")
    load_pretrained(backbone, "test_resnet", otherwise="", file=file)
    assert torch.equal(backbone.conv1[0].weight, state["conv1.0.weight"])
    save_file({"other": torch.zeros(1)}, file)
    with pytest.raises(samestep.InputError, match="could not be read from"):
        load_pretrained(backbone, "test_resnet", otherwise="", file=file)


@pytest.mark.parametrize("name", ["resnet18x", "resnet18.a1_in1"])
def test_a_misspelt_name_gets_a_suggestion(name):
    with pytest.raises(samestep.InputError, match="Did you mean resnet18"):
        create_backbone(name, extra="hand")
