"""torch's attention kernels for CUDA. They are private operators, since the public ones hide the log-sum-exp or
ignore its gradient.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops.attention.kernel import Scoring
from archspan.ops.attention.plan import Call

aten = torch.ops.aten
UNSEEN_LSE = 1e30  # gives a padded query no weight on any key


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _widened(*tensors: Tensor) -> list[Tensor]:
    """Flash takes one head size, a multiple of 8, and latent attention has two. Zeros change no score."""
    head_dim = _round_up(max(tensor.shape[-1] for tensor in tensors), 8)
    widened = []
    for tensor in tensors:
        if tensor.shape[-1] < head_dim:
            tensor = functional.pad(tensor, (0, head_dim - tensor.shape[-1]))
        widened.append(tensor)
    return widened


def _window(call: Call) -> dict[str, int]:
    return {"window_size_left": call.window - 1, "window_size_right": 0} if call.window else {}


def _lengths(call: Call) -> tuple[Tensor, Tensor, int, int]:
    """Told that no block has two queries, flash would take its path for decoding, which no check covers."""
    return call.query_starts, call.key_starts, max(2, *call.query_lengths), max(call.key_lengths)


class Flash:
    """FlashAttention on variable lengths: torch's own version 2, or a later one that is activated behind it."""

    takes_dense = False

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, call: Call, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._flash_attention_forward(
            *_widened(query, key, value),
            *_lengths(call),
            0.0,
            call.causal,
            False,
            scale=scoring.scale,
            **_window(call),
        )
        return out[..., : value.shape[-1]], lse.T

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        no_seed = torch.empty(2, dtype=torch.uint64, device=query.device)  # read only for dropout
        grad_query, grad_key, grad_value = aten._flash_attention_backward(
            *_widened(grad, query, key, value, out.contiguous()),
            lse.T.contiguous(),
            *_lengths(call),
            0.0,
            call.causal,
            no_seed,
            no_seed[0],
            scale=scoring.scale,
            **_window(call),
        )
        head_dim = query.shape[-1]
        return grad_query[..., :head_dim], grad_key[..., :head_dim], grad_value[..., : value.shape[-1]]


def _padded_lengths(call: Call) -> tuple[int, int]:
    """cuDNN builds a graph for each shape, so lengths are rounded up: to 32 sizes an octave if causal, else 8."""
    (queries,) = call.query_lengths
    (keys,) = call.key_lengths
    sizes_per_octave = 32 if call.causal else 8
    octave_start = 2 ** queries.bit_length() // 2
    queries = _round_up(queries, max(256, octave_start // sizes_per_octave))
    if call.causal:
        return queries, queries
    return queries, keys


def _as_batch(tensor: Tensor, length: int) -> Tensor:
    """[1, heads, length, head_dim], padded with zeros."""
    if length > len(tensor):
        tensor = torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
    return tensor.contiguous().unsqueeze(0).transpose(1, 2)


def _as_tokens(batch: Tensor, like: Tensor) -> Tensor:
    return batch[0].transpose(0, 1)[: len(like)]


class Cudnn(Flash):
    """cuDNN for large blocks, one at a time, and flash for the rest.

    cuDNN's variable-length form is not used: in older torch its backward pass overruns a buffer, which no check
    could survive.
    """

    takes_dense = True

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, call: Call, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        if not call.dense:
            return super().forward(query, key, value, call, scoring)
        queries, keys = _padded_lengths(call)
        batch = _as_batch(query, queries), _as_batch(key, keys), _as_batch(value, keys)
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *batch, None, True, 0.0, call.causal, False, scale=scoring.scale
        )
        return _as_tokens(out, query), _as_tokens(lse, query).flatten(1)

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not call.dense:
            return super().backward(grad, query, key, value, out, lse, call, scoring)
        queries, keys = _padded_lengths(call)
        lse = functional.pad(lse.T, (0, queries - len(query)), value=UNSEEN_LSE).contiguous()
        no_seed = torch.empty((), dtype=torch.int64, device=query.device)  # read only for dropout
        grad_query, grad_key, grad_value = aten._scaled_dot_product_cudnn_attention_backward(
            _as_batch(grad, queries),
            _as_batch(query, queries),
            _as_batch(key, keys),
            _as_batch(value, keys),
            _as_batch(out, queries),
            lse[None, :, :, None],
            no_seed,
            no_seed,
            None,  # no bias
            None,  # no cumulative lengths
            None,
            queries,
            keys,
            0.0,
            call.causal,
            scale=scoring.scale,
        )
        return _as_tokens(grad_query, query), _as_tokens(grad_key, key), _as_tokens(grad_value, value)
