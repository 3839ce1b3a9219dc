"""Log-probs and entropy from hidden states, a chunk of rows at a time, across vocabulary shards."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CHUNK_LOGITS = 1 << 25  # 128 MiB in float32
MIN_ROWS = 256  # fewer would make the products slow on a large vocabulary


def logprobs_and_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int, temperature: float, group: Any
) -> tuple[Tensor, Tensor]:
    """`weight` is this rank's equal share of the padded vocabulary.

    Every rank gets the whole result. The gradient of `hidden` is this shard's part of the sum.
    """
    return _Head.apply(hidden / temperature, weight, targets, vocab_size, group)


def _reduced(tensor: Tensor, group: Any, op: Any = dist.ReduceOp.SUM) -> Tensor:
    if group.size() > 1:
        dist.all_reduce(tensor, op, group)
    return tensor


def _logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return (hidden @ weight.T).float()


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int, group: Any
    ) -> tuple[Tensor, Tensor]:
        first = group.rank() * len(weight)
        real = weight[: max(0, vocab_size - first)]  # padding rows are in no softmax
        columns = targets - first
        here = (columns >= 0) & (columns < len(real))
        size = max(MIN_ROWS, CHUNK_LOGITS // len(weight))
        chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]

        # Per row, relative to this shard's own peak: sum of exp, sum of exp * logit, the target's logit.
        peak = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        total, moment, chosen = (torch.zeros_like(peak) for _ in range(3))
        logits = None
        for rows in chunks if len(real) else ():
            del logits
            logits = _logits(hidden[rows], real)
            picked = logits.gather(1, columns[rows].clamp(0, len(real) - 1).unsqueeze(1)).squeeze(1)
            chosen[rows] = picked * here[rows]
            peak[rows] = logits.amax(1)
            total[rows], moment[rows] = _sums(logits.sub_(peak[rows, None]))

        top = _reduced(peak.clone(), group, dist.ReduceOp.MAX)
        shift = (peak - top).nan_to_num_(neginf=-1e4)
        sums = torch.stack([total * shift.exp(), (moment + shift * total) * shift.exp(), chosen])
        total, moment, chosen = _reduced(sums, group)
        lse = top + total.log()
        entropy = total.log() - moment / total

        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, columns, here, peak, lse, entropy)
        ctx.chunks, ctx.real_rows = chunks if len(real) else [], len(real)
        ctx.last_logits = logits  # the backward pass starts with this chunk, so it need not be made again
        return chosen - lse, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, here, peak, lse, entropy = ctx.saved_tensors
        grad_logprobs = torch.zeros_like(lse) if grads[0] is None else grads[0]
        real = weight[: ctx.real_rows]
        grad_hidden = torch.zeros_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in reversed(ctx.chunks):
            if ctx.last_logits is None:
                logprobs = _logits(hidden[rows], real).sub_(lse[rows, None])
            else:
                logprobs, ctx.last_logits = ctx.last_logits.add_((peak - lse)[rows, None]), None
            factor = -grad_logprobs[rows, None]
            if grads[1] is not None:
                factor = factor - grads[1][rows, None] * (logprobs + entropy[rows, None])
            grad = logprobs.exp_().mul_(factor)
            at_target = (grad_logprobs * here)[rows, None]
            grad.scatter_add_(1, columns[rows, None].clamp(0, len(real) - 1), at_target)
            grad = grad.to(hidden.dtype)
            grad_hidden[rows] = grad @ real
            if grad_weight is not None and grad.dtype == torch.float32:
                grad_weight[: len(real)].addmm_(grad.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight[: len(real)] += grad.T @ hidden[rows]
        return grad_hidden, grad_weight, None, None, None


def _sums(shifted: Tensor) -> tuple[Tensor, Tensor]:
    """Sums of exp(x) and x exp(x) along rows; on a CPU a few rows at a time, to stay in its cache."""
    totals, moments = [], []
    for part in shifted.split(8 if shifted.is_cpu else len(shifted)):
        exp = part.exp()
        totals.append(exp.sum(1))
        moments.append(exp.mul_(part).sum(1))
    return torch.cat(totals), torch.cat(moments)
