import shlex

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from support import Command, Run, slow

from archspan.config.load import validate
from archspan.config.schema import Config
from archspan.errors import UserError
from archspan.verl.rewards import by_data_source
from archspan.verl.translate import translate

BASE = "data.train_files=a.parquet ~.model.path=m "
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
            "trainer.default_local_dir='/x/${trainer.project_name}' data.max_response_length='${data.max_prompt_length}' data.max_prompt_length=9",
            {"trainer.output_dir": "/x/verl_examples", "rollout.max_new_tokens": 9},
        ),
    ],
)
def test_meanings_and_defaults(line, expected):
    assert {key: native(line)[key] for key in expected} == expected


@pytest.mark.parametrize(
    "override",
    [
        "~.actor.megatron.use_mbridge=False",
        "~.actor.policy_loss.loss_mode=clip_cov",
        "algorithm.adv_estimator=gdpo",
        "~.actor.kl_loss_type=k3+ ~.actor.use_kl_loss=True",
        "~.actor.made_up=1",
        "+~.actor.megatron.override_transformer_config.moe_aux_loss_coeff=0.1",
        "+~.model.override_config.rope_theta=1",
        "critic.ppo_epochs=3",
        "~.actor.ppo_mini_batch_size=100",
        "data.train_batch_size=many",
        "algorithm.rollout_correction.bypass_mode=True",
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
        config["trainer.steps"],
        config["trainer.epochs"],
        config["trainer.trackers"],
        config["parallel.vpp"],
    ) == (9, None, ["wandb"], 2)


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


def test_the_data_source_picks_the_reward():
    assert by_data_source("openai/gsm8k", "#### 5", "5") == 1
    assert by_data_source("math_dapo", "Answer: 5", "5") == {"score": 1, "acc": 1}
    assert by_data_source("math_dapo", "so it may be 5", "5") == {"score": -1, "acc": 0}
    assert by_data_source("aime24", "Answer: 6", "5") == {"score": -1, "acc": 0}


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
        ("~.rollout.expert_parallel_size=8 ~.rollout.data_parallel_size=4", r"expert_parallel_size \(8\)"),
        ("~.rollout.quantization=torchao", "quantization=torchao is not supported"),
        ("~.rollout.quantization=fp8 ~.rollout.name=sglang", "quantization needs .*name=vllm"),
    ],
)
def test_a_replica_that_cannot_be_built_is_refused(line, message):
    with pytest.raises(UserError, match=message):
        native("~.rollout.name=vllm " + line)
