"""Norms. Like every definition here, they compute in float32 and round once."""

from torch import Tensor

from archspan.ops.fusion import fused


def normalize(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last axis, left in float32."""
    hidden = hidden.float()
    return hidden * (hidden.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()


@fused({"hidden": 1}, differentiable=("hidden", "weight"), part="norm")
def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`hidden` is [tokens, ..., features]."""
    return normalize(hidden, weight, eps).to(hidden.dtype)
