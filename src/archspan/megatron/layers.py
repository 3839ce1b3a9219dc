"""Norms and linear layers that need no Transformer Engine."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archspan import native
from archspan.device import current_device
from archspan.megatron import core
from archspan.native import operators, products


class RMSNorm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(
            torch.ones(hidden_size, dtype=config.params_dtype, device=current_device())
        )
        # Each tensor-parallel rank sees only its tokens or heads, so Megatron must sum the gradient.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        if native.applies(hidden):
            return operators.RMSNorm.apply(hidden, self.weight, self.eps)
        return functional.rms_norm(hidden, self.weight.shape, self.weight, self.eps)


class MLP(core.MLP):
    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        gate_up, bias = self.linear_fc1(hidden)
        return self.linear_fc2(
            gated(gate_up if bias is None else gate_up + bias, self.config.activation_func)
        )


def gated(gate_up: Tensor, activation: Any) -> Tensor:
    if native.applies(gate_up) and type(activation).__name__.startswith("SiLU"):
        return operators.SwiGLU.apply(gate_up)
    gate, up = gate_up.chunk(2, dim=-1)
    return activation(gate) * up


class _FastProducts:
    """Megatron's parallel linear layers, with our matrix products where those are faster."""

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        if not products.is_fast(weight):
            return super()._forward_impl(input, weight, bias, **options)  # type: ignore[misc]
        if options["sequence_parallel"]:
            input = core.tensor_parallel.gather_from_sequence_parallel_region(
                input, True, options["tp_group"]
            )
        output = products.Linear.apply(input, weight)
        return output if bias is None else output + bias


class ColumnLinear(_FastProducts, core.tensor_parallel.ColumnParallelLinear):
    pass


class RowLinear(_FastProducts, core.tensor_parallel.RowParallelLinear):
    pass


def column_linear(has_bias: bool) -> Any:
    return _with_bias(ColumnLinear, has_bias)


def row_linear(has_bias: bool) -> Any:
    return _with_bias(RowLinear, has_bias)


def _with_bias(linear: Any, has_bias: bool) -> Any:
    """Megatron has one switch for the biases of attention and MLP; families set them apart."""
    return lambda *args, **kwargs: linear(*args, **kwargs | {"bias": has_bias})
