"""What experts with biases and a clamped SwiGLU add to the grouped matmuls. Rows are sorted by expert.

A bias's gradient is a matmul with the rows' one-hot experts, so it needs no atomics.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from archspan.ops.experts import Groups
from archspan.ops.fusion import fused


class Clamp(NamedTuple):
    alpha: float  # the gate's factor inside its sigmoid
    limit: float


def _reaching_the_limit(probe: list[Tensor]) -> None:
    gate_up, bias, experts, *_ = probe
    gate_up *= 4
    experts %= len(bias)


@fused(
    {"gate_up": 1, "experts": 1, "scale": 1},
    differentiable=("gate_up", "scale"),
    part="activation",
    probe=_reaching_the_limit,
)
def clamped_swiglu(gate_up: Tensor, bias: Tensor, experts: Tensor, scale: Tensor, clamp: Clamp) -> Tensor:
    gate, up = (gate_up.float() + bias[experts].float()).chunk(2, dim=-1)
    gate, up = gate.clamp(max=clamp.limit), up.clamp(-clamp.limit, clamp.limit)
    return ((up + 1) * gate * torch.sigmoid(clamp.alpha * gate) * scale).to(gate_up.dtype)


class RoutedRows:
    """Each row's expert and routing weight."""

    def __init__(self, weights: Tensor, groups: Groups) -> None:
        """`weights` is [rows, 1]."""
        rows = torch.arange(len(weights), dtype=groups.ends.dtype, device=weights.device)
        self.weights = weights
        self.experts = torch.searchsorted(groups.ends, rows, right=True)
        self.one_hot = self.experts.unsqueeze(1) == torch.arange(len(groups.ends), device=weights.device)

    def activated(self, gate_up: Tensor, bias: Tensor, clamp: Clamp) -> Tensor:
        """Weighted already. `gate_up` is without its `bias`, which is [experts, 2 * width]."""
        if torch.is_grad_enabled() and bias.requires_grad:
            gate_up = _BiasGradient.apply(gate_up, bias, self.one_hot)
        return clamped_swiglu(gate_up, bias.detach(), self.experts, self.weights, clamp)

    def add_bias_(self, out: Tensor, bias: Tensor) -> Tensor:
        """`out` is weighted already, so its `bias` must be too."""
        return out.addmm_((self.one_hot * self.weights).to(out.dtype), bias)


class _BiasGradient(torch.autograd.Function):
    """For a bias that the next operation adds to `rows`, where that costs no pass over them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, bias: Tensor, one_hot: Tensor) -> Tensor:
        ctx.save_for_backward(one_hot)
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        (grad,), (one_hot,) = grads, ctx.saved_tensors
        return grad, one_hot.to(grad.dtype).T @ grad, None
