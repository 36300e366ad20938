"""Fine-tune a timm model on pictures in DATA/train/CLASS/ and DATA/val/CLASS/.

samestep train examples/finetune.py:Finetune data=flowers
"""

from pathlib import Path

import timm
import torch.nn.functional as F
from torchvision.datasets import ImageFolder

import samestep


class Finetune(samestep.Task):
    class Config(samestep.Config):
        data: Path
        model: str = "resnet18.a1_in1k"
        size: int = 224
        classes: list[str] = []
        optimizer = {"lr": 2e-3, "weight_decay": 0.05}
        schedule = {"warmup": "10%"}
        evaluate = {"best": "max:accuracy"}

    @classmethod
    def resolve(cls, config, source):
        """The classes are saved with the run, which then loads without its data."""
        return config.replace(classes=ImageFolder(config.data / "train").classes)

    def __init__(self, config):
        super().__init__(config)
        self.net = timm.create_model(config.model, num_classes=len(config.classes))

    def initialize(self):
        """Only a new run downloads the weights."""
        timm.models.load_pretrained(self.net, num_classes=len(self.config.classes))

    def parameter_groups(self):
        """The pretrained layers learn more slowly than the new head."""
        head = list(self.net.get_classifier().parameters())
        body = [p for p in self.parameters() if p not in set(head)]
        return [{"name": "head", "params": head}, {"name": "body", "params": body, "lr_scale": 0.1}]

    def dataset(self, split):
        if not (folder := self.config.data / split).is_dir():
            return None
        recipe = timm.data.resolve_model_data_config(self.net, {"img_size": self.config.size})
        pictures = ImageFolder(
            folder, timm.data.create_transform(**recipe, is_training=split == "train")
        )
        if pictures.classes != self.config.classes:
            raise samestep.InputError(f"{folder} needs the folders {self.config.classes}.")
        return pictures

    def forward(self, batch):
        return self.net(batch[0])

    def loss(self, logits, batch):
        return F.cross_entropy(logits, batch[1])

    def predict(self, batch):
        return {"predicted": self(batch).argmax(1), "label": batch[1]}

    def score(self, rows):
        return {"accuracy": (rows["predicted"] == rows["label"]).float().mean()}
