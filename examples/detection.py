"""torchvision's RetinaNet on COCO-style data: DATA/train.json for DATA/train/, and so for val.

samestep train examples/detection.py:Detection data=traffic
"""

from pathlib import Path

import timm
import torch
from PIL import Image
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.retinanet import RetinaNet, RetinaNetHead
from torchvision.ops import box_convert, box_iou
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms.functional import to_tensor

import samestep
from samestep.data import read_json


class Coco:
    def __init__(self, folder):
        coco = read_json(folder.with_suffix(".json"))
        self.files = [folder / image["file_name"] for image in coco["images"]]
        objects = {image["id"]: [] for image in coco["images"]}
        for found in coco["annotations"]:
            if not found.get("iscrowd") and min(found["bbox"][2:]) > 0:
                objects[found["image_id"]].append([*found["bbox"], found["category_id"]])
        self.objects = list(objects.values())

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        rows = torch.tensor(self.objects[index], dtype=torch.float32).reshape(-1, 5)
        target = {"boxes": box_convert(rows[:, :4], "xywh", "xyxy"), "labels": rows[:, 4].long()}
        return to_tensor(Image.open(self.files[index]).convert("RGB")), target


class Detection(samestep.Task):
    class Config(samestep.Config):
        data: Path
        resnet: str = "resnet18.a1_in1k"
        pretrained: bool = True
        size: int = 512
        width: int = 256
        classes: int = 0
        batch_size = 16
        optimizer = {"lr": 2e-4, "weight_decay": 0.05}
        schedule = {"warmup": "10%"}
        evaluate = {"best": "max:f1"}

    validation_loss = False  # In eval mode the model returns detections in place of losses.

    @classmethod
    def resolve(cls, config, source):
        categories = read_json(config.data / "train.json")["categories"]
        return config.replace(classes=max(category["id"] for category in categories) + 1)

    def __init__(self, config):
        super().__init__(config)
        resnet, width = timm.create_model(config.resnet), config.width
        layers = {name: name for name in ("layer2", "layer3", "layer4")}
        channels = [stage["num_chs"] for stage in resnet.feature_info[-3:]]
        pyramid = BackboneWithFPN(resnet, layers, channels, width, LastLevelP6P7(width, width))
        anchors = 9  # At each place, as RetinaNet makes them by default.
        head = RetinaNetHead(width, anchors, config.classes, lambda n: torch.nn.GroupNorm(8, n))
        # With one size for all, a picture's loss does not depend on the others in its batch.
        self.net = RetinaNet(pyramid, config.classes, head=head, fixed_size=(config.size,) * 2)

    def initialize(self):
        if self.config.pretrained:
            resnet = timm.create_model(self.config.resnet, pretrained=True)
            self.net.backbone.body.load_state_dict(resnet.state_dict(), strict=False)

    def dataset(self, split):
        folder = self.config.data / split
        return Coco(folder) if folder.is_dir() else None

    def collate(self, samples):
        """Lists, since pictures differ in size and in their number of boxes."""
        return [picture for picture, _ in samples], [target for _, target in samples]

    def forward(self, batch):
        return self.net(*batch)

    def loss(self, losses, batch):
        return {"loss": sum(losses.values()), **losses}

    def predict(self, batch):
        return {"found": self(batch), "truth": batch[1]}

    def score(self, rows):
        """F1 of the confident detections. A hit has the right class and an IoU over a half."""
        hits = boxes = 0
        for found, truth in zip(rows["found"], rows["truth"], strict=True):
            sure = found["scores"] > 0.5
            close = box_iou(truth["boxes"], found["boxes"][sure]) > 0.5
            match = close & (truth["labels"][:, None] == found["labels"][sure])
            hits += min(match.any(0).sum(), match.any(1).sum())
            boxes += sum(match.shape)
        return {"f1": 2 * hits / boxes if boxes else None}
