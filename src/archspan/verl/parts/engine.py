"""The engine, its layout, and what routers are trained by."""

import math

from archspan.errors import UserError
from archspan.verl.given import Given, Native
from archspan.verl.patterns import OVERRIDE

BACKEND = "{model_engine,~.actor.model_engine,~.actor.strategy}"
BACKENDS = {"megatron": "megatron", "dp": "fsdp", "fsdp": "fsdp", "fsdp2": "fsdp"}
DTYPE = "~.actor.{megatron.dtype,fsdp_config.dtype,fsdp_config.mixed_precision.param_dtype}"
DTYPES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float32": "float32", "fp32": "float32"}


def backend_of(given: Given) -> str:
    if given[BACKEND]:
        return given.choice(BACKEND, BACKENDS)
    return "megatron" if any(".megatron." in key for key in given.values) else "fsdp"


def layout(given: Given) -> Native:
    nodes = given.count("trainer.nnodes")
    ranks = given.count("trainer.n_gpus_per_node") * nodes
    replica = math.prod(
        given.number(f"~.actor.megatron.{name}_parallel_size") or 1
        for name in ("tensor_model", "pipeline_model", "context")
    )
    if ranks % replica != 0:
        raise UserError(
            f"The layout takes {replica} ranks, which must divide trainer.n_gpus_per_node x nnodes ({ranks})."
        )
    etp = given["~.actor.megatron.expert_tensor_parallel_size"]
    has_experts = given.number("~.actor.megatron.expert_model_parallel_size") > 1
    if not etp:
        etp = given["~.actor.megatron.tensor_model_parallel_size"] if has_experts else 1
    return {
        "parallel.dp": ranks // replica,
        "parallel.etp": etp,
        "cluster.address": "auto" if nodes > 1 else None,
    }


def engine(given: Given) -> Native:
    backend = backend_of(given)
    offload = []
    if given.flag("~.actor.megatron.param_offload"):
        offload += ["parameters", "gradients"]
    elif given.flag("~.actor.megatron.grad_offload"):
        offload.append("gradients")
    if given.flag("~.actor.megatron.optimizer_offload"):
        offload.append("optimizer")
    on_host = given.flag("~.actor.optim.override_optimizer_config.optimizer_cpu_offload")

    native: Native = {"engine.backend": backend, "engine.max_tokens_per_microbatch": _token_budget(given)}
    if DTYPE in given:
        native["model.dtype"] = given.choice(DTYPE, DTYPES)
    if backend == "megatron":
        granularity = given["~.actor.megatron.override_transformer_config.recompute_granularity"]
        native["engine.recompute"] = granularity == "full"
        native["engine.offload"] = offload
        native["engine.optimizer_on"] = "host" if on_host else "auto"
    else:
        native["engine.recompute"] = given.flag("~.model.enable_gradient_checkpointing")
        native["engine.offload"] = []
        native["engine.optimizer_on"] = "auto"
    return native


def _token_budget(given: Given) -> float:
    """No more than the script's own micro-batches could hold."""
    cp = given.number("~.actor.megatron.context_parallel_size") or 1
    budget = given.number("~.actor.ppo_max_token_len_per_gpu") * cp
    if given.flag("~.actor.use_dynamic_bsz"):
        return budget
    sequences = given.number("~.actor.ppo_micro_batch_size_per_gpu")
    if sequences == 0:
        return budget
    longest = given.number("data.max_prompt_length") + given.number("data.max_response_length")
    return min(budget, sequences * longest)


def bias_update(given: Given) -> Native:
    """Megatron has a default rate, and ours is 0."""
    if (
        given[f"{OVERRIDE}.moe_router_enable_expert_bias"]
        and f"{OVERRIDE}.moe_router_bias_update_rate" not in given
    ):
        return {"engine.megatron.moe_router_bias_update_rate": 1e-3}
    return {}


def balancing(given: Given) -> Native:
    coefficient, kind = f"{OVERRIDE}.moe_aux_loss_coeff", f"{OVERRIDE}.moe_router_load_balancing_type"
    if not given[coefficient]:
        return {}
    if kind not in given:
        given.note_applied(coefficient, " unless moe_router_load_balancing_type is set too")
    balancing_type = given[kind] or "aux_loss"
    if balancing_type == "aux_loss":
        given.notes.append(
            "The experts' load is counted over a whole update. verl counts it in each micro-batch."
        )
    return {"engine.megatron.moe_router_load_balancing_type": balancing_type}


def frozen_parts(given: Given) -> Native:
    freezes = given.flag("~.actor.freeze_vision_tower")
    if freezes:
        given.note_applied("~.actor.freeze_vision_tower")
    return {"model.freeze_vision": freezes}


def router_replay(given: Given) -> Native:
    """R2 replays the trainer's own earlier pass, which is another method."""
    replays = given.choice("~.actor.{,megatron.}router_replay.mode", {"disabled": False, "R3": True})
    return {"rollout.router_replay": replays}
