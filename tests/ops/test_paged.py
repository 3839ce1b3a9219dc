"""Paged attention's forms against its definition, and that against torch's own attention, on random batches."""

import random

import numpy
import pytest
import simulated
import torch
from simulated import on_device

from archspan.device import current_device
from archspan.ops.attention import Scoring
from archspan.ops.attention.paged import PagedBatch, PagedLayer, Widths, definition, gathered
from archspan.ops.attention.paged.gathered import GatheredAttention

SIZE = 16
LAYERS = {
    "grouped": PagedLayer(2, 3, Widths(32, 32, 32), Scoring(0.2), None, torch.float32, SIZE),
    "window and cap": PagedLayer(1, 2, Widths(24, 24, 8), Scoring(0.5, 2.0), 21, torch.float32, SIZE),
    "latent": PagedLayer(1, 20, Widths(40, 0, 32), Scoring(0.1), None, torch.float32, SIZE),
}


def random_case(layer, seed, steps=1, chunks=2):
    """Groups share their first blocks, and all share the very first."""
    rng, blocks, tables, lengths = random.Random(seed), iter(range(2, 999)), [], []
    for _ in range(rng.randint(1, 3)):
        shared = [1, *(next(blocks) for _ in range(rng.randint(0, 3)))]
        for _ in range(rng.randint(1, 6)):
            own = rng.randint(1, 50)
            tables.append([*shared, *(next(blocks) for _ in range((own + steps) // SIZE + 1))])
            lengths.append(len(shared) * SIZE + own)
    counts = [1] * len(tables)
    for _ in range(chunks):
        lengths.append(rng.randint(2, 70))
        counts.append(rng.randint(1, lengths[-1]))
        tables.append([next(blocks) for _ in range(5)])
    batch = PagedBatch(SIZE, tables, numpy.array(lengths), numpy.array(counts), len(tables) - chunks, steps)
    generator = torch.Generator().manual_seed(seed)
    query = torch.randn(sum(counts), layer.key_heads * layer.sharing, layer.widths.key, generator=generator)
    return (
        batch,
        query,
        torch.randn(next(blocks), SIZE, layer.key_heads, layer.widths.total, generator=generator),
    )


def run(form, layer, batch, query, cache, step=0):
    device = current_device()
    attend = form(layer, device)
    attend.plan(batch, len(query))
    indices = numpy.zeros(len(query), dtype=numpy.int64)
    indices[: batch.query_starts[-1]] = batch.queries()[1] + step
    return attend(query.to(device), cache.to(device), torch.from_numpy(indices).to(device)).cpu()


def test_the_definition_is_torchs_attention():
    layer = LAYERS["grouped"]
    batch, query, cache = random_case(layer, 0)
    found, length, count = definition(query, cache, batch, layer), batch.lengths[-1], batch.query_counts[-1]
    keys, values = cache[batch.tables[-1]].flatten(0, 1)[:length].transpose(0, 1).chunk(2, dim=-1)
    mask = torch.ones(length, length, dtype=torch.bool).tril()[-count:]
    expected = torch.nn.functional.scaled_dot_product_attention(
        query[-count:].transpose(0, 1), keys, values, mask, scale=0.2, enable_gqa=True
    )
    torch.testing.assert_close(found[-count:], expected.transpose(0, 1))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("seed", range(8))
def test_gathered(monkeypatch, name, seed):
    monkeypatch.setattr(gathered, "MIN_SAVING", 1)
    batch, query, cache = random_case(LAYERS[name], seed, chunks=seed % 3)
    found = run(GatheredAttention, LAYERS[name], batch, query, cache)
    torch.testing.assert_close(found, definition(query, cache, batch, LAYERS[name]), atol=1e-5, rtol=0)


@on_device(eager=True)
@pytest.mark.parametrize("name", LAYERS)
def test_triton(name):
    from unittest import mock

    from archspan.ops.attention.paged import tasks

    layer = LAYERS[name]
    with mock.patch.multiple(tasks, MIN_TASK_KEYS=SIZE, PROGRAMS=64):
        batch, query, cache = random_case(layer, 1)
        found = run(tasks.TritonAttention, layer, batch, query, cache)
        torch.testing.assert_close(found, definition(query, cache, batch, layer), atol=1e-5, rtol=0)

        # The last of several steps under one plan, with padding.
        batch, query, cache = random_case(layer, 2, steps=8, chunks=0)
        found = run(tasks.TritonAttention, layer, batch, torch.cat([query, query[:1]]), cache, step=7)
    later = PagedBatch(SIZE, batch.tables, batch.lengths + 7, batch.query_counts, batch.decoding)
    torch.testing.assert_close(found[:-1], definition(query, cache, later, layer), atol=1e-5, rtol=0)
    assert not found[-1].any()


@pytest.mark.slow
@on_device(eager=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_real_sizes_compile_and_fit_the_shared_memory(dtype):
    from archspan.ops import forms
    from archspan.ops.attention.paged import paged_attention

    forms.forget()
    for key_heads, sharing, widths in [
        (1, 2, Widths(128, 128, 128)),
        (1, 2, Widths(256, 256, 256)),
        (1, 16, Widths(576, 0, 512)),
    ]:
        paged_attention(
            PagedLayer(key_heads, sharing, widths, Scoring(0.1), None, dtype, 64), current_device()
        )
    assert not forms.new_failures()
    simulated.compile_kernels(80, 90, 100)
