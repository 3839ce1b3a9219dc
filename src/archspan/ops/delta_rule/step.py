"""A gated delta net's decoding step: one token for each of many sequences, whose states lie in slots.

A token reads its state from its source slot, and leaves the new one in its target. Slot 0 holds zeros and keeps
them, so a token with that target leaves nothing. No other slot belongs to two tokens.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops import forms
from archspan.ops.delta_rule import Lengths, random_inputs
from archspan.ops.delta_rule.gates import decay_and_beta, heads_of
from archspan.ops.fusion import fused

Form = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


@fused(dict.fromkeys(("rows", "a", "b", "tails", "targets"), 1))
def convolve_step(
    rows: Tensor,
    a: Tensor,
    b: Tensor,
    tails: Tensor,
    targets: Tensor,
    weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    key_dim: int,
    value_dim: int,
) -> tuple[Tensor, ...]:
    """From the projections to the new tails and the rule's inputs.

    `rows` is [tokens, key heads, features], and `tails` has the `taps - 1` rows before each, oldest first.
    """
    window = torch.cat([tails, rows.unsqueeze(1)], dim=1)
    mixed = functional.silu((window.float() * weight.float().movedim(-1, 0)).sum(1))
    heads = (head.to(rows.dtype).contiguous() for head in heads_of(mixed, key_dim, value_dim))
    new_tails = torch.where(targets.view(-1, 1, 1, 1) > 0, window[:, 1:], 0)
    return new_tails, *heads, *decay_and_beta(a, b, a_log, dt_bias)


def definition(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> Tensor:
    sharing = value.shape[1] // key.shape[1]
    query, key = (heads.float().repeat_interleave(sharing, dim=1).unsqueeze(2) for heads in (query, key))
    state = states.index_select(0, sources).mul_(log_decay.exp()[..., None, None])
    state.addcmul_(key.mT, beta[..., None, None] * (value.unsqueeze(2) - key @ state))
    states.index_copy_(0, targets, state)
    states[0].zero_()
    return (query @ state).squeeze(2).to(value.dtype)


def delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> Tensor:
    """The first five are as `delta_rule` takes them. `states` is [slots, value heads, key dim, value dim]."""
    fallback: Form = definition
    form = forms.choose(
        "delta rule's step",
        (value.dtype, key.shape[1:], value.shape[1:]),
        value.device,
        partial(_forms, value.device),
        partial(_check, key, value),
        fallback,
    )
    return form(query, key, value, log_decay, beta, states, sources, targets)


def _forms(device: torch.device) -> dict[str, Form]:
    if device.type != "cuda":
        return {}
    from archspan.ops.delta_rule.step_kernel import launch

    return {"Triton": launch}


def _check(key: Tensor, value: Tensor, form: Form) -> None:
    """With two tokens in place, one that leaves nothing, and padding. One slot belongs to none of them."""
    *inputs, states = random_inputs(key, value, Lengths([1] * 5, value.device))
    states[0].zero_()
    slots = torch.tensor([[3, 0, 1, 4, 0], [3, 0, 1, 0, 0]], device="cpu").to(value.device)
    query, key, value, log_decay, beta = inputs
    sources, targets = slots
    exact = states.clone()
    found = form(query, key, value, log_decay, beta, states, sources, targets)
    expected = definition(query, key, value.float(), log_decay, beta, exact, sources, targets)
    forms.require_close([found], [expected], value.dtype)
    forms.require_close([states], [exact], torch.float32)
