"""Sampling, and the servers that do it."""

import math

from archspan.errors import UserError
from archspan.verl import keys
from archspan.verl.given import NO_LIMIT, Given, Native
from archspan.verl.patterns import spellings

NODE_GPUS = 8  # the most that a job is taken to have on one machine
CONTEXT_LIMITS = (
    "~.rollout.{max_model_len,engine_kwargs.vllm.max_model_len,engine_kwargs.sglang.context_length}"
)


def rollout(given: Given) -> Native:
    backend = given.choice("~.rollout.name", {name: name for name in ("builtin", "vllm", "sglang")})
    assistant_turns = given.number("~.rollout.multi_turn.max_assistant_turns") or NO_LIMIT
    user_turns = given.number("~.rollout.multi_turn.max_user_turns") or NO_LIMIT
    val_temperature = 0
    if given.flag("~.rollout.val_kwargs.do_sample"):
        val_temperature = given["~.rollout.val_kwargs.temperature"]
    elif given["~.rollout.val_kwargs.temperature"]:
        given.notes.append(
            "Validation is greedy, since val_kwargs.do_sample is False. verl samples at val_kwargs.temperature even so."
        )
    tools = [given[f"~.rollout.multi_turn.{name}_path"] for name in ("tool_config", "function_tool")]
    return {
        "rollout.backend": backend,
        "rollout.top_k": max(0, given.number("~.rollout.top_k")),
        "rollout.val_top_k": max(0, given.number("~.rollout.val_kwargs.top_k")),
        "rollout.val_temperature": val_temperature,
        "rollout.tools": [path for path in tools if path],
        "rollout.max_turns": min(assistant_turns, user_turns + 1),
        "rollout.agent": given.choice(
            "~.rollout.agent.default_agent_loop", {"single_turn_agent": "single_turn", "tool_agent": "tools"}
        ),
    }


def lengths(given: Given) -> Native:
    prompt, response = given.count("data.max_prompt_length"), given.response_length
    needs = {
        "~.rollout.prompt_length": prompt,
        "~.rollout.single_turn_response_length": response,
        **dict.fromkeys(spellings(CONTEXT_LIMITS), prompt + response),
    }
    for key, needed in needs.items():
        if 0 < given.number(key) < needed:
            raise UserError(
                f"{given.name(key)}={given[key]} would cut episodes short, which is not supported. "
                f"Raise it to {needed}, or lower data.max_prompt_length or data.max_response_length."
            )
    return {"rollout.max_new_tokens": response}


def servers(given: Given) -> Native:
    stem = "actor_rollout_ref.rollout"
    backend = given["archspan.rollout.backend"] or given["~.rollout.name"]
    native: Native = {}
    if given["~.rollout.quantization"]:
        native["rollout.servers.quantization"] = given.choice("~.rollout.quantization", {"fp8": "fp8"})
        if backend != "vllm":
            raise UserError(f"{stem}.quantization needs {stem}.name=vllm, which quantises updates by itself.")
    tp = given.count("~.rollout.tensor_model_parallel_size")
    ep = given.number("~.rollout.expert_parallel_size")
    if backend == "builtin":
        names = [f"{stem}.{kind}_parallel_size" for kind in ("tensor_model", "expert")]
        for name in names:
            if name in given.values and given.number(name) > 1:
                given.notes.append(f"{name} is for servers. The built-in sampler has +archspan.rollout.tp.")
        if "~.rollout.engine_kwargs.{vllm,sglang}.kv_cache_dtype" in given:
            given.notes.append(
                "kv_cache_dtype is for servers. The built-in sampler's cache has the model's dtype."
            )
        return native
    if ep > 1 and ep != tp:
        given.notes.append(
            f"{stem}.expert_parallel_size is {ep}, but a replica spreads its experts over its own {tp} GPUs. "
            "If they do not fit, raise +archspan.rollout.servers.tp and +archspan.rollout.servers.nodes."
        )
    native["rollout.servers.ep"] = ep > 1
    if cache_dtype := given[f"~.rollout.engine_kwargs.{backend}.kv_cache_dtype"]:
        native["rollout.servers.args"] = [f"--kv-cache-dtype={cache_dtype}"]
    if given["archspan.rollout.servers.tp"] is None:
        native |= _replicas(given, tp)
    return native


def _replicas(given: Given, tp: int) -> Native:
    name = "actor_rollout_ref.rollout.tensor_model_parallel_size"
    pool = given.server_pool
    per_node = given.count(f"{pool}.n_gpus_per_node")
    gpus = per_node * given.count(f"{pool}.nnodes")
    if gpus < tp <= keys.ROLLOUT_TP:
        given.notes.append(f"{name} is {tp}, but the job has {gpus} GPU, so rollout.servers.tp is {gpus}.")
        tp = gpus
    if tp > gpus and (pool == "rollout" or given["archspan.rollout.servers.placement"] != "separate"):
        raise UserError(f"{name} ({tp}) is more than {pool}.n_gpus_per_node x nnodes ({gpus}).")
    if tp > per_node and tp % per_node != 0:
        raise UserError(
            f"{name} ({tp}) spans nodes, so it must be a multiple of {pool}.n_gpus_per_node ({per_node})."
        )
    native: Native = {"rollout.servers.tp": tp, "rollout.servers.nodes": math.ceil(tp / per_node)}
    if pool == "rollout":
        native |= {"rollout.servers.placement": "separate", "rollout.servers.replicas": gpus // tp}
        if given.count("rollout.nnodes") > 1 or per_node + given.count("trainer.n_gpus_per_node") > NODE_GPUS:
            native["cluster.address"] = "auto"
    return native
