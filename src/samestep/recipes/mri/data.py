"""Datasets of prepared scans."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from samestep.data import Collection, Prepared, find_files
from samestep.recipes.common.corrections import Corrections
from samestep.recipes.common.datasets import FileDataset
from samestep.recipes.mri import bids, grid, labels
from samestep.recipes.mri.outputs import draw_middles
from samestep.recipes.mri.preparation import prepare_scans
from samestep.recipes.mri.scans import Scan, one_per_scan, read_scan
from samestep.recipes.mri.settings import Config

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


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, np.str_) else value


def new_scans(inputs: list[Path], config: Config) -> Scans:
    """Unlabelled files and folders. Of a BIDS tree, only the scans of `config.modality`."""
    paths = []
    for path in inputs:
        is_bids = any((path / name).exists() for name in _BIDS_FILES)
        names = bids.find_scans(path, config.modality) if is_bids else []
        paths += [path / name for name in names] or [path]
    files = one_per_scan(find_files(paths, "volume"))
    return Scans(Collection(files), prepare_scans(files, config)[0], config)
