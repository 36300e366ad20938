"""Video object grounding with semantic roles: Sadhu, Chen and Nevatia, CVPR 2020."""

from samestep.recipes.grounding.task import Grounding

__all__ = ["Grounding"]
