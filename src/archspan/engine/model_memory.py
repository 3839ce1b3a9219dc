"""How many bytes of a model each rank holds, from its config alone."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch

from archspan.bridge.architecture import Architecture
from archspan.bridge.layout import chunk_layers, megatron_settings
from archspan.bridge.mappings import EMBEDDING, OUTPUT_LAYER
from archspan.config.layout import Layout
from archspan.engine.inventory import Alike, inventory

ROW_PARALLEL = re.compile(r"linear_(proj|fc2)\.")
SPLIT_BY_HEAD = re.compile(r"self_attention\.linear_(qkv|proj|q_proj|q_up_proj|kv_up_proj)\.weight")
FLOAT32 = 4  # bytes
MOMENTS = 2 * FLOAT32  # Adam's, for one parameter


class StateBytes(NamedTuple):
    weights: float
    gradients: float = 0
    optimizer: float = 0  # with any master weights


@dataclass
class Parameters:
    """How many a rank holds."""

    held: float = 0
    trained: float = 0
    of_experts: float = 0  # among the trained
    optimized: float = 0  # whose optimizer state it has, since replicas divide that between them


def rank_memory(
    architecture: Architecture,
    layout: Layout,
    backend: str,
    dtype: torch.dtype,
    is_frozen: Callable[[str], bool],
) -> list[StateBytes]:
    """One entry for each rank."""
    by_rank = []
    for stage in stage_parameters(architecture, layout, backend, is_frozen):
        by_rank += [_state_bytes(stage, backend, dtype)] * (layout.ranks // layout.pp)
    return by_rank


def _state_bytes(parameters: Parameters, backend: str, dtype: torch.dtype) -> StateBytes:
    """Under FSDP a model that is trained has float32 shards. Float32 weights are their own masters."""
    if backend == "fsdp" and parameters.trained:
        dtype = torch.float32
    state = MOMENTS if dtype == torch.float32 else MOMENTS + FLOAT32
    return StateBytes(
        parameters.held * dtype.itemsize, parameters.trained * FLOAT32, parameters.optimized * state
    )


def stage_parameters(
    architecture: Architecture, layout: Layout, backend: str, is_frozen: Callable[[str], bool]
) -> list[Parameters]:
    """For a rank of each pipeline stage."""
    if backend != "fsdp":
        return _megatron_parameters(architecture, layout, is_frozen)
    held = trained = 0.0
    for weights in inventory(architecture):
        size = prod(weights.shape) * weights.count / layout.dp
        held += size
        if not is_frozen(weights.key):
            trained += size
    return [Parameters(held, trained, optimized=trained)]


def _megatron_parameters(
    architecture: Architecture, layout: Layout, is_frozen: Callable[[str], bool]
) -> list[Parameters]:
    blueprint = architecture.blueprint
    padded_heads = megatron_settings(blueprint, layout, torch.float32)["num_attention_heads"]
    stage_of_layer: dict[int, int] = {}
    for chunk, layers in enumerate(chunk_layers(blueprint, layout)):
        stage_of_layer |= dict.fromkeys(layers, chunk % layout.pp)

    stages = [Parameters() for _ in range(layout.pp)]
    for weights in inventory(architecture):
        size = weights.size / shard_count(weights, layout)
        if SPLIT_BY_HEAD.search(weights.key):
            size *= padded_heads / blueprint.settings["num_attention_heads"]
        replicas: float = layout.dp * layout.cp
        if weights.experts:
            replicas *= layout.tp / (layout.ep * layout.etp)
        is_trained = not is_frozen(weights.key)
        for index, copies in _copies_by_stage(weights, stage_of_layer, layout.pp, blueprint.tied).items():
            stage = stages[index]
            stage.held += copies * size
            if is_trained:
                stage.trained += copies * size
                stage.optimized += copies * size / replicas
                if weights.experts:
                    stage.of_experts += copies * size
    return stages


def _copies_by_stage(weights: Alike, stage_of_layer: dict[int, int], pp: int, tied: bool) -> dict[int, int]:
    if weights.layers:
        return Counter(stage_of_layer[layer] for layer in weights.layers)
    if weights.key == EMBEDDING and tied:
        return {0: 1, pp - 1: 1}
    return {0: 1} if weights.key.startswith(("vision.", "embedding.")) else {pp - 1: 1}


def shard_count(weight: Alike, layout: Layout) -> int:
    """Into how many parts a tensor, or a stack of experts, is divided."""
    replicated = ("bias", "lora_B") if ROW_PARALLEL.search(weight.key) else ("lora_A",)
    if weight.experts:
        return layout.ep if weight.key.endswith(replicated) else layout.ep * layout.etp
    if weight.key in (EMBEDDING, OUTPUT_LAYER) or weight.key.startswith("embedding.per_layer.table"):
        return layout.tp
    is_linear = weight.layers and ".linear_" in weight.key
    return layout.tp if is_linear and not weight.key.endswith(replicated) else 1
