"""Estimators and losses on cases worked out from their formulas, and in whole steps."""

import math

import oracle
import pytest
import torch
from support import CP2, DP2, ONE, assert_same_tensors, flags, in_turn

from archspan.algorithms import kl
from archspan.algorithms.advantages import ESTIMATORS, Rollouts
from archspan.algorithms.aggregation import token_weights
from archspan.algorithms.estimation import estimate
from archspan.algorithms.losses import LOSSES, Tokens, value_loss
from archspan.config.algorithm import AlgorithmConfig
from archspan.config.schema import OptimConfig
from archspan.errors import UserError
from archspan.trainer.updates import learning_rate


def rollouts(scores, lengths, groups, greedy_scores=None, mask=None, values=None):
    scores, lengths = torch.tensor(scores, dtype=torch.float64), torch.tensor(lengths)
    mask = torch.ones(int(lengths.sum())) if mask is None else torch.tensor(mask)
    rewards = torch.zeros(len(mask), dtype=torch.float64).index_put([lengths.cumsum(0) - 1], scores)
    return Rollouts(
        scores,
        lengths,
        torch.stack([row.sum() for row in mask.split(lengths.tolist())]),
        torch.tensor(groups),
        greedy_scores and torch.tensor(greedy_scores),
        load_rewards=lambda: rewards,
        load_mask=lambda: mask,
        load_values=values and (lambda: torch.tensor(values)),
    )


# Two interleaved groups of different sizes: scores (1, 2, 6) with mean 3 and variance 7; and (5, 5).
BATCH = rollouts([1, 5, 2, 5, 6], [1, 2, 1, 2, 2], [0, 1, 0, 1, 0], greedy_scores=[2, 4, 2, 4, 2])
ROOT7 = math.sqrt(7)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("grpo", {}, [-2 / ROOT7, 0, -1 / ROOT7, 0, 3 / ROOT7]),
        ("grpo", {"normalize_by_std": False}, [-2, 0, -1, 0, 3]),
        ("grpo_passk", {}, [0, 0, 0, 0, 4 / ROOT7]),
        ("rloo", {}, [1 - 4, 0, 2 - 3.5, 0, 6 - 1.5]),
        ("opo", {}, [1 - 3.75, 0, 2 - 3.75, 0, 6 - 3.75]),
        ("remax", {}, [-1, 1, 0, 1, 4]),
        ("gpg", {}, [-2 * 5 / 3, 0, -5 / 3, 0, 5]),
        # The eight tokens hold -2, 0, 0, -1, 0, 0, 3, 3: mean 3/8, variance 25/8.
        ("reinforce_pp_baseline", {}, [(x - 3 / 8) / math.sqrt(25 / 8) for x in (-2, 0, -1, 0, 3)]),
        # Their returns are 1, 2.5, 5, 2, 2.5, 5, 3, 6: mean 27/8, variance 171/56.
        ("reinforce_pp", {"gamma": 0.5}, [(x - 27 / 8) / math.sqrt(171 / 56) for x in (1, 2.5, 2, 2.5, 3)]),
    ],
)
def test_estimator(name, options, expected):
    assert ESTIMATORS[name](BATCH, AlgorithmConfig(**options))[:, 0].tolist() == pytest.approx(
        expected, abs=1e-5
    )


def test_gae_steps_over_tool_output():
    batch = rollouts([2], [3], [0], mask=[1, 0, 1], values=[1, 99, 0.5])
    config = AlgorithmConfig(advantage="gae", gamma=0.9, lam=0.5)
    last = 2 - 0.5
    first = (0.9 * 0.5 - 1) + 0.45 * last
    assert estimate(batch, config).value_targets[::2].tolist() == pytest.approx([first + 1, last + 0.5])
    assert ESTIMATORS["gae"](batch, config)[0].tolist() == pytest.approx([-(0.5**0.5), 0, 0.5**0.5])


@pytest.mark.parametrize("name", ["grpo", "grpo_passk", "rloo", "opo", "gpg"])
def test_equal_rewards_give_exactly_zero(name):
    assert not ESTIMATORS[name](rollouts([0.1] * 7, [1, 2, 3, 1, 2, 3, 7], [0] * 7), AlgorithmConfig()).any()


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


# Two sequences of two tokens, with advantages 1 and -1. Their geometric mean ratios are 1 and 1.5.
RATIOS, ADVANTAGES = [2, 0.5, 4.5, 0.5], [1, 1, -1, -1]
GATES = [sigmoid(t * (r - 1)) for t, r in zip((1, 1, 1.05, 1.05), RATIOS, strict=True)]
UP, DOWN = math.sqrt(math.exp(0.3) * 0.5), math.sqrt(4.5 * math.exp(-0.2))


@pytest.mark.parametrize(
    ("name", "losses", "gradients"),
    [
        ("ppo", [-1.3, -0.5, 3, 0.8], [0, -0.5, 0, 0]),
        ("gspo", [-1, -1, 1.5, 1.5], [-1, -1, 1.5, 1.5]),
        ("cispo", [1.3, 0.8, -1.3, -0.8], [-1.3, -0.8, 1.3, 0.8]),
        ("pg", [1, 1, -1, -1], [-1, -1, 1, 1]),
        (
            "sapo",
            [-a * g * 4 / t for a, g, t in zip(ADVANTAGES, GATES, (1, 1, 1.05, 1.05), strict=True)],
            [-a * 4 * g * (1 - g) * r for a, g, r in zip(ADVANTAGES, GATES, RATIOS, strict=True)],
        ),
        ("geo_mean", [-UP, -UP, DOWN, DOWN], [0, -UP, DOWN, 0]),
    ],
)
def test_loss(name, losses, gradients):
    logprobs = torch.full((4,), -1.0, requires_grad=True)
    tokens = Tokens(
        logprobs,
        -1 - torch.tensor(RATIOS).log(),
        torch.tensor(ADVANTAGES).float(),
        torch.ones(4),
        torch.tensor([0, 0, 1, 1]),
    )
    loss, _ = LOSSES[name](tokens, AlgorithmConfig(clip_high=0.3))
    loss.sum().backward()
    assert loss.tolist() == pytest.approx(losses, abs=1e-5)
    assert logprobs.grad.tolist() == pytest.approx(gradients, abs=1e-5)


def test_value_loss():
    loss, clipped = value_loss(torch.tensor([2.0, 2.0]), torch.zeros(2), torch.tensor([3.0, 0.0]), 0.5)
    assert (loss.tolist(), clipped.tolist()) == ([2.5**2 / 2, 2], [True, False])


@pytest.mark.parametrize(
    ("name", "expected"), [("k1", -0.5), ("abs", 0.5), ("k2", 0.125), ("k3", math.exp(0.5) - 1.5)]
)
def test_kl_estimator(name, expected):
    assert kl.estimate(torch.tensor(-1.0), torch.tensor(-0.5), name).item() == pytest.approx(expected)


AGGREGATIONS = {
    "token-mean": [1 / 8, 1 / 8],
    "token-sum": [1, 1],
    "seq-mean-token-sum": [1 / 2, 1 / 2],
    "seq-mean-token-sum-norm": [1 / 20, 1 / 20],
    "seq-mean-token-mean": [1 / 2, 1 / 14],
}


@pytest.mark.parametrize("name", AGGREGATIONS)
def test_aggregation(name):
    assert token_weights([1, 7], name, 10) == pytest.approx(AGGREGATIONS[name])


def test_cosine_schedule():
    config = OptimConfig(lr=1, warmup_steps=0.34, schedule="cosine", min_lr_ratio=0.2)
    assert [learning_rate(config, step, 6) for step in (1, 2, 3, 5)] == pytest.approx([0.5, 1, 1, 0.6])


@pytest.mark.parametrize(("number", "layout"), in_turn(range(9), [DP2, CP2]), ids=str)
def test_no_budget_or_layout_changes_an_update(job, shared_ranks, number, layout):
    """Every aggregation, and what test_methods.py leaves of the estimators and losses.

    The second pass has ratios far from 1, so the clips act.
    """
    choices = {"advantage": ESTIMATORS, "loss": list(LOSSES)[:6], "aggregation": AGGREGATIONS}
    options = [f"algorithm.{key}={list(names)[number % len(names)]}" for key, names in choices.items()]
    options += [
        "trainer.epochs_per_step=2",
        "optim.lr=3e8",
        "optim.eps=1e9",
        "optim.weight_decay=0",
        "algorithm.importance=sequence",
    ]
    options += ["algorithm.entropy_coef=0.01", "algorithm.kl_coef=0.01"] * (number % 2)
    whole = job.train(*options, *flags(ONE), name="whole")
    split = job.train(*options, *flags(layout), "engine.max_tokens_per_microbatch=40", name="split")
    assert abs(whole.column("actor/ppo_kl")[0]) > 1e-3
    assert split.column("actor/grad_norm") == pytest.approx(whole.column("actor/grad_norm"), rel=1e-4)
    assert_same_tensors(whole.model, split.model, 1e-5)


def test_entropy_bonus(job, model):
    job.reward("def compute_score(**_): return 1")
    run, theirs = job.train("algorithm.entropy_coef=0.7", *oracle.PLAIN_DESCENT), oracle.load(model("llama"))
    every = torch.cat([oracle.all_logprobs(theirs, episode) for episode in run.episodes()])
    (0.7 * (every.exp() * every).sum(1).mean()).backward()
    oracle.assert_descended(run, theirs)


def test_later_updates_of_a_step_use_the_old_policy(job, model):
    run, initial = job.train("trainer.updates_per_step=3", "optim.lr=0.01"), oracle.load(model("llama"))
    for episode in run.episodes():
        torch.testing.assert_close(
            torch.tensor(episode["logprobs"]), oracle.logprobs(initial, episode), atol=1e-4, rtol=0
        )
    assert run.column("actor/clip_fraction")[0] > 0


def test_a_step_without_signal_computes_almost_nothing(job):
    job.reward("def compute_score(**_): return 0.1")
    run = job.train()
    assert (run.column("actor/grad_norm"), run.column("actor/tokens")) == ([0], [0])
    assert (
        sum(episode["logprobs"] is not None for episode in run.episodes()) == 1
    )  # the sampler is still checked


def test_dynamic_sampling_fills_the_batch_and_long_responses_are_penalised(job):
    job.rows([{"prompt": f"row {n}", "answer": "x" if n % 3 == 0 else "flat"} for n in range(12)])
    run = job.train(
        "algorithm.dynamic_sampling=score",
        "data.shuffle=false",
        "algorithm.overlong_buffer=4",
        "algorithm.overlong_penalty=2",
        "trainer.steps=2",
    )
    assert [[episode["row"] for episode in run.episodes(step)[::3]] for step in (1, 2)] == [
        [0, 3, 6],
        [9, 0, 3],
    ]
    for episode in run.episodes():
        penalty = 2 * max(0, len(episode["response_ids"]) - 3) / 4
        assert episode["reward"] == pytest.approx(episode["reward_metrics"]["score"] - penalty)


@pytest.mark.parametrize("layout", [DP2], ids=str)
def test_a_users_estimator_and_loss(job, model, shared_ranks, layout):
    own = job.file(
        "own.py",
        "def advantage(batch, config): return batch.per_token(batch.scores)\n"
        "def loss(tokens, config): return -tokens.advantages * tokens.logprobs**2, 0 * tokens.mask\n",
    )
    run, theirs = (
        job.train(
            f"algorithm.advantage={own}", f"algorithm.loss={own}:loss", *oracle.PLAIN_DESCENT, *flags(layout)
        ),
        oracle.load(model("llama")),
    )
    torch.cat([-e["reward"] * oracle.logprobs(theirs, e) ** 2 for e in run.episodes()]).mean().backward()
    oracle.assert_descended(run, theirs)


def test_a_group_estimator_needs_a_group(job):
    with pytest.raises(UserError, match="samples_per_prompt"):
        job.train("rollout.samples_per_prompt=1")
