"""Paged attention in Triton. A row is one query head of one token; a task is a tile of rows and a range of keys."""

import triton
import triton.language as tl

UNSEEN = tl.constexpr(-1e30)  # finite, because a row may see none of a task's keys
LOG2_E = tl.constexpr(1.4426950408889634)
TASK_FIELDS = tl.constexpr(6)


@triton.jit
def _load(starts, first: tl.constexpr, stop: tl.constexpr, size: tl.constexpr):  # type: ignore[no-untyped-def]
    """Features `first` to `stop` after each of `starts`, padded to `size`."""
    features = first + tl.arange(0, size)
    if first + size <= stop:
        return tl.load(starts[:, None] + features[None, :])
    else:
        return tl.load(starts[:, None] + features[None, :], mask=features[None, :] < stop, other=0.0)


@triton.jit
def attend(  # type: ignore[no-untyped-def]
    query,
    cache,
    tasks,
    table,
    indices,
    out,
    lse,
    scale,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY: tl.constexpr,
    KEY_HEAD: tl.constexpr,  # a key is read in two powers of two, since latent attention's is 512 + 64
    KEY_TAIL: tl.constexpr,
    VALUE_START: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PARTS: tl.constexpr,  # 0 if the task sees all of its rows' keys, and writes the result itself
    sinks=None,
):
    key_head = tl.program_id(0) % KEY_HEADS
    task = tasks + tl.program_id(0) // KEY_HEADS * TASK_FIELDS
    row_count = tl.load(task + 4)
    if row_count > 0:
        table_start, key_start, key_stop = tl.load(task), tl.load(task + 1), tl.load(task + 2)
        # Padding repeats the last row, so that only the stores need a mask.
        is_row = tl.arange(0, TILE_ROWS) < row_count
        rows = tl.load(task + 3) + tl.minimum(tl.arange(0, TILE_ROWS), row_count - 1)
        tokens = (rows // SHARING).to(tl.int64)
        heads = key_head * SHARING + rows % SHARING
        own_index = tl.load(indices + tokens).to(tl.int32)
        key_stop = tl.minimum(key_stop, tl.max(own_index, 0) + 1)

        queries = query + (tokens * KEY_HEADS * SHARING + heads) * KEY
        query_head = _load(queries, 0, KEY, KEY_HEAD)
        if KEY_TAIL:
            query_tail = _load(queries, KEY_HEAD, KEY, KEY_TAIL)

        peak = tl.full([TILE_ROWS], UNSEEN, tl.float32)
        total = tl.zeros([TILE_ROWS], tl.float32)
        weighted = tl.zeros([TILE_ROWS, VALUE_PADDED], tl.float32)
        offsets = tl.arange(0, TILE_KEYS)
        for start in range(key_start, key_stop, TILE_KEYS):
            # A tile lies within one block, all of which is finite, so it is read without a mask.
            block = tl.load(table + table_start + start // BLOCK_SIZE).to(tl.int64)
            tile = cache + ((block * BLOCK_SIZE + start % BLOCK_SIZE) * KEY_HEADS + key_head) * WIDTH
            cached = tile + offsets * (KEY_HEADS * WIDTH)
            keys = _load(cached, 0, KEY, KEY_HEAD)
            scores = tl.dot(query_head, tl.trans(keys), input_precision="ieee")
            if KEY_TAIL:
                keys_tail = _load(cached, KEY_HEAD, KEY, KEY_TAIL)
                scores = tl.dot(query_tail, tl.trans(keys_tail), scores, input_precision="ieee")
            if CAP > 0:
                scores = (2 * tl.sigmoid(scores * (2 * scale / CAP)) - 1) * (CAP * LOG2_E)
            else:
                scores *= scale * LOG2_E

            distance = own_index[:, None] - (start + offsets)[None, :]
            is_seen = distance >= 0
            if WINDOW:
                is_seen = is_seen & (distance < WINDOW)
            scores = tl.where(is_seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            rescale = tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * rescale + tl.sum(weights, 1)
            if VALUE_START == 0 and VALUE_PADDED == KEY_HEAD:
                values = keys
            else:
                values = _load(cached, VALUE_START, VALUE_START + VALUE, VALUE_PADDED)
            weighted = tl.dot(
                weights.to(values.dtype), values, weighted * rescale[:, None], input_precision="ieee"
            )

        if sinks is not None:
            # Of a row's parts, the first counts the sink.
            sink = tl.load(sinks + heads).to(tl.float32) * LOG2_E
            sink = tl.where(tl.load(task + 5) == 0, sink, float("-inf"))
            with_sink = tl.maximum(peak, sink)
            kept = tl.exp2(peak - with_sink)
            total = total * kept + tl.exp2(sink - with_sink)
            weighted *= kept[:, None]
            peak = with_sink

        total = tl.maximum(total, 1e-30)
        places = tokens * KEY_HEADS * SHARING + heads
        if PARTS:
            places = places * PARTS + tl.load(task + 5)
            tl.store(lse + places, peak + tl.log2(total), mask=is_row)
        features = tl.arange(0, VALUE_PADDED)
        tl.store(
            out + places[:, None] * VALUE + features[None, :],
            (weighted / total[:, None]).to(out.dtype.element_ty),
            mask=is_row[:, None] & (features[None, :] < VALUE),
        )


@triton.jit
def merge(  # type: ignore[no-untyped-def]
    partial,
    lse,
    part_counts,
    out,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    PARTS: tl.constexpr,
):
    """One row's parts, each weighted by its share of the softmax. A padding token has none, and gives 0."""
    row = tl.program_id(0).to(tl.int64)
    parts, features = tl.arange(0, PARTS), tl.arange(0, VALUE_PADDED)
    is_part, is_feature = parts < tl.load(part_counts + row // HEADS), features < VALUE
    logs = tl.load(lse + row * PARTS + parts, mask=is_part, other=UNSEEN)
    weights = tl.exp2(logs - tl.max(logs, 0))
    places = (row * PARTS + parts)[:, None] * VALUE + features[None, :]
    values = tl.load(partial + places, mask=is_part[:, None] & is_feature[None, :], other=0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * VALUE + features, merged.to(out.dtype.element_ty), mask=is_feature)
