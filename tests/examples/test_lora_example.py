import json
import random
from pathlib import Path

import pytest
import torch
from helpers import assert_survives_a_kill, losses

import samestep

pytestmark = pytest.mark.slow
peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
WORDS = ["amber", "birch", "cloud", "delta", "eagle", "frost", "grove", "heron"]


@pytest.fixture(scope="module")
def words(example, tmp_path_factory):
    """A GPT-2 that is just large enough for its weights to be stored once, and a text for it."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("lora")
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 224, "n_layer": 2, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder / "base")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        folder / "base"
    )
    (folder / "text.txt").write_text(" ".join(random.Random(0).choices(WORDS, k=2000)))
    paths = [f"model={folder / 'base'}", f"data={folder / 'text.txt'}"]
    return [example("lora.py:Lora"), *paths, "context=8", "steps=40", "log.every=1", "workers=0"]


@pytest.fixture(scope="module")
def trained(words, tmp_path_factory):
    return samestep.train(*words, run=tmp_path_factory.mktemp("run"))


def test_it_learns_and_its_checkpoints_leave_out_the_base(trained):
    assert trained.metrics["loss"] < losses(trained.run)[0][1] - 1
    last = max(trained.run.glob("checkpoints/step-*"))
    assert json.loads((last / "manifest.json").read_text())["format"] == 2


def test_peft_loads_the_exported_adapter(words, trained, command):
    assert command(words[0], "adapter", trained.run, "adapter")[0] == 0
    base = transformers.AutoModelForCausalLM.from_pretrained(trained.task.config.model)
    tokens = torch.arange(9)[None]
    before = base(tokens[:, :-1]).logits
    after = peft.PeftModel.from_pretrained(base, "adapter")(tokens[:, :-1]).logits
    assert torch.equal(after, samestep.load(trained.run)(tokens))
    assert not torch.allclose(after, before, atol=0.1)
    assert Path("adapter/adapter_model.safetensors").stat().st_size < 60_000


def test_it_ends_with_the_same_bits_after_a_kill(words, trained):
    assert_survives_a_kill(words, trained.run)
