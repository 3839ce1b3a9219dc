"""Fits a model to a layout: Megatron's parallel settings, with awkward shapes padded or split unevenly.

Padding is zeros at the end of a dimension. A padded head or MLP column has zero input and output
weights, so it adds nothing, gets a zero gradient, and stays zero. It is in no checkpoint or export.
"""

import math
from itertools import accumulate, pairwise
from typing import Any

import torch

from archspan.config.layout import Layout
from archspan.errors import UserError, some
from archspan.modeling.blueprint import Blueprint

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


def megatron_settings(
    blueprint: Blueprint, layout: Layout, dtype: torch.dtype, overrides: dict[str, Any] | None = None
) -> dict[str, Any]:
    overrides = overrides or {}
    _check_divisible(blueprint.settings, layout)
    derived = blueprint.settings | _padded_sizes(blueprint.settings, layout)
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
    owned = {*derived, "variable_seq_lengths", "calculate_per_token_loss", "perform_initialization"}
    if taken := sorted(owned & set(overrides)):
        raise UserError(
            f"{some(taken)} cannot be passed to Megatron: the model's config, model.dtype and parallel set that."
        )
    for name in overrides:
        if name.startswith("moe_") and not derived.get("num_moe_experts"):
            raise UserError(f"{name} cannot be passed to Megatron: this model has no experts.")
    if overrides.get("moe_aux_loss_coeff"):
        derived["moe_router_load_balancing_type"] = "aux_loss"
    if layout.pp > 1:
        derived["pipeline_model_parallel_layout"] = _stages(blueprint, layout)
    return ENGINE_SETTINGS | derived | overrides


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _divisors(*sizes: int) -> str:
    common = math.gcd(*sizes)
    return some((divisor for divisor in range(1, common + 1) if common % divisor == 0), 12)


def _padded_sizes(settings: dict[str, Any], layout: Layout) -> dict[str, int]:
    tp, heads, groups = layout.tp, settings["num_attention_heads"], settings["num_query_groups"]
    split_across = {
        "ffn_hidden_size": tp,
        "moe_shared_expert_intermediate_size": tp,
        "moe_ffn_hidden_size": layout.etp,
    }
    padded = {
        name: _round_up(settings[name], ranks) for name, ranks in split_across.items() if settings.get(name)
    }
    # Megatron itself lets several ranks share a key head, when everything divides.
    qkv_rows = (heads + 2 * groups) * settings["kv_channels"]
    if not (tp % groups == 0 and heads % tp == 0 and qkv_rows % tp == 0):
        padded["num_query_groups"] = _round_up(groups, tp)
        padded["num_attention_heads"] = padded["num_query_groups"] * heads // groups
    return padded


def _check_divisible(settings: dict[str, Any], layout: Layout) -> None:
    """The sizes that cannot be padded."""
    if settings.get("multi_latent_attention"):
        latents = [settings["kv_lora_rank"] + settings["qk_pos_emb_head_dim"]]
        if settings["q_lora_rank"]:
            latents.append(settings["q_lora_rank"])
        if any(size % layout.tp for size in latents):
            raise UserError(
                f"tp={layout.tp} does not divide this model's attention latents. "
                f"tp can be {_divisors(*latents)}."
            )
    experts = settings.get("num_moe_experts")
    if not experts and layout.ep * layout.etp > 1:
        raise UserError("This model has no experts. Set ep and etp to 1, and use dp or tp for more ranks.")
    if experts and experts % layout.ep:
        raise UserError(f"ep={layout.ep} does not divide {experts} experts. ep can be {_divisors(experts)}.")


def chunk_layers(blueprint: Blueprint, layout: Layout) -> list[range]:
    """The layers of each stage or virtual stage, in the model's order. Chunk n is on stage n % pp."""
    if layout.pp == 1:
        return [range(len(blueprint.sparse))]
    ends = accumulate((names.count("decoder") for names in _stages(blueprint, layout)), initial=0)
    return [range(first, end) for first, end in pairwise(ends)]


def _stages(blueprint: Blueprint, layout: Layout) -> list[list[str]]:
    """Megatron's `pipeline_model_parallel_layout`: what each stage or virtual stage holds."""
    layers, stages = blueprint.settings["num_layers"], layout.pp * layout.vpp
    # Image features are added to the first layers, and exist only on the first stage.
    pinned = blueprint.vision.injected_layers if blueprint.vision else 0
    most = min(layers, layers - pinned + 2)  # the last stage has the head, so it can do without a layer
    if stages > most:
        raise UserError(
            f"pp*vpp is {stages}, but this model's {layers} layers fill at most {most} stages. "
            f"Lower pp*vpp to {most} or less, and use tp, cp or dp for more ranks."
        )
    on_first = max(pinned, math.ceil(layers / stages))
    on_each, remainder = divmod(layers - on_first, stages - 1)
    counts = [on_first] + [on_each + 1] * remainder + [on_each] * (stages - 1 - remainder)
    contents = [["decoder"] * count for count in counts]
    contents[0].insert(0, "embedding")
    contents[-1].append("loss")
    return contents
