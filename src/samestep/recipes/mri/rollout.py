"""Where a network looked: attention rollout (Abnar and Zuidema, 2020), weighted by evidence.

Plain rollout is nearly flat under mean pooling, and a block's raw contribution is as large when it
reports nothing as when it reports a finding. So blocks and tokens count by how far they move the
logit margin from where a reference volume, the average training scan, leaves it.
"""

import torch
from torch import Tensor

from samestep.recipes.mri.model import MINiT, NiT, join


def attention_maps(net: NiT, volumes: Tensor, reference: Tensor) -> Tensor:
    """Each patch's share of the attention: (batch, n, n, n), where n = size / patch."""
    rows, outputs = _roll_out(net, volumes)
    _, usual = _roll_out(net, reference[None])
    margin = _margin_weights(net, net(volumes))[:, :, None]
    pooled, change = outputs.mean(2, keepdim=True), outputs - usual

    def effect(undone: Tensor) -> Tensor:
        """How far the margin moves when this much of a block's change is taken back."""
        logits = net.head(net.norm(pooled)) - net.head(net.norm(pooled - undone))
        return (logits * margin).sum(-1).abs()

    blocks = _shares(effect(change.mean(2, keepdim=True)), 1)
    tokens = _shares(effect(change / change.shape[2]), 2)
    patches = (blocks * tokens)[:, :, None] @ rows[..., 1:]
    side = round(patches.shape[-1] ** (1 / 3))
    return _shares(join(patches.reshape(-1, net.blocks, side, side, side)), (1, 2, 3))


def _roll_out(net: NiT, volumes: Tensor) -> tuple[Tensor, Tensor]:
    """For each pooled token, its row of the rollout and its value: (batch, blocks, pooled, …)."""
    x = net.tokens(volumes)
    flow = torch.eye(x.shape[1], device=x.device)
    for layer in net.running_layers():
        flow = (layer.attention.weights(layer.attention_norm(x)) @ flow + flow) / 2
        x = layer(x)
    rows, outputs = (net.pooled_tokens(t).unflatten(0, (-1, net.blocks)) for t in (flow, x))
    return rows, outputs


def _margin_weights(net: NiT, logits: Tensor) -> Tensor:
    """How each block's output enters the lead of the first class over the second.

    Returns (batch, blocks, outputs). For a regression, the margin is the output itself.
    """
    outputs = logits.shape[1]
    weight = net.combine.weight if isinstance(net, MINiT) else torch.eye(outputs).to(logits)
    if outputs > 1:
        first, second = logits.topk(2).indices.T
        weight = weight[first] - weight[second]
    return weight.unflatten(1, (net.blocks, outputs))


def _shares(values: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    values = values.float() + 1e-12  # equal shares where there is no evidence at all
    return values / values.sum(axes, keepdim=True)
