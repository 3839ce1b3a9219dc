"""DPPO, GDPO, the token baselines, Clip-Cov, KL-Cov and the corrections for the sampler, against their formulas."""

import math

import oracle
import pytest
import tiny
import torch
from pydantic import ValidationError
from support import CP2, DP2, ONE, TP2, assert_same_tensors, flags
from transformers import TopKLogitsWarper, TopPLogitsWarper

from algorithms import papers
from algorithms.random_batch import REJECTIONS, RandomBatch
from archspan.algorithms.covariance import select
from archspan.config.algorithm import AlgorithmConfig
from archspan.errors import RunError, UserError

BATCH = RandomBatch(0)
TRAINED = BATCH.mask > 0
TOKENS = int(TRAINED.sum())


def flat(column):
    return column[TRAINED].tolist()


def rows(column):
    return [row[mask].tolist() for row, mask in zip(column, TRAINED, strict=True)]


def joined(lists):
    return [value for values in lists for value in values]


def slopes(**options):
    return flat(BATCH.objective(**options)[1] * TOKENS)


def near(values):
    return pytest.approx(values, abs=1e-5)


def test_gdpo():
    parts, counts = [part.tolist() for part in BATCH.parts.values()], TRAINED.sum(1).tolist()
    expected = papers.gdpo(parts, [2, 0.5], BATCH.groups.tolist(), counts)
    found = BATCH.estimated(
        advantage="gdpo", gdpo_reward_keys=list(BATCH.parts), gdpo_reward_weights=[2, 0.5]
    )
    assert [row[0] for row in rows(found)] == near(expected)


def test_the_multi_turn_baseline_steps_over_tool_output():
    expected = papers.token_baseline(rows(BATCH.rewards), rows(BATCH.norms), BATCH.groups.tolist())
    assert flat(BATCH.estimated(advantage="tir_optimal_token_baseline")) == near(joined(expected))


def test_without_tool_output_the_token_baselines_are_one():
    batch = RandomBatch(1)
    batch.mask = batch.is_token.float()
    found = batch.estimated(advantage="optimal_token_baseline")
    assert found.any() and torch.equal(found, batch.estimated(advantage="tir_optimal_token_baseline"))


@pytest.mark.parametrize("name", ["dppo_tv", "dppo_kl"])
def test_dppo(name):
    tokens = zip(flat(BATCH.logprobs), flat(BATCH.old), flat(BATCH.advantages), strict=True)
    expected = [papers.dppo_slope(name, *token, 0.05, 0.1) for token in tokens]
    assert 0 in expected and slopes(loss=name, clip_low=0.05, clip_high=0.1) == near(expected)


def test_kl_cov_penalises_the_largest_covariances():
    covariances = torch.tensor(papers.covariances(flat(BATCH.logprobs), flat(BATCH.advantages)))
    is_top = covariances >= covariances.sort().values[-(TOKENS // 10)]
    moved = (BATCH.logprobs - BATCH.old)[TRAINED]
    expected = 0.7 * moved.sign() * is_top - BATCH.advantages[TRAINED] * moved.exp()
    assert slopes(loss="kl_cov", kl_cov_ratio=0.1, ppo_kl_coef=0.7) == near(expected.tolist())


def test_clip_cov_draws_its_share_from_between_the_bounds():
    options = {"loss": "clip_cov", "clip_cov_ratio": 0.05, "clip_cov_lb": 0.1, "clip_cov_ub": 1.5}
    covariances = papers.covariances(flat(BATCH.logprobs), flat(BATCH.advantages))
    tokens = zip(slopes(**options), slopes(dual_clip=None), covariances, strict=True)
    changed = [(slope, covariance) for slope, plain, covariance in tokens if slope != plain]
    assert len(changed) == TOKENS // 20
    assert all(slope == 0 and 0.1 < covariance < 1.5 for slope, covariance in changed)
    config = AlgorithmConfig(**options)
    first, again, other = (select(BATCH.row(config), config, [seed]) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("rule", REJECTIONS)
def test_rejected_tokens_leave_the_loss_and_stay_in_the_denominator(rule):
    episodes = zip(rows(BATCH.old), rows(BATCH.sampler), strict=True)
    kept = [papers.accepted(rule, REJECTIONS[rule], *episode) for episode in episodes]
    options = {"loss": "pg", "rejection": {rule: REJECTIONS[rule]}}
    expected = -BATCH.advantages[TRAINED] * torch.tensor(joined(kept))
    assert slopes(**options) == near(expected.tolist())
    assert 0 < BATCH.objective(**options)[2]["mean/rejected_fraction"] == joined(kept).count(False) < TOKENS
    shares = torch.tensor([TOKENS / len(kept) / max(1, sum(row)) for row in kept for _ in row])
    assert slopes(**options, aggregation="seq-mean-token-mean") == near((expected * shares).tolist())


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_importance_weights(level):
    logs = rows(BATCH.old - BATCH.sampler)
    ratios = torch.tensor([math.exp(x if level == "token" else sum(row)) for row in logs for x in row])
    plain, options = -BATCH.advantages[TRAINED], {"loss": "pg", "importance": level}
    capped = ratios.clamp(max=1.3)
    assert slopes(**options, importance_cap=1.3) == near((plain * capped).tolist())
    is_inside = (ratios > 0.6) & (ratios < 1.3)
    assert slopes(**options, importance_bounds=(0.6, 1.3)) == near((plain * ratios * is_inside).tolist())
    mean = capped.mean() if level == "token" else capped[TRAINED.sum(1).cumsum(0) - 1].mean()
    assert slopes(**options, importance_cap=1.3, importance_normalize=True) == near(
        (plain * capped / mean).tolist()
    )


def test_the_ratio_against_the_sampler():
    expected = -BATCH.advantages * (BATCH.logprobs - BATCH.sampler).exp()
    assert slopes(old_logprobs="sampler", clip_low=1, clip_high=99, dual_clip=None) == near(flat(expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"advantage": "gdpo"}, "needs algorithm.gdpo_reward_keys"),
        ({"gdpo_reward_keys": ["a"]}, "applies only"),
        ({"advantage": "gdpo", "gdpo_reward_keys": ["a"], "gdpo_reward_weights": [1, 2]}, "for each"),
        ({"advantage": "gdpo", "gdpo_reward_keys": ["a"], "kl_coef": 1, "kl_in": "reward"}, "kl_in=loss"),
        ({"rejection": {"token_k1": 2}}, "two bounds"),
        ({"rejection": {"token_k3": [1, 2]}}, "one upper limit"),
        ({"rejection": {"token_k1": [2, 1]}}, "lower bound first"),
        ({"importance_bounds": [1, 2]}, "token or sequence"),
        ({"old_logprobs": "sampler", "importance": "token"}, "twice"),
    ],
)
def test_settings_that_contradict_each_other(options, message):
    with pytest.raises(ValidationError, match=message):
        AlgorithmConfig(**options)


PARTS = """import zlib
def compute_score(solution_str, ground_truth):
    code = zlib.crc32(solution_str.encode())
    return {"score": code % 100 / 100, "a": code % 7, "b": code % 1000}
"""
GDPO = (
    "algorithm.advantage=gdpo",
    "algorithm.gdpo_reward_keys=[a, b]",
    "algorithm.gdpo_reward_weights=[1, 3]",
)
CLIP_COV = ("algorithm.loss=clip_cov", "algorithm.clip_cov_lb=0.01")
KL_COV = ("algorithm.loss=kl_cov", "algorithm.kl_cov_ratio=0.2", "algorithm.ppo_kl_coef=1")


@pytest.fixture
def source(tmp_path):
    """Many stop ids, so that responses differ in length."""
    return tiny.write("llama", tmp_path / "source", eos_token_id=[2, *range(7, 50)])


def step(job, source, *options):
    run = job.train(f"model.path={source}", *oracle.PLAIN_DESCENT, *options)
    return run, oracle.load(source), run.episodes()


def assert_step(run, theirs, logprobs, slopes):
    (torch.cat(logprobs) * torch.tensor(slopes)).mean().backward()
    oracle.assert_descended(run, theirs)


def token_advantages(episodes, advantages):
    return [
        value for value, episode in zip(advantages, episodes, strict=True) for _ in episode["response_ids"]
    ]


@pytest.mark.slow
def test_a_gdpo_step(job, source):
    job.reward(PARTS)
    run, theirs, episodes = step(job, source, *GDPO)
    parts = [[e["reward_metrics"][key] for e in episodes] for key in "ab"]
    advantages = papers.gdpo(
        parts, [1, 3], [e["group"] for e in episodes], [len(e["response_ids"]) for e in episodes]
    )
    logprobs = [oracle.logprobs(theirs, episode) for episode in episodes]
    assert_step(run, theirs, logprobs, [-value for value in token_advantages(episodes, advantages)])
    with pytest.raises(UserError, match=r"names `c`.*It gave: score, a, b"):
        job.train("algorithm.advantage=gdpo", "algorithm.gdpo_reward_keys=c", name="missing")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["algorithm.advantage=optimal_token_baseline"],
        [
            "algorithm.advantage=tir_optimal_token_baseline",
            "algorithm.importance=token",
            "engine.backend=fsdp",
        ],
    ],
    ids=str,
)
def test_a_token_baseline_step(job, source, options):
    run, theirs, episodes = step(job, source, "rollout.temperature=0.3", *options)
    norms, rewards = [], []
    for episode in episodes:
        every = oracle.all_logprobs(theirs, episode, 0.3).detach().exp()
        chosen = torch.nn.functional.one_hot(torch.tensor(episode["response_ids"]), every.shape[1])
        norms.append((chosen - every).square().sum(1).tolist())
        rewards.append([0] * (len(every) - 1) + [episode["reward"]])
    advantages = papers.token_baseline(rewards, norms, [episode["group"] for episode in episodes])
    logprobs = [oracle.logprobs(theirs, episode, 0.3) for episode in episodes]
    assert_step(run, theirs, logprobs, [-value for value in joined(advantages)])


MASK = ("rollout.sampling_mask=true", "rollout.top_k=6", "rollout.top_p=0.7")


def within_top_k_and_p(model, episode):
    """[tokens, vocabulary], by transformers' own filters."""
    every = oracle.all_logprobs(model, episode)
    left = TopPLogitsWarper(0.7)(None, TopKLogitsWarper(6)(None, every.detach()))
    return every.masked_fill(left.isinf(), -torch.inf).log_softmax(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        [
            "algorithm.importance=token",
            "algorithm.kl_coef=0.5",
            "algorithm.rejection={token_k1: [0.99, 1.01]}",
        ],
        ["algorithm.old_logprobs=sampler", "engine.backend=fsdp"],
    ],
    ids=str,
)
def test_a_step_within_the_sampling_mask(job, source, options):
    """No option changes the gradient, if the old, the sampler's and the reference's log-probs are all within it."""
    run, theirs, episodes = step(job, source, *MASK, *options)
    logprobs = [
        within_top_k_and_p(theirs, e)[range(len(e["response_ids"])), e["response_ids"]] for e in episodes
    ]
    advantages = token_advantages(episodes, oracle.grpo_advantages(episodes))
    assert_step(run, theirs, logprobs, [-value for value in advantages])
    assert run.column("rollout/logprob_gap")[0] < 1e-4


@pytest.mark.slow
def test_the_probe_of_a_stale_sampler_scores_within_the_mask(job):
    run = job.train(*MASK, "rollout.max_staleness=1", "trainer.steps=3", "trainer.max_logprob_gap=1e-3")
    assert run.column("timing_s/probe")


def second_pass_slopes(name, new, old, advantages):
    if name.startswith("dppo"):
        return [
            papers.dppo_slope(name, *token, 1e-4, 2e-4) for token in zip(new, old, advantages, strict=True)
        ]
    covariances = torch.tensor(papers.covariances(new, advantages))
    moved, advantages = torch.tensor(new) - torch.tensor(old), torch.tensor(advantages)
    plain = -advantages * moved.exp()
    if name == "kl_cov":
        return (plain + moved.sign() * (covariances >= covariances.sort().values[-(len(new) // 5)])).tolist()
    is_clipped = torch.where(advantages > 0, moved.exp() > 1.2, moved.exp() < 0.8)
    return (plain * ~is_clipped * ~((covariances > 0.01) & (covariances < 5))).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dppo_tv", ["algorithm.clip_low=1e-4", "algorithm.clip_high=2e-4"]),
        (
            "dppo_kl",
            ["algorithm.clip_low=1e-4", "algorithm.clip_high=2e-4", "algorithm.old_logprobs=sampler"],
        ),
        ("kl_cov", KL_COV),
        ("clip_cov", [*CLIP_COV, "algorithm.clip_cov_ratio=1"]),
    ],
)
def test_a_step_of_two_passes(job, source, name, options):
    """The second has ratios far from 1."""
    options = [
        f"algorithm.loss={name}",
        *options,
        "trainer.epochs_per_step=2",
        "optim.lr=1e8",
        "optim.betas=[0, 0]",
    ]
    run, theirs, episodes = step(job, source, *options, "engine.max_tokens_per_microbatch=40")
    advantages, old = token_advantages(episodes, oracle.grpo_advantages(episodes)), None
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    for _ in range(2):
        logprobs = torch.cat([oracle.logprobs(theirs, episode) for episode in episodes])
        old = old or logprobs.tolist()
        optimizer.zero_grad()
        (
            logprobs * torch.tensor(second_pass_slopes(name, logprobs.tolist(), old, advantages))
        ).mean().backward()
        optimizer.step()
    assert 0 < run.column("actor/clip_fraction")[0] < 1
    torch.testing.assert_close(oracle.load(run.model).state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_samplers_logprobs_need_no_pass_and_are_still_checked(job):
    options = (
        "trainer.updates_per_step=2",
        "algorithm.kl_coef=0.1",
        "algorithm.kl_in=reward",
        "optim.eps=1e-3",
    )
    options += ("trainer.steps=2", "algorithm.kl_estimator=k1")
    own = job.train(*options, name="own")
    run = job.train(*options, "algorithm.old_logprobs=sampler")
    assert_same_tensors(run.model, own.model, 1e-5)
    assert run.column("reward_with_kl/mean") == pytest.approx(own.column("reward_with_kl/mean"), abs=1e-4)
    assert sum(episode["logprobs"] is None for episode in run.episodes()) >= len(run.episodes()) // 3
    with pytest.raises(RunError, match="log-probs differ"):
        job.train(*options, "algorithm.old_logprobs=sampler", "trainer.max_logprob_gap=1e-12", name="strict")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (DP2, [*CLIP_COV, "algorithm.clip_cov_ratio=0.05", *GDPO]),
        (CP2, [*KL_COV, "algorithm.importance=sequence", "algorithm.importance_normalize=true"]),
        (TP2, ["algorithm.loss=dppo_kl", "algorithm.advantage=optimal_token_baseline", *MASK]),
        (
            DP2,
            ["algorithm.old_logprobs=sampler", "algorithm.rejection={token_k1: [0.9, 1.1], seq_max_k2: 0.1}"],
        ),
    ],
    ids=str,
)
def test_no_budget_or_layout_changes_an_update(job, shared_ranks, layout, options):
    job.reward(PARTS)
    options = [*options, *oracle.PLAIN_DESCENT, "optim.lr=1e8", "trainer.epochs_per_step=2"]
    whole = job.train(*options, *flags(ONE), name="whole")
    split = job.train(*options, *flags(layout), "engine.max_tokens_per_microbatch=40", name="split")
    assert split.column("actor/grad_norm") == pytest.approx(whole.column("actor/grad_norm"), rel=1e-4)
    assert_same_tensors(whole.model, split.model, 1e-5)
