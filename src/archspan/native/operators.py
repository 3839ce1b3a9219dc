"""The kernels as differentiable operators. Call them only where `native.applies`."""

from typing import Any

import torch
from torch import Tensor

from archspan.native import run

NORM_PARTS = 16


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, scales: Tensor | None = None) -> Tensor:
    hidden, width = hidden.contiguous(), len(weight)
    out = torch.empty_like(hidden)
    run("rms_norm", hidden, weight.to(hidden.dtype), out, scales, hidden.numel() // width, width, float(eps))
    return out


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        hidden, scales = hidden.contiguous(), torch.empty(hidden.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(hidden, weight.to(hidden.dtype), scales)
        return rms_norm(hidden, weight, eps, scales)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scales = ctx.saved_tensors
        grad_hidden, parts = torch.empty_like(hidden), scales.new_zeros(NORM_PARTS, len(weight))
        tensors = (hidden, weight, scales, grads[0].contiguous(), grad_hidden, parts)
        run("rms_norm_backward", *tensors, NORM_PARTS, scales.numel(), len(weight))
        return grad_hidden, parts.sum(0), None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        gate_up, width = gate_up.contiguous(), gate_up.shape[-1] // 2
        out = gate_up.new_empty(*gate_up.shape[:-1], width)
        run("swiglu", gate_up, gate_up[..., width:], 2 * width, out, out.numel() // width, width)
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (gate_up,), grad = ctx.saved_tensors, grads[0].contiguous()
        result = torch.empty_like(gate_up)
        run("swiglu_backward", gate_up, grad, result, grad.numel() // grad.shape[-1], grad.shape[-1])
        return result


class Attention(torch.autograd.Function):
    """Tensors are [tokens, heads, channels]. A query sees the two ranges of keys in its row of `ranges`."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, scale: float) -> Tensor:
        query, key, value = (tensor.to(query.dtype).contiguous() for tensor in (query, key, value))
        out, lse = torch.empty_like(query), torch.empty(query.shape[:2], dtype=torch.float32)
        ctx.sizes = (
            len(query),
            len(key),
            key.shape[1],
            query.shape[1] // key.shape[1],
            key.shape[2],
            float(scale),
        )
        run("attention", query, key, value, ranges, out, lse, *ctx.sizes)
        ctx.save_for_backward(query, key, value, ranges, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        results = [torch.empty_like(tensor) for tensor in saved[:3]]
        run("attention_backward", *saved, grads[0].contiguous(), *results, *ctx.sizes)
        return *results, None, None
