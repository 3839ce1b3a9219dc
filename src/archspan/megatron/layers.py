"""Norms and linear layers that need no Transformer Engine."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archspan.megatron import core
from archspan.megatron.device import current_device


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
        if hidden.is_cpu:
            return _RMSNorm.apply(hidden, self.weight, self.eps)
        return functional.rms_norm(hidden, self.weight.shape, self.weight, self.eps)


class _RMSNorm(torch.autograd.Function):
    """torch has no fused CPU kernel for this, and its composite saves three tensors instead of one."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = norm.square_().div_(hidden.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale = ctx.saved_tensors
        normed, grad = hidden * scale, grads[0].float()
        product = grad * normed
        along = (product @ weight.float()).unsqueeze(-1).div_(-hidden.shape[-1])
        grad_hidden = normed.mul_(along).addcmul_(grad, weight).mul_(scale)
        return grad_hidden.to(hidden.dtype), product.flatten(0, -2).sum(0).to(weight.dtype), None


def column_linear(has_bias: bool) -> Any:
    return _with_bias(core.tensor_parallel.ColumnParallelLinear, has_bias)


def row_linear(has_bias: bool) -> Any:
    return _with_bias(core.tensor_parallel.RowParallelLinear, has_bias)


def _with_bias(linear: Any, has_bias: bool) -> Any:
    """Megatron has one switch for the biases of attention and MLP; families set them apart."""
    return lambda *args, **kwargs: linear(*args, **kwargs | {"bias": has_bias})
