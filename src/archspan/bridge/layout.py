"""Fits a model to a layout: Megatron's parallel settings, with awkward shapes padded or split unevenly.

Padding is zeros at the end of a dimension. A padded head or MLP column has zero input and output
weights, so it adds nothing, gets a zero gradient, and stays zero. It is in no checkpoint or export.
"""

import math
from itertools import accumulate, pairwise
from typing import Any

import torch

from archspan.config.balancing import BALANCING_SETTINGS, BIAS_RATE, Balancing
from archspan.config.layout import Layout
from archspan.errors import UserError, some
from archspan.modeling.blueprint import Blueprint
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import round_up
from archspan.modeling.kinds.mlp import MixtureOfExperts

ENGINE_SETTINGS = {
    "transformer_impl": "local",
    "perform_initialization": False,
    "add_bias_linear": False,  # our layer spec adds the biases that a family has
    "hidden_dropout": 0.0,  # dropout would make the trainer's log-probs differ from the sampler's
    "attention_dropout": 0.0,
    "variable_seq_lengths": True,
    "batch_p2p_comm": False,
    "calculate_per_token_loss": True,  # gradients are summed; the loss has already been divided
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
    "moe_router_dtype": "fp32",
    "hetereogenous_dist_checkpoint": True,  # one key for each layer (the spelling is Megatron's)
}
HONOURED_MOE_SETTINGS = (*BALANCING_SETTINGS, "moe_router_dtype")
# These choose among Megatron's ways to compute one result. Our MoE layer has its own.
HARMLESS_MOE_SETTINGS = (
    "moe_token_dispatcher_type",
    "moe_grouped_gemm",
    "moe_permute_fusion",
    "moe_router_fusion",
    "moe_enable_deepep",
    "moe_shared_expert_overlap",
    "moe_layer_recompute",
)


def megatron_settings(
    blueprint: Blueprint, layout: Layout, dtype: torch.dtype, overrides: dict[str, Any] | None = None
) -> dict[str, Any]:
    overrides = overrides or {}
    if not any(blueprint.sparse) and layout.ep * layout.etp > 1:
        raise UserError("This model has no experts. Set ep and etp to 1, and use dp or tp for more ranks.")
    derived = blueprint.settings | _padded_sizes(blueprint, layout)
    derived |= {
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "tensor_model_parallel_size": layout.tp,
        "sequence_parallel": layout.tp > 1,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
    }
    overrides = {
        name: value
        for name, value in overrides.items()
        if not (name.startswith("moe_") and name in derived and derived[name] == value)
    }
    owned = {*derived, "variable_seq_lengths", "calculate_per_token_loss", "perform_initialization"}
    if taken := sorted(owned & set(overrides)):
        raise UserError(
            f"{some(taken)} cannot be passed to Megatron: the model's config, model.dtype and parallel set that."
        )
    _check_moe_settings(blueprint, overrides)
    if layout.pp > 1:
        derived["pipeline_model_parallel_layout"] = _stages(blueprint, layout)
    return ENGINE_SETTINGS | derived | overrides


def _check_moe_settings(blueprint: Blueprint, overrides: dict[str, Any]) -> None:
    for name, value in overrides.items():
        if not name.startswith("moe_"):
            continue
        if not blueprint.settings.get("num_moe_experts"):
            raise UserError(f"{name} cannot be passed to Megatron: this model has no experts.")
        is_off = value is None or value is False
        if not is_off and name not in HONOURED_MOE_SETTINGS + HARMLESS_MOE_SETTINGS:
            raise UserError(
                f"{name} is not supported, so leave it out. The experts take {', '.join(HONOURED_MOE_SETTINGS)}."
            )
    if not Balancing.from_settings(overrides).bias_rate:
        return
    if not blueprint.settings.get("moe_router_enable_expert_bias"):
        raise UserError(f"{BIAS_RATE}: this model's routers have no such bias. Use moe_aux_loss_coeff.")
    if blueprint.adapters:
        raise UserError(f"{BIAS_RATE} cannot be used with LoRA, since an adapter cannot hold the new bias.")


def _padded_sizes(blueprint: Blueprint, layout: Layout) -> dict[str, int]:
    """For Megatron's own checks. Each layer is built with the sizes of its own kinds."""
    sizes = {"ffn_hidden_size": round_up(blueprint.settings["ffn_hidden_size"], layout.tp)}
    # Each kind of layer once, in the order of their last uses.
    for layer in reversed(dict.fromkeys(reversed(blueprint.layers))):
        mixer, mlp = layer.mixer.fitted(layout), layer.mlp.fitted(layout)
        if isinstance(mixer, Attention):
            sizes |= {"num_attention_heads": mixer.heads, "num_query_groups": mixer.key_heads}
        if isinstance(mlp, MixtureOfExperts):
            sizes["moe_ffn_hidden_size"] = mlp.width
            if mlp.shared:
                sizes["moe_shared_expert_intermediate_size"] = mlp.shared.width
    return sizes


def chunk_layers(blueprint: Blueprint, layout: Layout) -> list[range]:
    """The layers of each stage or virtual stage, in the model's order. Chunk n is on stage n % pp."""
    if layout.pp == 1:
        return [range(len(blueprint.sparse))]
    ends = accumulate((names.count("decoder") for names in _stages(blueprint, layout)), initial=0)
    return [range(first, end) for first, end in pairwise(ends)]


def _stages(blueprint: Blueprint, layout: Layout) -> list[list[str]]:
    """Megatron's `pipeline_model_parallel_layout`: what each stage or virtual stage holds."""
    layers, stages = len(blueprint.layers), layout.pp * layout.vpp
    starts = _possible_starts(blueprint)
    # The last stage has the head, so it can do without a layer.
    most = min(layers, len(starts) + 2)
    if stages > most:
        raise UserError(
            f"pp*vpp is {stages}, but this model's {layers} layers fill at most {most} stages. "
            f"Lower pp*vpp to {most} or less, and use tp, cp or dp for more ranks."
        )
    starts.append(layers)
    bounds = [0]
    for stages_left in range(stages, 1, -1):
        even = bounds[-1] + math.ceil((layers - bounds[-1]) / stages_left)
        later = [start for start in starts if start > bounds[-1]]
        with_room = later[: len(later) - stages_left + 2]
        bounds.append(min(with_room, key=lambda start: abs(start - even)))
    counts = [end - first for first, end in pairwise([*bounds, layers])]
    contents = [["decoder"] * count for count in counts]
    contents[0].insert(0, "embedding")
    contents[-1].append("loss")
    return contents


def _possible_starts(blueprint: Blueprint) -> list[int]:
    """The layers, after the first, with which a stage can begin."""
    # Image features are added to the first layers, and exist only on the first stage.
    first = max(1, blueprint.vision.injected_layers if blueprint.vision else 0)
    starts = set(range(first, len(blueprint.layers)))
    for index, layer in enumerate(blueprint.layers):
        if layer.needs_layer is not None:
            starts -= set(range(layer.needs_layer + 1, index + 1))
    return sorted(starts)
