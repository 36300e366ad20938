"""From a raw video to a clip: DETR proposes boxes, and a timm backbone describes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.common.errors import as_input_error
from samestep.recipes.common.media.video import Video
from samestep.recipes.common.weights.pretrained import (
    create_backbone,
    load_pretrained,
    quiet_transformers,
)
from samestep.recipes.grounding.clips import Clip
from samestep.recipes.grounding.settings import Extraction

STRIDE = 32
MAX_ASPECT = 2.5
DETR_MEAN, DETR_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def choose_frames(first: int, stop: int, count: int, annotated: Sequence[int] = ()) -> list[int]:
    """The middle frames of `count` equal parts of a clip, in order.

    Each of at most `count` annotated frames replaces the nearest one that is not yet replaced.
    """
    middles = [first + (2 * i + 1) * (stop - first) // (2 * count) for i in range(count)]
    # Those that are already there go first, so that no neighbour takes their place.
    wanted = sorted(set(annotated), key=lambda frame: (frame not in middles, frame))
    for frame in wanted:
        middles.remove(min(middles, key=lambda middle: abs(middle - frame)))
    return sorted(middles + wanted)


class Extractor:
    """The pretrained detector and backbone that turn a video's frames into a `Clip`."""

    def __init__(self, settings: Extraction, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.ops = samestep.require("torchvision.ops", "grounding")
        self.normalize = samestep.require("torchvision.transforms", "grounding").Normalize
        self.backbone: Any = _load_backbone(settings.backbone).to(device)
        self.detector = _load_detector(settings).to(device)

    def __call__(self, video: Video, frames: Sequence[int]) -> Clip:
        distinct, copies = np.unique(frames, return_inverse=True)
        pictures = video.read(distinct, self._input_size(video))
        each_frame = [self._describe(torch.from_numpy(picture)) for picture in pictures]
        shares, features, scene = (
            torch.stack(parts).cpu().numpy()[copies] for parts in zip(*each_frame, strict=True)
        )
        size = np.array([video.width, video.height])
        return Clip(
            boxes=(shares * np.tile(size, 2)).astype(np.float32),
            features=features,
            scene=scene,
            valid=np.ones(shares.shape[:2], bool),
            size=size,
            times=video.times[list(frames)],
            video=str(video.path.absolute()),
        )

    def _input_size(self, video: Video) -> tuple[int, int]:
        """Whole cells of the feature map, so that a share of the frame is that share of the map."""
        sides = video.width, video.height
        scale = self.settings.image_size / max(min(sides), max(sides) / MAX_ASPECT)
        width, height = (max(1, round(side * scale / STRIDE)) * STRIDE for side in sides)
        return width, height

    @torch.inference_mode()
    def _describe(self, picture: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The best boxes (P, 4) as shares of the frame, their features (P, D), and the scene's."""
        image = picture.to(self.device).permute(2, 0, 1)[None] / 255
        found = self.detector(pixel_values=self.normalize(DETR_MEAN, DETR_STD)(image))
        # The last class is "no object".
        best = found.logits[0].softmax(-1)[:, :-1].amax(-1).topk(self.settings.proposals).indices
        boxes = self.ops.box_convert(found.pred_boxes[0, best], "cxcywh", "xyxy").clamp(0, 1)

        colours = self.backbone.pretrained_cfg["mean"], self.backbone.pretrained_cfg["std"]
        cells = self.backbone.forward_features(self.normalize(*colours)(image))
        height, width = cells.shape[2:]
        regions = boxes * boxes.new_tensor([width, height, width, height])
        features = self.ops.roi_align(cells, [regions], output_size=7, aligned=True).mean((2, 3))
        return boxes, features, cells[0].mean((1, 2))


def _load_backbone(name: str) -> nn.Module:
    backbone: Any = create_backbone(name, extra="grounding").eval()
    try:
        with torch.no_grad():
            shape = backbone.forward_features(torch.zeros(1, 3, 2 * STRIDE, 3 * STRIDE)).shape
    except (AssertionError, RuntimeError):  # it takes images of one size only
        shape = None
    if shape != (1, backbone.num_features, 2, 3):
        raise samestep.InputError(
            f"{name} gives no feature map of stride {STRIDE}. Choose a convolutional network for "
            f"--backbone, such as {Extraction().backbone}."
        )
    load_pretrained(backbone, name, otherwise="Or copy the Hugging Face cache from such a machine.")
    return backbone


def _load_detector(settings: Extraction) -> nn.Module:
    transformers = samestep.require("transformers", "grounding")
    fix = (
        "Check its name and start once where huggingface.co can be reached, or give --detector "
        "its folder."
    )
    problem = f"The DETR model {settings.detector} could not be loaded"
    with as_input_error(problem, fix), quiet_transformers():
        config = transformers.AutoConfig.from_pretrained(settings.detector)
        if config.model_type != "detr":
            raise ValueError(f"it is a {config.model_type} model")
        detector, report = transformers.DetrForObjectDetection.from_pretrained(
            settings.detector, config=config, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
    if settings.proposals > config.num_queries:
        raise samestep.InputError(
            f"{settings.detector} proposes {config.num_queries} boxes. Lower --proposals to that."
        )
    return detector.float().eval()  # transformers keeps the type in which weights are stored
