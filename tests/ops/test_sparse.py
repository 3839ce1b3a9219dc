"""Sparse attention's forms against its definition, and its choices against a search over every visible key."""

import random
from unittest import mock

import pytest
import simulated
import torch
from simulated import on_device

from archspan.device import current_device
from archspan.ops import forms
from archspan.ops.attention import sparse
from archspan.ops.attention.sparse import indexer, matmul_kernel
from archspan.ops.attention.trees import Tree, indices, visibility


def random_tree(rng, levels):
    children = [random_tree(rng, levels - 1) for _ in range(rng.randint(0, 3) if levels else 0)]
    return Tree(rng.randint(1, 14), tuple(children))


@pytest.mark.parametrize("seed", range(12))
def test_a_token_chooses_its_best_ancestors(monkeypatch, seed):
    rng, count = random.Random(seed), 6
    monkeypatch.setitem(matmul_kernel.BLOCK_ELEMENTS, "cpu", rng.choice([1, 2000, 1 << 20]))
    trees = [random_tree(rng, 2) for _ in range(3)] + [Tree(30)]
    size = sum(tree.size for tree in trees)
    cuts = sorted(rng.sample(range(size), 3))
    spans = [range(cuts[0], cuts[1]), range(cuts[2], size)]
    held = indices(spans)
    shapes = [(len(held), 24, 8), (len(held), 24), (size, 8)]
    query, weights, keys = forms.random_tensors(shapes, torch.float32, torch.device("cpu"), seed)

    chosen = indexer.choose_keys(
        query, weights, keys, indexer.pack_contexts(trees, spans, keys.device), count
    )

    scores = torch.einsum("qh,qhk->qk", weights, (query @ keys.T).relu())
    for found, row, seen in zip(chosen.tolist(), scores.tolist(), visibility(trees, None)[held], strict=True):
        best = sorted(seen.nonzero().flatten().tolist(), key=row.__getitem__)[-count:]
        assert sorted(found) == sorted(best + [-1] * (count - len(best)))


def test_the_definition_is_torchs_attention_to_the_chosen():
    query, latents = forms.random_tensors([(1, 3, 12), (9, 12)], torch.float32, torch.device("cpu"))
    kept = latents[[7, 0, 4]][None]
    expected = torch.nn.functional.scaled_dot_product_attention(query, kept, kept[..., :8], scale=0.3)
    found = sparse.definition(query, latents, torch.tensor([[7, -1, 0, 4]]), 8, 0.3)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_matmuls(monkeypatch, dtype):
    monkeypatch.setitem(matmul_kernel.BLOCK_ELEMENTS, "cpu", 20_000)
    sparse.check(torch.empty(0, 5, 24, dtype=dtype), 16, matmul_kernel.Matmuls())


@pytest.mark.slow
@on_device(eager=True)
@pytest.mark.parametrize("programs", [1, 256])
def test_triton(programs):
    from archspan.ops.attention.sparse import launches

    like = torch.empty(0, 20, 26, device=current_device())
    with mock.patch.object(launches, "PROGRAMS", programs):
        sparse.check(like, 20, launches.Triton())
    indexer.check(like, launches.index_scores)


@pytest.mark.slow
@on_device(eager=True)
def test_real_sizes_compile_and_fit_the_shared_memory():
    from archspan.ops.attention.sparse import launches

    dtype, heads = torch.bfloat16, 64
    sparse.check(torch.empty(0, heads, 576, dtype=dtype, device=current_device()), 512, launches.Triton())
    indexer.check(torch.empty(0, 64, 128, dtype=dtype, device=current_device()), launches.index_scores)
    simulated.compile_kernels(80, 90, 100)
