"""Log-probs and entropy from hidden states, a chunk of tokens at a time, across vocabulary shards.

One kernel reads a chunk's logits for both results, and one more turns them into their gradient.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from archspan.ops import gradients
from archspan.ops.fusion import fused

CHUNK_LOGITS = 1 << 28  # each chunk reads and writes the weight's whole gradient, so they are large
KEPT_BYTES = 4 << 30  # logits wait for the backward pass up to this; the rest are computed again


def definition(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    logprobs = tempered(hidden @ weight.T, temperature, cap).log_softmax(1)
    return logprobs.gather(1, targets[:, None]).squeeze(1), -(logprobs.exp() * logprobs).sum(1)


def logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    temperature: float,
    group: ProcessGroup | None = None,
    cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`weight` is this rank's equal share of the padded vocabulary. With `cap`, logits are cap * tanh(x / cap).

    Every rank gets the whole result. The gradient of `hidden` is this shard's part of the sum.
    """
    found = scores(hidden, weight, targets[:, None], temperature, 0, vocab_size, group, cap)
    return found.logprobs.squeeze(1), found.entropy


class Scores(NamedTuple):
    logprobs: Tensor  # [tokens, ids]
    entropy: Tensor
    top_logprobs: Tensor  # [tokens, top k], the likeliest first; without a gradient
    top_ids: Tensor


def scores(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    temperature: float,
    top_k: int,
    vocab_size: int,
    group: ProcessGroup | None = None,
    cap: float | None = None,
) -> Scores:
    """As `logprobs_and_entropy`, at several ids for each token. They may repeat, and must be in the vocabulary."""
    keeps_logits = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    top_k = min(top_k, vocab_size)
    return Scores(*_Head.apply(hidden, weight, ids, vocab_size, temperature, group, cap, top_k, keeps_logits))


def scores_of_logits(logits: Tensor, ids: Tensor, temperature: float, top_k: int) -> Scores:
    """The definition of `scores`. A logit of minus infinity rules a token out, and adds nothing to the entropy."""
    logprobs = (logits.float().clamp(min=-1e9) / temperature).log_softmax(1)
    top = logprobs.detach().topk(min(top_k, logits.shape[1]))
    return Scores(logprobs.gather(1, ids), -(logprobs.exp() * logprobs).sum(1), top.values, top.indices)


def tempered(logits: Tensor, temperature: float | Tensor, cap: float | None) -> Tensor:
    logits = logits.float()
    if cap:
        logits = cap * torch.tanh(logits / cap)
    return logits * (1 / temperature)


def _positive_temperature(probe: list[Tensor]) -> None:
    _logits, _columns, temperature, *_ = probe
    temperature.fill_(0.7)


@fused({"logits": 1, "columns": 1}, probe=_positive_temperature)
def softmax_sums(
    logits: Tensor, columns: Tensor, temperature: Tensor, cap: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each row: its peak, the sums of exp(x) and x exp(x) for x = logit - peak, and its column's logit."""
    chosen = tempered(logits.gather(1, columns[:, None]).squeeze(1), temperature, cap)
    scaled = tempered(logits, temperature, cap)
    peak = scaled.amax(1)
    shifted = scaled - peak[:, None]
    weights = shifted.exp()
    return peak, weights.sum(1), (weights * shifted).sum(1), chosen


@fused({"logits": 1, "columns": 1, "factors": 1}, probe=_positive_temperature)
def softmax_gradient(
    logits: Tensor, columns: Tensor, temperature: Tensor, cap: float | None, factors: Tensor
) -> Tensor:
    """p * (constant + slope * log p), and more at the target. `factors` holds these three after the lse."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
    return _logit_gradient(logits, temperature, cap, factors, torch.where(is_target, factors[:, 3:], 0))


def _logit_gradient(
    logits: Tensor, temperature: Tensor, cap: float | None, factors: Tensor, direct: Tensor
) -> Tensor:
    """`direct` is the gradient of each logit's own log-prob."""
    lse, constant, slope, _ = factors.unsqueeze(2).unbind(1)
    logprobs = tempered(logits, temperature, cap) - lse
    grad = logprobs.exp() * (constant + slope * logprobs) + direct
    if cap:
        grad = grad * (1 - torch.tanh(logits.float() / cap).square())
    return (grad * (1 / temperature)).to(logits.dtype)


def _summed_over_repeats(values: Tensor, columns: Tensor) -> Tensor:
    """Each entry becomes the sum of those in its row that have its column."""
    first = torch.searchsorted(columns.sort(1).values, columns.contiguous())
    return torch.zeros_like(values).scatter_add_(1, first, values).gather(1, first)


def _top_of_group(logits: Tensor, ids: Tensor, group: ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """From each shard's top k, the whole vocabulary's."""
    top_k = logits.shape[1]
    if group is None or group.size() == 1 or not top_k:
        return logits, ids

    def side_by_side(own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(parts, own, group)
        return torch.cat(parts, dim=1)

    top = side_by_side(logits).topk(top_k)
    return top.values, side_by_side(ids).gather(1, top.indices)


def _all_reduce(
    tensor: Tensor, group: ProcessGroup | None, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM
) -> Tensor:
    if group is not None and group.size() > 1:
        dist.all_reduce(tensor, op, group)
    return tensor


def _chunks(tokens: int, vocabulary: int) -> list[slice]:
    """Of nearly equal size."""
    if not tokens or not vocabulary:
        return []
    count = math.ceil(tokens * vocabulary / CHUNK_LOGITS)
    size = math.ceil(tokens / count)
    return [slice(start, start + size) for start in range(0, tokens, size)]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        vocab_size: int,
        temperature: float,
        group: ProcessGroup | None,
        cap: float | None,
        top_k: int,
        keeps_logits: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        vocab_start = 0 if group is None else group.rank() * len(weight)
        unpadded = weight[: max(0, vocab_size - vocab_start)]  # padding rows are in no softmax
        in_shard = (targets >= vocab_start) & (targets < vocab_start + len(unpadded))
        columns = torch.where(in_shard, targets - vocab_start, 0)
        divisor = torch.full((1,), temperature, device=hidden.device)  # a number would be compiled in

        sums = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        sums[0].fill_(-torch.inf)
        chosen = sums.new_zeros(targets.shape)
        top_logits = sums.new_full((len(hidden), top_k), -torch.inf)
        top_ids = torch.zeros_like(top_logits, dtype=torch.int64)
        first_columns = columns[:, 0].contiguous()  # the kernels take one id for each token
        ctx.chunks = _chunks(len(hidden), len(unpadded))
        ctx.kept = {}  # logits, by their chunk's first row
        room = KEPT_BYTES
        for rows in ctx.chunks:
            logits = hidden[rows] @ unpadded.T
            *row_sums, chosen[rows, 0] = softmax_sums(logits, first_columns[rows], divisor, cap)
            sums[:, rows] = torch.stack(row_sums)
            if columns.shape[1] > 1:
                chosen[rows, 1:] = tempered(logits.gather(1, columns[rows, 1:]), divisor, cap)
            if own_k := min(top_k, len(unpadded)):
                top = logits.topk(own_k)
                top_logits[rows, :own_k] = tempered(top.values, divisor, cap)
                top_ids[rows, :own_k] = top.indices + vocab_start
            if keeps_logits and logits.nbytes <= room:
                ctx.kept[rows.start] = logits
                room -= logits.nbytes
            del logits

        # Each shard's sums are relative to its own peak. Bring them to the group's, and add them up.
        peak, total, moment = sums
        group_peak = _all_reduce(peak.clone(), group, dist.ReduceOp.MAX)
        shift = (peak - group_peak).clamp_(min=-1e4)
        shares = torch.stack([total * shift.exp(), (moment + shift * total) * shift.exp()])
        shares = _all_reduce(torch.cat([shares, (chosen * in_shard).T]), group)
        total, moment, chosen = shares[0], shares[1], shares[2:].T
        lse = group_peak + total.log()
        entropy = total.log() - moment / total

        ctx.save_for_backward(hidden, weight, columns, in_shard, lse, entropy, divisor)
        ctx.parameter, ctx.unpadded_rows, ctx.cap = weight, len(unpadded), cap
        top_logits, top_ids = _top_of_group(top_logits, top_ids, group)
        top_logprobs = top_logits - lse[:, None]
        ctx.mark_non_differentiable(top_logprobs, top_ids)
        return chosen - lse[:, None], entropy, top_logprobs, top_ids

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, in_shard, lse, entropy, divisor = ctx.saved_tensors
        grad_logprobs, grad_entropy, *_ = grads
        constant = -grad_logprobs.sum(1) - grad_entropy * entropy
        direct = grad_logprobs * in_shard
        factors = torch.stack([lse, constant, -grad_entropy, direct[:, 0]], dim=1)
        first_columns = columns[:, 0].contiguous()

        total = grad_weight = None
        if ctx.needs_input_grad[1]:
            total = gradients.main_grad(ctx.parameter)
            if total is None:
                total = grad_weight = torch.zeros_like(weight, dtype=torch.float32)
            else:
                grad_weight = gradients.placeholder(ctx.parameter)

        unpadded = weight[: ctx.unpadded_rows]
        grad_hidden = hidden.new_zeros(hidden.shape)
        for rows in ctx.chunks:
            logits = ctx.kept.pop(rows.start) if rows.start in ctx.kept else hidden[rows] @ unpadded.T
            grad = softmax_gradient(logits, first_columns[rows], divisor, ctx.cap, factors[rows])
            if columns.shape[1] > 1:
                # These entries are replaced. Added to after rounding, their two nearly equal terms would leave noise.
                own = columns[rows]
                summed = _summed_over_repeats(direct[rows], own)
                exact = _logit_gradient(logits.gather(1, own), divisor, ctx.cap, factors[rows], summed)
                grad.scatter_(1, own, exact)
            del logits
            torch.mm(grad, unpadded, out=grad_hidden[rows])
            if total is not None:
                gradients.add_matmul(total[: len(unpadded)], grad.T, hidden[rows])
            del grad
        return grad_hidden, grad_weight, None, None, None, None, None, None, None
