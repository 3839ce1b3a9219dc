"""The keys of verl's that become no setting of ours: refused, answered with a note, or without effect."""

from archspan.verl.patterns import (
    ANY_OVERRIDE,
    DISTILLATION_LOSS,
    MODEL_OVERRIDE,
    OFF,
    OPTIM,
    OVERLONG,
    ROLES,
    Hint,
    Kept,
    Only,
)

TEACHER_SERVER = "distillation.teacher_models.*.inference"

REFUSED = (
    Only(f"{ROLES}.megatron.use_mbridge", (True,), "the bridge is the only path"),
    Only(f"{ROLES}.megatron.use_dist_checkpointing", OFF, "weights come from model.path"),
    Only(
        f"{ROLES}.{{,megatron.}}router_replay.{{record_file,replay_file}}",
        OFF,
        "routes come from the sampler",
    ),
    Only("critic.megatron.router_replay.mode", ("disabled",), "the critic routes by itself"),
    Only(f"{ANY_OVERRIDE}.{{fp8,fp4,fp8_param}}", OFF, "training is in bfloat16 or float32"),
    Only(f"{ANY_OVERRIDE}.{{attention_dropout,hidden_dropout}}", OFF, "dropout is always off"),
    Only(f"{MODEL_OVERRIDE}.{{*_dropout,*_pdrop}}", OFF, "dropout is always off"),
    Only(f"{ANY_OVERRIDE}.normalization", ("RMSNorm",), "the model's config.json decides its layers"),
    Only(f"{ANY_OVERRIDE}.swiglu", (True,), "the model's config.json decides its layers"),
    Only(f"{ANY_OVERRIDE}.dsa_indexer_loss_coeff", OFF, "sparse attention's indexer is not trained"),
    Only(f"{ANY_OVERRIDE}.mtp_num_layers", OFF, "there is no multi-token prediction"),
    Only("{~,critic}.model.mtp.enable", OFF, "there is no multi-token prediction"),
    Only("*.qat.enable", OFF, "there is no quantisation-aware training"),
    Only("{~,critic}.model.{hf_config_path,tokenizer_path}", OFF, "both come from the model's folder"),
    Only(
        "{~,critic}.model.custom_chat_template",
        OFF,
        "put it in a file, and pass +archspan.data.chat_template=FILE",
    ),
    Only("{~.actor,critic}.shuffle", OFF, "only passes after the first are shuffled"),
    Only("~.actor.use_rollout_log_probs", (True,), "set algorithm.rollout_correction.bypass_mode instead"),
    Only(f"{OPTIM}.optimizer", ("adam", "AdamW"), "the optimizer is AdamW"),
    Only(f"{OPTIM}.optimizer_impl", ("torch.optim",), "the optimizer is AdamW"),
    Only(f"{OPTIM}.lr_warmup_init", OFF, "warm-up starts from 0"),
    Only(f"{OPTIM}.num_cycles", (0.5,), "a cosine falls once"),
    Only(f"{OPTIM}.weight_decay_incr_style", ("constant",), "weight decay is constant"),
    Only(f"{OPTIM}.use_checkpoint_opt_param_scheduler", OFF, "the rate follows the config"),
    Only("{~,critic,reward_model}.model.external_lib", OFF, "code from a model's folder is never run"),
    Only("~.model.lora.dropout", OFF, "dropout is always off"),
    Only("~.model.lora.type", ("lora", "canonical_lora"), "adapters are plain LoRA"),
    Only("~.model.lora.lora_B_init_method", ("zero",), "adapters start with no effect"),
    Only("~.model.lora.exclude_modules", (None, []), "list the target_modules instead"),
    Only("~.model.lora.freeze_*", (True,), "only adapters are trained"),
    Only("~.model.exclude_modules", (None, ".*visual.*"), "the vision tower never gets adapters"),
    Only(
        "critic.model.{lora_rank,lora.rank,lora_adapter_path,lora.adapter_path}",
        OFF,
        "the critic is trained in full",
    ),
    Only("data.custom_cls.{path,name}", OFF, "rows are read as they are"),
    Only("data.{train,val}_max_samples", (-1,), "every row is used"),
    Only("data.tools_key", ("tools",), "rename the column to tools"),
    Only("data.enable_thinking_key", ("enable_thinking",), "rename the column to enable_thinking"),
    Only(
        "data.enable_thinking_default",
        (None, "none"),
        "pass +data.apply_chat_template_kwargs.enable_thinking",
    ),
    Only("data.video_key", ("videos",), "video is not supported"),
    Only("data.audio_key", ("audios",), "audio is not supported"),
    Only("data.reward_fn_key", ("data_source",), "rename the column to data_source"),
    Only("~.rollout.do_sample", (True,), "training needs sampled responses"),
    Only("~.rollout.ignore_eos", OFF, "it would change what is sampled"),
    Only("~.rollout.multi_turn.format", ("hermes",), "tool calls are read in the Hermes format"),
    Only("~.rollout.multi_turn.tool_response_truncate_side", ("middle",), "long output loses its middle"),
    Only("algorithm.use_pf_ppo", OFF, "it is not implemented"),
    Only("~.rollout.{over_sample_rate,multi_turn.num_repeat_rollouts}", OFF, "it is not implemented"),
    Only("~.rollout.repetition_penalty", (1,), "it would change what is sampled"),
    Only("~.rollout.logprobs_mode", ("processed_logprobs",), "log-probs are taken after the temperature"),
    Only(
        "~.rollout.multi_turn.{use_inference_chat_template,interaction_config_path}",
        OFF,
        "write an agent instead",
    ),
    Only(
        "~.rollout.agent.{agent_loop_config_path,custom_async_server.*}",
        OFF,
        "pass +archspan.rollout.agent=file.py:function",
    ),
    Only("trainer.v1.trainer_mode", ("sync",), "pass +archspan.rollout.max_staleness=N to sample ahead"),
    Only(
        "trainer.{checkpoint_callback_class,v1.sampler.custom_sampler.*}", OFF, "docs/loop.md has our hooks"
    ),
    Only("trainer.v1.sampler.sync_refill_failed_groups", OFF, "a failed episode is left out"),
    Only("{skip.*.enable,~.rollout.skip_rollout}", OFF, "every step is sampled"),
    Only("{,reward.,reward_model.}sandbox_fusion.url", OFF, "call the sandbox from a custom_reward_function"),
    Only("reward.reward_manager.source", ("register",), "write a custom_reward_function instead"),
    Only(
        "{reward.reward_manager.module.path,reward_model.reward_loop_{source,module_path,class_name}}",
        OFF,
        "write a custom_reward_function instead",
    ),
    Only("distillation.teacher_key", ("data_source",), "rename the column to data_source"),
    Only(f"{DISTILLATION_LOSS}.policy_loss_mode", ("vanilla",), "the teacher's policy loss is PPO's"),
    Only(
        f"{TEACHER_SERVER}.{{quantization,engine_kwargs.*.{{quantization,kv_cache_dtype}}}}",
        OFF,
        "a teacher is not quantised",
    ),
    Only(f"{TEACHER_SERVER}.temperature", (1,), "verl's teachers score at a temperature of 1"),
    Only(f"{OPTIM}.total_training_steps", (None, -1), "set trainer.total_training_steps"),
    Only(
        f"{OPTIM}.{{override_optimizer_config,use_layer_wise_distributed_optimizer}}",
        OFF,
        "the optimizer is AdamW",
    ),
    Only("~.rollout.{router_config_path,quantization_config_file}", OFF, "it is not implemented"),
    Only("data.tokenizer", OFF, "it comes from the model's folder"),
    Only("trainer.val_only", OFF, "use `archspan eval`"),
    Only("trainer.default_hdfs_dir", OFF, "checkpoints go to the run folder"),
)

FLOAT32 = (None, "fp32", "float32")
KEPT = (
    Kept("*.{fsdp_config,fsdp}.model_dtype", FLOAT32, "master weights stay in float32"),
    Kept(
        "*.{fsdp_config,fsdp}.mixed_precision.{reduce,buffer}_dtype",
        FLOAT32,
        "gradients are summed in float32",
    ),
    Kept(
        f"{OPTIM}.{{,override_optimizer_config.}}{{main_grads,exp_avg,exp_avg_sq}}_dtype",
        FLOAT32,
        "the optimizer's state stays in float32",
    ),
    Kept(f"{ANY_OVERRIDE}.moe_router_dtype", FLOAT32, "routers compute in float32"),
    Kept(
        "{~.rollout,~.model.lora,{~.ref,critic,reward_model}.{megatron,fsdp_config,fsdp},distillation.teacher_models.*.inference}.dtype",
        (None, "bfloat16", "bf16"),
        "every model computes in the actor's dtype",
    ),
    Kept(
        f"{MODEL_OVERRIDE}.max_position_embeddings",
        (None,),
        "the limit is that of the model's config.json, and a run that could pass it is refused",
    ),
    Kept(f"{OPTIM}.zero_indexed_step", (False,), "warm-up's first step has a rate above 0"),
    Kept("data.image_patch_size", (None,), "the model's own processor sizes the images"),
    Kept("data.ignore_input_ids_mismatch", OFF, "a chat is rendered as its template renders it"),
    Kept(
        "async_training.partial_rollout",
        (True,),
        "a weight sync does not wait for the responses that are under way",
    ),
)

SERVER_OPTIONS = (
    "attention_backend,mm_attention_backend,*mm_p*_cache*,swap_space,compilation_config.*,async_scheduling,"
    "enable_expert_parallel,enable_dp_attention,enable_dp_lm_head,all2all_backend,additional_config.enable_cpu_binding,"
    "*cuda_graph*,cudagraph_*,enforce_eager,*chunked_prefill*,max_prefill_tokens,max_num_*,max_running_requests,"
    "block_size,page_size,*prefix_caching,disable_radix_cache,disable_overlap_schedule,disable_custom_all_reduce,"
    "disable_cascade_attn,enable_memory_saver,*_cpu_backup,mamba_scheduler_strategy,schedule_*,batch_wait_*,"
    "log_*,disable_log_*,enable_metrics,watchdog_timeout,distributed_executor_backend"
)

HINTS = tuple(
    Hint(pattern)
    for pattern in (
        "*.{ppo_,forward_,log_prob_,}micro_batch_size{,_per_gpu}",
        "*.{log_prob_use_dynamic_bsz,{log_prob,forward,ppo_infer}_max_token_len_per_gpu}",
        "*.{use_dynamic_bsz,use_remove_padding,use_fused_kernels,use_liger,use_torch_compile,use_shm,nccl_timeout}",
        "*.{entropy_checkpointing,entropy_from_logits_*,calculate_entropy,ulysses_sequence_parallel_size}",
        "*.{enable_activation_offload,fused_kernel_options.*,tiled_mlp.*,profiler.*,full_determinism,pad_to_length*}",
        "{~.actor,critic}.checkpoint.{save_contents,async_save,strict,mbridge_config.*}",
        "~.actor.{use_prefix_grouper,calculate_sum_pi_squared,sum_pi_squared_checkpointing}",
        f"{ROLES}.megatron.{{vanilla_mbridge,sequence_parallel,use_distributed_optimizer,use_megatron_fsdp,forward_only}}",
        f"{ROLES}.megatron.{{dist_checkpointing_*,dist*_optim_fully_reshardable*,pad_bshd_*}}",
        f"{ROLES}.megatron.{{dynamic_context_parallel,max_seqlen_per_dp_cp_rank,override_ddp_config.{{overlap_*,bucket_size}}}}",
        "{~.ref,critic,reward_model}.{strategy,megatron.*_parallel_size,megatron.*_offload,{megatron,fsdp_config,fsdp}.seed}",
        "~.ref.{{,megatron.}router_replay.mode,megatron.override_transformer_config.moe_{aux,z}_loss_coeff}",
        "critic.{ppo_max_token_len_per_gpu,model.enable_gradient_checkpointing}",
        f"{ANY_OVERRIDE}.{{*_fusion,use_fused_*,use_flash_attn,use_naive_l2norm,attention_backend,persist_layer_norm}}",
        f"{ANY_OVERRIDE}.{{moe_grouped_gemm,moe_enable_deepep,moe_*dispatcher_*,moe_shared_expert_overlap,moe_layer_recompute}}",
        f"{ANY_OVERRIDE}.{{num_layers_in_*,account_for_*,pipeline_model_parallel_layout,deallocate_pipeline_outputs}}",
        f"{ANY_OVERRIDE}.{{sequence_parallel,context_parallel_*,cp_comm_type,tp_comm_*,overlap_*,batch_p2p_comm}}",
        f"{ANY_OVERRIDE}.{{recompute_*,use_distributed_optimizer,use_cpu_initialization,dsa_indexer_use_sparse_loss}}",
        "critic.optim.override_optimizer_config.optimizer_cpu_offload",
        f"{OPTIM}.override_optimizer_config.{{optimizer_offload_fraction,overlap_*,use_torch_optimizer_for_cpu_offload,foreach,fused}}",
        f"{OPTIM}.{{,override_optimizer_config.}}use_precision_aware_optimizer",
        "*.{fsdp_config,fsdp}.{*_offload,offload_policy,fsdp_size,reshard_after_forward,forward_prefetch,wrap_policy.*}",
        "*.{fsdp_config,fsdp}.{strategy,use_orig_params,forward_only,use_no_sync_*}",
        "~.{hybrid_engine,model.lora.merge,model.lora.a2a_experimental}",
        "*.{trust_remote_code,override_config.attn_implementation,override_config._attn_implementation}",
        f"~.rollout.engine_kwargs.*.{{{SERVER_OPTIONS}}}",
        "~.rollout.{mode,enforce_eager,free_cache_engine,enable_chunked_prefill,enable_prefix_caching,load_format}",
        "~.rollout.{max_num_*,cudagraph_capture_sizes,layered_summon,multi_stage_wake_up,enable_sleep_mode}",
        "~.rollout.{calculate_log_probs,disable_log_stats,checkpoint_engine.*,update_weights_bucket_megabytes}",
        "~.rollout.{{data,pipeline_model,moe_tensor}_parallel_size,nnodes,n_gpus_per_node,disaggregation.*}",
        "~.rollout.{agent.num_workers,multi_turn.tokenization_sanity_check_mode,trace.*,prometheus.*}",
        "~.rollout.{skip_tokenizer_init,scheduling_policy,standalone_gpu_memory_utilization,moe_load_balance_metrics_interval}",
        "~.rollout.{enable_rollout_routing_replay,limit_images}",
        "data.{val_batch_size,{,dataloader_}num_workers,filter_overlong_prompts_workers,validation_shuffle}",
        "data.{return_raw_chat,return_raw_input_ids,return_full_prompt,return_multi_modal_inputs,pad_mode,balance_dp_token}",
        "{,reward.}reward_model.{rollout.*,enable_resource_pool,n_gpus_per_node,nnodes,num_workers}",
        "reward_model.{use_reward_loop,launch_reward_fn_async}",
        f"{OVERLONG}.log",
        "distillation.{n_gpus_per_node,nnodes,teacher_models.*.num_replicas,distillation_loss.*chunked_topk*}",
        f"{TEACHER_SERVER}.{{name,gpu_memory_utilization,*_parallel_size,max_*,*_length,load_format,limit_images}}",
        f"{TEACHER_SERVER}.{{enforce_eager,cudagraph_*,free_cache_engine,enable_*,disable_log_stats,skip_tokenizer_init}}",
        f"{TEACHER_SERVER}.engine_kwargs.*.{{{SERVER_OPTIONS}}}",
        "algorithm.filter_groups.max_inflight_gen_batches",
        "async_training.{use_trainer_do_validate,use_dynamic_resource_scheduling,dynamic_schedule_*,concurrent_samples_per_replica}",
        "trainer.{balance_batch,log_val_generations,rollout_data_dir,validation_data_dir,device,max_critic_ckpt_to_keep}",
        "trainer.{use_legacy_worker_impl,use_v1,worker_env.*,esi_redundant_time,ray_wait_*,del_local_ckpt_after_load,profile_*}",
        "{ray_kwargs,ray_init,global_profiler,transfer_queue}.*",
        # The rest tune what is refused when it is turned on.
        "{*.qat,*.mtp,algorithm.pf_ppo,skip,{,reward.,reward_model.}sandbox_fusion,trainer.v1.{colocate,separate}_async}.*",
        f"{OPTIM}.{{muon_*,lr_wsd_*}}",
        "{~.actor.policy_loss.dro_beta,~.model.lora.dropout_position,reward.reward_manager.module.name}",
        "{critic.model.{lora_alpha,target_modules,exclude_modules,lora.*},trainer.v1.sampler.max_off_policy_*}",
    )
)
