"""Gemma's layer, which norms a sublayer's output before it is added to the residual."""

from typing import Any

import torch
from torch import Tensor

from archspan.device import current_device
from archspan.megatron import compat
from archspan.megatron.builders import Site, builder
from archspan.megatron.kinds.experts_beside_mlp import ExpertsBesideMlp
from archspan.megatron.kinds.layer import submodules
from archspan.megatron.kinds.normed_value_attention import Lent
from archspan.megatron.layers import RMSNorm
from archspan.megatron.per_layer_inputs import token_linear
from archspan.megatron.view import PackView
from archspan.modeling.kinds import sandwich as kinds
from archspan.ops.activation import gated_pair
from archspan.ops.sandwich import add_normed


class SandwichLayer(compat.TransformerLayer):
    layer_scalar: Tensor | None

    def __init__(
        self, config: compat.TransformerConfig, *args: Any, kind: kinds.SandwichLayer, **kwargs: Any
    ) -> None:
        super().__init__(config, *args, **kwargs)
        norm = config, config.hidden_size, config.layernorm_epsilon
        self.post_attention_layernorm = RMSNorm(*norm)
        self.post_mlp_layernorm = RMSNorm(*norm)
        self.register_buffer(
            "layer_scalar", torch.ones(1, device=current_device()) if kind.is_scaled else None
        )
        if kind.own_input:
            self.own_input_gate = token_linear(config.hidden_size, kind.own_input.width, config)
            self.own_input_projection = token_linear(kind.own_input.width, config.hidden_size, config)
            self.post_own_input_layernorm = RMSNorm(*norm)

    def forward(
        self,
        hidden: Tensor,
        *,
        packed_seq_params: PackView,
        context: Tensor | None,
        context_mask: Tensor | None,
        **_: object,
    ) -> tuple[Tensor, Tensor | None]:
        """Recomputation follows only Megatron's own arguments, so two of them carry ours.

        `context` holds the lent keys and values, and `context_mask` the per-layer inputs.
        """
        lent = Lent(context, packed_seq_params)
        out, _ = self.self_attention(
            self.input_layernorm(hidden), packed_seq_params=packed_seq_params, lent=lent
        )
        hidden = _added(hidden, out, self.post_attention_layernorm)
        out, _ = self.mlp(self.pre_mlp_layernorm(hidden), packed_seq_params=packed_seq_params)
        if isinstance(self.mlp, ExpertsBesideMlp):
            out = self.mlp.with_experts(out, hidden, packed_seq_params)
        if context_mask is None:
            return _added(hidden, out, self.post_mlp_layernorm, self.layer_scalar), lent.tensor

        hidden = _added(hidden, out, self.post_mlp_layernorm)
        own_input = context_mask[:, self.layer_number - 1, None].contiguous()
        gated = gated_pair(self.own_input_gate(hidden), own_input, self.config.activation_func)
        out = self.own_input_projection(gated)
        return _added(hidden, out, self.post_own_input_layernorm, self.layer_scalar), lent.tensor


def _added(residual: Tensor, out: Tensor, norm: RMSNorm, scale: Tensor | None = None) -> Tensor:
    return add_normed(residual, out, norm.scale, norm.eps, scale)


@builder.register
def _(kind: kinds.SandwichLayer, site: Site) -> compat.ModuleSpec:
    return compat.ModuleSpec(SandwichLayer, {"kind": kind}, submodules(kind, site))
