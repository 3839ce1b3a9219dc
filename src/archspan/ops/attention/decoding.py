"""Attention for one new token of each response, over cached keys and values."""

from typing import Any

import torch
from torch import Tensor

from archspan.ops.attention.kernel import Scoring
from archspan.ops.attention.matmul_kernel import masked
from archspan.ops.fusion import fused


def _thin_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a` has very few rows. Compiled as a sum, it reads `b` where it lies in the cache, without a copy."""
    if torch.compiler.is_compiling():
        return (a.float().unsqueeze(-1) * b.float().unsqueeze(-3)).sum(-2)
    return (a.to(b.dtype) @ b).float()


def _some_visible(probe: list[Any]) -> None:
    probe[4][:, :, 0] //= 2
    probe[4][:, :, 1] += probe[4][:, :, 0] + 1


@fused(
    {
        "query": "r",
        "keys": "t",
        "values": "t",
        "table": "rn",
        "visible": "r",
        "prompt_keys": "s.p",
        "prompt_values": "s.p",
        "places": "r",
        "rows_of_slots": "sl",
    },
    probe=_some_visible,
)
def decoding_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    visible: Tensor,
    prompt_keys: Tensor,
    prompt_values: Tensor,
    places: Tensor,
    rows_of_slots: Tensor,
    scoring: Scoring,
) -> Tensor:
    """A prompt's keys are read once for all its responses.

    query:          [rows, heads, head_dim]
    keys, values:   [cached tokens, key heads, head_dim], of the responses
    table:          [rows, longest response]: where each of a row's tokens is cached
    visible:        [rows, 2, 2]: the range of keys that a row sees of its response, and of its prompt
    prompt_keys:    [slots, key heads, longest prompt, head_dim]
    places:         [rows, 2]: a row's slot, and its number among that slot's responses
    rows_of_slots:  [slots, responses]: the reverse, with any row where there is none
    """
    query = query.unflatten(1, (keys.shape[1], -1))  # the heads that share a key head act as its queries

    def through_prompt(by_row: Tensor, matrices: Tensor) -> Tensor:
        by_slot = by_row.to(matrices.dtype)[rows_of_slots].transpose(1, 2)
        products = (by_slot.flatten(2, 3) @ matrices).unflatten(2, by_slot.shape[2:4])
        return products[places[:, 0], :, places[:, 1]].float()

    own = masked(_thin_matmul(query, keys[table].permute(0, 2, 3, 1)), visible[:, None, None, 0], scoring)
    shared = masked(through_prompt(query, prompt_keys.mT), visible[:, None, None, 1], scoring)
    peak = torch.maximum(own.amax(-1, keepdim=True), shared.amax(-1, keepdim=True))
    own, shared = (own - peak).exp(), (shared - peak).exp()
    out = _thin_matmul(own, values[table].transpose(1, 2)) + through_prompt(shared, prompt_values)
    return (out / (own.sum(-1, keepdim=True) + shared.sum(-1, keepdim=True))).flatten(1, 2).to(query.dtype)
