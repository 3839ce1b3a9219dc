"""Megatron's norms, MLPs and parallel linear layers, computed by `ops`. They need no Transformer Engine."""

import torch
from torch import Tensor, nn

from archspan.device import current_device
from archspan.megatron import compat
from archspan.ops.activation import gated
from archspan.ops.linear import column_linear, row_linear
from archspan.ops.norm import rms_norm


class RMSNorm(nn.Module):
    def __init__(self, config: compat.TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.is_zero_centered = eps, config.layernorm_zero_centered_gamma
        self.weight = nn.Parameter(
            torch.ones(hidden_size, dtype=config.params_dtype, device=current_device())
        )
        # Each tensor-parallel rank sees only its tokens or heads, so Megatron must sum the gradient.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    @property
    def scale(self) -> Tensor:
        return 1 + self.weight.float() if self.is_zero_centered else self.weight

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.scale, self.eps)


class MLP(compat.MLP):
    def forward(self, hidden: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, None]:
        gate_up, _ = self.linear_fc1(hidden)
        return self.linear_fc2(gated(gate_up, None, self.config.activation_func))


class ColumnLinear(compat.ColumnParallelLinear):
    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        out = column_linear(hidden, self.weight, self.tp_group)
        if self.bias is not None:
            out = out + self.bias
        return out, None


class RowLinear(compat.RowParallelLinear):
    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        out = row_linear(hidden, self.weight, self.tp_group)
        if self.bias is not None:
            out = out + self.bias
        return out, None
