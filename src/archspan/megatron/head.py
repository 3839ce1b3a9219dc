"""Log-probs and entropy from hidden states, a chunk of rows at a time, across vocabulary shards."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from archspan import native
from archspan.native.products import add_product, matmul

CHUNK_LOGITS = 1 << 26
MIN_ROWS = 256  # fewer would make the products slow on a large vocabulary


def logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    temperature: float,
    group: Any = None,
    cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`weight` is this rank's equal share of the padded vocabulary. With `cap`, logits are cap * tanh(x / cap).

    Every rank gets the whole result. The gradient of `hidden` is this shard's part of the sum.
    """
    scaled = hidden if temperature == 1 else hidden / temperature
    return _Head.apply(scaled, weight, targets, vocab_size, group, cap and cap / temperature)


def _reduced(tensor: Tensor, group: Any, op: Any = dist.ReduceOp.SUM) -> Tensor:
    if group and group.size() > 1:
        dist.all_reduce(tensor, op, group)
    return tensor


def _logits(hidden: Tensor, weight: Tensor, cap: float | None) -> Tensor:
    logits = matmul(hidden, weight.T)
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        vocab_size: int,
        group: Any,
        cap: float | None,
    ) -> tuple[Tensor, Tensor]:
        first = group.rank() * len(weight) if group else 0
        real = weight[: max(0, vocab_size - first)]  # padding rows are in no softmax
        here = (targets >= first) & (targets < first + len(real))
        columns = torch.where(here, targets - first, 0)
        size = max(MIN_ROWS, CHUNK_LOGITS // len(weight))
        chunks = [slice(start, start + size) for start in range(0, len(hidden), size)] if len(real) else []

        peak = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        total, moment, chosen = (torch.zeros_like(peak) for _ in range(3))
        logits = None
        for rows in chunks:
            del logits
            logits = _logits(hidden[rows], real, cap)
            chosen[rows] = logits.gather(1, columns[rows, None]).squeeze(1) * here[rows]
            peak[rows], total[rows], moment[rows] = _softmax_sums(logits)

        top = _reduced(peak.clone(), group, dist.ReduceOp.MAX)
        shift = (peak - top).nan_to_num_(neginf=-1e4)
        sums = torch.stack([total * shift.exp(), (moment + shift * total) * shift.exp(), chosen])
        total, moment, chosen = _reduced(sums, group)
        lse = top + total.log()
        entropy = total.log() - moment / total

        ctx.save_for_backward(hidden, weight, columns, here, lse, entropy)
        ctx.chunks, ctx.real_rows, ctx.cap = chunks, len(real), cap
        ctx.direct_grad = getattr(weight, "direct_grad", None)  # a float32 sum that we may add to
        ctx.last_logits = logits  # the backward pass starts with this chunk, so it need not be made again
        return chosen - lse, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, here, lse, entropy = ctx.saved_tensors
        grad_logprobs, grad_entropy = grads
        factors = torch.stack(
            [lse, -grad_logprobs - grad_entropy * entropy, -grad_entropy, grad_logprobs * here]
        )
        real, grad_hidden = weight[: ctx.real_rows], torch.zeros_like(hidden)
        sums, grad_weight = ctx.direct_grad, None
        if ctx.needs_input_grad[1] and sums is None:
            sums = grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for rows in reversed(ctx.chunks):
            logits = _logits(hidden[rows], real, ctx.cap) if ctx.last_logits is None else ctx.last_logits
            ctx.last_logits, slope = None, 1 - (logits / ctx.cap) ** 2 if ctx.cap else None
            grad = _softmax_gradient(logits, factors[:, rows].contiguous(), columns[rows])
            grad = grad if slope is None else grad.mul_(slope)
            grad_hidden[rows] = matmul(grad, real)
            if ctx.needs_input_grad[1]:
                add_product(sums[: len(real)], grad.T, hidden[rows])
        return grad_hidden, grad_weight, None, None, None, None


def _softmax_sums(logits: Tensor) -> Tensor:
    """For each row: its peak, and the sums of exp(x) and x exp(x), for x = logit - peak."""
    if native.applies(logits):
        sums = torch.empty(3, len(logits), dtype=torch.float32)
        native.run("softmax_sums", logits, sums, *logits.shape)
        return sums
    peak = logits.amax(1, keepdim=True).float()
    shifted = logits - peak
    weights = shifted.exp()
    return torch.stack([peak.squeeze(1), weights.sum(1), shifted.mul_(weights).sum(1)])


def _softmax_gradient(logits: Tensor, factors: Tensor, columns: Tensor) -> Tensor:
    """p * (constant + slope * log p), and more at the target. It may overwrite `logits`."""
    if native.applies(logits):
        native.run("softmax_gradient", logits, factors, columns, *logits.shape)
        return logits
    lse, constant, slope, at_target = factors.unsqueeze(2)
    logprobs = logits - lse
    grad = torch.addcmul(constant, slope, logprobs).mul_(logprobs.exp_())
    return grad.scatter_add_(1, columns[:, None], at_target).to(logits.dtype)
