"""A wrong backward kernel shows in no log-prob, so each rank checks its own before it trains."""

import torch

from archspan.device import current_device
from archspan.errors import RunError
from archspan.megatron.tiles import TilePlan, Tree, tree_attention

LIMIT = 0.05  # of a tensor's norm; rounding gives about a tenth of it
TREES = (Tree(70, (100, 5, 9)), Tree(33))


def check_attention() -> None:
    """bfloat16 takes other kernels than float32, which is all that `archspan verify` compares."""
    device, generator, tokens = current_device(), torch.Generator().manual_seed(0), sum(map(len, TREES))
    *inputs, grad = (
        torch.randn(tokens, heads, 128, generator=generator).bfloat16() for heads in (4, 2, 2, 4)
    )
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        query, key, value = (tensor.to(device, dtype, copy=True).requires_grad_() for tensor in inputs)
        out = tree_attention(query, key, value, TilePlan(TREES, None, device), 0.1)
        results.append([out, *torch.autograd.grad(out, (query, key, value), grad.to(out))])
    if not all((ours - exact).norm() <= LIMIT * exact.norm() for ours, exact in zip(*results, strict=True)):
        raise RunError(
            f"Attention in bfloat16 does not agree with float32 on {device} with torch {torch.__version__}, so "
            "gradients would be wrong. Please report that; model.dtype=float32 avoids it."
        )
