"""Runs a plan's calls on a kernel, and merges them. The backward pass is by hand, from the merged result."""

from typing import Any

import torch
from torch import Tensor

from archspan.ops.attention.kernel import Kernel, Scoring
from archspan.ops.attention.plan import Plan, Rows
from archspan.ops.fusion import fused


def merge_(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> None:
    """Fold attention over further keys into `out` and `lse`."""
    share = torch.sigmoid(other_lse - lse).unsqueeze(-1)
    out.lerp_(other, share.to(out.dtype))
    lse.copy_(torch.logaddexp(lse, other_lse))


@fused({"out": 1, "lse": 1})
def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A head's sink is one more key, which every query sees with the same score, and whose value is zero."""
    share = torch.sigmoid(lse - sinks.float()).unsqueeze(-1)
    return (out * share).to(out.dtype), torch.logaddexp(lse, sinks.float())


@fused({"grad": 1, "out": 1, "lse": 1})
def sink_gradients(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """From each query. `out` and `lse` include the sinks."""
    return -(sinks.float() - lse).exp() * (grad.float() * out.float()).sum(-1)


def _take(tensor: Tensor, rows: Rows) -> Tensor:
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)


class _Rows:
    """A tensor that is put together from parts. A first part that covers it is not copied."""

    def __init__(self, length: int, dtype: torch.dtype) -> None:
        self.length, self.dtype = length, dtype
        self.tensor: Any = None  # until the first part comes

    def _starts_with(self, rows: Rows, part: Tensor) -> bool:
        if self.tensor is None and isinstance(rows, slice) and len(part) == self.length:
            self.tensor = part.to(self.dtype).contiguous()
            return True
        return False

    def set(self, rows: Rows, part: Tensor) -> None:
        if self._starts_with(rows, part):
            return
        if self.tensor is None:
            self.tensor = part.new_empty(self.length, *part.shape[1:])
        if isinstance(rows, slice):
            self.tensor[rows] = part
        else:
            self.tensor.index_copy_(0, rows, part)

    def add(self, rows: Rows, part: Tensor) -> None:
        if self._starts_with(rows, part):
            return
        if self.tensor is None:
            self.tensor = part.new_zeros(self.length, *part.shape[1:], dtype=self.dtype)
        if isinstance(rows, slice):
            self.tensor[rows].add_(part)
        else:
            self.tensor.index_add_(0, rows, part.to(self.dtype))


class PlannedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        plan: Plan,
        scoring: Scoring,
        kernel: Kernel,
        sinks: Tensor | None = None,
    ) -> Tensor:
        calls = plan.calls(kernel.takes_dense)
        out = _Rows(len(query), query.dtype)
        lse = _Rows(len(query), torch.float32)
        for call in calls:
            inputs = _take(query, call.queries), _take(key, call.keys), _take(value, call.keys)
            part, part_lse = kernel.forward(*inputs, call, scoring)
            if call.merges:
                merged = _take(out.tensor, call.queries), _take(lse.tensor, call.queries)
                merge_(*merged, part, part_lse)
                if isinstance(call.queries, slice):  # merged in place
                    continue
                part, part_lse = merged
            out.set(call.queries, part)
            lse.set(call.queries, part_lse)
        if sinks is not None:
            out.tensor, lse.tensor = with_sinks(out.tensor, lse.tensor, sinks)
        ctx.save_for_backward(query, key, value, out.tensor, lse.tensor, sinks)
        ctx.calls, ctx.scoring, ctx.kernel = calls, scoring, kernel
        return out.tensor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, lse, sinks = ctx.saved_tensors
        grad = grads[0].contiguous()
        # A key that many blocks read gets a long sum, which bfloat16 would round at every term.
        has_long_sums = any(call.repeats_keys for call in ctx.calls)
        grad_query = _Rows(len(query), query.dtype)
        sum_dtype = torch.float32 if has_long_sums else key.dtype
        grad_key = _Rows(len(key), sum_dtype)
        grad_value = _Rows(len(key), sum_dtype)
        for call in ctx.calls:
            query_part, key_part, value_part = ctx.kernel.backward(
                _take(grad, call.queries),
                _take(query, call.queries),
                _take(key, call.keys),
                _take(value, call.keys),
                _take(out, call.queries),
                _take(lse, call.queries),
                call,
                ctx.scoring,
            )
            if not call.merges:
                grad_query.set(call.queries, query_part)
            else:
                grad_query.add(call.queries, query_part)
            grad_key.add(call.keys, key_part)
            grad_value.add(call.keys, value_part)
        found = grad_query.tensor, grad_key.tensor.to(key.dtype), grad_value.tensor.to(key.dtype)
        grad_sinks = None
        if sinks is not None and ctx.needs_input_grad[6]:
            grad_sinks = sink_gradients(grad, out, lse, sinks).sum(0).to(sinks.dtype)
        return *found, None, None, None, grad_sinks
