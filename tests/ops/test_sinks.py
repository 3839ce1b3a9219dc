"""Attention with sinks, packed and paged, against transformers' own."""

import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import formulas
import pytest
import torch
from formulas import assert_same_function
from simulated import on_device
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward
from watch import small_dense_blocks

from archspan.device import current_device
from archspan.ops.attention import Plan, Scoring, Tree, attention
from archspan.ops.attention.paged import definition, gathered
from archspan.ops.attention.trees import indices

from .test_ops import COMPILED, PLAIN, at
from .test_paged import LAYERS, SIZE, random_case


def transformers_attention(query, key, value, sinks, seen, scale):
    module = SimpleNamespace(sinks=sinks, num_key_value_groups=query.shape[1] // key.shape[1], training=False)
    mask = torch.zeros(seen.shape, dtype=query.dtype).masked_fill(~seen, -torch.inf)
    by_head = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return eager_attention_forward(module, *by_head, mask, scale)[0][0]


def assert_packed(dtype, window, spans):
    trees = [Tree(70, (Tree(3), Tree(50), Tree(1))), *formulas.random_trees(random.Random(0), 2, 50)]
    with small_dense_blocks():
        plan = Plan(trees, window, current_device(), spans)
        seen = formulas.seen_keys(trees, window)[indices(plan.spans)]
        queries, keys = seen.shape
        assert_same_function(
            lambda query, key, value, sinks: attention(query, key, value, plan, Scoring(0.1), 2 * sinks),
            lambda *inputs: transformers_attention(*inputs[:3], 2 * inputs[3], seen, 0.1),
            [(queries, 6, 64), (keys, 2, 64), (keys, 2, 64), (6,)],
            dtype,
        )


@at(PLAIN)
def test_packed(place, dtype):
    assert_packed(dtype, None, None)
    assert_packed(dtype, 9, [range(20, 90), range(100, 125)])


@pytest.mark.slow
@at(COMPILED)
def test_packed_and_compiled(place, dtype):
    assert_packed(dtype, None, None)


def paged_case(name, seed):
    layer = replace(LAYERS[name], has_sinks=True)
    return layer, *random_case(layer, seed), torch.linspace(-1, 6, layer.key_heads * layer.sharing)


def assert_paged(form, name, seed):
    layer, batch, query, cache, sinks = paged_case(name, seed)
    attend = form(layer, current_device())
    attend.plan(batch, len(query))
    inputs = query, cache, torch.from_numpy(batch.queries()[1]), sinks
    found = attend(*(tensor.to(current_device()) for tensor in inputs)).cpu()
    torch.testing.assert_close(found, definition(query, cache, batch, layer, sinks), atol=1e-5, rtol=0)


def test_the_paged_definition():
    layer, batch, query, cache, sinks = paged_case("grouped", 0)
    length, count = batch.lengths[-1], batch.query_counts[-1]
    keys, values = cache[batch.tables[-1]].flatten(0, 1)[:length].chunk(2, dim=-1)
    seen = torch.ones(length, length, dtype=torch.bool).tril()[-count:]
    expected = transformers_attention(query[-count:], keys, values, sinks, seen, layer.scoring.scale)
    torch.testing.assert_close(definition(query, cache, batch, layer, sinks)[-count:], expected)


@pytest.mark.parametrize("name", LAYERS)
def test_gathered(monkeypatch, name):
    monkeypatch.setattr(gathered, "MIN_SAVING", 1)
    for seed in range(4):
        assert_paged(gathered.GatheredAttention, name, seed)


@pytest.mark.slow
@on_device(eager=True)
@pytest.mark.parametrize("name", LAYERS)
def test_triton(name):
    """With rows that are split into several parts, of which only one may count the sink."""
    from archspan.ops.attention.paged import tasks

    with mock.patch.multiple(tasks, MIN_TASK_KEYS=SIZE, PROGRAMS=64):
        assert_paged(tasks.TritonAttention, name, 1)
