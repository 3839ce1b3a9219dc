"""A short causal convolution of each channel by itself, followed by SiLU.

Rows are [tokens, ...channels], and a weight is [...channels, taps], with the token's own tap last.
"""

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops.delta_rule.lengths import Lengths
from archspan.ops.fusion import fused


def convolved(rows: Tensor, weight: Tensor) -> Tensor:
    """Of one stream that starts from zeros, left in float32."""
    taps = weight.float().unbind(-1)
    padded = functional.pad(rows.float(), (0, 0) * (rows.dim() - 1) + (len(taps) - 1, 0))
    total = padded[: rows.shape[0]] * taps[0]
    for shift in range(1, len(taps)):
        total = total + padded[shift : shift + rows.shape[0]] * taps[shift]
    return functional.silu(total)


@fused({"rows": 1}, differentiable=("rows", "weight"))
def convolve(rows: Tensor, weight: Tensor) -> Tensor:
    return convolved(rows, weight).to(rows.dtype)


def causal_convolution(
    rows: Tensor, weight: Tensor, lengths: Lengths, initial_state: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and final states of independent sequences, laid end to end.

    A state is [sequences, taps - 1, ...channels]: the inputs before the sequence, oldest first.
    """
    stream, tokens, last = lengths.histories(weight.shape[-1] - 1)
    rows = torch.cat([initial_state.flatten(0, 1), rows]).index_select(0, stream)
    return convolve(rows, weight).index_select(0, tokens), rows[last]
