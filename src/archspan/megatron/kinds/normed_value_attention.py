"""Gemma 4's attention: normed values, keys as values, and keys and values that layers share."""

from typing import Any

import torch
from torch import Tensor, nn

from archspan.megatron import compat
from archspan.megatron.builders import Site, builder
from archspan.megatron.kinds.attention import SelfAttention, attention_spec
from archspan.megatron.layers import ColumnLinear
from archspan.megatron.view import PackView
from archspan.modeling.kinds.sandwich import NormedValueAttention
from archspan.ops.sandwich import norm_and_rotate, split_and_norm


class Lent:
    """The keys and values that earlier layers have lent, in one flat tensor.

    It goes in and out of every layer, so that a layer that is recomputed passes its gradient back.
    """

    def __init__(self, tensor: Tensor | None, view: PackView) -> None:
        self.tensor = tensor
        # By lender: where its part starts, and its shape.
        self.places: dict[int, tuple[int, torch.Size]] = view.shared("lent", dict)

    def put(self, layer: int, key: Tensor, value: Tensor) -> None:
        earlier = [] if self.tensor is None else [self.tensor]
        self.places[layer] = sum(map(len, earlier)), torch.Size([2, *key.shape])
        self.tensor = torch.cat([*earlier, key.flatten(), value.flatten()])

    def get(self, layer: int) -> tuple[Tensor, Tensor]:
        assert self.tensor is not None
        start, shape = self.places[layer]
        key, value = self.tensor.narrow(0, start, shape.numel()).view(shape)
        return key, value


class NormedValueSelfAttention(SelfAttention):
    kind: NormedValueAttention

    def forward(  # type: ignore[override]
        self, hidden: Tensor, *, packed_seq_params: PackView, lent: Lent
    ) -> tuple[Tensor, Tensor | None]:
        view, kind, eps = packed_seq_params, self.kind, self.config.layernorm_epsilon
        angles = view.angles(kind.rope)
        if kind.borrows_from is None:
            norms = self.q_layernorm.scale, self.k_layernorm.scale
            sharing = kind.heads // kind.key_heads
            query, key, value = split_and_norm(self.projected(hidden), *angles, *norms, eps, sharing)
            query = self.own_heads(query)
        else:
            query, _ = self.linear_qkv(hidden)
            query = query.view(len(query), -1, kind.head_dim)
            query = norm_and_rotate(query, *angles, self.q_layernorm.scale, eps)
            key, value = lent.get(kind.borrows_from)
        if kind.lends:
            lent.put(self.layer_number - 1, key, value)
        return self.linear_proj(self.core_attention(query, key, value, view))


@builder.register
def _(kind: NormedValueAttention, site: Site) -> compat.ModuleSpec:
    def projection(hidden_size: int, usual_size: int, **options: Any) -> nn.Module:
        build = site.linear(ColumnLinear, "linear_qkv")
        return build(hidden_size, kind.projected_heads * kind.head_dim, **options)

    spec = attention_spec(kind, site, NormedValueSelfAttention, linear_qkv=projection)
    if kind.borrows_from is not None:
        spec.submodules.k_layernorm = lambda **_: nn.Identity()
    return spec
