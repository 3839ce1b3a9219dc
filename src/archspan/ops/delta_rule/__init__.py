"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), on the fastest kernel that passes its check.

Each value head has a state S of [key dim, value dim]. A token decays it, corrects what it holds for the token's
key, and reads it with the query:

    S = exp(log_decay) * S
    S = S + beta * outer(key, value - key @ S)
    out = query @ S
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops import forms
from archspan.ops.delta_rule.lengths import CHUNK, Lengths
from archspan.ops.delta_rule.matmuls import chunked

__all__ = ["Lengths", "definition", "delta_rule"]

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Lengths, Tensor], tuple[Tensor, Tensor]]


def definition(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    lengths: Lengths,
    initial_state: Tensor,
) -> tuple[Tensor, Tensor]:
    """Token by token. It serves only the check."""
    sharing = value.shape[1] // key.shape[1]
    query, key = (heads.float().repeat_interleave(sharing, dim=1).unsqueeze(2) for heads in (query, key))
    tokens = zip(query, key, value.float().unsqueeze(2), log_decay.exp(), beta, strict=True)
    outputs, final_states = [], []
    for length, state in zip(lengths.lengths, initial_state, strict=True):
        for _ in range(length):
            q, k, v, decay, rate = next(tokens)
            state = decay[:, None, None] * state
            state = state + rate[:, None, None] * k.mT * (v - (k.mT * state).sum(1, keepdim=True))
            outputs.append((q.mT * state).sum(1))
        final_states.append(state)
    return torch.stack(outputs).to(value.dtype), torch.stack(final_states)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    lengths: Lengths,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs and final states of independent sequences, laid end to end.

    `query` and `key` are [tokens, key heads, key dim], and keys have unit length. `value` and the output are
    [tokens, value heads, value dim]; consecutive value heads share a key head. `log_decay` and `beta` are
    [tokens, value heads], and states [sequences, value heads, key dim, value dim], all in float32.
    """
    if initial_state is None:
        shape = (len(lengths), value.shape[1], key.shape[2], value.shape[2])
        initial_state = torch.zeros(shape, dtype=torch.float32, device=value.device)
    fallback: Kernel = chunked
    kernel = forms.choose(
        "delta rule",
        (value.dtype, key.shape[1:], value.shape[1:]),
        value.device,
        partial(kernels, key),
        partial(check, key, value),
        fallback,
        "chunked matmuls",
    )
    return kernel(query, key, value, log_decay, beta, lengths, initial_state)


def kernels(key: Tensor) -> dict[str, Kernel]:
    """Those that claim to take such keys, fastest first."""
    if key.is_cpu or key.dtype != torch.bfloat16 or key.shape[-1] > 256:
        return {}
    return {"fla": fla}


def fla(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    lengths: Lengths,
    initial_state: Tensor,
) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's Triton kernels. Without a table of chunks, they would wait for the device."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, final_state = chunk_gated_delta_rule(
        *(tensor.unsqueeze(0) for tensor in (query, key, value, log_decay, beta)),
        scale=1.0,
        initial_state=initial_state,
        output_final_state=True,
        cu_seqlens=lengths.bounds,
        cu_seqlens_cpu=lengths.host_bounds,
        chunk_indices=lengths.chunks,
        chunk_size=CHUNK,
    )
    return out.squeeze(0), final_state


def random_inputs(key: Tensor, value: Tensor, lengths: Lengths) -> list[Tensor]:
    """With the heads of these. The last is the initial state, and decays are slow enough for it to matter."""
    tokens, (heads, value_dim) = sum(lengths.lengths), value.shape[1:]
    keys, gates = (tokens, *key.shape[1:]), (tokens, heads)
    shapes = (keys, keys, (*gates, value_dim), gates, gates, (len(lengths), heads, key.shape[2], value_dim))
    q, k, v, decay, rate, state = forms.random_tensors(shapes, torch.float32, value.device)
    q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
    return [q.to(key.dtype), k.to(key.dtype), v.to(value.dtype), -(decay - 4).exp(), rate.sigmoid(), state]


def check(key: Tensor, value: Tensor, kernel: Kernel) -> None:
    """Both results and all gradients, on sequences that end inside a chunk and at its end."""
    lengths = Lengths([CHUNK + 7, 1, CHUNK, 2 * CHUNK + 3], value.device)
    inputs = random_inputs(key, value, lengths)

    def results_and_gradients(function: Kernel, tensors: list[Tensor]) -> list[Tensor]:
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        q, k, v, log_decay, beta, state = leaves
        results = function(q, k, v, log_decay, beta, lengths, state)
        grads = forms.random_tensors([result.shape for result in results], value.dtype, value.device, seed=1)
        grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]
        return [*results, *torch.autograd.grad(results, leaves, grads)]

    found = results_and_gradients(kernel, inputs)
    expected = results_and_gradients(definition, [tensor.float() for tensor in inputs])
    forms.require_close(found, expected, value.dtype)
