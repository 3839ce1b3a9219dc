"""verl's overrides become a config of ours, with verl's defaults and meanings."""

import ast
import math
from collections.abc import Sequence
from pathlib import Path

from archspan.config.load import validate
from archspan.config.schema import Config
from archspan.errors import UserError, suggest
from archspan.types import JsonObject, JsonValue
from archspan.verl import keys
from archspan.verl.command_line import parse

Native = JsonObject  # by dotted key

ESTIMATORS = {name: name for name in ("gae", "grpo", "grpo_passk", "rloo", "remax", "opo", "gpg")} | {
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}
LOSSES = {"vanilla": "ppo", "gpg": "pg"} | {name: name for name in ("gspo", "cispo", "sapo", "geo_mean")}
KL_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"} | {
    name: name for name in ("k1", "abs", "k2", "k3")
}
FUSED = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
NO_LIMIT = 1_000_000_000


class Given:
    """What a script set, looked up by the patterns of `keys`."""

    def __init__(self, values: JsonObject) -> None:
        self.values = values
        self.notes: list[str] = []

    def __getitem__(self, pattern: str) -> JsonValue:
        """The value under any of the pattern's spellings, or verl's default."""
        names = keys.spellings(pattern)
        given = [self.values[name] for name in names if name in self.values]
        return given[-1] if given else getattr(keys.find(names[0]), "default", None)

    def number(self, pattern: str) -> float:
        """0 if it is not set. An integer stays one."""
        if not isinstance(value := self[pattern], int | float | None) or isinstance(value, bool):
            raise UserError(f"{keys.spellings(pattern)[0]} is {value!r}. It must be a number.")
        return value or 0

    def flag(self, pattern: str) -> bool:
        if not isinstance(value := self[pattern], int | None):
            raise UserError(f"{keys.spellings(pattern)[0]} is {value!r}. It must be True or False.")
        return bool(value)

    def choice[T](self, pattern: str, options: dict[str, T]) -> T:
        if (value := str(self[pattern])) not in options:
            raise UserError(
                f"{keys.spellings(pattern)[0]}={value} is not supported. {suggest(value, options)}"
            )
        return options[value]


def translate(arguments: Sequence[str]) -> tuple[Config, list[str]]:
    """Also gives notes for the user, on what does not run as it was written."""
    values = parse(arguments)
    rows = {key: keys.find(key) for key in values}
    _refuse(values, rows)
    given = Given(values)
    for required in ("data.train_files", "~.model.path"):
        if not given[required]:
            raise UserError(f"{keys.spellings(required)[0]} is not set.")

    native: Native = {}
    for default_row in keys.TRANSLATED:
        if isinstance(default_row, keys.Same) and default_row.default is not None:
            native[default_row.native] = default_row.default
    for key, row in rows.items():
        if isinstance(row, keys.Same) and values[key] is not None:
            native[_native_key(key, row)] = values[key]
    for part in (
        _batch,
        _run,
        _layout,
        _engine,
        _objective,
        _kl,
        _optimizers,
        _rollout,
        _servers,
        _reward,
        _lora,
    ):
        native |= part(given)
    for key, value in values.items():
        if key.startswith("archspan."):  # these win over all that is translated
            native[key.removeprefix("archspan.")] = value

    if without_effect := [key for key, row in rows.items() if isinstance(row, keys.Hint)]:
        given.notes.append(f"These have no effect here: {', '.join(without_effect)}")
    return validate(Config, _nested(native)), given.notes


def _native_key(key: str, row: keys.Same) -> str:
    """A `*` in our name stands for what the pattern's own `*` matched, or else for the key's last word."""
    for name in keys.spellings(row.pattern):
        stem = name.removesuffix("*")
        if name.endswith("*") and key.startswith(stem):
            return row.native.replace("*", key.removeprefix(stem))
    return row.native.replace("*", key.rpartition(".")[2])


def _refuse(values: JsonObject, rows: dict[str, keys.Key | None]) -> None:
    problems = []
    for key, row in rows.items():
        if row is None:
            known = [name for row in keys.TRANSLATED for name in keys.spellings(row.pattern)]
            hint = suggest(key, known)
            if not hint.endswith("?"):  # nothing is close, and the list of all is too long
                hint = ""
            problems.append(f"{key} has no translation, and might change the result. {hint}")
        elif isinstance(row, keys.Only) and values[key] not in row.allowed:
            problems.append(f"{key}={values[key]} is not supported: {row.reason}.")
    if problems:
        raise UserError("\n".join([*problems, "docs/from-verl.md lists every key."]))


def _nested(native: Native) -> JsonObject:
    root: JsonObject = {}
    for key, value in native.items():
        *parents, name = key.split(".")
        section = root
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise UserError(f"{key}: {parent} is a value, not a section.")
        section[name] = value
    return root


def _files(value: JsonValue) -> JsonValue:
    """Scripts often quote a whole list."""
    if isinstance(value, str) and value.startswith("['") and value.endswith("']"):
        return ast.literal_eval(value)
    return value


def _batch(given: Given) -> Native:
    batch = given.number("data.train_batch_size")
    mini = given.number("~.actor.ppo_mini_batch_size")
    if mini < 1 or batch % mini != 0:
        raise UserError(
            f"actor_rollout_ref.actor.ppo_mini_batch_size ({mini}) must divide data.train_batch_size ({batch})."
        )
    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode"):
        if given[f"critic.{name}"] not in (None, given[f"~.actor.{name}"]):
            raise UserError(f"critic.{name} must equal the actor's: both are updated on the same batches.")
    filtered = given.flag("data.filter_overlong_prompts")

    native = {
        "trainer.updates_per_step": batch // mini,
        "data.overlong": "skip" if filtered else "error",
        "data.train": _files(given["data.train_files"]),
        "data.val": _files(given["data.val_files"]),
    }
    if given.flag("algorithm.filter_groups.enable"):
        metric = given["algorithm.filter_groups.metric"]
        if metric in ("reward", "seq_reward", "seq_final_reward"):
            metric = "score"
        max_batches = given.number("algorithm.filter_groups.max_num_gen_batches") or 100
        prompts_per_batch = given.number("data.gen_batch_size") or batch
        native["algorithm.dynamic_sampling"] = metric
        native["algorithm.max_sampling_rounds"] = math.ceil(max_batches * prompts_per_batch / batch)
    return native


def _run(given: Given) -> Native:
    folder = (
        given["trainer.default_local_dir"]
        or f"checkpoints/{given['trainer.project_name']}/{given['trainer.experiment_name']}"
    )
    resumes = given.choice("trainer.resume_mode", {"auto": True, "disable": False})
    if not resumes and any(Path(str(folder)).expanduser().glob("checkpoints/step_*")):
        raise UserError(
            f"trainer.resume_mode=disable would overwrite the run in {folder}. Choose another folder."
        )
    loggers = given["trainer.logger"] or []
    if not isinstance(loggers, list):
        loggers = [loggers]
    val_every = max(0, given.number("trainer.test_freq"))
    if val_every == 0 and given.flag("trainer.val_before_train"):
        val_every = NO_LIMIT  # validation is on, but its interval never passes
    return {
        "trainer.output_dir": folder,
        "trainer.trackers": [name for name in loggers if name not in ("console", "file")],
        "trainer.save_every": max(0, given.number("trainer.save_freq")),
        "trainer.val_every": val_every,
        "trainer.epochs": None if given["trainer.total_training_steps"] else given["trainer.total_epochs"],
        "trainer.keep_last": given["trainer.max_actor_ckpt_to_keep"] or NO_LIMIT,
    }


def _layout(given: Given) -> Native:
    nodes = given.number("trainer.nnodes")
    ranks = given.number("trainer.n_gpus_per_node") * nodes
    replica = math.prod(
        given.number(f"~.actor.megatron.{name}_parallel_size") or 1
        for name in ("tensor_model", "pipeline_model", "context")
    )
    if ranks < 1 or ranks % replica != 0:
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


def _engine(given: Given) -> Native:
    if given["{model_engine,~.actor.strategy}"]:
        names = {"megatron": "megatron", "dp": "fsdp", "fsdp": "fsdp", "fsdp2": "fsdp"}
        backend = given.choice("{model_engine,~.actor.strategy}", names)
    elif any(".megatron." in key for key in given.values):
        backend = "megatron"
    else:
        backend = "fsdp"

    offload = []
    if given.flag("~.actor.megatron.param_offload"):
        offload += ["parameters", "gradients"]
    elif given.flag("~.actor.megatron.grad_offload"):
        offload.append("gradients")
    if given.flag("~.actor.megatron.optimizer_offload"):
        offload.append("optimizer")
    on_host = given.flag("~.actor.optim.override_optimizer_config.optimizer_cpu_offload")

    native: Native = {"engine.backend": backend, "engine.max_tokens_per_microbatch": _token_budget(given)}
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


def _objective(given: Given) -> Native:
    advantage = given.choice("algorithm.adv_estimator", ESTIMATORS)
    if given["critic.enable"] not in (None, advantage == "gae"):
        raise UserError("critic.enable disagrees with algorithm.adv_estimator. Only gae has a critic.")
    native = {
        "algorithm.advantage": advantage,
        "algorithm.loss": given.choice("~.actor.policy_loss.loss_mode", LOSSES),
        "algorithm.sapo_tau": [given["~.actor.tau_pos"], given["~.actor.tau_neg"]],
    }
    for side in ("low", "high"):
        bound = given[f"~.actor.clip_ratio_{side}"]
        native[f"algorithm.clip_{side}"] = given["~.actor.clip_ratio"] if bound is None else bound
    if native["algorithm.loss"] in ("sapo", "geo_mean"):  # verl aggregates these in one way only
        native["algorithm.aggregation"] = "seq-mean-token-mean"
    if advantage != "gae" and given["trainer.critic_warmup"]:
        raise UserError(
            "trainer.critic_warmup would leave the first steps idle, since there is no critic. Set it to 0."
        )
    return native


def _kl(given: Given) -> Native:
    loss_coef = given["~.actor.kl_loss_coef"] if given.flag("~.actor.use_kl_loss") else 0
    reward_coef = given["algorithm.kl_ctrl.kl_coef"] if given.flag("algorithm.use_kl_in_reward") else 0
    if loss_coef and reward_coef:
        raise UserError(
            "algorithm.use_kl_in_reward and actor_rollout_ref.actor.use_kl_loss are both on. Choose one."
        )
    if loss_coef:
        return {
            "algorithm.kl_coef": loss_coef,
            "algorithm.kl_in": "loss",
            "algorithm.kl_estimator": given.choice("~.actor.kl_loss_type", KL_ESTIMATORS),
            "algorithm.kl_target": None,
        }
    if reward_coef:
        adaptive = given.choice("algorithm.kl_ctrl.type", {"fixed": False, "adaptive": True})
        return {
            "algorithm.kl_coef": reward_coef,
            "algorithm.kl_in": "reward",
            "algorithm.kl_estimator": given.choice("algorithm.kl_penalty", KL_ESTIMATORS),
            "algorithm.kl_target": given["algorithm.kl_ctrl.target_kl"] if adaptive else None,
        }
    return {}


def _optimizers(given: Given) -> Native:
    native: Native = {}
    for theirs, ours, default_lr in (
        ("~.actor.optim", "optim", 1e-6),
        ("critic.optim", "critic.optim", 1e-5),
    ):
        warmup = given.number(f"{theirs}.lr_warmup_steps")
        if warmup <= 0:
            warmup = given[f"{theirs}.lr_warmup_steps_ratio"]
        schedule = given[f"{theirs}.{{lr_decay_style,lr_scheduler_type,warmup_style}}"]
        min_lr = given.number(f"{theirs}.min_lr")
        lr = given.number(f"{theirs}.lr") or default_lr
        native[f"{ours}.warmup_steps"] = warmup
        native[f"{ours}.schedule"] = schedule or "constant"
        native[f"{ours}.min_lr_ratio"] = min_lr / lr if min_lr else given.number(f"{theirs}.min_lr_ratio")
    return native


def _rollout(given: Given) -> Native:
    backend = given.choice("~.rollout.name", {name: name for name in ("builtin", "vllm", "sglang")})
    assistant_turns = given.number("~.rollout.multi_turn.max_assistant_turns") or NO_LIMIT
    user_turns = given.number("~.rollout.multi_turn.max_user_turns") or NO_LIMIT
    val_temperature = 0
    if given.flag("~.rollout.val_kwargs.do_sample"):
        val_temperature = given["~.rollout.val_kwargs.temperature"]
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


def _servers(given: Given) -> Native:
    stem = "actor_rollout_ref.rollout"
    backend = given["archspan.rollout.backend"] or given["~.rollout.name"]
    native: Native = {}
    if given["~.rollout.quantization"]:
        native["rollout.servers.quantization"] = given.choice("~.rollout.quantization", {"fp8": "fp8"})
        if backend != "vllm":
            raise UserError(f"{stem}.quantization needs {stem}.name=vllm, which quantises updates by itself.")
    tp = given.number("~.rollout.tensor_model_parallel_size")
    ep = given.number("~.rollout.expert_parallel_size")
    if backend == "builtin":
        names = [f"{stem}.{kind}_parallel_size" for kind in ("tensor_model", "expert")]
        for name in names:
            if name in given.values and given.number(name) > 1:
                given.notes.append(f"{name} is for servers. The built-in sampler has +archspan.rollout.tp.")
        return native
    if ep > 1 and ep != tp:
        raise UserError(
            f"{stem}.expert_parallel_size ({ep}) must be 1 or equal tensor_model_parallel_size ({tp}): "
            "a replica spreads its experts over its own GPUs, and has no data parallelism inside."
        )
    native["rollout.servers.ep"] = ep > 1
    if given["archspan.rollout.servers.tp"] is None:
        native |= _replica(given, tp)
    return native


def _replica(given: Given, tp: float) -> Native:
    name = "actor_rollout_ref.rollout.tensor_model_parallel_size"
    per_node = given.number("trainer.n_gpus_per_node")
    gpus = per_node * given.number("trainer.nnodes")
    if gpus < tp <= keys.ROLLOUT_TP:
        given.notes.append(f"{name} is {tp}, but the job has {gpus} GPU, so rollout.servers.tp is {gpus}.")
        tp = gpus
    if tp > gpus and given["archspan.rollout.servers.placement"] != "separate":
        raise UserError(f"{name} ({tp}) is more than trainer.n_gpus_per_node x nnodes ({gpus}).")
    if tp > per_node and tp % per_node != 0:
        raise UserError(
            f"{name} ({tp}) spans nodes, so it must be a multiple of trainer.n_gpus_per_node ({per_node})."
        )
    return {"rollout.servers.tp": tp, "rollout.servers.nodes": math.ceil(tp / per_node)}


def _reward(given: Given) -> Native:
    path = given["{,reward.}custom_reward_function.path"]
    name = given["{,reward.}custom_reward_function.name"] or "compute_score"
    native: Native = {"reward.function": f"{path}:{name}" if path else "archspan.verl.rewards:by_data_source"}
    if given.flag("{,reward.}reward_model.enable"):
        if path:
            raise UserError(
                "reward_model.enable with a custom_reward_function has no single meaning in verl. To add the two "
                "scores, leave it off and pass +archspan.reward.model=PATH."
            )
        native = {"reward.model": given["{reward_model.model.path,reward.reward_model.model_path}"]}
    stem = "{reward,reward_model}.reward_kwargs"
    if given.flag(f"{stem}.overlong_buffer_cfg.enable"):
        if given[f"{stem}.max_resp_len"] not in (None, given["data.max_response_length"]):
            raise UserError("reward_kwargs.max_resp_len must equal data.max_response_length.")
        native["algorithm.overlong_buffer"] = given[f"{stem}.overlong_buffer_cfg.len"]
        native["algorithm.overlong_penalty"] = given[f"{stem}.overlong_buffer_cfg.penalty_factor"]
    return native


def _lora(given: Given) -> Native:
    """verl has two sets of keys: `lora.*` for Megatron, and flat ones for FSDP."""
    if given["~.model.lora.rank"]:
        rank = given["~.model.lora.rank"]
        alpha = given["~.model.lora.alpha"]
        modules = given["~.model.lora.target_modules"]
    else:
        rank = given["~.model.lora_rank"]
        alpha = given["~.model.lora_alpha"]
        modules = given["~.model.target_modules"]
    return {"model.lora.rank": rank, "model.lora.alpha": alpha, "model.lora.targets": _lora_targets(modules)}


def _lora_targets(modules: JsonValue) -> list[str] | None:
    if modules == "all-linear":
        return None
    if not isinstance(modules, list):
        modules = [modules]
    targets: list[str] = []
    for name in modules:
        targets += FUSED.get(name, [name])
    return targets
