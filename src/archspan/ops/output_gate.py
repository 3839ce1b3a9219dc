"""Gated attention's last step."""

from torch import Tensor

from archspan.ops.fusion import fused


@fused({"out": 1, "gate": 1}, differentiable=("out", "gate"), part="activation")
def sigmoid_gated(out: Tensor, gate: Tensor) -> Tensor:
    """`gate` has as many features for each token as `out`, in any shape."""
    return (out.float() * gate.float().sigmoid().reshape(out.shape)).to(out.dtype)
