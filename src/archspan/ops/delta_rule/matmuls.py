"""The delta rule as batched matmuls in float32: all within a chunk at once, and a scan from chunk to chunk."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from archspan.ops.delta_rule.lengths import CHUNK, Lengths

BLOCK = 32  # chunks whose intermediate results exist at once, unless a single step has more


def chunked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    lengths: Lengths,
    initial_state: Tensor,
) -> tuple[Tensor, Tensor]:
    """The backward pass keeps the inputs and each block's first states, and computes a block again."""
    steps = lengths.steps
    query, key, value, log_decay, beta = (
        tensor.index_select(0, steps.tokens.flatten()).unflatten(0, (-1, CHUNK))
        for tensor in (query, key, value, log_decay, beta)
    )
    # Without decay or beta, the filling leaves the state as it is.
    log_decay, beta = (gate * steps.is_token.unsqueeze(2) for gate in (log_decay, beta))
    blocks = list(_blocks(steps.widths))
    parts = [
        tensor.split([sum(widths) for widths in blocks]) for tensor in (query, key, value, log_decay, beta)
    ]

    state = initial_state.index_select(0, steps.order)
    outputs, ended = [], []
    for widths, *inputs in zip(blocks, *parts, strict=True):
        if widths[0] < len(state):
            ended.append(state[widths[0] :].clone())
            state = state[: widths[0]]
        if torch.is_grad_enabled():
            out, state = checkpoint(
                _block, widths, state, *inputs, use_reentrant=False, preserve_rng_state=False
            )
        else:
            out, state = _block(widths, state, *inputs)
        outputs.append(out)
    out = torch.cat(outputs).flatten(0, 1).index_select(0, steps.places)
    return out, torch.cat([state, *reversed(ended)]).index_select(0, steps.ranks)


def _blocks(widths: Sequence[int]) -> Iterator[list[int]]:
    block: list[int] = []
    for width in widths:
        if block and sum(block) + width > BLOCK:
            yield block
            block = []
        block.append(width)
    yield block


def _block(
    widths: list[int],
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
) -> tuple[Tensor, Tensor]:
    """Some steps. The inputs are [chunks, CHUNK, heads, ...]."""
    dtype, key_heads = value.dtype, key.shape[2]
    # From here on: [chunks, key heads, value heads of a key head, CHUNK, features].
    query, key, value, log_decay, beta = (
        tensor.float().transpose(1, 2).unflatten(1, (key_heads, -1))
        for tensor in (query, key, value, log_decay.unsqueeze(3), beta.unsqueeze(3))
    )
    state = state.unflatten(1, (key_heads, -1))

    since_start = log_decay.cumsum(-2)
    is_later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=value.device).triu(1)
    between = (since_start - since_start.mT).masked_fill(is_later, -torch.inf).exp()
    # What a token writes depends on what the earlier ones wrote: a triangular system with a unit diagonal.
    # Its solution is `written - erased @ state`, for the state at the chunk's start.
    system = beta * (key @ key.mT) * between
    sides = beta * torch.cat([value, key * since_start.exp()], dim=-1)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    written, erased = solved.split([value.shape[-1], key.shape[-1]], dim=-1)
    whole = since_start[..., -1:, :]
    keys_at_end = key * (whole - since_start).exp()

    starts, updates, ended = [], [], []
    per_step = (tensor.split(widths) for tensor in (written, erased, keys_at_end, whole.exp()))
    for step_written, step_erased, step_keys, decay in zip(*per_step, strict=True):
        if len(decay) < len(state):
            state, finished = state.split([len(decay), len(state) - len(decay)])
            ended.append(finished)
        starts.append(state)
        updates.append(step_written - step_erased @ state)
        state = decay * state + step_keys.mT @ updates[-1]

    out = (query * since_start.exp()) @ torch.cat(starts) + (query @ key.mT * between) @ torch.cat(updates)
    final_state = torch.cat([state, *reversed(ended)]).flatten(1, 2)
    return out.flatten(1, 2).transpose(1, 2).to(dtype), final_state
