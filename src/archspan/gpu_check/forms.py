"""Calls each operation at real sizes, which makes it compare its fast forms with its definition."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from archspan.device import current_device, resolve_dtype
from archspan.gpu_check import configs, delta_net
from archspan.gpu_check.configs import ModelConfig, architecture_of
from archspan.gpu_check.decoding import describe_graphs, random_weights, uses_graphs
from archspan.gpu_check.report import Result
from archspan.ops import forms
from archspan.ops.activation import gated, gated_pair
from archspan.ops.attention import Plan, Scoring, Tree, attention
from archspan.ops.attention.paged import PagedBatch, PagedLayer, Widths, definition, paged_attention
from archspan.ops.attention.paged.gathered import GatheredAttention
from archspan.ops.draw import DrawSettings, draw
from archspan.ops.experts import Groups, Sorting, grouped_linear
from archspan.ops.head import logprobs_and_entropy
from archspan.ops.norm import rms_norm
from archspan.ops.rope import expand_and_rotate, rotate, split_and_rotate
from archspan.rollout.request import Sampling
from archspan.rollout.sampler import Sampler, SamplerSettings, SamplingModel
from archspan.workers.warm_up import warm_up_sampler

TREE = Tree(30, (Tree(21), Tree(26)))
TOKENS = TREE.size
EPS = 1e-6


def _leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    tensors = forms.random_tensors(shapes, resolve_dtype("auto"), current_device())
    return [tensor.requires_grad_() for tensor in tensors]


def _angles(pairs: int) -> tuple[Tensor, Tensor]:
    (angles,) = forms.random_tensors([(TOKENS, 1, pairs)], torch.float32, current_device())
    return angles.cos(), angles.sin()


def _attention(
    heads: int,
    key_heads: int,
    key_dim: int,
    value_dim: int,
    window: int | None = None,
    cap: float | None = None,
) -> Tensor:
    query, key, value = _leaves(
        (TOKENS, heads, key_dim), (TOKENS, key_heads, key_dim), (TOKENS, key_heads, value_dim)
    )
    return attention(query, key, value, Plan([TREE], window, current_device()), Scoring(key_dim**-0.5, cap))


def _norm(hidden: int) -> Tensor:
    return rms_norm(*_leaves((TOKENS, hidden), (hidden,)), EPS)


def _activation(width: int) -> Tensor:
    return gated(*_leaves((TOKENS, 2 * width)), None, functional.silu)


def _rope(key_heads: int, head_dim: int, has_norms: bool) -> Tensor:
    qkv, query_norm, key_norm = _leaves((TOKENS, key_heads, 4, head_dim), (head_dim,), (head_dim,))
    norms = (query_norm, key_norm) if has_norms else (None, None)
    outputs = split_and_rotate(qkv, *_angles(head_dim // 2), *norms, EPS)
    return torch.cat(outputs, dim=1)


def _separate_activation(width: int) -> Tensor:
    return gated_pair(*_leaves((TOKENS, width), (TOKENS, width)), functional.silu)


def _separate_rope(heads: int) -> Tensor:
    query, key = _leaves((TOKENS, heads, 128), (TOKENS, heads // 2, 128))
    cos, sin = (angles[:, 0].repeat(1, 2).to(query.dtype) for angles in _angles(64))
    return torch.cat(rotate(query, key, cos, sin), dim=1)


def _latent_rope(heads: int) -> Tensor:
    inputs = _leaves((TOKENS, heads, 192), (TOKENS, heads, 256), (TOKENS, 1, 64))
    return torch.cat(expand_and_rotate(*inputs, *_angles(32), True), dim=2)


def _head(hidden: int, vocab_size: int) -> Tensor:
    states, weight = _leaves((TOKENS, hidden), (vocab_size, hidden))
    targets = torch.arange(TOKENS, device=states.device)
    return torch.cat(logprobs_and_entropy(states / hidden**0.5, weight, targets, vocab_size, 0.7))


def _experts(hidden: int, width: int, experts: int = 8) -> Tensor:
    """The last expert gets no token."""
    tokens, weights, up, down = _leaves(
        (TOKENS, hidden), (TOKENS, 2), (experts, 2 * width, hidden), (experts, hidden, width)
    )
    choices = torch.arange(2 * TOKENS, device=tokens.device).view(TOKENS, 2) % (experts - 1)
    sorting = Sorting(choices, experts)
    groups = Groups(sorting.counts)
    gate_up = grouped_linear(sorting.spread(tokens), up, groups)
    activated = gated(gate_up, sorting.arrange(weights), functional.silu)
    return sorting.combine(grouped_linear(activated, down, groups))


def _forward_and_backward(name: str, operation: Callable[[], Tensor]) -> Result:
    out = operation()
    out.float().square().mean().backward()
    if not out.isfinite().all():
        return Result(name, "FAILED", "its result is not finite")
    return Result(name, "ok", "")


def _paged(name: str, layer: PagedLayer) -> Result:
    paged_attention(layer, current_device())
    return Result(name, "ok", "")


def _paged_fallback(name: str, layer: PagedLayer) -> Result:
    """What a GPU would use if the Triton kernel gave way."""
    device, size, widths = current_device(), layer.block_size, layer.widths
    lengths = numpy.array([2 * size + 9, 3 * size, 5])
    batch = PagedBatch(size, [[1, 2, 3], [1, 2, 4], [5]], lengths, numpy.ones_like(lengths), decoding=3)
    shapes = [(3, layer.key_heads * layer.sharing, widths.key), (6, size, layer.key_heads, widths.total)]
    query, cache = forms.random_tensors(shapes, layer.dtype, device)
    attend = GatheredAttention(layer, device)
    attend.plan(batch, len(query))
    found = attend(query, cache, torch.from_numpy(lengths - 1).to(device))
    forms.require_close([found], [definition(query.float(), cache.float(), batch, layer)], layer.dtype)
    return Result(name, "ok", "")


def _draw(name: str, vocab_size: int) -> Result:
    """Against a sort of the whole vocabulary."""
    rows, top_k, top_p, temperature, device = 16, 20, 0.8, 0.7, current_device()
    (logits,) = forms.random_tensors([(rows, vocab_size)], torch.float32, device)
    logprobs = (3 * logits / temperature).log_softmax(1)
    probabilities, ids = (part[:, :top_k] for part in logprobs.exp().sort(descending=True))
    mass_before = (probabilities.cumsum(1) - probabilities) / probabilities.sum(1, keepdim=True)
    kept = probabilities * (mass_before < top_p)
    # Each row aims at the middle of one kept token's share, in the vocabulary's order.
    places = (torch.arange(rows, device=device) % (kept > 0).sum(1)).unsqueeze(1)
    expected = ids.gather(1, places)
    uniform = ((kept * (ids < expected)).sum(1) + kept.gather(1, places)[:, 0] / 2) / kept.sum(1)

    ones = torch.ones(rows, device=device)
    settings = DrawSettings(temperature * ones, None, top_k * ones.long(), top_k, top_p * ones)
    tokens, found = draw(3 * logits, settings, uniform.double(), None)
    if wrong := int((tokens != expected[:, 0]).sum()):
        return Result(name, "FAILED", f"{wrong} of {rows} rows drew another token than a sort gives")
    forms.require_close([found], [logprobs.gather(1, expected)[:, 0]], torch.float32)
    return Result(name, "ok", "")


def _sample(name: str, config: ModelConfig) -> Result:
    """The sampler compares its graph with an eager step."""
    model = SamplingModel(architecture_of(config).skeleton, None, resolve_dtype("auto"))
    sampler = Sampler(model, SamplerSettings(cache_gib=0.1))
    sampler.load_weights(random_weights(model))
    warm_up_sampler(sampler, Sampling(top_k=20, top_p=0.9))
    return Result(name, "ok", describe_graphs(sampler), {"cuda_graphs": uses_graphs(sampler)})


def checks(small: bool) -> dict[str, Callable[[], Result]]:
    shrink = 16 if small else 1
    hidden, vocab_size = 2048 // shrink, 151936 // shrink**2
    heads = 2 if small else 16
    operations = {
        "attention at 64": partial(_attention, heads, heads // 2, 64, 64),
        "attention at 128": partial(_attention, heads, heads // 2, 128, 128),
        "attention at 192 and 128": partial(_attention, heads, heads, 192, 128),
        "attention at 128 in a window": partial(_attention, heads, heads // 2, 128, 128, window=16),
        "attention at 128 with a soft cap": partial(_attention, heads, heads // 2, 128, 128, cap=50.0),
        "norm": partial(_norm, hidden),
        "gated activation": partial(_activation, 3 * hidden),
        "RoPE at 64": partial(_rope, heads // 2, 64, has_norms=False),
        "RoPE at 128 with norms": partial(_rope, heads // 2, 128, has_norms=True),
        "gated activation of separate projections": partial(_separate_activation, 3 * hidden),
        "RoPE of separate projections": partial(_separate_rope, heads),
        "latent RoPE": partial(_latent_rope, heads),
        "head": partial(_head, hidden, vocab_size),
        "experts": partial(_experts, hidden, 768 // shrink),
        "attention at 256": partial(_attention, heads, max(1, heads // 8), 256, 256),
        "attention's output gate": partial(delta_net.output_gate, heads),
        "gated delta net": partial(delta_net.gated_delta_net, heads),
    }
    layer = {
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "vocab_size": vocab_size,
    }
    sampled = {
        "sampler at 64": configs.QWEN3_1_7B | layer | {"head_dim": 64},
        "sampler at 128": configs.QWEN3_1_7B | layer,
        "sampler at 192 and 128": configs.MOONLIGHT_16B_A3B | layer,
    }
    plain = PagedLayer(
        heads // 2, 2, Widths(128, 128, 128), Scoring(128**-0.5), None, resolve_dtype("auto"), 64
    )
    paged = {
        "paged attention at 64": replace(plain, widths=Widths(64, 64, 64)),
        "paged attention at 128": plain,
        "paged latent attention": replace(plain, key_heads=1, sharing=heads, widths=Widths(576, 0, 512)),
        "paged attention in a window": replace(plain, window=4096),
        "paged attention with a soft cap": replace(plain, scoring=Scoring(128**-0.5, 2.0)),
    }
    return {
        **{name: partial(_paged, name, kind) for name, kind in paged.items()},
        "top-k and top-p": partial(_draw, "top-k and top-p", vocab_size),
        **{name: partial(_forward_and_backward, name, operation) for name, operation in operations.items()},
        **{name: partial(_sample, name, config) for name, config in sampled.items()},
        "paged attention without Triton": partial(_paged_fallback, "paged attention without Triton", plain),
    }
