"""Datasets of prepared scans."""

import logging
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import samestep
from samestep.data import Collection, Prepared, find_files, fingerprint
from samestep.recipes.common.corrections import Corrections, mark
from samestep.recipes.common.datasets import FileDataset
from samestep.recipes.common.splits.division import Division, is_other_data, trained_run
from samestep.recipes.mri import baseline, bids, grid, labels, splits
from samestep.recipes.mri.baseline import Linear, coarse_voxels
from samestep.recipes.mri.cohort import read_cohort
from samestep.recipes.mri.covariates import Covariates
from samestep.recipes.mri.outputs import draw_middles
from samestep.recipes.mri.preparation import prepare_scans
from samestep.recipes.mri.scans import Scan, one_per_scan, read_scan
from samestep.recipes.mri.settings import Config

log = logging.getLogger(__name__)

_BIDS_FILES = ("participants.tsv", "dataset_description.json")
_AVERAGED_SCANS = 256


class Scans(FileDataset):
    """A dataset of a "volume", and with labels also a "target" and a "subject" number."""

    def __init__(self, scans: Collection, volumes: Prepared, config: Config) -> None:
        super().__init__(scans.files)
        self.scans, self.volumes, self.config = scans, volumes, config
        self.corrections: Corrections = {}
        self.fingerprint = scans.fingerprint
        self.targets = labels.encode(scans, config) if scans.labels else None
        self._subjects = np.unique(list(scans.groups or ()), return_inverse=True)[1]
        self.more: dict[str, np.ndarray] = {}
        """Further entries of the samples."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample: dict[str, Any] = {"volume": torch.from_numpy(self.volumes[index].copy())}
        if self.targets is not None:
            sample["target"] = labels.as_target(self.targets[index], self.config)
            sample["subject"] = int(self._subjects[index])
        return sample | {name: _plain(column[index]) for name, column in self.more.items()}

    def write_excerpt(self, index: int, span: Any, stem: Path) -> Path:
        """The three middle slices of what the network sees."""
        volume = self.volumes[index].reshape(*self.config.volume_shape[:3], -1)[..., 0]
        draw_middles(out := stem.with_suffix(".png"), volume.astype(np.float32))
        return out

    def average(self) -> torch.Tensor:
        """The mean of evenly spaced volumes."""
        readable = self.volumes.readable
        chosen = readable[:: 1 + (len(readable) - 1) // _AVERAGED_SCANS]
        return torch.tensor(sum(self.volumes[i].astype(np.float32) for i in chosen) / len(chosen))

    def attention_on(self, index: int, patches: torch.Tensor) -> tuple[Scan, np.ndarray]:
        """A sample's source scan, and its attention at each voxel. The strongest patch is 1."""
        scan = read_scan(self.files[index], channels=self.config.channels)
        affine, size = np.array(self.volumes.meta(index)["affine"]), len(self.volumes[index])
        return scan, grid.to_scan((patches / patches.max()).numpy(), affine, size, scan)


class Split(Scans):
    """The scans of one split. For an evaluation, each also has its site and the rivals' answers."""

    def __init__(self, study: "Study", chosen: list[int]) -> None:
        super().__init__(study.cohort.take(chosen), study.volumes.take(chosen), study.config)
        self._study, self._chosen = study, chosen
        people = len(set(self._subjects))
        self.scored_on = f"{people:,} subjects" + f" ({len(self):,} scans)" * (people < len(self))

    def for_evaluation(self) -> "Split":
        study, scans = self._study, copy(self)
        # Numbered over the cohort, so that folds can be pooled.
        subjects = np.unique(list(study.cohort.groups or ()), return_inverse=True)[1]
        columns = study.covariates.columns | {"subject": subjects}
        scans.more = {name: column[self._chosen] for name, column in columns.items()}
        if study.baseline is not None and len(self.volumes.readable):
            scans.more["baseline"] = study.baseline.answer(coarse_voxels(self.volumes), self.config)
        return scans


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, np.str_) else value


class Study:
    """All labelled scans of `config.data`, prepared and divided."""

    notes: list[str]
    """What was logged while they were read."""

    def __init__(self, task: samestep.Task) -> None:
        self.config = config = task.config
        self.cohort = read_cohort(config)
        self.fingerprint = splits.cohort_fingerprint(self.cohort)
        self.volumes, self.corrections = prepare_scans(self.cohort.files, config)
        failures = self.volumes.failures
        if len(failures) > config.faults.bad_samples:
            raise samestep.InputError(
                f"{len(failures)} of {len(self.cohort)} scans cannot be read. The first: "
                f"{failures[min(failures)]} To go on without them, "
                f"set faults.bad_samples={len(failures)}."
            )
        digests = [
            "" if index in failures else self.volumes.meta(index)["digest"]
            for index in range(len(self.cohort))
        ]
        cohort, is_other = self.cohort, is_other_data(task, self.fingerprint)
        self.splits = splits.as_given(cohort) if is_other else splits.divide(cohort, config)
        subjects = list(cohort.groups or ())
        self.division = Division(cohort.files, subjects, cohort.labels, self.splits, digests)
        self._run = run = trained_run(task)
        if run:
            self.splits = self.division.kept(run, fingerprint(self.fingerprint, "train"), "people")
        splits.warn_of_copies(cohort, self.splits, digests)

    @cached_property
    def baseline(self) -> Linear | None:
        """The one that the run has saved, for other data too. Else it is fitted, if it can be."""
        if self._run and (self._run / baseline.FILE).exists():
            return Linear.load(self._run)
        training = [index for index in self.volumes.readable if self.splits[index] == "train"]
        if not training or len(self.config.classes) > baseline.MOST_CLASSES:
            return None
        training = training[:: 1 + (len(training) - 1) // baseline.MOST_SCANS]
        targets = labels.encode(self.cohort.take(training), self.config)
        return Linear.fit(coarse_voxels(self.volumes.take(training)), targets, self.config)

    @cached_property
    def covariates(self) -> Covariates:
        try:
            return Covariates(self.cohort, self.splits, self.config)
        except samestep.InputError as error:
            if self.config.trained_on in (None, self.fingerprint):
                raise
            log.warning(f"The covariates are not scored on this data. {error}")
            return Covariates(self.cohort, self.splits, self.config.replace(covariates=None))

    def dataset(self, split: str) -> Scans | None:
        chosen = [index for index, name in enumerate(self.splits) if name in (split, None)]
        if not chosen:
            return None
        scans = Split(self, chosen)
        # A change in any split could move subjects between the splits, so a resume must see it.
        scans.fingerprint = fingerprint(self.fingerprint, split)
        own = set(scans.files.names)
        scans.corrections = {
            what: [name for name in names if name in own]
            for what, names in self.corrections.items()
        }
        mark(scans, scans.corrections)
        return scans


def new_scans(inputs: list[Path], config: Config) -> Scans:
    """Unlabelled files and folders. Of a BIDS tree, only the scans of `config.modality`."""
    paths = []
    for path in inputs:
        is_bids = any((path / name).exists() for name in _BIDS_FILES)
        names = bids.find_scans(path, config.modality) if is_bids else []
        paths += [path / name for name in names] or [path]
    files = one_per_scan(find_files(paths, "volume"))
    return Scans(Collection(files), prepare_scans(files, config)[0], config)
