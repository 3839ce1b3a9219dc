"""The delta rule's decoding step in Triton. It is bound by memory, and reads and writes each state once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ELEMENTS = 4096  # of a state, which a program holds in registers


@triton.jit
def step(  # type: ignore[no-untyped-def]
    query,
    key,
    value,
    log_decay,
    beta,
    states,
    sources,
    targets,
    out,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    VALUE: tl.constexpr,
    TILE_VALUES: tl.constexpr,
):
    """Some columns of one token's state for one value head. The rule treats each column by itself."""
    tiles: tl.constexpr = (VALUE + TILE_VALUES - 1) // TILE_VALUES
    row = (tl.program_id(0) // tiles).to(tl.int64)
    token, head = row // HEADS, row % HEADS
    keys = tl.arange(0, KEY_PADDED)
    values = tl.program_id(0) % tiles * TILE_VALUES + tl.arange(0, TILE_VALUES)
    is_key, is_value = keys < KEY, values < VALUE
    is_state = is_key[:, None] & is_value[None, :]
    in_slot = (head * KEY + keys[:, None]) * VALUE + values[None, :]
    source, target = tl.load(sources + token), tl.load(targets + token)

    q = tl.load(query + row // SHARING * KEY + keys, mask=is_key, other=0.0).to(tl.float32)
    k = tl.load(key + row // SHARING * KEY + keys, mask=is_key, other=0.0).to(tl.float32)
    v = tl.load(value + row * VALUE + values, mask=is_value, other=0.0).to(tl.float32)
    state = tl.load(
        states + source * (HEADS * KEY * VALUE) + in_slot, mask=is_state & (source > 0), other=0.0
    )

    state *= tl.exp(tl.load(log_decay + row))
    correction = tl.load(beta + row) * (v - tl.sum(k[:, None] * state, 0))
    state += k[:, None] * correction[None, :]

    tl.store(states + target * (HEADS * KEY * VALUE) + in_slot, state, mask=is_state & (target > 0))
    read = tl.sum(q[:, None] * state, 0)
    tl.store(out + row * VALUE + values, read.to(out.dtype.element_ty), mask=is_value)


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> Tensor:
    tokens, heads, value_dim = value.shape
    key_padded = triton.next_power_of_2(key.shape[2])
    tile_values = min(triton.next_power_of_2(value_dim), max(8, TILE_ELEMENTS // key_padded))
    out = torch.empty_like(value, memory_format=torch.contiguous_format)
    step[(tokens * heads * triton.cdiv(value_dim, tile_values),)](
        *(tensor.contiguous() for tensor in (query, key, value, log_decay, beta)),
        states,
        sources.contiguous(),
        targets.contiguous(),
        out,
        HEADS=heads,
        SHARING=heads // key.shape[1],
        KEY=key.shape[2],
        KEY_PADDED=key_padded,
        VALUE=value_dim,
        TILE_VALUES=tile_values,
        num_warps=4,
    )
    return out
