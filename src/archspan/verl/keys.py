"""Every key of verl's that we know, and what becomes of it. `~` is `actor_rollout_ref`. Any other is refused."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from archspan.types import JsonValue


@dataclass(frozen=True)
class Same:
    """Becomes one key of ours. A pattern's `*` carries over."""

    pattern: str
    native: str
    default: JsonValue = None


@dataclass(frozen=True)
class Read:
    """Translated together with other keys."""

    pattern: str
    meaning: str
    default: JsonValue = None


@dataclass(frozen=True)
class Only:
    """Refused, unless it has one of these values."""

    pattern: str
    allowed: tuple[object, ...]
    reason: str


@dataclass(frozen=True)
class Hint:
    """About speed, memory or logging alone, and has no effect here."""

    pattern: str


Key = Same | Read | Only | Hint
ROLLOUT_TP = 2  # verl's default
OFF = (None, False, 0)
ROLES = "{~.actor,~.ref,critic,reward_model}"
OPTIM = "{~.actor,critic}.optim"

TRANSLATED: tuple[Same | Read, ...] = (
    Same("archspan.*", "*"),
    Read(
        "{model_engine,~.actor.strategy}",
        "`engine.backend`: `megatron` if this or any key names it, else `fsdp`",
    ),
    Same("data.train_files", "data.train"),
    Same("data.val_files", "data.val"),
    Same("data.train_batch_size", "trainer.prompts_per_step", 1024),
    Same("data.max_prompt_length", "data.max_prompt_tokens", 512),
    Same("data.max_response_length", "rollout.max_new_tokens", 512),
    Same("data.{prompt_key,image_key,shuffle}", "data.*"),
    Same("data.seed", "trainer.seed"),
    Same("data.apply_chat_template_kwargs.*", "data.template_kwargs.*"),
    Same("data.mm_processor_kwargs.*", "data.processor_kwargs.*"),
    Read("data.filter_overlong_prompts", "`data.overlong`: `skip` if true, else `error`", False),
    Read(
        "data.truncation",
        "no prompt is ever cut: one that is too long and not filtered stops the run",
        "error",
    ),
    Same("trainer.project_name", "trainer.project", "verl_examples"),
    Read("trainer.experiment_name", "part of the default run folder", "gsm8k"),
    Read(
        "trainer.default_local_dir", "`trainer.output_dir`; by default `checkpoints/<project>/<experiment>`"
    ),
    Read("trainer.logger", "`trainer.trackers`; none unless they are named", ["console"]),
    Read("trainer.save_freq", "`trainer.save_every`; the last step is always saved", -1),
    Read("trainer.test_freq", "`trainer.val_every`", -1),
    Same("trainer.val_before_train", "trainer.val_at_start", True),
    Read("trainer.total_epochs", "`trainer.epochs`, unless the steps are given", 30),
    Same("trainer.total_training_steps", "trainer.steps"),
    Read(
        "trainer.n_gpus_per_node", "with `nnodes`, the ranks; `parallel.dp` takes what the layout leaves", 8
    ),
    Read("trainer.nnodes", "above 1, also `cluster.address=auto`", 1),
    Same("trainer.critic_warmup", "critic.warmup_steps", 0),
    Read("trainer.resume_mode", "`auto`; `disable` is refused if the folder has checkpoints", "auto"),
    Read("trainer.max_actor_ckpt_to_keep", "`trainer.keep_last`; by default all"),
    Read("algorithm.adv_estimator", "`algorithm.advantage`", "gae"),
    Same("algorithm.{gamma,lam}", "algorithm.*"),
    Same("algorithm.norm_adv_by_std_in_grpo", "algorithm.normalize_by_std", True),
    Read(
        "algorithm.use_kl_in_reward", "`algorithm.kl_in=reward`; refused together with `use_kl_loss`", False
    ),
    Read("algorithm.kl_penalty", "`algorithm.kl_estimator`, in the reward", "kl"),
    Read("algorithm.kl_ctrl.kl_coef", "`algorithm.kl_coef`, in the reward", 0.001),
    Read("algorithm.kl_ctrl.type", "`adaptive` sets `algorithm.kl_target`", "fixed"),
    Read("algorithm.kl_ctrl.target_kl", "`algorithm.kl_target`", 0.1),
    Same("algorithm.kl_ctrl.horizon", "algorithm.kl_horizon", 10000),
    Same("algorithm.rollout_correction.rollout_is", "algorithm.importance"),
    Same("algorithm.rollout_correction.rollout_is_threshold", "algorithm.importance_cap", 2.0),
    Read("algorithm.filter_groups.enable", "`algorithm.dynamic_sampling`", False),
    Read("algorithm.filter_groups.metric", "its value", "reward"),
    Read("algorithm.filter_groups.max_num_gen_batches", "`algorithm.max_sampling_rounds`; 0 becomes 100", 0),
    Read("data.gen_batch_size", "scales those rounds, each of which samples `train_batch_size` prompts"),
    Same("~.model.path", "model.path"),
    Read("~.model.{lora_rank,lora.rank}", "`model.lora.rank`", 0),
    Read("~.model.lora_alpha", "`model.lora.alpha`", 16),
    Read("~.model.lora.alpha", "`model.lora.alpha`", 32),
    Read("~.model.{target_modules,lora.target_modules}", "`model.lora.targets`", "all-linear"),
    Read("~.model.enable_gradient_checkpointing", "`engine.recompute`, under FSDP", True),
    Same("~.actor.freeze_vision_tower", "model.freeze_vision"),
    Read("~.actor.ppo_mini_batch_size", "`trainer.updates_per_step` is `train_batch_size` over this", 256),
    Same("~.actor.ppo_epochs", "trainer.epochs_per_step", 1),
    Read(
        "~.actor.ppo_max_token_len_per_gpu", "`engine.max_tokens_per_microbatch`, times `parallel.cp`", 16384
    ),
    Read(
        "~.actor.{use_dynamic_bsz,ppo_micro_batch_size_per_gpu}",
        "a fixed micro-batch lowers that budget to its size",
    ),
    Read("~.actor.policy_loss.loss_mode", "`algorithm.loss`", "vanilla"),
    Same("~.actor.loss_agg_mode", "algorithm.aggregation", "token-mean"),
    Read("~.actor.clip_ratio", "stands in for either bound below if that is null", 0.2),
    Read("~.actor.clip_ratio_{low,high}", "`algorithm.clip_low`, `algorithm.clip_high`", 0.2),
    Same("~.actor.clip_ratio_c", "algorithm.dual_clip", 3.0),
    Read("~.actor.tau_pos", "`algorithm.sapo_tau`", 1.0),
    Read("~.actor.tau_neg", "`algorithm.sapo_tau`", 1.05),
    Same("~.actor.entropy_coeff", "algorithm.entropy_coef", 0),
    Read("~.actor.use_kl_loss", "`algorithm.kl_in=loss`", False),
    Read("~.actor.kl_loss_coef", "`algorithm.kl_coef`, in the loss", 0.001),
    Read("~.actor.kl_loss_type", "`algorithm.kl_estimator`, in the loss", "low_var_kl"),
    Same("~.actor.optim.{lr,betas,weight_decay,clip_grad}", "optim.*"),
    Same("critic.optim.{lr,betas,weight_decay,clip_grad}", "critic.optim.*"),
    Same("~.actor.grad_clip", "optim.clip_grad"),
    Same("critic.grad_clip", "critic.optim.clip_grad"),
    Read(f"{OPTIM}.lr_warmup_steps{{,_ratio}}", "`warmup_steps`", 0),
    Read(f"{OPTIM}.{{lr_decay_style,lr_scheduler_type,warmup_style}}", "`schedule`"),
    Read(f"{OPTIM}.min_lr{{,_ratio}}", "`min_lr_ratio`", 0),
    Same("~.actor.megatron.tensor_model_parallel_size", "parallel.tp", 1),
    Same("~.actor.megatron.pipeline_model_parallel_size", "parallel.pp", 1),
    Same("~.actor.megatron.virtual_pipeline_model_parallel_size", "parallel.vpp"),
    Same("~.actor.megatron.context_parallel_size", "parallel.cp", 1),
    Same("~.actor.megatron.expert_model_parallel_size", "parallel.ep"),
    Read(
        "~.actor.megatron.expert_tensor_parallel_size", "`parallel.etp`; by default `tp`, if `ep` is above 1"
    ),
    Same("~.actor.{megatron,fsdp_config}.dtype", "model.dtype"),
    Read("~.actor.megatron.{param,grad,optimizer}_offload", "`engine.offload`", False),
    Read("~.actor.megatron.override_transformer_config.recompute_*", "`engine.recompute`"),
    Read(
        "~.actor.optim.override_optimizer_config.optimizer_cpu_offload",
        "`engine.optimizer_on=host`, under Megatron",
        False,
    ),
    Read("~.rollout.name", "`rollout.backend`: `vllm`, `sglang` or `builtin`", "builtin"),
    Same("~.rollout.n", "rollout.samples_per_prompt", 1),
    Same("~.rollout.{temperature,top_p}", "rollout.*"),
    Read("~.rollout{,.val_kwargs}.top_k", "`rollout.top_k`, `rollout.val_top_k`", -1),
    Same("~.rollout.val_kwargs.top_p", "rollout.val_top_p"),
    Same("~.rollout.val_kwargs.n", "rollout.val_samples"),
    Read("~.rollout.val_kwargs.temperature", "`rollout.val_temperature`", 0),
    Read("~.rollout.val_kwargs.do_sample", "if it is given as false, validation is greedy", True),
    Same("~.rollout.gpu_memory_utilization", "rollout.servers.memory_fraction", 0.5),
    Read(
        "~.rollout.tensor_model_parallel_size",
        "`rollout.servers.tp`, and `rollout.servers.nodes` above the GPUs of a node; on one GPU, 2 becomes 1",
        ROLLOUT_TP,
    ),
    Read("~.rollout.expert_parallel_size", "`rollout.servers.ep`; it must be 1 or the rollout's TP size", 1),
    Read("~.rollout.quantization", "`rollout.servers.quantization`: `fp8`, with vLLM"),
    Read("~.rollout.multi_turn.{tool_config_path,function_tool_path}", "`rollout.tools`"),
    Read("~.rollout.multi_turn.max_{assistant,user}_turns", "`rollout.max_turns`"),
    Same("~.rollout.multi_turn.max_parallel_calls", "rollout.max_calls_per_turn", 1),
    Same("~.rollout.multi_turn.max_tool_response_length", "rollout.max_tool_chars", 256),
    Read("~.rollout.agent.default_agent_loop", "`rollout.agent`", "single_turn_agent"),
    Read("critic.{ppo_mini_batch_size,ppo_epochs,loss_agg_mode}", "refused unless it equals the actor's"),
    Read("critic.enable", "refused unless it agrees with the estimator"),
    Same("critic.model.path", "critic.path"),
    Same("critic.cliprange_value", "critic.clip", 0.5),
    Read(
        "{,reward.}custom_reward_function.path",
        "`reward.function`; without it, `data_source` picks a built-in",
    ),
    Read("{,reward.}custom_reward_function.name", "`reward.function`", "compute_score"),
    Same("{,reward.}custom_reward_function.reward_kwargs.*", "reward.kwargs.*"),
    Same("reward.num_workers", "reward.workers"),
    Read("{,reward.}reward_model.enable", "`reward.model`", False),
    Read("{reward_model.model.path,reward.reward_model.model_path}", "`reward.model`"),
    Read(
        "{reward,reward_model}.reward_kwargs.overlong_buffer_cfg.{enable,len,penalty_factor}",
        "`algorithm.overlong_*`",
    ),
    Read("{reward,reward_model}.reward_kwargs.max_resp_len", "refused unless it is `max_response_length`"),
)

REFUSED = (
    Only(f"{ROLES}.megatron.use_mbridge", (True,), "the bridge is the only path"),
    Only(f"{ROLES}.megatron.use_dist_checkpointing", OFF, "weights come from model.path"),
    Only(f"{ROLES}.megatron.router_replay.mode", ("disabled",), "routing is not replayed"),
    Only(
        f"{ROLES}.megatron.override_transformer_config.moe_router_dtype",
        ("fp32",),
        "routers compute in float32",
    ),
    Only("{~.actor,critic}.shuffle", OFF, "only passes after the first are shuffled"),
    Only("~.actor.loss_scale_factor", (None,), "the factor is max_response_length"),
    Only(f"{OPTIM}.optimizer", ("adam", "AdamW"), "the optimizer is AdamW"),
    Only(
        f"{OPTIM}.{{lr_warmup_init,lr_decay_steps}}", OFF, "warm-up starts from 0, and decay lasts to the end"
    ),
    Only("{~,critic}.model.external_lib", OFF, "code from a model's folder is never run"),
    Only("~.model.lora.dropout", OFF, "dropout is always off"),
    Only("~.model.exclude_modules", (None, ".*visual.*"), "the vision tower never gets adapters"),
    Only("critic.model.lora_rank", OFF, "the critic is trained in full"),
    Only("data.custom_cls.{path,name}", OFF, "rows are read as they are"),
    Only("data.{train,val}_max_samples", (-1,), "every row is used"),
    Only("data.reward_fn_key", ("data_source",), "rename the column to data_source"),
    Only("~.rollout.do_sample", (True,), "training needs sampled responses"),
    Only("~.rollout.ignore_eos", OFF, "it would change what is sampled"),
    Only("~.rollout.multi_turn.format", ("hermes",), "tool calls are read in the Hermes format"),
    Only("~.rollout.multi_turn.tool_response_truncate_side", ("middle",), "long output loses its middle"),
    Only("algorithm.use_pf_ppo", OFF, "it is not implemented"),
    Only(
        "algorithm.rollout_correction.{rollout_rs,bypass_mode,rollout_is_batch_normalize}",
        OFF,
        "it is not implemented",
    ),
    Only(
        "{reward.reward_manager.name,reward_model.reward_manager}",
        ("naive", "dapo", "prime"),
        "a reward is called for one response at a time",
    ),
    Only(
        "trainer.{val_only,resume_from_path}",
        OFF,
        "use `archspan eval`, or name a checkpoint as the model's path",
    ),
    Only("trainer.default_hdfs_dir", OFF, "checkpoints go to the run folder"),
)

HINTS = tuple(
    Hint(pattern)
    for pattern in (
        "*{ppo_micro_batch_size,forward_micro_batch_size,.micro_batch_size,.log_prob_}*",
        "*.{use_dynamic_bsz,use_remove_padding,use_fused_kernels,use_liger,use_torch_compile,use_shm,nccl_timeout}",
        "*.{entropy_checkpointing,entropy_from_logits_*,calculate_entropy,ulysses_sequence_parallel_size}",
        "*.{enable_activation_offload,fused_kernel_options.*,tiled_mlp.*,profiler.*,checkpoint.*}",
        f"{ROLES}.megatron.{{vanilla_mbridge,sequence_parallel,use_distributed_optimizer,seed,dist_checkpointing_path}}",
        "{~.ref,critic,reward_model}.{strategy,megatron.*_parallel_size,megatron.*_offload,megatron.dtype}",
        "critic.{ppo,forward}_max_token_len_per_gpu",
        "critic.{model.enable_gradient_checkpointing,megatron.override_transformer_config.recompute_*}",
        f"{ROLES}.megatron.override_transformer_config.{{*_fusion,attention_backend,moe_grouped_gemm,moe_enable_deepep}}",
        f"{ROLES}.megatron.override_transformer_config.{{moe_token_dispatcher_type,moe_shared_expert_overlap,persist_layer_norm}}",
        f"{ROLES}.megatron.override_transformer_config.{{num_layers_in_*,account_for_*,pipeline_model_parallel_layout}}",
        "critic.optim.override_optimizer_config.optimizer_cpu_offload",
        f"{OPTIM}.override_optimizer_config.{{optimizer_offload_fraction,overlap_*}}",
        f"{OPTIM}.{{,override_optimizer_config.}}use_precision_aware_optimizer",
        "*.{fsdp_config,fsdp}.{*_offload,offload_policy,fsdp_size,reshard_after_forward,forward_prefetch,model_dtype,wrap_policy.*}",
        "~.{hybrid_engine,model.lora.merge,actor.data_loader_seed,rollout.seed}",
        "*.{trust_remote_code,override_config.attn_implementation}",
        "~.rollout.engine_kwargs.*.{attention_backend,*mm_p*_cache*,swap_space,compilation_config.*}",
        "~.rollout.{mode,enforce_eager,free_cache_engine,enable_chunked_prefill,enable_prefix_caching,load_format}",
        "~.rollout.{max_num_*,max_model_len,cudagraph_capture_sizes,layered_summon,multi_stage_wake_up,dtype}",
        "~.rollout.{calculate_log_probs,disable_log_stats,checkpoint_engine.*,update_weights_bucket_megabytes}",
        "~.rollout.{data_parallel_size,agent.num_workers,multi_turn.enable,trace.*}",
        "data.{val_batch_size,dataloader_num_workers,filter_overlong_prompts_workers,return_raw_chat,validation_shuffle}",
        "{,reward.}reward_model.{rollout.*,enable_resource_pool,n_gpus_per_node,nnodes,num_workers}",
        "{reward,reward_model}.reward_kwargs.overlong_buffer_cfg.log",
        "trainer.{balance_batch,log_val_generations,rollout_data_dir,validation_data_dir,device,max_critic_ckpt_to_keep}",
        "{trainer.use_legacy_worker_impl,trainer.use_v1,ray_kwargs.*,ray_init.*,global_profiler.*}",
    )
)


@cache
def spellings(pattern: str) -> tuple[str, ...]:
    """A pattern with its `~` and its `{a,b}` choices written out."""
    choice = re.search(r"\{([^{}]*)\}", pattern)
    if choice is None:
        return (pattern.replace("~", "actor_rollout_ref"),)
    before, after = pattern[: choice.start()], pattern[choice.end() :]
    names: list[str] = []
    for option in choice[1].split(","):
        names += spellings(before + option + after)
    return tuple(dict.fromkeys(names))


def find(key: str) -> Key | None:
    rows: tuple[Key, ...] = (*TRANSLATED, *REFUSED, *HINTS)
    for row in rows:
        if any(fnmatchcase(key, name) for name in spellings(row.pattern)):
            return row
    return None
