"""Adapt a pretrained language model to a text file with LoRA, through peft.

samestep train examples/lora.py:Lora data=book.txt run=runs/lora
samestep examples/lora.py:Lora adapter runs/lora my-adapter

`peft.PeftModel.from_pretrained(base_model, "my-adapter")` then loads the result.
"""

from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from transformers import AutoModelForCausalLM, AutoTokenizer

import samestep


def adapter(run: Path, folder: Path):
    """Write what the run has trained as a folder that peft loads."""
    file = folder / "adapter_model.safetensors"
    samestep.export(run, file, module="net", trained_only=True)
    # peft adds the adapter's name as it loads, and passes over keys that have one already.
    weights = load(file.read_bytes())
    file.write_bytes(save({key.replace(".default.", "."): weights[key] for key in weights}))
    samestep.load(run).net.active_peft_config.save_pretrained(folder)


class Lora(samestep.Task):
    class Config(samestep.Config):
        data: Path
        model: str = "distilbert/distilgpt2"
        rank: int = 8
        context: int = 64
        batch_size = 4
        steps = 120
        optimizer = {"lr": 3e-3, "clip_norm": 1.0}
        schedule = {"warmup": "5%"}
        evaluate = {"every": "25%"}

    commands = {"adapter": adapter}

    def __init__(self, config):
        super().__init__(config)
        base = AutoModelForCausalLM.from_pretrained(config.model).float()
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=config.rank, lora_alpha=2 * config.rank)
        self.net = peft.get_peft_model(base, lora)

    def dataset(self, split):
        """Rows of `context + 1` tokens. The last tenth, but at most 64, is for validation."""
        tokenizer, width = AutoTokenizer.from_pretrained(self.config.model), self.config.context + 1
        tokens = tokenizer(self.config.data.read_text("utf-8"), verbose=False)["input_ids"]
        if len(tokens) < 10 * width:
            raise samestep.InputError(
                f"{self.config.data} has {len(tokens)} tokens. Give at least {10 * width}, or a "
                "shorter context=."
            )
        rows = torch.tensor(tokens).unfold(0, width, width)
        held_out = min(len(rows) // 10, 64)
        return {"train": list(rows[:-held_out]), "val": list(rows[-held_out:])}.get(split)

    def forward(self, tokens):
        return self.net(input_ids=tokens[:, :-1], use_cache=False).logits

    def loss(self, logits, tokens):
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
