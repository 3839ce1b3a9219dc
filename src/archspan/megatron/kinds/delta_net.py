"""The gated delta net, on packs. Tensor ranks split its key heads; context ranks trade tokens for heads."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional

from archspan.device import current_device
from archspan.megatron import compat
from archspan.megatron.builders import Site, builder, resized
from archspan.megatron.layers import ColumnLinear, RMSNorm, RowLinear
from archspan.megatron.view import PackView
from archspan.modeling.kinds.gated import GatedDeltaNet
from archspan.ops.delta_rule.forks import Forks, delta_net
from archspan.ops.delta_rule.gates import decay_and_beta, gated_norm

mappings = compat.tensor_parallel.mappings


class DeltaNet(nn.Module):
    """For each key head in turn, `linear_in` has: the query, the key, the values, their gates, b and a."""

    def __init__(
        self,
        config: compat.TransformerConfig,
        kind: GatedDeltaNet,
        pg_collection: compat.ProcessGroupCollection,
        **_: object,
    ) -> None:
        super().__init__()
        self.kind, tp = kind, pg_collection.tp
        self.widths = [kind.convolved, kind.sharing * kind.value_dim, 2 * kind.sharing]
        self.key_heads = kind.key_heads // tp.size()
        options = {"config": config, "init_method": config.init_method, "bias": False, "tp_group": tp}
        self.linear_in = ColumnLinear(config.hidden_size, kind.key_heads * sum(self.widths), **options)
        self.convolution = _split_parameter(config, self.key_heads * kind.convolved, 1, kind.taps)
        self.a_log = _split_parameter(config, self.key_heads * kind.sharing)
        self.dt_bias = _split_parameter(config, self.key_heads * kind.sharing)
        self.norm = RMSNorm(
            resized(config, layernorm_zero_centered_gamma=False), kind.value_dim, config.layernorm_epsilon
        )
        self.linear_proj = RowLinear(
            kind.value_heads * kind.value_dim,
            config.hidden_size,
            input_is_parallel=True,
            skip_bias_add=False,
            **options,
        )

    def forward(
        self, hidden: Tensor, *, packed_seq_params: PackView, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        view = packed_seq_params
        projected, _bias = self.linear_in(hidden)
        mixed, gate, b_and_a = projected.view(len(projected), self.key_heads, -1).split(self.widths, dim=2)
        if view.cp.size() == 1:
            out = self.scan(mixed, b_and_a, view)
        else:
            traded = _tokens_for_heads(torch.cat([mixed, b_and_a], dim=2), view.cp)
            mixed, b_and_a = traded.split([mixed.shape[2], b_and_a.shape[2]], dim=2)
            out = _heads_for_tokens(self.scan(mixed, b_and_a, view), view.cp)
            out = out[:, : self.key_heads * self.kind.sharing]
        # A view of the gate would keep the whole projection for the backward pass.
        out = gated_norm(out, gate.contiguous(), self.norm.weight, self.norm.eps)
        return self.linear_proj(out.flatten(1).unsqueeze(1))

    def scan(self, mixed: Tensor, b_and_a: Tensor, view: PackView) -> Tensor:
        """Over the whole pack, for this context rank's share of the heads."""
        kind, cp = self.kind, view.cp
        weight, a_log, dt_bias = (
            _own_heads(parameter.view(self.key_heads, -1), cp)
            for parameter in (self.convolution, self.a_log, self.dt_bias)
        )
        b, a = b_and_a.chunk(2, dim=2)
        log_decay, beta = (gate.flatten(1) for gate in decay_and_beta(a, b, a_log, dt_bias))
        order = view.gathered_order if cp.size() > 1 else None
        forks = view.shared(
            ("forks", kind.taps), partial(Forks, view.pack.trees, kind.taps, view.device, order)
        )
        return delta_net(mixed, weight.unflatten(1, (-1, kind.taps)), log_decay, beta, kind.key_dim, forks)


def _split_parameter(config: compat.TransformerConfig, *shape: int) -> nn.Parameter:
    parameter = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=current_device()))
    compat.tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 0, 1)
    return parameter


def _by_rank(tensor: Tensor, cp: ProcessGroup) -> Tensor:
    """From [..., heads, features] to [..., ranks, heads of a rank, features], with heads of zeros to fill it."""
    if missing := -tensor.shape[-2] % cp.size():
        tensor = functional.pad(tensor, (0, 0, 0, missing))
    return tensor.unflatten(-2, (cp.size(), -1))


def _own_heads(parameter: Tensor, cp: ProcessGroup) -> Tensor:
    return parameter if cp.size() == 1 else _by_rank(parameter, cp)[cp.rank()]


def _tokens_for_heads(tensor: Tensor, cp: ProcessGroup) -> Tensor:
    """The result has each rank's tokens in turn."""
    return mappings.all_to_all(cp, _by_rank(tensor, cp).transpose(0, 1).flatten(0, 1))


def _heads_for_tokens(tensor: Tensor, cp: ProcessGroup) -> Tensor:
    return mappings.all_to_all(cp, tensor).unflatten(0, (cp.size(), -1)).transpose(0, 1).flatten(1, 2)


@builder.register
def _(kind: GatedDeltaNet, site: Site) -> compat.ModuleSpec:
    return compat.ModuleSpec(DeltaNet, {"kind": kind})
