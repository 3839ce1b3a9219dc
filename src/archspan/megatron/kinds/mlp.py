"""The dense MLP."""

from functools import partial

from archspan.megatron import compat
from archspan.megatron.builders import Builder, Site, builder
from archspan.megatron.layers import MLP, ColumnLinear, RowLinear
from archspan.modeling.kinds.mlp import Mlp


def projections(site: Site) -> compat.MLPSubmodules:
    return compat.MLPSubmodules(
        linear_fc1=site.linear(ColumnLinear, "linear_fc1"), linear_fc2=site.linear(RowLinear, "linear_fc2")
    )


@builder.register
def _(kind: Mlp, site: Site) -> Builder:
    return partial(MLP.as_mlp_submodule, submodules=projections(site), ffn_hidden_size=kind.width)
