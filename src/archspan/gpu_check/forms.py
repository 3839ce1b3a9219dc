"""Calls each operation at real sizes, which makes it compare its fast forms with its definition."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from archspan.device import current_device, resolve_dtype
from archspan.gpu_check import configs
from archspan.gpu_check.configs import ModelConfig, architecture_of
from archspan.gpu_check.report import Result
from archspan.ops import forms
from archspan.ops.activation import gated
from archspan.ops.attention import Plan, Scoring, Tree, attention
from archspan.ops.experts import Groups, Sorting, grouped_linear
from archspan.ops.head import logprobs_and_entropy
from archspan.ops.norm import rms_norm
from archspan.ops.rope import expand_and_rotate, split_and_rotate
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


def _sample(name: str, config: ModelConfig) -> Result:
    model = SamplingModel(architecture_of(config).skeleton, None, resolve_dtype("auto"))
    sampler = Sampler(model, SamplerSettings(cache_gib=0.1))
    sampler.load_weights(
        (name, 0.02 * torch.randn(like.shape, device=model.device).to(like.dtype))
        for name, like in model.wanted().items()
    )
    warm_up_sampler(sampler, Sampling(top_k=20, top_p=0.9))
    return Result(name, "ok", "")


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
        "latent RoPE": partial(_latent_rope, heads),
        "head": partial(_head, hidden, vocab_size),
        "experts": partial(_experts, hidden, 768 // shrink),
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
    return {
        **{name: partial(_forward_and_backward, name, operation) for name, operation in operations.items()},
        **{name: partial(_sample, name, config) for name, config in sampled.items()},
    }
