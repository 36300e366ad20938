"""3D joints and a mesh from one photo of a hand."""

from samestep.recipes.hand.task import Hand

__all__ = ["Hand"]
