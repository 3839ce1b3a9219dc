"""Gated activations: SwiGLU, GeGLU and the like."""

from collections.abc import Callable

from torch import Tensor

from archspan.ops.fusion import fused


@fused({"gate_up": 1, "scale": 1}, differentiable=("gate_up", "scale"), part="activation")
def gated(gate_up: Tensor, scale: Tensor | None, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """`gate_up` is [tokens, ..., 2 * width]. `scale` is [tokens, 1]: an expert's routing weights."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    out = activation(gate) * up
    if scale is not None:
        out = out * scale
    return out.to(gate_up.dtype)
