import shlex

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from support import Command, Run, slow, write_lines

from archspan.config.load import validate
from archspan.config.schema import Config, SftConfig
from archspan.errors import UserError
from archspan.verl.translate import translate

BASE = "data.train_files=a.parquet ~.model.path=m "
OVERRIDE = "+~.actor.megatron.override_transformer_config"
CORRECTION = "algorithm.rollout_correction"
TEACHER = "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=t"
DASHBOARD = """
critic/score/mean critic/rewards/max critic/advantages/min actor/pg_loss actor/pg_clipfrac actor/ppo_kl actor/entropy
actor/grad_norm actor/lr response_length/mean response_length/clip_ratio timing_s/gen timing_s/reward timing_s/old_log_prob
timing_s/ref timing_s/update_actor timing_s/update_weights timing_s/step perf/throughput perf/mfu/actor
training/global_step val-core/toy/acc/mean@1
"""


def words(line):
    return shlex.split(line.replace("~.", "actor_rollout_ref."))


def native(line):
    def flat(values, prefix=""):
        for key, value in values.items():
            yield from flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    return dict(flat(translate(words(BASE + line))[0].model_dump(mode="json")))


@pytest.mark.parametrize(
    ("line", "more"),
    [
        slow(
            "--config-path=config --config-name='ppo_megatron_trainer.yaml' algorithm.adv_estimator=grpo ~.rollout.n=3 "
            "~.actor.use_kl_loss=True ~.actor.megatron.tensor_model_parallel_size=2 trainer.n_gpus_per_node=2 "
            "~.actor.megatron.use_mbridge=True custom_reward_function.path=REWARD +custom_reward_function.reward_kwargs.scale=2",
            "actor/kl_loss",
        ),
        (
            "model_engine=megatron algorithm.use_kl_in_reward=True critic.optim.lr=1e-4 trainer.n_gpus_per_node=1 "
            "reward.custom_reward_function.path=REWARD +reward.custom_reward_function.reward_kwargs={scale:2}",
            "critic/vf_loss",
        ),
    ],
    ids=["grpo", "ppo"],
)
def test_a_launch_script_runs(job, model, line, more):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"q{n}"}],
            "data_source": "toy",
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(n)},
            "extra_info": {"index": n},
        }
        for n in range(8)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), job.folder / "a.parquet")
    reward = job.reward(
        "def compute_score(data_source, solution_str, ground_truth, extra_info, scale):\n    return {'score': scale * len(solution_str), 'acc': 1}"
    )
    line = line.replace("REWARD", str(reward)) + (
        f" data.train_files=\"['a.parquet']\" data.val_files=a.parquet ~.model.path={model('qwen2')} data.train_batch_size=4"
        " ~.actor.ppo_mini_batch_size=2 data.max_response_length=6 ~.rollout.name=builtin trainer.total_epochs=1"
        " trainer.test_freq=1 trainer.logger='[\"console\"]' ~.rollout.log_prob_micro_batch_size_per_gpu=4 +archspan.reward.workers=1"
    )
    assert (
        "no effect here: actor_rollout_ref.rollout.log_prob_micro"
        in Command("verl", *words(line), cwd=job.folder).finish()
    )
    run = Run(job.folder / "checkpoints/verl_examples/gsm8k")
    assert run.column("step") == [0, 1, 2]
    assert {*DASHBOARD.split(), more} <= run.metrics[-1].keys()


def test_print_config_gives_the_equal_yaml():
    assert (
        validate(Config, yaml.safe_load(Command("verl", "--print-config", *words(BASE)).finish()))
        == translate(words(BASE))[0]
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "",
            {
                "algorithm.advantage": "gae",
                "trainer.prompts_per_step": 1024,
                "trainer.updates_per_step": 4,
                "trainer.epochs": 30,
                "parallel.dp": 8,
                "rollout.samples_per_prompt": 1,
                "data.overlong": "error",
                "algorithm.kl_coef": 0,
                "critic.optim.lr": 1e-5,
                "engine.backend": "fsdp",
                "trainer.trackers": [],
            },
        ),
        (
            "~.actor.strategy=fsdp2 ~.actor.fsdp_config.param_offload=True ~.actor.grad_clip=0.5",
            {"engine.backend": "fsdp", "optim.clip_grad": 0.5},
        ),
        (
            "~.actor.use_kl_loss=True",
            {"algorithm.kl_coef": 0.001, "algorithm.kl_estimator": "k3", "algorithm.kl_in": "loss"},
        ),
        (
            "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.type=adaptive",
            {"algorithm.kl_estimator": "k1", "algorithm.kl_target": 0.1},
        ),
        (
            "trainer.nnodes=2 ~.actor.megatron.pipeline_model_parallel_size=2 ~.actor.megatron.context_parallel_size=2 ~.actor.megatron.grad_offload=True",
            {
                "parallel.dp": 4,
                "cluster.address": "auto",
                "engine.backend": "megatron",
                "engine.offload": ["gradients"],
            },
        ),
        (
            "model_engine=megatron +~.actor.megatron.override_transformer_config.recompute_granularity=full",
            {"engine.recompute": True},
        ),
        (
            "model_engine=megatron +~.actor.optim.override_optimizer_config.optimizer_cpu_offload=True",
            {"engine.optimizer_on": "host", "engine.recompute": False},
        ),
        (
            "~.rollout.n=2 ~.actor.clip_ratio_high=0.28 algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc +reward_model.reward_kwargs.overlong_buffer_cfg={enable:True,len:64,penalty_factor:1.0}",
            {
                "algorithm.clip_high": 0.28,
                "algorithm.clip_low": 0.2,
                "algorithm.dynamic_sampling": "acc",
                "algorithm.overlong_buffer": 64,
            },
        ),
        (
            "~.model.lora.rank=8 ~.model.lora.target_modules=[linear_qkv]",
            {"model.lora.alpha": 32, "model.lora.targets": ["q_proj", "k_proj", "v_proj"]},
        ),
        (
            "~.actor.optim.lr=2e-6 ~.actor.optim.lr_decay_style=cosine ~.actor.optim.min_lr=1e-6 ~.actor.optim.lr_warmup_steps=7",
            {"optim.min_lr_ratio": 0.5, "optim.schedule": "cosine", "optim.warmup_steps": 7},
        ),
        (
            "~.rollout.name=sglang ~.rollout.multi_turn.tool_config_path=/t.yaml ~.rollout.multi_turn.max_assistant_turns=5 ~.rollout.agent.default_agent_loop=tool_agent",
            {
                "rollout.backend": "sglang",
                "rollout.tools": ["/t.yaml"],
                "rollout.max_turns": 5,
                "rollout.agent": "tools",
                "rollout.servers.tp": 2,
            },
        ),
        (
            "~.rollout.response_length=64 ~.rollout.prompt_length=512 ~.rollout.max_model_len=576 trainer.critic_warmup=3",
            {"rollout.max_new_tokens": 64, "critic.warmup_steps": 2, "optim.decay_vectors": True},
        ),
        (
            f"model_engine=megatron ~.actor.megatron.router_replay.mode=R3 {OVERRIDE}.moe_z_loss_coeff=0.1",
            {
                "rollout.router_replay": True,
                "engine.megatron.moe_z_loss_coeff": 0.1,
                "optim.decay_vectors": False,
            },
        ),
        (
            f"{CORRECTION}={{rollout_is:token,rollout_is_batch_normalize:true}} {CORRECTION}.rollout_is_threshold=0.4_3.0 "
            f"{CORRECTION}.rollout_rs=\"'seq_sum_k1,token_k3'\" {CORRECTION}.rollout_rs_threshold=4",
            {
                "algorithm.importance_bounds": [0.4, 3],
                "algorithm.importance_normalize": True,
                "algorithm.rejection.seq_sum_k1": [0.25, 4],
                "algorithm.rejection.token_k3": 4,
            },
        ),
        (
            f"{CORRECTION}={{rollout_is:token,bypass_mode:true}}",
            {"algorithm.old_logprobs": "sampler", "algorithm.loss": "ppo", "algorithm.importance": "none"},
        ),
        (
            f"{CORRECTION}={{rollout_is:token,bypass_mode:true,loss_type:reinforce}}",
            {"algorithm.old_logprobs": "sampler", "algorithm.loss": "pg", "algorithm.importance": "token"},
        ),
        (
            f"{TEACHER} distillation.distillation_loss={{distillation_loss_coef:0.5,log_prob_min_clamp:-5}}",
            {"teacher.path": "t", "teacher.estimator": "k3", "teacher.coef": 0.5, "teacher.temperature": 1},
        ),
        (
            f"{TEACHER} algorithm.adv_estimator=grpo distillation.distillation_loss={{loss_mode:forward_kl_topk,"
            "use_task_rewards:false,distillation_loss_coef:0.5,log_prob_min_clamp:-5}",
            {"teacher.top_k": 32, "teacher.min_logprob": -5, "teacher.coef": 1, "teacher.use_reward": False},
        ),
        (
            "distillation.enabled=True +distillation.teacher_models={a:{key:x,model_path:p},b:{key:z,model_path:q}}",
            {"teacher.path": None, "teacher.by_source.x.path": "p", "teacher.by_source.z.path": "q"},
        ),
        ("~.model.lora_adapter_path=adapter", {"model.path": "adapter", "reference.path": "m"}),
        ("~.model.lora.rank=4", {"model.lora.init": "xavier", "model.lora.targets": None}),
        (
            "trainer.total_training_steps=9 +archspan.trainer.steps=2",
            {"trainer.steps": 2, "trainer.epochs": None},
        ),
        (
            "~.rollout.name=vllm rollout.nnodes=2 rollout.n_gpus_per_node=4",
            {
                "rollout.max_staleness": 1,
                "rollout.servers.placement": "separate",
                "rollout.servers.replicas": 4,
                "algorithm.old_logprobs": "sampler",
            },
        ),
        (
            "--config-name=fully_async_ppo_megatron_trainer data.train_batch_size=0 ~.actor.ppo_mini_batch_size=5 "
            "async_training={require_batches:2,trigger_parameter_sync_step:3,staleness_threshold:1.5} "
            f"rollout.total_rollout_steps=310 ~.actor.optim.lr_warmup_steps=12 {CORRECTION}.bypass_mode=False",
            {
                "engine.backend": "megatron",
                "trainer.prompts_per_step": 30,
                "trainer.updates_per_step": 6,
                "trainer.max_steps": 10,
                "rollout.max_staleness": 2,
                "optim.warmup_steps": 4,
                "algorithm.old_logprobs": "trainer",
            },
        ),
        (
            "trainer.default_local_dir='/x/${trainer.project_name}' data.max_response_length='${data.max_prompt_length}' data.max_prompt_length=9",
            {"trainer.output_dir": "/x/verl_examples", "rollout.max_new_tokens": 9},
        ),
    ],
)
def test_meanings_and_defaults(line, expected):
    values = native(line)
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("model_engine=megatron ~.actor.optim.betas=[0.9,0.95]", "optim.betas on Megatron"),
        ("~.actor.grad_clip=0.5", "ignores actor_rollout_ref.actor.grad_clip"),
        ("~.actor.freeze_vision_tower=True", "ignores actor_rollout_ref.actor.freeze_vision_tower"),
        ("~.rollout.val_kwargs={do_sample:false,temperature:1}", "Validation is greedy"),
        (
            "+reward.reward_kwargs.overlong_buffer_cfg={enable:True,len:8,penalty_factor:1}",
            "naive reward manager",
        ),
        ("~.actor.policy_loss.loss_mode=geo_mean", "each micro-batch's mean"),
        ("~.actor.ppo_mini_batch_size=512", "whole groups"),
        (f"{OVERRIDE}.moe_aux_loss_coeff=0.1", "unless moe_router_load_balancing_type"),
        ("~.actor.fsdp_config.model_dtype=bf16", "master weights"),
        ("~.rollout.name=vllm ~.rollout.expert_parallel_size=8", "its own 2 GPUs"),
    ],
)
def test_a_difference_is_said_only_where_it_applies(line, note):
    plain = BASE + "~.actor.ppo_mini_batch_size=1024 "
    assert note in " ".join(translate(words(plain + line))[1])
    assert note not in " ".join(translate(words(plain))[1])


def test_each_seed_changes_ours():
    lines = ("", "data.seed=1", "data.seed=1 ~.rollout.seed=2", "data.seed=1 ~.rollout.seed=3")
    assert len({native(line)["trainer.seed"] for line in lines}) == len(lines)


def test_an_adapter_of_another_model_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "other"}')
    with pytest.raises(UserError, match="an adapter of other"):
        native(f"~.model.lora_adapter_path={tmp_path}")


def test_the_sft_trainer_has_its_own_keys_and_defaults():
    line = "data.train_files=a.parquet model.path=m engine=megatron engine.tensor_model_parallel_size=2 "
    config, _ = translate(words(line + "data.max_length=99 data.messages_key=chat"))
    assert isinstance(config, SftConfig)
    assert (config.parallel.dp, config.parallel.tp, config.optim.lr) == (1, 2, 1e-3)
    assert (config.data.max_prompt_tokens, config.data.prompt_key) == (99, "chat")
    assert (config.trainer.epochs, config.trainer.prompts_per_step) == (4, 256)
    assert translate(words(f"--nproc_per_node 8 -m verl.trainer.sft_trainer {line}"))[0].parallel.dp == 4
    with pytest.raises(UserError, match=r"^model.mtp.enable=True is not"):
        translate(words(line + "model.mtp.enable=True"))
    with pytest.raises(UserError, match=r"belong to verl.trainer.sft_trainer"):
        translate(words(f"verl.trainer.main_ppo {line}"))


@pytest.mark.parametrize(
    "override",
    [
        "~.actor.megatron.use_mbridge=False",
        "~.actor.policy_loss.loss_mode=dro",
        "algorithm.adv_estimator=made_up",
        "~.actor.kl_loss_type=k3+ ~.actor.use_kl_loss=True",
        "~.actor.made_up=1",
        "+~.actor.megatron.override_transformer_config.moe_expert_capacity_factor=1.0",
        "+~.model.override_config.rope_theta=1",
        "critic.ppo_epochs=3",
        "~.actor.ppo_mini_batch_size=100",
        "data.train_batch_size=many",
        "algorithm.rollout_correction.rollout_rs_threshold=low algorithm.rollout_correction.rollout_rs=token_k1",
        "algorithm.rollout_correction.rollout_rs_threshold=1,2,3 algorithm.rollout_correction.rollout_rs=token_k1",
        "~.actor.megatron.router_replay.mode=R2",
        "~.rollout.max_model_len=600",
        "~.rollout.prompt_length=100",
        "+~.rollout.engine_kwargs.vllm.hf_overrides.rope_theta=1",
        "+~.model.override_config.attention_dropout=0.1",
        "~.model.mtp.enable=True",
        "~.actor.checkpoint.load_contents=[model]",
        "~.actor.optim.lr_decay_steps=7 ~.actor.optim.lr_decay_style=cosine",
        "~.actor.loss_scale_factor=7",
        "trainer.resume_mode=resume_path",
        "distillation.teacher_key=ability",
        "distillation.enabled=True",
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(override):
    with pytest.raises(UserError, match=words(override)[0].partition("=")[0].lstrip("+")):
        native(override)


COMMON = {
    "data": "val_files=v.parquet max_prompt_length=9 filter_overlong_prompts=True truncation=left prompt_key=p image_key=i",
    "trainer": "logger=[console,wandb] project_name=p experiment_name=e save_freq=5 test_freq=5 total_training_steps=9 critic_warmup=1 val_before_train=False resume_mode=disable",
    "algorithm": "gamma=0.9 lam=0.9 norm_adv_by_std_in_grpo=False kl_ctrl.kl_coef=0.1 kl_ctrl.horizon=5 rollout_correction.rollout_is=token",
    "~.model": "use_fused_kernels=True use_remove_padding=True",
    "~.actor": "kl_loss_coef=0.1 entropy_coeff=0.1 clip_ratio_low=0.1 clip_ratio_c=10 loss_agg_mode=token-sum ppo_epochs=2 use_dynamic_bsz=True ppo_max_token_len_per_gpu=99",
    "~.actor.megatron": "pipeline_model_parallel_size=2 virtual_pipeline_model_parallel_size=2 expert_model_parallel_size=2 expert_tensor_parallel_size=1 param_offload=True optimizer_offload=True vanilla_mbridge=False",
    "~.rollout": "temperature=0.6 gpu_memory_utilization=0.6 tensor_model_parallel_size=1 log_prob_micro_batch_size_per_gpu=4 log_prob_use_dynamic_bsz=True",
    "~.ref": "log_prob_max_token_len_per_gpu=9 megatron.tensor_model_parallel_size=2 megatron.param_offload=True megatron.use_mbridge=True",
    "critic": "cliprange_value=0.2 model.path=c ppo_micro_batch_size_per_gpu=4 megatron.pipeline_model_parallel_size=2 log_prob_micro_batch_size_per_gpu=1",
}


def test_the_common_keys_together():
    config = native(
        " ".join(f"{section}.{word}" for section, line in COMMON.items() for word in line.split())
    )
    assert (
        config["trainer.max_steps"],
        config["trainer.epochs"],
        config["trainer.trackers"],
        config["parallel.vpp"],
    ) == (9, 30, ["wandb"], 2)


def test_a_users_config_file_that_builds_on_verls(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [ppo_megatron_trainer, _self_]\ndata: {max_response_length: 33, train_batch_size: 512}\n"
    )
    config = native(f"--config-path {tmp_path} --config-name mine data.train_batch_size=256")
    assert (
        config["engine.backend"],
        config["rollout.max_new_tokens"],
        config["trainer.prompts_per_step"],
    ) == ("megatron", 33, 256)


def test_a_replica_spans_nodes_with_its_experts_in_fp8():
    values = native(
        "~.rollout.name=vllm trainer.nnodes=8 ~.rollout.tensor_model_parallel_size=32 "
        "~.rollout.expert_parallel_size=32 ~.rollout.quantization=fp8"
    )
    found = [values[f"rollout.servers.{key}"] for key in ("tp", "nodes", "ep", "quantization")]
    assert found == [32, 4, True, "fp8"]


def test_one_gpu_cuts_the_default_tp_and_says_so():
    config, notes = translate(words(BASE + "~.rollout.name=vllm trainer.n_gpus_per_node=1"))
    assert config.rollout.servers.tp == 1
    assert "tensor_model_parallel_size is 2, but the job has 1 GPU" in notes[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("~.rollout.tensor_model_parallel_size=32", r"tensor_model_parallel_size \(32\) is more than"),
        ("~.rollout.tensor_model_parallel_size=12 trainer.nnodes=3", "must be a multiple"),
        ("~.rollout.quantization=torchao", "quantization=torchao is not supported"),
        ("~.rollout.quantization=fp8 ~.rollout.name=sglang", "quantization needs .*name=vllm"),
    ],
)
def test_a_replica_that_cannot_be_built_is_refused(line, message):
    with pytest.raises(UserError, match=message):
        native("~.rollout.name=vllm " + line)


@pytest.mark.slow
def test_an_sft_script_runs_until_its_epochs_end(job, model):
    chats = [[{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": "ab"}] for n in range(4)]
    write_lines(job.folder / "chats.jsonl", [{"messages": chat} for chat in chats])
    line = (
        f"--standalone --nproc_per_node=1 -m verl.trainer.sft_trainer model.path={model('qwen2')} "
        "data.train_files=chats.jsonl data.train_batch_size=2 trainer.total_epochs=1 trainer.total_training_steps=5"
    )
    Command("verl", *words(line), cwd=job.folder).finish()
    assert Run(job.folder / "checkpoints/gsm8k-sft/test").column("step") == [1, 2]


def test_the_routers_bias_moves_at_megatrons_default_rate():
    key = "+actor_rollout_ref.actor.megatron.override_transformer_config.moe_router_enable_expert_bias"
    assert native(f" model_engine=megatron {key}=True")["engine.megatron.moe_router_bias_update_rate"] == 1e-3
