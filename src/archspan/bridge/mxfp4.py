"""MXFP4, as GPT-OSS's experts are published: blocks of 32 four-bit floats, each block with a power of two.

A stack `name` is stored as `name_blocks`, bytes of [experts, outputs, blocks, 16], and `name_scales`.
"""

import torch
from torch import Tensor

from archspan.bridge.state_dict_adapter import Stored
from archspan.errors import UserError

BLOCKS, SCALES = "_blocks", "_scales"
BLOCK_BYTES = 16
EXPONENT_BIAS = 127
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the low three bits; the fourth is the sign


def as_read(name: str, blocks: Stored, scales: Stored | None) -> Stored:
    """The stack as transformers holds it. bfloat16 has every value exactly."""
    if len(blocks.shape) != 4 or blocks.shape[-1] != BLOCK_BYTES:
        raise UserError(
            f"{name + BLOCKS} is {list(blocks.shape)}, but MXFP4 is [experts, outputs, blocks, {BLOCK_BYTES}]."
        )
    if scales != Stored(blocks.shape[:-1], torch.uint8):
        raise UserError(f"{name + BLOCKS} needs {name + SCALES}, as {list(blocks.shape[:-1])} bytes.")
    experts, outputs, count, _ = blocks.shape
    return Stored((experts, count * 2 * BLOCK_BYTES, outputs), torch.bfloat16)


def dequantize_rows(blocks: Tensor, scales: Tensor) -> Tensor:
    """Some of one expert's outputs, as [outputs, inputs]."""
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.bfloat16)
    values = torch.cat([magnitudes, -magnitudes])
    # A byte's two values, the low half's first, are looked up as one word.
    pairs = torch.cartesian_prod(values, values).flip(1).view(torch.int32).flatten()
    unscaled = pairs.index_select(0, blocks.int().flatten()).view(torch.bfloat16).view(*scales.shape, -1)
    factors = torch.exp2(scales.double() - EXPONENT_BIAS).bfloat16()
    return unscaled.mul_(factors.unsqueeze(-1)).flatten(1)


def dequantize(blocks: Tensor, scales: Tensor) -> Tensor:
    """The whole stack, as [experts, inputs, outputs]."""
    experts, outputs, count, _ = blocks.shape
    stack = torch.empty(experts, count * 2 * BLOCK_BYTES, outputs, dtype=torch.bfloat16)
    for expert, matrix in enumerate(stack):
        matrix.copy_(dequantize_rows(blocks[expert], scales[expert]).T)
    return stack
