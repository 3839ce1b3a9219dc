"""The gated delta net. For each sequence it keeps the rule's state and the convolution's last inputs."""

import torch
from torch import Tensor, nn

from archspan.bridge.state_dict_adapter import Stored
from archspan.errors import UserError
from archspan.ops.delta_rule import Lengths, delta_rule
from archspan.ops.delta_rule.convolution import causal_convolution
from archspan.ops.delta_rule.gates import decay_and_beta, gated_norm, split_heads
from archspan.ops.delta_rule.step import convolve_step, delta_step
from archspan.rollout.sampler.cache import LayerState, StateSlots
from archspan.rollout.sampler.layers.attention import Angles, head_rows
from archspan.rollout.sampler.layers.norm import Norm
from archspan.rollout.sampler.projection import Builder, Part, Projection
from archspan.types import HfModule


def _own_rows(module: HfModule, keys: range, values: range) -> list[int]:
    """Among all queries, then all keys, then all values: for each key head its query, its key and its values."""
    sharing, rows = len(values) // len(keys), list[int]()
    for place, key in enumerate(keys):
        own_key = head_rows(range(key, key + 1), module.head_k_dim)
        own_values = head_rows(values[place * sharing : (place + 1) * sharing], module.head_v_dim)
        rows += own_key
        rows += [module.key_dim + row for row in own_key]
        rows += [2 * module.key_dim + row for row in own_values]
    return rows


def _parts(module: HfModule, convolved: list[int], values: range) -> list[Part]:
    """The convolution's inputs, the output's gate, and then `b` and `a`."""
    gates = head_rows(values, module.head_v_dim)
    if hasattr(module, "in_proj_qkv"):
        return [
            Part(module.in_proj_qkv, convolved),
            Part(module.in_proj_z, gates),
            Part(module.in_proj_b, values),
            Part(module.in_proj_a, values),
        ]

    # Qwen3-Next has two matrices, whose rows are grouped by key head.
    def ungrouped(linear: nn.Linear, sizes: list[int]) -> list[list[int]]:
        rows = torch.arange(linear.out_features, device="cpu").view(module.num_k_heads, -1)
        return [part.flatten().tolist() for part in rows.split(sizes, dim=1)]

    sharing = module.num_v_heads // module.num_k_heads
    key_size, value_size = module.head_k_dim, sharing * module.head_v_dim
    query, key, value, gate = ungrouped(module.in_proj_qkvz, [key_size, key_size, value_size, value_size])
    b, a = ungrouped(module.in_proj_ba, [sharing, sharing])
    qkv = query + key + value
    return [
        Part(module.in_proj_qkvz, [qkv[row] for row in convolved] + [gate[row] for row in gates]),
        Part(module.in_proj_ba, [b[head] for head in values] + [a[head] for head in values]),
    ]


class GatedDeltaNet(nn.Module):
    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        if module.activation not in ("silu", "swish"):
            raise UserError(f"A gated delta net needs hidden_act to be silu, and it is {module.activation}.")
        values, keys = builder.parallel.heads(module.num_v_heads, module.num_k_heads)
        convolved, gates = _own_rows(module, keys, values), head_rows(values, module.head_v_dim)
        self.key_heads, self.dims = len(keys), (module.head_k_dim, module.head_v_dim)
        self.widths = [len(convolved), len(gates), len(values), len(values)]
        self.project = Projection(builder, _parts(module, convolved, values))
        self.taps = builder.rows_of(module.conv1d.weight, convolved)
        self.a_log = builder.rows_of(module.A_log, values)
        self.dt_bias = builder.rows_of(module.dt_bias, values)
        self.norm = Norm(builder, module.norm)
        self.out = Projection(builder, [Part(module.out_proj)], gates)
        tail = (module.conv_kernel_size - 1, len(keys), len(convolved) // len(keys))
        self.kept = [
            Stored(tail, module.out_proj.weight.dtype),
            Stored((len(values), *self.dims), torch.float32),
        ]

    def forward(self, hidden: Tensor, residual: Tensor, angles: Angles, state: LayerState) -> Tensor:
        rows, gate, b, a = self.project(hidden).split(self.widths, dim=1)
        inputs = (rows.unflatten(1, (self.key_heads, -1)), a, b)
        (tails, states), slots = state.recurrent(self, self.kept)
        decoding, outs = len(slots.sources), []
        if decoding:
            outs.append(self._decode([tensor[:decoding] for tensor in inputs], tails, states, slots))
        if slots.chunks is not None and slots.lengths is not None:
            in_chunks = [tensor[decoding:] for tensor in inputs]
            outs.append(self._scan(in_chunks, tails, states, slots.chunks, slots.lengths))
        out = torch.cat(outs) if len(outs) > 1 else outs[0]
        return self.out(gated_norm(out, gate, self.norm.weight, self.norm.eps).flatten(1), residual)

    @property
    def _weight(self) -> Tensor:
        return self.taps.view(self.key_heads, -1, self.taps.shape[-1])

    def _decode(self, inputs: list[Tensor], tails: Tensor, states: Tensor, slots: StateSlots) -> Tensor:
        weights = (self._weight, self.a_log, self.dt_bias)
        old_tails = tails.index_select(0, slots.sources)
        new_tails, query, key, value, log_decay, beta = convolve_step(
            *inputs, old_tails, slots.targets, *weights, *self.dims
        )
        tails.index_copy_(0, slots.targets, new_tails)
        return delta_step(query, key, value, log_decay, beta, states, slots.sources, slots.targets)

    def _scan(
        self, inputs: list[Tensor], tails: Tensor, states: Tensor, slots: Tensor, lengths: Lengths
    ) -> Tensor:
        rows, a, b = inputs
        mixed, new_tails = causal_convolution(rows, self._weight, lengths, tails.index_select(0, slots))
        query, key, value = split_heads(mixed, *self.dims)
        log_decay, beta = decay_and_beta(a, b, self.a_log, self.dt_bias)
        out, new_states = delta_rule(
            query, key, value, log_decay, beta, lengths, states.index_select(0, slots)
        )
        tails.index_copy_(0, slots, new_tails)
        states.index_copy_(0, slots, new_states)
        return out
