"""The dense MLP."""

from typing import Any

from torch import nn

from archspan.megatron import compat
from archspan.megatron.builders import Builder, Site, builder, resized
from archspan.megatron.layers import MLP, ColumnLinear, RowLinear
from archspan.modeling.kinds.mlp import Mlp


def projections(site: Site) -> compat.MLPSubmodules:
    return compat.MLPSubmodules(
        linear_fc1=site.linear(ColumnLinear, "linear_fc1"), linear_fc2=site.linear(RowLinear, "linear_fc2")
    )


@builder.register
def _(kind: Mlp, site: Site) -> Builder:
    def build(*, config: compat.TransformerConfig, **options: Any) -> nn.Module:
        config = resized(config, ffn_hidden_size=kind.width)
        return MLP.as_mlp_submodule(projections(site), config, ffn_hidden_size=kind.width, **options)

    return build
