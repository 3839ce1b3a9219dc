"""Gated activations: SwiGLU, GeGLU and the like."""

from collections.abc import Callable

from torch import Tensor

from archspan.ops.fusion import fused


def _gated(gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    return activation(gate.float()) * up.float()


@fused({"gate": 1, "up": 1}, differentiable=("gate", "up"), part="activation")
def gated_pair(gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """For separate projections."""
    return _gated(gate, up, activation).to(gate.dtype)


@fused({"gate_up": 1, "scale": 1}, differentiable=("gate_up", "scale"), part="activation")
def gated(gate_up: Tensor, scale: Tensor | None, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """`gate_up` is [tokens, ..., 2 * width]. `scale` is [tokens, 1]: an expert's routing weights."""
    gate, up = gate_up.chunk(2, dim=-1)
    out = _gated(gate, up, activation)
    if scale is not None:
        out = out * scale
    return out.to(gate_up.dtype)
