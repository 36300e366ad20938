"""Self-supervised video encoders (RSPNet), retrieval and action recognition."""

from samestep.recipes.video.classify import Classify
from samestep.recipes.video.pretrain import Pretrain

__all__ = ["Classify", "Pretrain"]
