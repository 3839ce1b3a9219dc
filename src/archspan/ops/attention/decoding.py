"""Attention for one new token of each response, over cached keys and values."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops.attention.kernel import Scoring
from archspan.ops.attention.matmul_kernel import softmax
from archspan.ops.fusion import Fused, fused


def _response_scores(query: Tensor, keys: Tensor, table: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # a sum of products reads the keys where they lie, without a copy
        return (query.float().unsqueeze(3) * keys[table].float().transpose(1, 2).unsqueeze(2)).sum(-1)
    return query @ keys[table].permute(0, 2, 3, 1)


def _weighted_values(weights: Tensor, values: Tensor, table: Tensor) -> Tensor:
    """An embedding bag is a weighted sum of rows that a table names, and it too copies none."""
    heads = values.shape[1]
    rows = table[:, None, None] * heads + torch.arange(heads, device=table.device)[:, None, None]
    sums = functional.embedding_bag(
        rows.expand_as(weights).flatten(0, 2),
        values.flatten(0, 1),
        mode="sum",
        per_sample_weights=weights.flatten(0, 2),
    )
    return sums.unflatten(0, weights.shape[:3])


def _some_visible(probe: list[Any]) -> None:
    probe[4][:, :, 0] //= 2
    probe[4][:, :, 1] += probe[4][:, :, 0] + 1


_AXES = {"query": "r", "keys": "t", "values": "t", "table": "rn", "visible": "r", "places": "r"}


@fused(_AXES | {"prompt_keys": "s.p", "prompt_values": "s.p", "rows_of_slots": "sl"}, probe=_some_visible)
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

    scores = _response_scores(query, keys, table)
    weights, lse = softmax(scores, visible[:, None, None, 0], scoring, values.dtype)
    out = _weighted_values(weights, values, table)

    by_slot = query[rows_of_slots].transpose(1, 2)  # [slots, key heads, responses, sharing, head_dim]
    scores = (by_slot.flatten(2, 3) @ prompt_keys.mT).unflatten(2, by_slot.shape[2:4])
    weights, prompt_lse = softmax(scores, visible[rows_of_slots][:, None, :, None, 1], scoring, values.dtype)
    prompt_out = (weights.flatten(2, 3) @ prompt_values).unflatten(2, by_slot.shape[2:4])

    slot, response = places.unbind(1)
    share = torch.sigmoid(prompt_lse[slot, :, response] - lse).unsqueeze(-1)
    return out.float().lerp(prompt_out[slot, :, response].float(), share).flatten(1, 2).to(query.dtype)


def _in_one_slot(probe: list[Any]) -> None:
    _some_visible(probe)
    probe[7][:, 0] = 0


# torch compiles an axis of length 1 apart, and a CPU often samples one group at a time.
_one_slot = fused(
    _AXES | {"prompt_keys": "..p", "prompt_values": "..p", "rows_of_slots": ".l"}, probe=_in_one_slot
)(decoding_attention.definition)


def fast_decoding_attention(query: Tensor, slots: int) -> Fused:
    return _one_slot if slots == 1 and query.is_cpu else decoding_attention
