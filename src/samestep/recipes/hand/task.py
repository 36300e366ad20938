"""The hand recipe's steps, from data to scores."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

import samestep
from samestep.data import find_files
from samestep.recipes.common.corrections import check_continuation, mark
from samestep.recipes.common.settings import fit_batch
from samestep.recipes.common.splits.account import noting
from samestep.recipes.common.weights.transfer import inherit, with_new_layers
from samestep.recipes.hand import data, demo, original, outputs, settings
from samestep.recipes.hand.data import MARGIN, change_colours
from samestep.recipes.hand.geometry import ROOT, pinhole
from samestep.recipes.hand.groups import is_table
from samestep.recipes.hand.layouts import find_splits
from samestep.recipes.hand.mano import read_regressor
from samestep.recipes.hand.meshes import FACES_FILE, read_faces
from samestep.recipes.hand.metrics import score_points
from samestep.recipes.hand.model import MANO_VERTICES, NORM_EPS, SimpleHand, TimmBackbone
from samestep.recipes.hand.photos import Photos
from samestep.recipes.hand.regressor import fit_regressor
from samestep.recipes.hand.splits import divide, photos_of, sizes_apart, training_photos
from samestep.recipes.hand.unused import name_unused

log = logging.getLogger(__name__)

WEIGHT_3D = 10
DEFAULT_HOLDOUT = 0.05
REGRESSOR_SAMPLES = 2000

_NO_JOINTS = (
    "The original's file lacks the map from vertices to joints. For 3D joints, give "
    "mano=MANO_RIGHT.pkl, or data= with meshes to fit that map to."
)
_TIMM_EPS = 1e-6
_PRESETS_WITH_TIMM_EPS = ("small", "demo", "original")
_INHERITED = ("backbone", "image_size", "head_gain", "decoder_depth", "pixels")


class Hand(samestep.Task):
    """The hand task: 3D joints and a mesh from one photo (simpleHand)."""

    Config = settings.Config
    presets = settings.PRESETS

    # Evaluation data may have no labels, so `predict` computes the loss where there is one.
    validation_loss = False
    write_demo_data = staticmethod(demo.write_hands)
    original_settings = staticmethod(original.settings_of)
    original_checkpoint = original.checkpoint_of

    def __init__(self, config: settings.Config) -> None:
        super().__init__(config)
        as_original = config.pixels == "original"
        backbone = TimmBackbone(config.backbone, config.image_size, config.drop_path, as_original)
        vertices = MANO_VERTICES if config.vertices is None else config.vertices
        self.norm_eps = config.norm_eps or _TIMM_EPS
        decoder = {"depths": config.decoder_depth, "norm_eps": self.norm_eps}
        self.net = SimpleHand(backbone, vertices, config.dropout, config.head_gain, **decoder)

    # Starting a run

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        config = inherit(config, source, _INHERITED)
        if config.norm_eps is None:
            usual = _TIMM_EPS if config.preset in _PRESETS_WITH_TIMM_EPS else NORM_EPS
            config = config.replace(norm_eps=(source.norm_eps or _TIMM_EPS) if source else usual)
        photos, splits = training_photos(config.data), find_splits(config.data)
        data.check_joints_are_in_view(photos)
        if config.vertices not in (None, 0, photos.vertex_count):
            raise samestep.InputError(
                f"vertices={config.vertices}, but the meshes in {config.data} have "
                f"{photos.vertex_count}. Leave the setting out."
            )
        vertices = photos.vertex_count if config.vertices is None else config.vertices
        if not vertices:
            log.info("There are no meshes to learn from, so the model predicts joints alone.")
        share = config.holdout
        if share is None:
            labelled = "val" in splits and splits["val"]().joints is not None
            share = 0.0 if labelled and not config.groups else DEFAULT_HOLDOUT
        name_unused(config.data, splits, share)
        config = config.replace(vertices=vertices, holdout=share, trained_on=photos.fingerprint)
        if config.groups and is_table(config.groups):
            config = config.replace(groups=str(Path(config.groups).expanduser().absolute()))
        held = divide(photos, config).splits.count("val")
        _faces(config)
        return config if config.with_replacement else fit_batch(config, len(photos) - held, "photo")

    def initialize(self) -> None:
        self._keep_split()
        pretrained = self.config.pretrained
        if pretrained and self.config.init_from is None:
            self.net.backbone.load_pretrained(None if pretrained is True else pretrained)
        if self.net.vertices:
            self._fit_joints(self.dataset("train").photos)

    def _fit_joints(self, photos: Photos) -> None:
        distinct = np.unique(photos.sample_numbers(), return_index=True)[1]
        chosen = distinct[data.evenly_spaced(len(distinct), REGRESSOR_SAMPLES)]
        _, joints, vertices = map(np.stack, zip(*map(photos.labels, chosen), strict=True))
        weights, error_mm = fit_regressor(vertices, joints)
        self.net.regressor.copy_(torch.from_numpy(weights))
        report = "The joint regressor, fitted to %d meshes, is %.3f mm off on held-out ones."
        level = logging.INFO if error_mm < 1 else logging.WARNING
        log.log(level, report, len(chosen), error_mm)

    def _keep_split(self) -> None:
        config, splits = self.config, find_splits(self.config.data)
        with noting([]) as notes:
            photos = training_photos(config.data)
            for name, split in splits.items():
                log.info(f"{split.source}: the data's {name} split.")
            name_unused(config.data, splits, config.holdout)
        division = divide(photos, config)
        groups = division.subjects if config.groups else None
        division.save(config.run, notes, "photos", groups=groups, apart=sizes_apart(config))

    def load_weights(self, state: dict[str, Tensor]) -> None:
        """Take a hand model's weights. If its mesh is another one, its decoder is not loaded."""
        regressor = state.get("net.regressor")
        vertices = 0 if regressor is None else regressor.shape[1]
        if "net.head.weight" in state and vertices != self.net.vertices:
            log.info("init_from predicts another mesh, so only its 2D part is taken.")
            layers = "net.decoder.stages.", "net.decoder.position.", "net.regressor"
            state = with_new_layers(self, state, *layers)
        elif regressor is not None and not regressor.any():
            state = with_new_layers(self, state, "net.regressor")
        self.load_state_dict(state)

    def load_original(self, checkpoint: Any) -> Any:
        unused = original.load(self, checkpoint)
        self.net.regressor.zero_()
        if self.config.data is not None:
            self._fit_joints_to_any_mesh()
        if not (self._has_joints or self.config.mano):
            log.warning(f"{_NO_JOINTS} Until then, predict gives the mesh and the joints' pixels.")
        return unused

    @property
    def _has_joints(self) -> bool:
        """An imported model's regressor is all zeros until MANO or meshes give it one."""
        return not self.net.vertices or bool(self.net.regressor.any())

    def _take_joints_from_mano(self) -> None:
        """Whenever they are needed, so that no checkpoint holds a licensed model's values."""
        if self.config.mano and not self._has_joints:
            weights = read_regressor(self.config.mano, self.net.vertices)
            self.net.regressor.copy_(torch.from_numpy(weights))

    def _fit_joints_to_any_mesh(self) -> None:
        for _, read in sorted(find_splits(self.config.data).items(), key=lambda s: s[0] != "train"):
            if not self._has_joints and (photos := read()).vertex_count == self.net.vertices:
                self._fit_joints(photos)

    # Data

    def dataset(self, split: str) -> Any:
        photos = photos_of(self, split)
        if not photos:
            return None
        self._take_joints_from_mano()
        if not self._has_joints:
            self._fit_joints_to_any_mesh()
        if photos.joints is not None and not self._has_joints:
            raise samestep.InputError(_NO_JOINTS)
        mesh = photos.vertex_count == self.net.vertices
        if photos.joints is None:
            log.warning("The %s photos have no labels: no scores, and no hand boxes.", split)
        elif self.net.vertices and not mesh:
            log.warning("The %s photos lack the model's mesh, so only joints count.", split)
        augment = self.config.augment if split == "train" else None
        crops = data.Crops(photos, self.config.image_size, mesh, augment)
        mark(crops, rescaled := data.check_grey(photos.files))
        if split == "train":
            skipped = {"photos whose labels are no hand are left out": photos.without_hand}
            check_continuation(self, crops, {**rescaled, **skipped})
        return crops

    def sample_weights(self) -> np.ndarray | None:
        return np.ones(len(self.dataset("train"))) if self.config.with_replacement else None

    # Training

    def augment(self, batch: dict[str, Tensor], rng: samestep.Rng) -> dict[str, Tensor]:
        return batch | {"image": change_colours(batch["image"], rng, self.config.augment.colour)}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.net(batch["image"].permute(0, 3, 1, 2).float())

    def loss(self, output: dict[str, Tensor], batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: term.mean() for name, term in losses(output, batch).items()}

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Only weights that multiply decay: no biases, norms, layer scales or embeddings."""
        layers = nn.Linear | nn.Conv2d | nn.ConvTranspose2d
        decayed = {id(m.weight) for m in self.modules() if isinstance(m, layers)}
        trained = [p for p in self.parameters() if p.requires_grad]
        others = [p for p in trained if id(p) not in decayed]
        return [
            {"name": "decay", "params": [p for p in trained if id(p) in decayed]},
            {"name": "no_decay", "params": others, "weight_decay": 0.0},
        ]

    # Evaluating and predicting

    def predict(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Joints and vertices relative to the root joint, in the axes of the photo's camera."""
        output = self(batch)
        kept = batch.keys() & {"homography", "has_box", "has_intrinsics"}
        rows = {name: batch[name] for name in sorted(kept)}
        rows["crop_pixels"] = output["uv"] * self.config.image_size
        root = output["joints"][:, ROOT, None]
        with torch.autocast(batch["image"].device.type, enabled=False):
            for name in ("joints", "vertices"):
                if name in output:
                    rows[name] = (output[name] - root) @ batch["rotation"]
                    if name in batch:
                        rows[f"true_{name}"] = batch[name] @ batch["rotation"]
        if not self._has_joints:
            del rows["joints"]
        if "joints" in batch:
            rows["loss"] = losses(output, batch)["loss"]
        return rows

    def score(self, rows: Mapping[str, Tensor]) -> dict[str, float]:
        scores = {"loss": rows["loss"].mean().item()} if "loss" in rows else {}
        for name in ("joints", "vertices"):
            if f"true_{name}" in rows:
                predicted, true = rows[name].numpy(), rows[f"true_{name}"].numpy()
                scores |= score_points(predicted, true, mesh=name == "vertices")
        return scores

    def predict_dataset(self, inputs: list[Path]) -> data.NewPhotos:
        config = self.config
        _faces(config)
        self._take_joints_from_mano()
        if not self._has_joints:
            log.warning(f"{_NO_JOINTS} Each mesh is where the network puts it, about joint {ROOT}.")
        camera = pinhole(*config.intrinsics) if config.intrinsics else None
        data.check_grey(files := find_files(inputs, "image"))
        return data.NewPhotos(files, config.image_size, config.box, camera)

    def prediction_name(self, split: str) -> str:
        return f"{split}/pred.json"

    def write_predictions(self, rows: Mapping[str, Any], samples: Subset, out: Path) -> None:
        if isinstance(samples.dataset, data.NewPhotos):
            outputs.write_for_each_photo(rows, samples, _faces(self.config), out)
        else:
            outputs.write_pred_json(rows, samples, out)
            outputs.write_errors(rows, samples, out.with_name("errors.csv"))

    def write_pictures(self, rows: Mapping[str, Any], samples: Subset, folder: Path) -> None:
        outputs.draw_examples(rows, samples, _faces(self.config), folder / "hands.png")
        outputs.draw_worst(rows, samples, folder / "worst-hands.png")

    def inference_network(self) -> samestep.InferenceNetwork:
        self._take_joints_from_mano()
        if not self._has_joints:
            raise samestep.InputError(f"{_NO_JOINTS} Import it again with one of them.")
        side = self.config.image_size
        return samestep.InferenceNetwork(
            _RootRelative(self.net),
            {"image": torch.zeros(2, 3, side, side)},
            ["pixels", "joints", "vertices"][: 3 if self.net.vertices else 2],
            f"image: float32 (batch, 3, {side}, {side}), RGB from 0 to 255, a square crop "
            f"{MARGIN} times the hand's longer side. pixels: the 21 joints as (x, y) in the crop. "
            f"joints and vertices: metres from joint {ROOT}, with x right and y down in the crop, "
            "and z along the ray through its centre.",
        )


def losses(output: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each sample's three terms, plain and as NAME_weighted, and the latter's sum as "loss".

    A term is the L1 distance averaged over all points, of which masked ones count as zero.
    """

    def term(name: str, mask: Tensor) -> Tensor:
        return ((output[name] - batch[name]).abs().sum(-1) * mask).mean(-1)

    loss_2d = term("uv", batch["uv_mask"])
    names = [name for name in ("joints", "vertices") if name in output and name in batch]
    losses_3d = {f"loss_{name}": term(name, batch["xyz_mask"][:, None]) for name in names}
    terms = {"loss_uv": loss_2d, **losses_3d}
    weighted = {f"{k}_weighted": WEIGHT_3D * v if k in losses_3d else v for k, v in terms.items()}
    return {"loss": loss_2d + WEIGHT_3D * sum(losses_3d.values()), **terms, **weighted}


class _RootRelative(nn.Module):
    """The exported network, which gives pixels, and points relative to the root joint."""

    def __init__(self, net: SimpleHand) -> None:
        super().__init__()
        self.net = net

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        uv, *points = self.net(image).values()
        return uv * image.shape[-1], *(p - points[0][:, ROOT, None] for p in points)


def _faces(config: Any) -> np.ndarray | None:
    """Read whenever they are needed, so that no checkpoint holds a licensed model's faces."""
    if not config.vertices:
        return None
    if given := config.faces or config.mano:
        return read_faces(given, config.vertices)
    has_file = config.data is not None and (config.data / FACES_FILE).is_file()
    return read_faces(config.data / FACES_FILE, config.vertices) if has_file else None
