"""Sparse latent attention: an indexer scores the keys, and each query attends only to its best ones.

All heads share one latent a token, so queries are [tokens, heads, width] and the latents [keys, width]. A latent's
first `value` features are also its value. `chosen` is [tokens, count]: rows of the latents, or -1 for none.
"""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from archspan.ops import forms
from archspan.ops.attention.sparse.matmul_kernel import Matmuls


class Kernel(Protocol):
    def forward(
        self, query: Tensor, latents: Tensor, chosen: Tensor, value: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        latents: Tensor,
        chosen: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the queries and, in float32, of the latents."""


def definition(query: Tensor, latents: Tensor, chosen: Tensor, value: int, scale: float) -> Tensor:
    seen = torch.zeros(len(query), len(latents) + 1, dtype=torch.bool, device=query.device)
    seen = seen.scatter_(1, chosen.long() + 1, True)[:, None, 1:]
    scores = (query @ latents.T * scale).masked_fill(~seen, -torch.inf)
    return scores.softmax(-1) @ latents[:, :value]


def sparse_attention(query: Tensor, latents: Tensor, chosen: Tensor, value: int, scale: float) -> Tensor:
    fallback: Kernel = Matmuls()
    kernel = forms.choose(
        "sparse attention",
        (query.dtype, query.shape[1:], value),
        query.device,
        partial(_kernels, query),
        partial(check, query, value),
        fallback,
        "matmuls",
    )
    inputs = (tensor.contiguous() for tensor in (query, latents, chosen))
    return _SparseAttention.apply(*inputs, value, scale, kernel)


def _kernels(query: Tensor) -> dict[str, Kernel]:
    if not query.is_cuda or query.dtype != torch.bfloat16:
        return {}
    from archspan.ops.attention.sparse.launches import Triton

    return {"Triton": Triton()}


def check(like: Tensor, value: int, kernel: Kernel) -> None:
    """On queries like these, with counts that fill no tile, and gaps among the chosen."""
    tokens, keys, count = 4, 400, 270
    inputs = forms.random_tensors([(tokens, *like.shape[1:]), (keys, like.shape[2])], like.dtype, like.device)
    generator = torch.Generator().manual_seed(0)
    chosen = torch.stack([torch.randperm(keys, generator=generator)[:count] for _ in range(tokens)])
    chosen[0, :-1] = chosen[1, ::3] = chosen[2, 7:] = -1
    chosen, scale = chosen.int().to(like.device), like.shape[2] ** -0.5
    forms.require_same_function(
        lambda *tensors: _SparseAttention.apply(*tensors, chosen, value, scale, kernel),
        partial(definition, chosen=chosen, value=value, scale=scale),
        inputs,
    )


class _SparseAttention(torch.autograd.Function):
    """Saves no score and no gathered latent."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, latents: Tensor, chosen: Tensor, value: int, scale: float, kernel: Kernel
    ) -> Tensor:
        out, lse = kernel.forward(query, latents, chosen, value, scale)
        ctx.save_for_backward(query, latents, chosen, out, lse)
        ctx.scale, ctx.kernel = scale, kernel
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_query, grad_latents = ctx.kernel.backward(grads[0].contiguous(), *ctx.saved_tensors, ctx.scale)
        return grad_query, grad_latents.to(grad_query.dtype), None, None, None, None
