"""Attention over a paged cache, for decoding and for chunks of prompts alike.

Queries are [tokens, heads, key width]. The cache already holds their own keys and values.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy
import torch
from torch import Tensor

from archspan.ops import forms
from archspan.ops.attention.matmul_kernel import capped, shares
from archspan.ops.attention.paged.batch import PagedBatch, Widths
from archspan.ops.attention.paged.gathered import GatheredAttention
from archspan.ops.attention.paged.layer import PagedLayer

__all__ = ["PagedAttention", "PagedBatch", "PagedLayer", "Widths", "definition", "paged_attention"]


class PagedAttention(Protocol):
    """Serves all layers of one kind: `plan` once for a batch, and then a call for each layer and step."""

    is_static: bool  # whether a decoding call launches the same kernels on the same memory under every plan

    def addresses(self) -> tuple[int, ...]:
        """Of the memory that a call reads the plan from, if that can move."""

    def plan(self, batch: PagedBatch, tokens: int) -> None:
        """`tokens` is the number of queries, which past the batch's own are padding."""

    def __call__(self, query: Tensor, cache: Tensor, indices: Tensor, sinks: Tensor | None = None) -> Tensor:
        """`indices` holds each query's index in its sequence."""


def definition(
    query: Tensor, cache: Tensor, batch: PagedBatch, layer: PagedLayer, sinks: Tensor | None = None
) -> Tensor:
    widths, outputs = layer.widths, []
    for sequence, queries in enumerate(query.split(batch.query_counts.tolist())):
        length = int(batch.lengths[sequence])
        cached = cache[batch.tables[sequence]].flatten(0, 1)[:length].repeat_interleave(layer.sharing, dim=1)
        keys, values = cached[..., : widths.key], cached.narrow(-1, widths.value_start, widths.value)
        distance = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
        seen = ((distance >= 0) & (distance < (layer.window or length))).to(query.device)
        scores = capped(torch.einsum("qhd,khd->hqk", queries, keys), layer.scoring).masked_fill(
            ~seen, -torch.inf
        )
        outputs.append(torch.einsum("hqk,khd->qhd", shares(scores, sinks).to(values.dtype), values))
    return torch.cat(outputs)


Form = Callable[[PagedLayer, torch.device], PagedAttention]


def paged_attention(layer: PagedLayer, device: torch.device) -> PagedAttention:
    fallback: Form = GatheredAttention
    form = forms.choose(
        "paged attention",
        layer,
        device,
        partial(_forms, device),
        partial(_check, layer, device),
        fallback,
        "matmuls",
    )
    return form(layer, device)


def _forms(device: torch.device) -> dict[str, Form]:
    if device.type != "cuda":
        return {}
    from archspan.ops.attention.paged.tasks import TritonAttention

    return {"Triton": TritonAttention}


def _check(layer: PagedLayer, device: torch.device, form: Form) -> None:
    """On a shared prefix, a sequence long enough to be split, one of a single token, and two chunks."""
    size = layer.block_size
    layer = layer.with_window(2 * size + 5 if layer.window else None)
    long, shared = 300 // size + 1, [7, 2, 9]
    tables = [[*shared, 1], [*shared, 4], list(range(10, 10 + long)), [3], [*shared, 5, 8], [6]]
    lengths = numpy.array([3 * size + 1, 4 * size, long * size - 3, 1, 4 * size + 6, 5])
    batch = PagedBatch(size, tables, lengths, numpy.array([1, 1, 1, 1, size + 3, 5]), decoding=4)
    _, indices = batch.queries()
    query, cache = forms.random_tensors(
        [
            (len(indices), layer.key_heads * layer.sharing, layer.widths.key),
            (10 + long, size, layer.key_heads, layer.widths.total),
        ],
        layer.dtype,
        device,
    )
    query /= layer.scoring.scale * layer.widths.key**0.5  # so that scores are near 1, whatever the scale
    attend = form(layer, device)
    attend.plan(batch, len(query))
    sinks = None
    if layer.has_sinks:  # large enough to take a share from hundreds of keys
        sinks = torch.linspace(-1, 6, query.shape[1], device=device).to(layer.dtype)
    found = attend(query, cache, torch.from_numpy(indices).to(device), sinks)
    expected = definition(query.float(), cache.float(), batch, layer, sinks)
    forms.require_close([found], [expected], layer.dtype)
