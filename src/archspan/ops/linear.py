"""Linear layers and embeddings, with tensor and sequence parallelism.

Between layers each rank of a group holds its share of the tokens, which are the first axis.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from archspan.ops import gradients, recompute


def column_linear(hidden: Tensor, weight: Tensor, group: ProcessGroup) -> Tensor:
    """From this rank's tokens to its share of the output features, for all the group's tokens."""
    return _ColumnLinear.apply(hidden.flatten(0, -2), weight, group).unflatten(0, (-1, *hidden.shape[1:-1]))


def row_linear(hidden: Tensor, weight: Tensor, group: ProcessGroup) -> Tensor:
    """From this rank's share of the input features, for all the group's tokens, to its own tokens."""
    return _RowLinear.apply(hidden.flatten(0, -2), weight, group).unflatten(0, (-1, *hidden.shape[1:-1]))


def embedding(ids: Tensor, weight: Tensor, group: ProcessGroup) -> Tensor:
    """From all the group's ids to this rank's tokens. `weight` is its equal share of the vocabulary."""
    return _Embedding.apply(ids, weight, group)


class _InFlight:
    """A collective's result. Work that is queued before `wait` overlaps the communication."""

    def __init__(self, result: Tensor, work: dist.Work | None = None) -> None:
        self.result, self.work = result, work

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.result


def _gather(shard: Tensor, group: ProcessGroup) -> _InFlight:
    if group.size() == 1:
        return _InFlight(shard)
    whole = shard.new_empty(group.size() * len(shard), *shard.shape[1:])
    return _InFlight(whole, dist.all_gather_into_tensor(whole, shard.contiguous(), group, async_op=True))


def _reduce_scatter(whole: Tensor, group: ProcessGroup) -> _InFlight:
    if group.size() == 1:
        return _InFlight(whole)
    shard = whole.new_empty(len(whole) // group.size(), *whole.shape[1:])
    return _InFlight(shard, dist.reduce_scatter_tensor(shard, whole, group=group, async_op=True))


def _gather_and_multiply(shard: Tensor, matrix: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """All the group's rows, and their matmul with `matrix`. Ours are multiplied while the others arrive."""
    if group.size() == 1:
        return shard, shard @ matrix
    gathering = _gather(shard, group)
    out = shard.new_empty(group.size() * len(shard), matrix.shape[1])
    start, stop = group.rank() * len(shard), (group.rank() + 1) * len(shard)
    torch.mm(shard, matrix, out=out[start:stop])
    whole = gathering.wait()
    for rows in (slice(0, start), slice(stop, len(out))):
        if rows.stop > rows.start:
            torch.mm(whole[rows], matrix, out=out[rows])
    return whole, out


def _weight_gradient(weight: Tensor, grad: Tensor, hidden: Tensor) -> Tensor:
    total = gradients.main_grad(weight)
    if total is None:
        return grad.T @ hidden
    gradients.add_matmul(total, grad.T, hidden)
    return gradients.placeholder(weight)


class _ColumnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, weight: Tensor, group: ProcessGroup) -> Tensor:
        hidden, out = _gather_and_multiply(shard, weight.T, group)
        ctx.weight, ctx.group = weight, group
        ctx.gathers_again = recompute.is_dropped(shard)
        if weight.requires_grad:
            ctx.save_for_backward(shard if ctx.gathers_again else hidden)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (grad,) = grads
        weight = ctx.weight
        if not ctx.needs_input_grad[1]:
            return _reduce_scatter(grad @ weight, ctx.group).wait(), None, None
        (saved,) = ctx.saved_tensors
        hidden = _gather(saved, ctx.group) if ctx.gathers_again else _InFlight(saved)
        grad_hidden = _reduce_scatter(grad @ weight, ctx.group)
        grad_weight = _weight_gradient(weight, grad, hidden.wait())
        return grad_hidden.wait(), grad_weight, None


class _RowLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, group: ProcessGroup) -> Tensor:
        ctx.weight, ctx.group = weight, group
        if weight.requires_grad:
            ctx.save_for_backward(hidden)
        return _reduce_scatter(hidden @ weight.T, group).wait()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad, grad_hidden = _gather_and_multiply(grads[0], ctx.weight, ctx.group)
        if not ctx.needs_input_grad[1]:
            return grad_hidden, None, None
        return grad_hidden, _weight_gradient(ctx.weight, grad, ctx.saved_tensors[0]), None


class _Embedding(torch.autograd.Function):
    """Its gradient touches only the rows that were read, where torch's would be as large as the vocabulary."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, group: ProcessGroup) -> Tensor:
        rows = ids - group.rank() * len(weight)
        outside_shard = ((rows < 0) | (rows >= len(weight))).unsqueeze(1)
        if group.size() > 1:
            rows = rows.clamp(0, len(weight) - 1)
        ctx.weight, ctx.group = weight, group
        ctx.save_for_backward(rows, outside_shard)
        return _reduce_scatter(weight.index_select(0, rows).masked_fill_(outside_shard, 0), group).wait()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, None]:
        rows, outside_shard = ctx.saved_tensors
        weight = ctx.weight
        grad = _gather(grads[0], ctx.group).wait().masked_fill(outside_shard, 0).float()
        total = gradients.main_grad(weight)
        if total is None:
            return None, grad.new_zeros(weight.shape).index_add_(0, rows, grad), None
        total.index_add_(0, rows, grad)
        return None, gradients.placeholder(weight), None
