"""Sparse attention in Triton. A token's heads all read the same latents, so they are the rows of its matmuls.

A latent is read in two powers of two: its value, and the rotary key after that.
"""

import triton
import triton.language as tl

UNSEEN = tl.constexpr(-1e30)  # finite, because a tile may hold no chosen key


@triton.jit
def _load(starts, is_row, SIZE: tl.constexpr, PADDED: tl.constexpr):  # type: ignore[no-untyped-def]
    features = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + features, mask=is_row[:, None] & (features < SIZE), other=0.0)


@triton.jit
def _store(starts, is_row, values, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    features = tl.arange(0, values.shape[1])[None, :]
    is_stored = is_row[:, None] & (features < SIZE)
    tl.store(starts[:, None] + features, values.to(starts.dtype.element_ty), mask=is_stored)


@triton.jit
def _add(starts, is_row, values, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    features = tl.arange(0, values.shape[1])[None, :]
    tl.atomic_add(starts[:, None] + features, values, mask=is_row[:, None] & (features < SIZE), sem="relaxed")


@triton.jit
def _dot(left, right, start=None):  # type: ignore[no-untyped-def]
    return tl.dot(left, right, start, input_precision="ieee")


@triton.jit(do_not_specialize=["queries", "length"])
def score(  # type: ignore[no-untyped-def]
    query,
    weights,
    keys,
    rows,
    counts,
    out,
    queries,
    length,
    HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """A tile of a sequence's keys is read once for a tile of its queries, of which the last sees the most."""
    sequence = tl.program_id(2).to(tl.int64)
    first = sequence * queries + tl.program_id(1) * TILE_QUERIES
    stop = tl.minimum(first + TILE_QUERIES, (sequence + 1) * queries)
    places = tl.program_id(0) * TILE_KEYS + tl.arange(0, TILE_KEYS)
    most = tl.load(counts + stop - 1)
    if tl.program_id(0) * TILE_KEYS < most:
        own_rows = tl.load(rows + sequence * length + places, mask=places < most, other=0).to(tl.int64)
        tile = _load(keys + own_rows * DIM, places < most, DIM, DIM_PADDED)
        heads = tl.arange(0, HEADS_PADDED)
        for token in range(first, stop):
            own = _load(query + (token * HEADS + heads) * DIM, heads < HEADS, DIM, DIM_PADDED)
            own_weights = tl.load(weights + token * HEADS + heads, mask=heads < HEADS, other=0.0)
            by_head = tl.maximum(_dot(tile, tl.trans(own)), 0.0) * own_weights.to(tl.float32)[None, :]
            tl.store(out + token * length + places, tl.sum(by_head, 1), mask=places < tl.load(counts + token))


@triton.jit(do_not_specialize=["count", "part_keys"])
def attend(  # type: ignore[no-untyped-def]
    query,
    latents,
    chosen,
    out,
    lse,
    scale,
    count,
    part_keys,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_PADDED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """The results are [parts, tokens, heads, ...], each part over `part_keys` of the chosen."""
    tiles: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token, part = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(1)
    heads = tl.program_id(0) % tiles * TILE_HEADS + tl.arange(0, TILE_HEADS)
    is_head, own = heads < HEADS, query + (token * HEADS + heads) * (VALUE + ROTARY)
    query_value = _load(own, is_head, VALUE, VALUE_PADDED)
    query_rotary = _load(own + VALUE, is_head, ROTARY, ROTARY_PADDED)

    peak = tl.full([TILE_HEADS], UNSEEN, tl.float32)
    total = tl.zeros([TILE_HEADS], tl.float32)
    weighted = tl.zeros([TILE_HEADS, VALUE_PADDED], tl.float32)
    stop = tl.minimum((part + 1) * part_keys, count)
    for start in range(part * part_keys, stop, TILE_KEYS):
        places = start + tl.arange(0, TILE_KEYS)
        rows = tl.load(chosen + token * count + places, mask=places < stop, other=-1).to(tl.int64)
        gathered = latents + rows * (VALUE + ROTARY)
        values = _load(gathered, rows >= 0, VALUE, VALUE_PADDED)
        rotary = _load(gathered + VALUE, rows >= 0, ROTARY, ROTARY_PADDED)
        scores = _dot(query_rotary, tl.trans(rotary), _dot(query_value, tl.trans(values)))
        scores = tl.where(rows[None, :] >= 0, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak = new_peak
        total = total * rescale + tl.sum(weights, 1)
        weighted = _dot(weights.to(values.dtype), values, weighted * rescale[:, None])

    total = tl.maximum(total, 1e-30)
    results = (part * (tl.num_programs(0) // tiles) + token) * HEADS + heads
    tl.store(lse + results, peak + tl.log(total), mask=is_head)
    _store(out + results * VALUE, is_head, weighted / total[:, None], VALUE)


@triton.jit(do_not_specialize=["count"])
def attend_backward(  # type: ignore[no-untyped-def]
    grad,
    query,
    latents,
    chosen,
    out,
    lse,
    grad_query,
    grad_latents,
    scale,
    count,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_PADDED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    tiles: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token = (tl.program_id(0) // tiles).to(tl.int64)
    heads = tl.program_id(0) % tiles * TILE_HEADS + tl.arange(0, TILE_HEADS)
    is_head, results = heads < HEADS, token * HEADS + heads
    own = results * (VALUE + ROTARY)
    query_value = _load(query + own, is_head, VALUE, VALUE_PADDED)
    query_rotary = _load(query + own + VALUE, is_head, ROTARY, ROTARY_PADDED)
    grad_out = _load(grad + results * VALUE, is_head, VALUE, VALUE_PADDED)
    mean = tl.sum(grad_out.to(tl.float32) * _load(out + results * VALUE, is_head, VALUE, VALUE_PADDED), 1)
    own_lse = tl.load(lse + results, mask=is_head, other=0.0)

    grad_value = tl.zeros([TILE_HEADS, VALUE_PADDED], tl.float32)
    grad_rotary = tl.zeros([TILE_HEADS, ROTARY_PADDED], tl.float32)
    for start in range(0, count, TILE_KEYS):
        places = start + tl.arange(0, TILE_KEYS)
        rows = tl.load(chosen + token * count + places, mask=places < count, other=-1).to(tl.int64)
        gathered = rows * (VALUE + ROTARY)
        values = _load(latents + gathered, rows >= 0, VALUE, VALUE_PADDED)
        rotary = _load(latents + gathered + VALUE, rows >= 0, ROTARY, ROTARY_PADDED)
        scores = _dot(query_rotary, tl.trans(rotary), _dot(query_value, tl.trans(values)))
        weights = tl.exp(tl.where(rows[None, :] >= 0, scores * scale - own_lse[:, None], float("-inf")))
        grad_scores = (weights * (_dot(grad_out, tl.trans(values)) - mean[:, None]) * scale).to(values.dtype)
        grad_value = _dot(grad_scores, values, grad_value)
        grad_rotary = _dot(grad_scores, rotary, grad_rotary)
        as_value = _dot(tl.trans(weights.to(values.dtype)), grad_out)
        _add(grad_latents + gathered, rows >= 0, _dot(tl.trans(grad_scores), query_value, as_value), VALUE)
        _add(grad_latents + gathered + VALUE, rows >= 0, _dot(tl.trans(grad_scores), query_rotary), ROTARY)

    _store(grad_query + own, is_head, grad_value, VALUE)
    _store(grad_query + own + VALUE, is_head, grad_rotary, ROTARY)
