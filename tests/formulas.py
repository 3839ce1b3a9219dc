"""What the operations are held to. Nothing here shares code with their definitions."""

import torch

from archspan.device import current_device
from archspan.ops.attention import Tree

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.02}


def assert_close(found, expected, dtype):
    assert found.shape == expected.shape
    assert (found.double().cpu() - expected).norm() <= TOLERANCE[dtype] * expected.norm()


def assert_same_function(ours, formula, shapes, dtype):
    """In each output and in each input's gradient, against the formula in float64."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    results = []
    for function, kind, device in ((ours, dtype, current_device()), (formula, torch.float64, "cpu")):
        leaves = [tensor.to(device, kind, copy=True).requires_grad_() for tensor in inputs]
        outputs = function(*leaves)
        outputs = [out.cpu().double() for out in (outputs if isinstance(outputs, tuple) else (outputs,))]
        generator.manual_seed(1)
        total = sum((out * torch.randn(out.shape, generator=generator)).sum() for out in outputs)
        results.append([*outputs, *torch.autograd.grad(total, leaves)])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, dtype)


def random_trees(rng, depth, longest):
    def tree(levels):
        children = tuple(tree(levels - 1) for _ in range(rng.randint(0, 3))) if levels > 1 else ()
        return Tree(rng.choice([1, *(rng.randint(1, longest) for _ in range(4))]), children)

    return [tree(depth) for _ in range(3)]


def seen_keys(trees, window):
    """[queries, keys], by walking down each tree a token at a time."""
    sequences = []

    def walk(tree, before):
        for _ in range(tree.length):
            before = [*before, len(sequences)]
            sequences.append(before[-window:] if window else before)
        for child in tree.children:
            walk(child, before)

    for tree in trees:
        walk(tree, [])
    seen = torch.zeros(len(sequences), len(sequences), dtype=torch.bool)
    for query, keys in enumerate(sequences):
        seen[query, keys] = True
    return seen


def attention(query, key, value, seen, scale, cap=None):
    sharing = query.shape[1] // key.shape[1]
    scores = torch.einsum("qhc,khc->hqk", query, key.repeat_interleave(sharing, 1)) * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khc->qhc", weights, value.repeat_interleave(sharing, 1))


def rotated(heads, angles):
    """`angles` is [tokens, 1, pairs]. Feature n and feature n + pairs are one complex number."""
    pairs = angles.shape[-1]
    turned = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * (1j * angles.double()).exp()
    return torch.cat([turned.real, turned.imag, heads[..., 2 * pairs :]], dim=-1)


def logprobs_and_entropy(logits, targets, temperature, cap=None):
    every = ((cap * torch.tanh(logits / cap) if cap else logits) / temperature).log_softmax(1)
    return every[range(len(targets)), targets], -(every.exp() * every).sum(1)
