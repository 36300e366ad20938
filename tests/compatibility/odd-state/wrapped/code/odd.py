"""Has each kind of state that is not a dense, real tensor."""

import torch
from torch import nn

import samestep


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner
        super().__init__(inner.param_groups, {})

    def step(self, closure=None):
        self.inner.step()


class Odd(samestep.Task):
    class Config(samestep.Config):
        wrapped: bool = False
        batch_size = 4
        steps = 8
        optimizer = {"lr": 0.05}
        log = {"every": 1}

    def __init__(self, config):
        super().__init__(config)
        self.early, self.late = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(config.wrapped)
        self.register_buffer("coo", torch.rand(2, 2).triu().to_sparse())
        self.register_buffer("csr", torch.rand(2, 2).tril().to_sparse_csr())
        self.register_buffer("turn", torch.randn(2, dtype=torch.complex64))

    def get_extra_state(self):
        return torch.float16

    def set_extra_state(self, state):
        assert state is torch.float16

    def dataset(self, split):
        return torch.linspace(-1, 1, 32).view(16, 2) if split == "train" else None

    def forward(self, x):
        return self.late(self.early(x @ self.coo.to_dense() @ self.csr.to_dense())) * self.turn

    def loss(self, output, x):
        return (output - x).abs().mean()

    def after_step(self, output):
        if self.step == 2:
            self.late.requires_grad_(True)

    def make_optimizer(self, groups):
        return Wrapper(torch.optim.Adam(groups)) if self.config.wrapped else None
