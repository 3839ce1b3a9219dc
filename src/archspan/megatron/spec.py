"""Turns a blueprint into Megatron's config and layer specs."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from archspan.errors import UserError, suggest
from archspan.megatron import compat
from archspan.megatron.attention import LatentAttention, PackedAttention, SelfAttention
from archspan.megatron.compat.overrides import with_bias
from archspan.megatron.layers import MLP, ColumnLinear, RMSNorm, RowLinear
from archspan.megatron.moe import GroupedExperts, MoELayer, SharedExperts, SigmoidRouter
from archspan.modeling.blueprint import Blueprint

LATENT_NORM_EPS = 1e-6  # transformers ignores rms_norm_eps for the norms inside latent attention


def transformer_config(settings: dict[str, Any]) -> compat.TransformerConfig:
    kind = compat.MLATransformerConfig if settings.get("multi_latent_attention") else compat.TransformerConfig
    known = [field.name for field in dataclasses.fields(kind)]
    for name in settings:
        if name not in known:
            raise UserError(f"Megatron's TransformerConfig has no setting {name}. {suggest(name, known)}")
    try:
        return kind(**settings)
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"Megatron refuses these settings: {error}") from error


def block_spec(
    blueprint: Blueprint, config: compat.TransformerConfig, vp_stage: int | None
) -> compat.TransformerBlockSubmodules:
    first = compat.get_transformer_layer_offset(config, vp_stage)
    layers = range(first, first + compat.get_num_layers_to_build(config, vp_stage))
    return compat.TransformerBlockSubmodules([_layer(blueprint, config, index) for index in layers], RMSNorm)


def _layer(blueprint: Blueprint, config: compat.TransformerConfig, index: int) -> compat.ModuleSpec:
    submodules = compat.TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=_attention(blueprint, config, index),
        self_attn_bda=compat.get_bias_dropout_add,
        pre_mlp_layernorm=RMSNorm,
        mlp=_mlp(blueprint, config, index),
        mlp_bda=compat.get_bias_dropout_add,
    )
    return compat.ModuleSpec(compat.TransformerLayer, submodules=submodules)


def _attention(blueprint: Blueprint, config: compat.TransformerConfig, index: int) -> compat.ModuleSpec:
    parameters = {"attn_mask_type": compat.AttnMaskType.causal, **blueprint.attention_options}
    common = {
        "core_attention": compat.ModuleSpec(
            PackedAttention, {"window": blueprint.windows[index], "scale": blueprint.attention_scale}
        ),
        "linear_proj": with_bias(RowLinear, "linear_proj" in blueprint.biases),
    }
    if not config.multi_latent_attention:
        norm = RMSNorm if config.qk_layernorm else None
        qkv = with_bias(ColumnLinear, "linear_qkv" in blueprint.biases)
        submodules = compat.SelfAttentionSubmodules(
            linear_qkv=qkv, q_layernorm=norm, k_layernorm=norm, **common
        )
        return compat.ModuleSpec(SelfAttention, parameters, submodules)

    def latent_norm(config: compat.TransformerConfig, hidden_size: int, eps: float) -> RMSNorm:
        return RMSNorm(config, hidden_size, LATENT_NORM_EPS)

    submodules = compat.MLASelfAttentionSubmodules(
        q_layernorm=latent_norm if config.q_lora_rank else None,
        kv_layernorm=latent_norm,
        linear_q_proj=ColumnLinear,
        linear_q_up_proj=ColumnLinear,
        linear_kv_up_proj=ColumnLinear,
        # Megatron accepts only its own class for these two.
        linear_q_down_proj=compat.ColumnParallelLinear,
        linear_kv_down_proj=compat.ColumnParallelLinear,
        **common,
    )
    return compat.ModuleSpec(LatentAttention, parameters, submodules)


def _mlp(blueprint: Blueprint, config: compat.TransformerConfig, index: int) -> Callable[..., nn.Module]:
    dense = compat.MLPSubmodules(
        linear_fc1=with_bias(ColumnLinear, "linear_fc1" in blueprint.biases),
        linear_fc2=with_bias(RowLinear, "linear_fc2" in blueprint.biases),
    )
    if not blueprint.sparse[index]:
        return partial(MLP.as_mlp_submodule, submodules=dense)
    router = SigmoidRouter if config.moe_router_score_function == "sigmoid" else compat.TopKRouter
    submodules = compat.MoESubmodules(
        experts=GroupedExperts,
        shared_experts=partial(SharedExperts, submodules=dense),
        router=partial(router, **blueprint.router_options),
    )
    return partial(MoELayer, submodules=submodules)
