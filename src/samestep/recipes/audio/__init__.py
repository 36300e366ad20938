"""Barlow Twins pre-training on recordings, and a classifier on top of it."""

from samestep.recipes.audio.classify import Classify
from samestep.recipes.audio.pretrain import Pretrain

__all__ = ["Classify", "Pretrain"]
