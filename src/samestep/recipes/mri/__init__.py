"""Classification and regression of 3D scans with NiT and MINiT."""

from samestep.recipes.mri.task import Mri

__all__ = ["Mri"]
