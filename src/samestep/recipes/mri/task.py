"""The task: scans in, a class or a quantity out."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Subset

import samestep
from samestep.data import Collection
from samestep.recipes.common import crossval
from samestep.recipes.common.corrections import check_continuation
from samestep.recipes.common.labels.kind import Decoded
from samestep.recipes.common.results.answers import Answers
from samestep.recipes.common.results.mistakes import write_mistakes
from samestep.recipes.common.results.pooling import save_answers
from samestep.recipes.common.settings import fit_batch
from samestep.recipes.common.splits.account import noting
from samestep.recipes.common.splits.record import has_begun
from samestep.recipes.common.weights.transfer import inherit, load_part, part_of, with_new_layers
from samestep.recipes.mri import (
    bids,
    covariates,
    demo,
    labels,
    metrics,
    original,
    outputs,
    settings,
    splits,
)
from samestep.recipes.mri.augment import change
from samestep.recipes.mri.cnn import Cnn
from samestep.recipes.mri.cohort import read_cohort
from samestep.recipes.mri.data import Scans, new_scans
from samestep.recipes.mri.mixing import mix
from samestep.recipes.mri.model import build
from samestep.recipes.mri.rollout import attention_maps
from samestep.recipes.mri.study import Study

log = logging.getLogger(__name__)

Batch = dict[str, Tensor]

_INHERITED = ("grid_size", "span_mm", "channels", "prepare_arrays", "model")
_DROPPING = {"dropout", "embedding_dropout", "layer_drop", "skip_layers"}
"""Those of `model` that a run chooses anew when it starts from another."""


class Mri(samestep.Task):
    """The MRI task: a class or a quantity from a 3D scan, with NiT, MINiT or a small CNN."""

    Config = settings.Config
    presets = settings.PRESETS
    commands = {"cross-validate": crossval.command("mri", lambda: Mri)}
    write_demo_data = staticmethod(demo.write_scans)
    original_settings = staticmethod(original.settings_of)
    load_original, original_checkpoint = original.load, original.checkpoint_of
    config: settings.Config
    reference: Tensor

    def __init__(self, config: settings.Config) -> None:
        super().__init__(config)
        self.kind = labels.kind_of(config)
        # Before `resolve` has seen the data there are no classes; two is the published size.
        count = self.kind.outputs or 2
        self.net: Any
        if config.model.name == "cnn":
            self.net, self.sync_batch_norm = Cnn(config, count), True
        else:
            self.net = build(config.model, config.grid_size, count, config.channels)
        # The average training scan, which attention maps measure evidence against.
        self.register_buffer("reference", torch.zeros(config.volume_shape))
        self.group_size = 2 if config.mixing.enabled else 1
        self._positive = (
            config.classes.index(config.positive) if config.positive in config.classes else 1
        )

    # Starting a run

    @classmethod
    def resolve(cls, config: settings.Config, source: Any) -> settings.Config:
        dropping = config.model.model_dump(include=_DROPPING)
        config = inherit(config, source, _INHERITED).replace(model=dropping)
        cohort = read_cohort(config)
        train = cohort.take(np.flatnonzero(np.equal(splits.divide(cohort, config), "train")))
        if not train:
            raise samestep.InputError(f"{config.data} has no scan in the split train. Add some.")
        config = config.replace(
            trained_on=splits.cohort_fingerprint(cohort), **labels.describe(cohort, train, config)
        )
        splits.name_unused(cohort, config)
        covariates.columns_of(cohort, config)
        if source is not None:
            labels.compare_with(source, config)
        return fit_batch(config, len(train), "scan", multiple=2 if config.mixing.enabled else 1)

    def initialize(self) -> None:
        self.reference.copy_(self.dataset("train").average())
        study, config = self._study, self.config
        with noting(study.notes):
            splits.name_unused(study.cohort, config)
        groups, classes_in = study.cohort.groups, self.kind.classes_in
        study.division.save(config.run, study.notes, "scans", groups=groups, classes_in=classes_in)
        if config.run and study.baseline is not None and not has_begun(config.run):
            study.baseline.save(config.run)

    @staticmethod
    def files_to_fold(config: settings.Config) -> tuple[Collection, str]:
        return (cohort := read_cohort(config)), splits.cohort_fingerprint(cohort)

    def load_weights(self, state: dict[str, Tensor]) -> None:
        """Take another run's network, but not a head for another number of outputs."""
        state = part_of(state, "net.")
        if "head.bias" in state and state["head.bias"].shape != self.net.head.bias.shape:
            log.info("init_from has another number of outputs, so its head is not loaded.")
            state = with_new_layers(self.net, state, "head.", "combine.")
        load_part(self.net, state)

    # Training

    @cached_property
    def _study(self) -> Study:
        with noting([]) as notes:
            study = Study(self)
        study.notes = notes
        return study

    def dataset(self, split: str) -> Any:
        scans = self._study.dataset(split)
        if scans and split == "train":
            parts = bids.other_parts(self.config.data, self.config.modality)
            skipped = {"phase, real and imaginary images are left out": parts}
            check_continuation(self, scans, {**scans.corrections, **skipped})
        return scans

    def sample_weights(self) -> np.ndarray | None:
        if self.config.regression or not self.config.balance:
            return None
        classes = self.dataset("train").targets
        return 1 / np.bincount(classes)[classes]

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]  # all of them decay, as published

    def augment(self, batch: Batch, rng: samestep.Rng) -> Batch:
        volumes, targets = batch["volume"].float(), batch["target"]
        # Interpolating blurs, and BatchNorm would keep statistics that fit no real scan.
        mode = "nearest" if isinstance(self.net, Cnn) else "bilinear"
        volumes = change(volumes, rng, self.config.augment, self.config.span_mm, mode)
        if self.config.mixing.enabled:
            volumes, targets = mix(volumes, targets, rng, self.config.mixing)
        batch = batch | {"volume": volumes, "target": targets}
        if chance := self.config.model.layer_drop:
            # Drawn here, so that both passes of SAM skip the same layers.
            batch["kept"] = (rng.uniform(shape=self.config.model.depth) >= chance).float()
        return batch

    def forward(self, batch: Batch) -> Tensor:
        return self.net(batch["volume"].float(), batch.get("kept")).float()

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        return (F.mse_loss if self.config.regression else F.cross_entropy)(output, batch["target"])

    # Evaluating and predicting

    def predict(self, batch: Batch) -> Batch:
        rows = {"answer": self.kind.decode(self(batch))}
        rows |= {name: column for name, column in batch.items() if name != "volume"}
        if self.config.attention:
            rows["attention"] = self._attention(batch["volume"])
        return rows

    def _attention(self, volumes: Tensor) -> Tensor:
        device = self.reference.device
        # The maps rest on small differences, which half precision would lose.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            explain = Cnn.evidence if isinstance(self.net, Cnn) else attention_maps
            return explain(self.net, volumes.to(device, torch.float32), self.reference)

    def score(self, rows: Mapping[str, Tensor]) -> dict[str, float]:
        return self.score_answers(outputs.answers_of(rows, self.config))

    def score_answers(self, answers: Answers) -> dict[str, float]:
        return metrics.scores(answers, self._positive)

    def draw_answers(self, answers: Answers, folder: Path) -> None:
        """The report shows caution.txt beside the scores."""
        for caution in (cautions := list(covariates.cautions(answers))):
            log.warning(caution)
        if "covariates" in answers:
            (folder / "caution.txt").write_text("\n".join(cautions), "utf-8")
        self.kind.draw(answers, folder)

    def predict_dataset(self, inputs: list[Path]) -> Scans:
        return new_scans(inputs, self.config)

    def prediction_name(self, split: str) -> str:
        return f"{split}.csv"

    def write_predictions(self, rows: Mapping[str, Tensor], samples: Subset, out: Path) -> None:
        if "target" in rows and self.config.fold is not None:
            save_answers(out, outputs.answers_of(rows, self.config))
        outputs.write_predictions(rows, samples, out, self.config)

    def write_pictures(self, rows: Mapping[str, Tensor], samples: Any, folder: Path) -> None:
        self.draw_answers(subjects := outputs.answers_of(rows, self.config), folder)
        write_mistakes(folder, self.kind.mistakes(subjects), samples)
        # The scan with the highest answer, where there is most to point at.
        answers = rows["answer"] if self.config.regression else rows["answer"][:, self._positive]
        row = int(answers.argmax())
        scans, index = samples.dataset, samples.indices[row]
        patches = self._attention(scans[index]["volume"][None])[0].cpu()
        title = outputs.title(Path(scans.source(index)).name, rows["answer"][row], self.config)
        scan, attention = scans.attention_on(index, patches)
        outputs.draw_slices(folder / "attention.png", scan, attention, title)

    def inference_network(self) -> samestep.InferenceNetwork:
        config, shape = self.config, ", ".join(map(str, self.config.volume_shape))
        answer = "value" if config.regression else "probabilities"
        meaning = "in the label's unit" if config.regression else f"of {list(config.classes)}"
        arrays = "" if config.prepare_arrays else "A prepared array goes in as it is stored. "
        return samestep.InferenceNetwork(
            Decoded(self.net, self.kind),
            {"volume": torch.zeros(2, *self.reference.shape)},
            [answer],
            f"volume is float32 (batch, {shape}), its first three axes "
            "running to the right, anterior and superior. Set non-finite voxels to zero. Resample "
            f"the scan, with anti-aliasing, to a cube of {config.span_mm:g} mm around the centroid "
            "of the voxels above its mean. Clip to the 0.5 and 99.5 percentiles of the voxels "
            f"above the cube's mean, then standardise. {arrays}The output is the {answer} "
            f"{meaning}.",
        )
