"""Megatron's own transformer layer, around any mixer and MLP."""

from archspan.megatron import compat
from archspan.megatron.builders import Site, builder
from archspan.megatron.layers import RMSNorm
from archspan.modeling.kinds.layer import Layer


def submodules(kind: Layer, site: Site) -> compat.TransformerLayerSubmodules:
    return compat.TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=builder(kind.mixer.fitted(site.layout), site),
        self_attn_bda=compat.get_bias_dropout_add,
        pre_mlp_layernorm=RMSNorm,
        mlp=builder(kind.mlp.fitted(site.layout), site),
        mlp_bda=compat.get_bias_dropout_add,
    )


@builder.register
def _(kind: Layer, site: Site) -> compat.ModuleSpec:
    return compat.ModuleSpec(compat.TransformerLayer, submodules=submodules(kind, site))
