"""Where two methods meet."""

import pytest
import torch
from support import EP2, flags

from archspan.algorithms.distillation import LOGPROBS, TeacherTerm
from archspan.algorithms.objectives import PolicyObjective
from archspan.config.algorithm import AlgorithmConfig
from archspan.config.teacher import TeacherConfig
from archspan.recipes import load_rl
from archspan.workers.roles import roles_of


def test_replay_with_an_estimator_that_reads_the_episodes(job):
    run = job.train("rollout.router_replay=true", "algorithm.advantage=reinforce_pp", model="qwen3-moe")
    assert run.column("actor/routes_replayed") == [1] and run.column("actor/grad_norm")[0] > 0


@pytest.mark.slow
def test_a_loss_without_a_ratio_gets_weights_for_stale_samples(job):
    options = ("algorithm.loss=pg", "algorithm.old_logprobs=sampler", "rollout.max_staleness=1")
    run = job.train(*options, "trainer.steps=3", "trainer.max_logprob_gap=9")
    assert max(abs(weight - 1) for weight in run.column("actor/importance_weight")) > 1e-4


@pytest.mark.parametrize(
    ("old", "importance"), [("sampler", "token"), ("sampler", "none"), ("trainer", "token")]
)
def test_the_teachers_gradient_is_corrected_once(old, importance):
    logprobs, weight = torch.tensor([-1.0], requires_grad=True), torch.tensor([1.1])
    batch = {name: torch.ones(1) for name in ("mask", "loss_weights", "entropy")} | {
        "logprobs": logprobs,
        "rollout_logprobs": -1 - weight.log(),
        LOGPROBS: torch.tensor([-3.0]),
        "advantages": torch.zeros(1),
        "sequence": torch.zeros(1, dtype=torch.long),
    }
    config, teacher = AlgorithmConfig(loss="pg", old_logprobs=old), TeacherTerm(TeacherConfig(path="any"))
    loss, sums = PolicyObjective(config, importance=importance, teacher=teacher)(batch)
    loss.backward()
    torch.testing.assert_close(logprobs.grad, 2 * weight)
    assert sums["mean/teacher_kl"] == 2


def test_a_reward_that_is_only_reported_drops_no_episode(job, model):
    job.reward("def compute_score(ground_truth):\n    return 1 / (int(ground_truth) % 2)")
    run = job.train(
        f"teacher.path={model('qwen3')}", "teacher.use_reward=false", "trainer.prompts_per_step=10"
    )
    assert sorted(episode["reward"] for episode in run.episodes()) == [0] * 15 + [1] * 15
    assert all(episode["logprobs"] for episode in run.episodes())


def test_a_dense_teacher_of_a_policy_with_experts(job, model):
    options = [f"model.path={model('qwen3-moe')}", f"teacher.path={model('qwen3')}", *flags(EP2)]
    actor, teacher = roles_of(load_rl(job.config, options)).values()
    assert (actor.layout.ep, teacher.layout.ep, teacher.layout.ranks) == (2, 1, 2)
