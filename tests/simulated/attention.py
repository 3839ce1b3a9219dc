"""torch's flash and cuDNN attention operators, with the real kernels' limits. What they skip is left NaN."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulated import attention_math
from simulated.attention_math import Band
from simulated.checks import HALF_TYPES, is_aligned, require

aten = torch.ops.aten

# A real GPU builds a cuDNN graph for each of these, which takes far longer than running it.
cudnn_shapes: set[tuple[Any, ...]] = set()


class Sequence(NamedTuple):
    """One sequence of a call, as indices into [batch, heads, tokens, ...]."""

    queries: tuple[int, slice, slice]
    keys: tuple[int, slice, slice]
    band: Band

    def count_pairs(self) -> int:
        queries, keys = self.queries[2], self.keys[2]
        return self.band.count_pairs(queries.stop - queries.start, keys.stop - keys.start)


def _sequence(batch: int, queries: tuple[int, int], keys: tuple[int, int], band: Band) -> Sequence:
    return Sequence((batch, slice(None), slice(*queries)), (batch, slice(None), slice(*keys)), band)


def _flash_band(queries: int, keys: int, causal: bool, left: int | None, right: int | None) -> Band:
    """Aligned to the bottom right: the last query lies at the last key. A negative window is no limit."""
    left, right = (None if size is None or size < 0 else size for size in (left, right))
    return Band(keys - queries, left, 0 if causal else right)


def dense_flash_sequences(
    query: Tensor, key: Tensor, causal: bool, left: int | None = None, right: int | None = None
) -> list[Sequence]:
    queries, keys = query.shape[2], key.shape[2]
    band = _flash_band(queries, keys, causal, left, right)
    return [_sequence(batch, (0, queries), (0, keys), band) for batch in range(len(query))]


def cudnn_sequences(query: Tensor, key: Tensor, causal: bool) -> list[Sequence]:
    """Aligned to the top left."""
    band = Band(right=0 if causal else None)
    return [_sequence(batch, (0, query.shape[2]), (0, key.shape[2]), band) for batch in range(len(query))]


def _spans(cumulative: Tensor, tokens: int) -> list[tuple[int, int]]:
    require(cumulative.dtype == torch.int32, "cumulative lengths must be int32")
    require(cumulative.dim() == 1 and cumulative.is_contiguous(), "cumulative lengths must be contiguous")
    require(len(cumulative) > 1, "the batch size must be positive")
    spans = list(pairwise(cumulative.tolist()))
    require(
        all(0 <= start <= stop <= tokens for start, stop in spans), f"lengths must rise to at most {tokens}"
    )
    return spans


def flash_sequences(
    query: Tensor,
    key: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    causal: bool,
    left: int | None,
    right: int | None,
    seqused_k: Tensor | None = None,
) -> list[Sequence]:
    """Takes [tokens, heads, head_dim] with cumulative lengths, and [batch, tokens, heads, head_dim] without."""
    require((cum_seq_q is None) == (cum_seq_k is None), "cum_seq_q and cum_seq_k go together")
    require(query.dim() == key.dim() == (4 if cum_seq_q is None else 3), "wrong number of dimensions")
    if cum_seq_q is None:
        return dense_flash_sequences(_heads_first(query), _heads_first(key), causal, left, right)
    require(cum_seq_q.shape == cum_seq_k.shape, "cum_seq_q and cum_seq_k differ in length")
    query_spans, key_spans = _spans(cum_seq_q, len(query)), _spans(cum_seq_k, len(key))
    if seqused_k is not None:
        require(seqused_k.dtype == torch.int32 and seqused_k.is_contiguous(), "seqused_k must be dense int32")
        used = zip(key_spans, seqused_k.tolist(), strict=True)
        key_spans = [(start, start + length) for (start, _), length in used]
    require(max_q > 0, "max_q sizes the grid, which cannot be empty")
    sequences = []
    for query_span, key_span in zip(query_spans, key_spans, strict=True):
        queries, keys = query_span[1] - query_span[0], key_span[1] - key_span[0]
        require(queries <= max_q and keys <= max_k, f"max_q or max_k is understated: {queries}, {keys}")
        sequences.append(_sequence(0, query_span, key_span, _flash_band(queries, keys, causal, left, right)))
    return sequences


def _heads_first(tensor: Tensor) -> Tensor:
    """A view as [batch, heads, tokens, head_dim]."""
    return (tensor[None] if tensor.dim() == 3 else tensor).transpose(1, 2)


def _has_vector_layout(tensor: Tensor) -> bool:
    """Kernels load 16 bytes at a time."""
    strides = [stride for stride, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1]
    return tensor.stride(-1) == 1 and all(is_aligned(n, tensor) for n in (tensor.storage_offset(), *strides))


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> None:
    require(query.dtype in HALF_TYPES, f"fused attention takes only bfloat16 and float16, not {query.dtype}")
    require(query.dtype == key.dtype == value.dtype, "query, key and value differ in type")
    require(query.dim() == key.dim() == value.dim() == 4, "wrong number of dimensions")
    require(key.shape[:3] == value.shape[:3] and len(query) == len(key), "batches, heads or lengths differ")
    require(query.shape[1] % key.shape[1] == 0, "the key's heads must divide the query's")
    require(query.shape[-1] == key.shape[-1], "query and key differ in head_dim")
    require(query.shape[-1] % 8 == 0 and value.shape[-1] % 8 == 0, "head_dim must be a multiple of 8")
    require(all(map(_has_vector_layout, (query, key, value))), "misaligned address or stride")
    require(dropout == 0, "dropout is not simulated")


def _check_flash(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> None:
    _check_inputs(query, key, value, dropout)
    require(key.shape[-1] == value.shape[-1] <= 256, "flash needs equal head dims of at most 256")


def _check_cudnn(name: str, query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool) -> None:
    _check_inputs(query, key, value, dropout)
    dims = (key.shape[-1], value.shape[-1])
    require(max(dims) <= 128 or dims == (192, 128), "cuDNN needs head dims of at most 128, or 192 and 128")
    require(query.shape[2] > 0 and key.shape[2] > 1, "cuDNN needs a query, and more than one key")
    layouts = [(tuple(tensor.shape), tensor.stride()) for tensor in (query, key, value)]
    cudnn_shapes.add((name, query.dtype, causal, *layouts))


def _check_saved(grad: Tensor, query: Tensor, value: Tensor, out: Tensor, lse: Tensor, shape: Any) -> None:
    require(grad.dtype == out.dtype == query.dtype, "grad_out and out must have the query's type")
    require(
        grad.shape == out.shape == (*query.shape[:-1], value.shape[-1]), "grad_out or out has a wrong shape"
    )
    for tensor in (grad, out):  # torch copies one that is not contiguous
        require(not tensor.is_contiguous() or _has_vector_layout(tensor), "misaligned address")
    require(lse.shape == shape, f"logsumexp must have shape {tuple(shape)}, not {tuple(lse.shape)}")
    require(lse.dtype == torch.float32 and lse.is_contiguous(), "logsumexp must be contiguous float32")


def _forward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, sequences: list[Sequence], scale: float | None
) -> Tensor:
    """Fills `out`, and gives the log-sum-exp."""
    lse = torch.full(query.shape[:3], torch.nan, device=query.device)
    if query.is_meta:
        return lse
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    out.fill_(torch.nan)
    for queries, keys, band in sequences:
        out[queries], lse[queries] = attention_math.forward(
            query[queries], key[keys], value[keys], band, scale
        )
    return lse


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    sequences: list[Sequence],
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value = (torch.full_like(tensor, torch.nan) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if not query.is_meta:
        for queries, keys, band in sequences:
            grad_query[queries], grad_key[keys], grad_value[keys] = attention_math.backward(
                grad[queries], query[queries], key[keys], value[keys], out[queries], lse[queries], band, scale
            )
    return grad_query, grad_key, grad_value


def _rng_state() -> tuple[Tensor, Tensor]:
    return torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)


def flash_forward(
    query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout, causal, return_debug_mask, **options
):
    for name in ("alibi_slopes", "block_table"):
        require(options.get(name) is None, f"{name} is not simulated")
    window = options.get("window_size_left"), options.get("window_size_right")
    sequences = flash_sequences(
        query, key, cum_seq_q, cum_seq_k, max_q, max_k, causal, *window, options.get("seqused_k")
    )
    inputs = [_heads_first(tensor) for tensor in (query, key, value)]
    _check_flash(*inputs, dropout)
    out = torch.empty_like(query)
    lse = _forward(*inputs, _heads_first(out), sequences, options.get("scale"))
    return out, lse if cum_seq_q is None else lse[0], *_rng_state(), query.new_empty(0)


def flash_backward(
    grad, query, key, value, out, lse, cum_seq_q, cum_seq_k, max_q, max_k, dropout, causal, *rng, **options
):
    window = options.get("window_size_left"), options.get("window_size_right")
    sequences = flash_sequences(query, key, cum_seq_q, cum_seq_k, max_q, max_k, causal, *window)
    _check_saved(grad, query, value, out, lse, query.transpose(-3, -2).shape[:-1])
    grad, query, key, value, out = (_heads_first(tensor) for tensor in (grad, query, key, value, out))
    _check_flash(query, key, value, dropout)
    grads = _backward(
        grad, query, key, value, out, lse.view(query.shape[:3]), sequences, options.get("scale")
    )
    return tuple(grad.transpose(1, 2) if cum_seq_q is None else grad.transpose(1, 2)[0] for grad in grads)


def dense_flash_forward(query, key, value, dropout=0.0, causal=False, return_debug_mask=False, *, scale=None):
    _check_flash(query, key, value, dropout)
    out = torch.empty_like(query)
    lse = _forward(query, key, value, out, dense_flash_sequences(query, key, causal), scale)
    return out, lse, None, None, query.shape[2], key.shape[2], *_rng_state(), query.new_empty(0)


def dense_flash_backward(
    grad, query, key, value, out, lse, cum_seq_q, cum_seq_k, max_q, max_k, dropout, causal, *rng, scale=None
):
    _check_flash(query, key, value, dropout)
    _check_saved(grad, query, value, out, lse, query.shape[:3])
    return _backward(grad, query, key, value, out, lse, dense_flash_sequences(query, key, causal), scale)


def cudnn_forward(
    query, key, value, bias, compute_lse, dropout=0.0, causal=False, return_debug_mask=False, *, scale=None
):
    require(bias is None, "attn_bias is not simulated")
    _check_cudnn("forward", query, key, value, dropout, causal)
    # The output's dimensions lie in memory in the same order as the query's.
    order = [*sorted(range(3), key=query.stride, reverse=True), 3]
    shape = (*query.shape[:3], value.shape[-1])
    out = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    lse = _forward(query, key, value, out, cudnn_sequences(query, key, causal), scale)
    seed, offset = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
    return (
        out,
        lse[..., None] if compute_lse else None,
        None,
        None,
        shape[2],
        key.shape[2],
        seed,
        offset,
        None,
    )


def cudnn_backward(grad, query, key, value, out, lse, seed, offset, bias, cum_seq_q, *rest, scale=None):
    _cum_seq_k, _max_q, _max_k, dropout, causal = rest
    require(bias is None and cum_seq_q is None, "attn_bias and cumulative lengths are not simulated")
    _check_cudnn("backward", query, key, value, dropout, causal)
    _check_saved(grad, query, value, out, lse, (*query.shape[:3], 1))
    require(_has_vector_layout(out), "misaligned address or stride")
    return _backward(grad, query, key, value, out, lse[..., 0], cudnn_sequences(query, key, causal), scale)


_torch_attention = torch.nn.functional.scaled_dot_product_attention


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """torch asks the driver which kernel to use. This takes flash where it can, and else the formula."""
    if not query.is_cuda:
        return _torch_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    fits_flash = (
        attn_mask is None
        and dropout_p == 0
        and query.dtype in HALF_TYPES
        and query.dim() == 4
        and query.shape[-1] == value.shape[-1] <= 256
        and query.shape[-1] % 8 == 0
        and (enable_gqa or query.shape[1] == key.shape[1])
        and (not is_causal or query.shape[2] == key.shape[2])
        and all(map(_has_vector_layout, (query, key, value)))
    )
    if fits_flash:
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]
