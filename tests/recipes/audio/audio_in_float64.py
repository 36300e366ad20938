"""The recipe with a float64 network, for processes to import.

In float32, plain PyTorch on one process is already about 3e-5 from this gradient.
"""

from samestep.recipes.audio import Pretrain


class Float64(Pretrain):
    def __init__(self, config):
        super().__init__(config)
        self.encoder.double()
        self.projector.double()

    def forward(self, batch):
        return super().forward({name: view.double() for name, view in batch.items()})
