"""Other people's models and optimisers, each small enough to train in a moment.

A model is a function that returns the network and how to get a loss from it.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune


class Samples:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        return {
            "image": torch.rand(3, 64, 64, generator=generator),
            "tokens": torch.randint(3, 50, (8,), generator=generator),
            "wave": torch.randn(800, generator=generator),
            "x": torch.randn(8, generator=generator),
            "label": index % 3,
        }


def classify(key, pick=lambda output: output):
    return lambda net, batch: F.cross_entropy(pick(net(batch[key])), batch["label"])


def mlp(change=lambda net: net):
    def build():
        hidden = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)
        net = nn.Sequential(*hidden, nn.Linear(16, 3))
        changed = change(net)
        return net if changed is net[0] else changed, classify("x")

    return build


def vision(name, **options):
    def build():
        from torchvision.models import get_model

        return get_model(name, num_classes=3, **options), classify("image")

    return build


def detector(name, **options):
    def loss(net, batch):
        box = torch.tensor([[8.0, 8.0, 40.0, 48.0]])
        targets = [{"boxes": box, "labels": label[None] % 2 + 1} for label in batch["label"]]
        return sum(net(list(batch["image"]), targets).values())

    def build():
        from torchvision.models import get_model

        return get_model(name, num_classes=3, weights_backbone=None, **options), loss

    return build


def from_timm(name, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=3, **options), classify("image")

    return build


def hub(model, config, inputs, then=lambda net: net, **options):
    """`inputs` names the batch's entry for each argument of the model."""

    def loss(net, batch):
        return net(**{argument: batch[key] for argument, key in inputs.items()}).loss

    def build():
        import transformers

        net = getattr(transformers, model)(getattr(transformers, config)(**options))
        return then(net) or net, loss

    return build


TEXT = {"input_ids": "tokens", "labels": "tokens"}
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 32, "vocab_size": 50}


def gpt2(then=lambda net: net):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 50}
    return hub("GPT2LMHeadModel", "GPT2Config", TEXT, then, **sizes)


def llama(then=lambda net: net):
    return hub("LlamaForCausalLM", "LlamaConfig", TEXT, then, **SMALL)


def adapted(config, **options):
    def adapt(net):
        import peft

        return peft.get_peft_model(net, getattr(peft, config)(task_type="CAUSAL_LM", **options))

    return llama(adapt)


def quantisation_aware():
    from torch.ao import quantization as q

    block = nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4), nn.ReLU()
    net = nn.Sequential(q.QuantStub(), *block, nn.Flatten(), nn.Linear(1024, 3), q.DeQuantStub())
    net.qconfig = q.get_default_qat_qconfig("x86")
    return q.prepare_qat(q.fuse_modules_qat(net, ["1", "2", "3"])), classify("image")


def recurrent(kind):
    def loss(net, batch):
        return F.cross_entropy(net[2](net[1](net[0](batch["tokens"]))[0][:, -1]), batch["label"])

    def build():
        core = kind(8, 8, 2, batch_first=True, dropout=0.2)
        return nn.ModuleList([nn.Embedding(50, 8, max_norm=1.0), core, nn.Linear(8, 3)]), loss

    return build


MODELS = {
    "spectral norm": mlp(lambda net: parametrizations.spectral_norm(net[0])),
    "old spectral norm": mlp(lambda net: nn.utils.spectral_norm(net[0])),
    "weight norm": mlp(lambda net: parametrizations.weight_norm(net[0])),
    "old weight norm": mlp(lambda net: nn.utils.weight_norm(net[0])),
    "orthogonal": mlp(lambda net: parametrizations.orthogonal(net[0])),
    "pruned": mlp(lambda net: prune.random_unstructured(net[0], "weight", 0.5)),
    "scripted": mlp(lambda net: torch.jit.script(net)),
    "traced": mlp(lambda net: torch.jit.trace(net, torch.randn(2, 8), check_trace=False)),
    "fx": mlp(torch.fx.symbolic_trace),
    "quantisation aware": quantisation_aware,
    "lstm": recurrent(nn.LSTM),
    "gru": recurrent(nn.GRU),
    "shufflenet": vision("shufflenet_v2_x0_5"),
    "resnet": vision("resnet18"),
    "mobilenet": vision("mobilenet_v3_small"),
    "efficientnet": vision("efficientnet_b0"),
    "mnasnet": vision("mnasnet0_5"),
    "squeezenet": vision("squeezenet1_1"),
    "densenet": vision("densenet121", memory_efficient=True),
    "swin": vision("swin_t"),
    "faster r-cnn": detector("fasterrcnn_mobilenet_v3_large_320_fpn", min_size=64, max_size=64),
    "fcos": detector("fcos_resnet50_fpn", min_size=64, max_size=64),
    "timm vit": from_timm("test_vit", img_size=64, drop_path_rate=0.2),
    "timm convnext": from_timm("test_convnext", drop_path_rate=0.2),
    "timm nfnet": from_timm("test_nfnet"),
    "timm evonorm": from_timm("test_efficientnet_evos"),
    "timm levit": from_timm("levit_128s", img_size=64),
    "timm repvgg": from_timm("repvgg_a0"),
    "gpt2": gpt2(),
    "gpt2 recomputed": gpt2(lambda net: net.gradient_checkpointing_enable()),
    "llama": llama(),
    "llama in bfloat16": llama(lambda net: net.bfloat16()),
    "bert": hub("BertForMaskedLM", "BertConfig", TEXT, **SMALL),
    "mixtral": hub("MixtralForCausalLM", "MixtralConfig", TEXT, **SMALL, num_key_value_heads=1),
    "mamba": hub("MambaForCausalLM", "MambaConfig", TEXT, **SMALL),
    "t5": hub(
        *("T5ForConditionalGeneration", "T5Config", TEXT),
        d_model=16,
        d_ff=32,
        num_layers=1,
        vocab_size=50,
        decoder_start_token_id=0,
    ),
    "wav2vec2": hub(
        *("Wav2Vec2ForSequenceClassification", "Wav2Vec2Config"),
        {"input_values": "wave", "labels": "label"},
        **SMALL,
        conv_dim=(8, 8),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_labels=3,
    ),
    "lora": adapted("LoraConfig", r=2, lora_dropout=0.1, modules_to_save=["lm_head"]),
    "dora": adapted("LoraConfig", r=2, use_dora=True),
    "adalora": adapted("AdaLoraConfig", total_step=4),
    "ia3": adapted("IA3Config"),
    "vera": adapted("VeraConfig", r=2),
    "prompt tuning": adapted("PromptTuningConfig", num_virtual_tokens=2),
    "prefix tuning": adapted("PrefixTuningConfig", num_virtual_tokens=2),
}


def timm_optimizer(name):
    def make(net):
        from timm.optim import create_optimizer_v2

        return create_optimizer_v2(net, name, lr=0.01, weight_decay=0.1)

    return make


def adafactor(net):
    from transformers import Adafactor

    return Adafactor(net.parameters(), 0.01, relative_step=False)


def torch_optimizer(name):
    def make(net):
        taken = [p for p in net.parameters() if p.ndim == 2 or name != "Muon"]
        return getattr(torch.optim, name)(taken, lr=0.01)

    return make


TORCH = "Adadelta Adafactor Adagrad Adamax ASGD Muon NAdam RAdam RMSprop Rprop"
TIMM = """adabelief adafactorbv adamp adan adopt cadamw kron lamb laprop lars lion lookahead_adam
madgrad mars muon nadamw novograd rmsproptf sgdp"""
OPTIMIZERS = {
    **{name: torch_optimizer(name) for name in TORCH.split()},
    **{f"timm {name}": timm_optimizer(name) for name in TIMM.split()},
    "transformers Adafactor": adafactor,
}
