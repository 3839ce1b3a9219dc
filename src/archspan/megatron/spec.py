"""Turns a blueprint into Megatron's config and layer specs."""

import dataclasses
from typing import Any

from archspan.config.balancing import Balancing
from archspan.errors import UserError, suggest
from archspan.megatron import compat, kinds, ranks  # noqa: F401 - importing `kinds` registers them
from archspan.megatron.builders import Site, builder
from archspan.megatron.layers import RMSNorm
from archspan.modeling.blueprint import Blueprint


def transformer_config(settings: dict[str, Any]) -> compat.TransformerConfig:
    kind = compat.MLATransformerConfig if settings.get("multi_latent_attention") else compat.TransformerConfig
    known = [field.name for field in dataclasses.fields(kind)]
    for name in settings:
        if name not in known:
            raise UserError(f"Megatron's TransformerConfig has no setting {name}. {suggest(name, known)}")
    if Balancing.from_settings(settings).is_on:
        raise UserError("Balancing the experts takes a whole update. Ask a run for it, in engine.megatron.")
    try:
        return kind(**settings)
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"Megatron refuses these settings: {error}") from error


def block_spec(
    blueprint: Blueprint, config: compat.TransformerConfig, vp_stage: int | None
) -> compat.TransformerBlockSubmodules:
    first = compat.get_transformer_layer_offset(config, vp_stage)
    layers = range(first, first + compat.get_num_layers_to_build(config, vp_stage))
    layout = ranks.current_layout()
    specs = [builder(blueprint.layers[index], Site(blueprint, config, layout, index)) for index in layers]
    return compat.TransformerBlockSubmodules(specs, RMSNorm)
