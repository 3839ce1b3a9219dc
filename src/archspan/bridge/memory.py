"""How many bytes of a model each rank holds, from its config alone."""

import re
from collections.abc import Callable
from math import prod

import torch

from archspan.bridge.architecture import Architecture
from archspan.bridge.layout import megatron_settings
from archspan.bridge.mappings import Weight
from archspan.bridge.shards import EMBEDDING, LAYER
from archspan.config.layout import Layout

ROW_PARALLEL = re.compile(r"linear_(proj|fc2)\.")


def rank_memory(
    architecture: Architecture,
    layout: Layout,
    backend: str,
    dtype: torch.dtype,
    is_frozen: Callable[[str], bool],
) -> list[tuple[float, float, float]]:
    """For each rank: its weights, its gradients, and its optimizer state with any master weights."""
    stages = [[0.0, 0.0, 0.0] for _ in range(layout.pp)]
    settings = megatron_settings(architecture.blueprint, layout, dtype) if backend == "megatron" else {}
    contents = settings.get("pipeline_model_parallel_layout", ())
    stage_of = [
        index % layout.pp for index, names in enumerate(contents) for name in names if name == "decoder"
    ]
    is_trained = not all(is_frozen(weight.key) for weight in architecture.weights)
    for weight in architecture.weights:
        size, trained = prod(weight.shape), not is_frozen(weight.key)
        if backend == "fsdp":  # float32 shards, which are their own master weights
            own = [
                size / layout.dp * n
                for n in ((4, 4, 8) if trained else (4 if is_trained else dtype.itemsize, 0, 0))
            ]
        else:
            split = _split(weight, layout)
            held = size * _padding(weight, architecture.blueprint.settings, settings) / split
            replicas = layout.dp * layout.cp * (layout.tp / split if weight.experts else 1)
            state = (8 if dtype == torch.float32 else 12) / replicas
            own = [held * dtype.itemsize, held * 4 * trained, held * state * trained]
        for stage in _stages(weight, stage_of, layout.pp, architecture.blueprint.tied):
            stages[stage] = [total + more for total, more in zip(stages[stage], own, strict=True)]
    return [(a, b, c) for a, b, c in stages for _ in range(layout.ranks // layout.pp)]


def _stages(weight: Weight, stage_of: list[int], pp: int, tied: bool) -> set[int]:
    if layer := LAYER.match(weight.key):
        return {stage_of[int(layer[1])] if stage_of else 0}
    if weight.key == EMBEDDING:
        return {0, pp - 1} if tied else {0}
    return {0} if weight.key.startswith("vision.") else {pp - 1}


def _split(weight: Weight, layout: Layout) -> int:
    """Into how many parts a tensor, or a stack of experts, is divided."""
    if weight.experts:
        return layout.ep * layout.etp
    is_parallel = weight.key in (EMBEDDING, "output_layer.weight") or (
        LAYER.match(weight.key) and ".linear_" in weight.key
    )
    whole = ("bias", "lora_B") if ROW_PARALLEL.search(weight.key) else ("lora_A",)
    return layout.tp if is_parallel and not weight.key.endswith(whole) else 1


def _padding(weight: Weight, plain: dict[str, int], padded: dict[str, int]) -> float:
    by_head = re.search(r"self_attention\.linear_(qkv|proj|q_proj|q_up_proj|kv_up_proj)\.weight", weight.key)
    return padded["num_attention_heads"] / plain["num_attention_heads"] if by_head else 1
