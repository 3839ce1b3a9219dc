"""How many bytes of a model each rank holds, from its config alone."""

import re
from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch

from archspan.bridge.architecture import Architecture
from archspan.bridge.layout import chunk_layers, megatron_settings
from archspan.bridge.mappings import EMBEDDING, LAYER, OUTPUT_LAYER, Weight
from archspan.config.layout import Layout

ROW_PARALLEL = re.compile(r"linear_(proj|fc2)\.")
SPLIT_BY_HEAD = re.compile(r"self_attention\.linear_(qkv|proj|q_proj|q_up_proj|kv_up_proj)\.weight")
FLOAT32 = 4  # bytes
MOMENTS = 2 * FLOAT32  # Adam's, for one parameter


class StateBytes(NamedTuple):
    weights: float
    gradients: float = 0
    optimizer: float = 0  # with any master weights


def rank_memory(
    architecture: Architecture,
    layout: Layout,
    backend: str,
    dtype: torch.dtype,
    is_frozen: Callable[[str], bool],
) -> list[StateBytes]:
    """One entry for each rank."""
    if backend == "fsdp":
        return [_fsdp_bytes(architecture, layout, dtype, is_frozen)] * layout.ranks
    by_rank = []
    for stage in _megatron_bytes(architecture, layout, dtype, is_frozen):
        by_rank += [stage] * (layout.ranks // layout.pp)
    return by_rank


def _fsdp_bytes(
    architecture: Architecture, layout: Layout, dtype: torch.dtype, is_frozen: Callable[[str], bool]
) -> StateBytes:
    """A model that is trained has float32 shards, which are their own master weights."""
    weights = architecture.weights
    held = sum(prod(weight.shape) for weight in weights) / layout.dp
    trained = sum(prod(weight.shape) for weight in weights if not is_frozen(weight.key)) / layout.dp
    if not trained:
        return StateBytes(held * dtype.itemsize)
    return StateBytes(held * FLOAT32, trained * FLOAT32, trained * MOMENTS)


def _megatron_bytes(
    architecture: Architecture, layout: Layout, dtype: torch.dtype, is_frozen: Callable[[str], bool]
) -> list[StateBytes]:
    """For a rank of each pipeline stage."""
    blueprint = architecture.blueprint
    padded_heads = megatron_settings(blueprint, layout, dtype)["num_attention_heads"]
    stage_of_layer: dict[int, int] = {}
    for chunk, layers in enumerate(chunk_layers(blueprint, layout)):
        stage_of_layer |= dict.fromkeys(layers, chunk % layout.pp)

    # Counts of parameters, by stage.
    held, trained, optimized = [0.0] * layout.pp, [0.0] * layout.pp, [0.0] * layout.pp
    for weight in architecture.weights:
        shards = _shard_count(weight, layout)
        size = prod(weight.shape) / shards
        if SPLIT_BY_HEAD.search(weight.key):
            size *= padded_heads / blueprint.settings["num_attention_heads"]
        replicas: float = layout.dp * layout.cp  # which divide the optimizer's state between them
        if weight.experts:
            replicas *= layout.tp / (layout.ep * layout.etp)
        for stage in _stages_holding(weight, stage_of_layer, layout.pp, blueprint.tied):
            held[stage] += size
            if not is_frozen(weight.key):
                trained[stage] += size
                optimized[stage] += size / replicas

    state = MOMENTS if dtype == torch.float32 else MOMENTS + FLOAT32
    return [
        StateBytes(held[stage] * dtype.itemsize, trained[stage] * FLOAT32, optimized[stage] * state)
        for stage in range(layout.pp)
    ]


def _stages_holding(weight: Weight, stage_of_layer: dict[int, int], pp: int, tied: bool) -> set[int]:
    if layer := LAYER.match(weight.key):
        return {stage_of_layer[int(layer[1])]}
    if weight.key == EMBEDDING:
        return {0, pp - 1} if tied else {0}
    return {0} if weight.key.startswith(("vision.", "embedding.")) else {pp - 1}


def _shard_count(weight: Weight, layout: Layout) -> int:
    """Into how many parts a tensor, or a stack of experts, is divided."""
    replicated = ("bias", "lora_B") if ROW_PARALLEL.search(weight.key) else ("lora_A",)
    if weight.experts:
        return layout.ep if weight.key.endswith(replicated) else layout.ep * layout.etp
    if weight.key in (EMBEDDING, OUTPUT_LAYER) or weight.key.startswith("embedding.per_layer.table"):
        return layout.tp
    is_linear = LAYER.match(weight.key) and ".linear_" in weight.key
    return layout.tp if is_linear and not weight.key.endswith(replicated) else 1
