"""The keys of verl's that are translated, and the look-up of any key. One that is in no table is refused."""

from fnmatch import fnmatchcase
from functools import cache

from archspan.verl.patterns import (
    CORRECTION,
    DISTILLATION_LOSS,
    OPTIM,
    OVERLONG,
    OVERRIDE,
    Key,
    Read,
    Same,
    spellings,
)
from archspan.verl.untranslated import HINTS, KEPT, REFUSED

ROLLOUT_TP = 2  # verl's default
SEEDS = "{data.seed,~.rollout.seed,{~.actor,critic}.data_loader_seed,~.actor.{megatron,fsdp_config}.seed}"

TRANSLATED: tuple[Same | Read, ...] = (
    Same("archspan.*", "*"),
    Read(
        "{model_engine,~.actor.model_engine,~.actor.strategy}",
        "`engine.backend`: `megatron` if this or any key names it, else `fsdp`",
    ),
    Same("data.train_files", "data.train"),
    Same("data.val_files", "data.val"),
    Same("data.train_batch_size", "trainer.prompts_per_step", 1024),
    Same("data.max_prompt_length", "data.max_prompt_tokens", 512),
    Same("data.max_response_length", "rollout.max_new_tokens", 512),
    Read("~.rollout.response_length", "`rollout.max_new_tokens`, in place of the above"),
    Read("~.rollout.prompt_length", "refused if it would cut a prompt"),
    Read(
        "~.rollout.{max_model_len,single_turn_response_length,engine_kwargs.vllm.max_model_len,engine_kwargs.sglang.context_length}",
        "refused if it would cut a response",
    ),
    Same("data.{prompt_key,image_key,shuffle}", "data.*"),
    Read(SEEDS, "`trainer.seed`; seeds that differ are hashed into one"),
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
    Same("trainer.total_epochs", "trainer.epochs", 30),
    Read(
        "trainer.total_training_steps",
        "`trainer.max_steps`; the run ends at this or the epochs, whichever is first",
    ),
    Read(
        "trainer.n_gpus_per_node", "with `nnodes`, the ranks; `parallel.dp` takes what the layout leaves", 8
    ),
    Read("trainer.nnodes", "above 1, also `cluster.address=auto`", 1),
    Read(
        "trainer.critic_warmup",
        "`critic.warmup_steps` is one less, since verl updates the actor at this step",
        0,
    ),
    Read("trainer.resume_mode", "`auto`; `disable` is refused if the folder has checkpoints", "auto"),
    Read("trainer.resume_from_path", "unused in those two modes, as in verl"),
    Read("{~.actor,critic}.checkpoint.load_contents", "refused if it leaves out a part of the state"),
    Read("trainer.max_actor_ckpt_to_keep", "`trainer.keep_last`; by default all"),
    Read("rollout.nnodes", "asynchronous: with the next, `rollout.servers.replicas` on GPUs of their own", 1),
    Read("rollout.n_gpus_per_node", "asynchronous: as above", 8),
    Read(
        "rollout.total_rollout_steps",
        "fully asynchronous: `trainer.max_steps` is this over a step's prompts",
        100,
    ),
    Read("async_training.require_batches", "times the next, `trainer.updates_per_step`", 1),
    Read("async_training.trigger_parameter_sync_step", "as above: a step of ours ends with a weight sync", 4),
    Read("async_training.staleness_threshold", "`rollout.max_staleness`, rounded up", 0.1),
    Read("algorithm.adv_estimator", "`algorithm.advantage`", "gae"),
    Same("algorithm.{gamma,lam}", "algorithm.*"),
    Read("algorithm.gdpo_reward_{keys,weights}", "the same keys of ours, with `gdpo`"),
    Same("algorithm.norm_adv_by_std_in_grpo", "algorithm.normalize_by_std", True),
    Read(
        "algorithm.use_kl_in_reward", "`algorithm.kl_in=reward`; refused together with `use_kl_loss`", False
    ),
    Read("algorithm.kl_penalty", "`algorithm.kl_estimator`, in the reward", "kl"),
    Read("algorithm.kl_ctrl.kl_coef", "`algorithm.kl_coef`, in the reward", 0.001),
    Read("algorithm.kl_ctrl.type", "`adaptive` sets `algorithm.kl_target`", "fixed"),
    Read("algorithm.kl_ctrl.target_kl", "`algorithm.kl_target`", 0.1),
    Same("algorithm.kl_ctrl.horizon", "algorithm.kl_horizon", 10000),
    Read(f"{CORRECTION}.rollout_is", "`algorithm.importance`; by default `none`"),
    Read(
        f"{CORRECTION}.rollout_is_threshold",
        "`algorithm.importance_cap`; `low_high` is `algorithm.importance_bounds`",
        2.0,
    ),
    Read(f"{CORRECTION}.rollout_is_batch_normalize", "`algorithm.importance_normalize`", False),
    Read(f"{CORRECTION}.rollout_rs{{,_threshold}}", "`algorithm.rejection`"),
    Read(
        f"{CORRECTION}.bypass_mode",
        "`algorithm.old_logprobs=sampler`; on by default in the asynchronous trainers",
        False,
    ),
    Read(f"{CORRECTION}.loss_type", "in bypass mode, `reinforce` is `algorithm.loss=pg`", "ppo_clip"),
    Read("algorithm.filter_groups.enable", "`algorithm.dynamic_sampling`", False),
    Read("algorithm.filter_groups.metric", "its value", "reward"),
    Read("algorithm.filter_groups.max_num_gen_batches", "`algorithm.max_sampling_rounds`; 0 becomes 100", 0),
    Read("data.gen_batch_size", "scales those rounds, each of which samples `train_batch_size` prompts"),
    Same("~.model.path", "model.path"),
    Same("~.ref.model.path", "reference.path"),
    Same("~.model.override_config.moe_config.freeze_moe_router", "model.freeze_router"),
    Read("~.model.{lora_adapter_path,lora.adapter_path}", "`model.path`; the base is `reference.path`"),
    Read("~.model.lora.lora_A_init_method", "`model.lora.init`", "xavier"),
    Read("~.model.{lora_rank,lora.rank}", "`model.lora.rank`", 0),
    Read("~.model.lora_alpha", "`model.lora.alpha`", 16),
    Read("~.model.lora.alpha", "`model.lora.alpha`", 32),
    Read("~.model.{target_modules,lora.target_modules}", "`model.lora.targets`", "all-linear"),
    Read("~.model.enable_gradient_checkpointing", "`engine.recompute`, under FSDP", True),
    Read("~.actor.freeze_vision_tower", "`model.freeze_vision`", False),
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
    Read("~.actor.{,policy_loss.}tau_pos", "`algorithm.sapo_tau`", 1.0),
    Read("~.actor.{,policy_loss.}tau_neg", "`algorithm.sapo_tau`", 1.05),
    Same(
        "~.actor.policy_loss.{clip_cov_ratio,clip_cov_lb,clip_cov_ub,kl_cov_ratio,ppo_kl_coef}", "algorithm.*"
    ),
    Read("~.actor.loss_scale_factor", "refused unless it is the response length"),
    Same("~.actor.entropy_coeff", "algorithm.entropy_coef", 0),
    Read("~.actor.use_kl_loss", "`algorithm.kl_in=loss`", False),
    Read("~.actor.kl_loss_coef", "`algorithm.kl_coef`, in the loss", 0.001),
    Read("~.actor.kl_loss_type", "`algorithm.kl_estimator`, in the loss", "low_var_kl"),
    Same("~.actor.optim.{lr,betas,weight_decay,clip_grad}", "optim.*"),
    Same("critic.optim.{lr,betas,weight_decay,clip_grad}", "critic.optim.*"),
    Read("{~.actor,critic}.{,optim.}grad_clip", "`clip_grad`, unless that is given"),
    Read(f"{OPTIM}.override_optimizer_config.{{eps,adam_eps,adam_beta1,adam_beta2}}", "`eps`, `betas`"),
    Read(f"{OPTIM}.lr_decay_steps", "refused if the rate decays, unless it is `total_training_steps`"),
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
    Read(
        "~.actor.{megatron.dtype,fsdp_config.dtype,fsdp_config.mixed_precision.param_dtype}", "`model.dtype`"
    ),
    Same(
        f"{OVERRIDE}.{{moe_aux_loss_coeff,moe_z_loss_coeff,moe_router_load_balancing_type}}",
        "engine.megatron.*",
    ),
    Same(f"{OVERRIDE}.{{moe_router_enable_expert_bias,moe_router_bias_update_rate}}", "engine.megatron.*"),
    Read("~.actor.{,megatron.}router_replay.mode", "`R3` is `rollout.router_replay`", "disabled"),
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
    Read(
        "~.rollout.expert_parallel_size",
        "`rollout.servers.ep`; a replica spreads its experts over its own GPUs",
        1,
    ),
    Read("~.rollout.quantization", "`rollout.servers.quantization`: `fp8`, with vLLM"),
    Read("~.rollout.engine_kwargs.{vllm,sglang}.kv_cache_dtype", "`rollout.servers.args`"),
    Read("~.rollout.multi_turn.{tool_config_path,function_tool_path}", "`rollout.tools`"),
    Read("~.rollout.multi_turn.enable", "only the fully asynchronous trainer needs it for tools", False),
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
    Read(f"{OVERLONG}.{{enable,len,penalty_factor}}", "`algorithm.overlong_*`"),
    Read("{reward,reward_model}.reward_kwargs.max_resp_len", "refused unless it is the response length"),
    Read(
        "{reward.reward_manager.name,reward_model.reward_manager}",
        "`naive`, `dapo`, `gdpo` or `prime`: each scores one response at a time",
        "naive",
    ),
    Read("distillation.enabled", "the `teacher` section", False),
    Read(
        "distillation.teacher_models.*.{model_path,key}", "`teacher.path`, or for several `teacher.by_source`"
    ),
    Read(
        f"{DISTILLATION_LOSS}.loss_mode", "`teacher.estimator`; `forward_kl_topk` sets `teacher.top_k`", "k3"
    ),
    Read(f"{DISTILLATION_LOSS}.topk", "`teacher.top_k`", 32),
    Read(f"{DISTILLATION_LOSS}.use_task_rewards", "`teacher.use_reward`", True),
    Read(f"{DISTILLATION_LOSS}.distillation_loss_coef", "`teacher.coef`, beside a reward", 1.0),
    Read(f"{DISTILLATION_LOSS}.use_policy_gradient", "`teacher.policy_gradient`", False),
    Read(f"{DISTILLATION_LOSS}.clip_ratio{{,_low,_high}}", "`teacher.clip_low`, `teacher.clip_high`", 0.2),
    Read(f"{DISTILLATION_LOSS}.{{loss_max,log_prob_min}}_clamp", "`teacher.max_loss`, `teacher.min_logprob`"),
)


@cache
def find(key: str) -> Key | None:
    rows: tuple[Key, ...] = (*TRANSLATED, *REFUSED, *KEPT, *HINTS)
    for row in rows:
        if any(fnmatchcase(key, name) for name in spellings(row.pattern)):
            return row
    return None
