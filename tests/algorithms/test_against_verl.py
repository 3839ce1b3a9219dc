"""Against verl's own code on random batches. It is skipped unless verl can be imported."""

import sys
from pathlib import Path

import pytest
import torch

from algorithms.random_batch import REJECTIONS, RandomBatch
from archspan.workers import local_ray

pytestmark = pytest.mark.slow
AGGREGATIONS = ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum")
BATCHES = 10


class Settings(dict):
    __getattr__ = dict.__getitem__


@pytest.fixture(scope="module")
def verl():
    """The folder tests/verl has the same name, and is hidden meanwhile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [entry for entry in sys.path if Path(entry) != Path(__file__).parents[1]])
        # verl imports Ray, which reads these only then. Later tests' ranks need them.
        for name, value in (local_ray.QUIET | local_ray.PRIVATE).items():
            patch.setenv(name, value)
        patch.delitem(sys.modules, "verl", raising=False)
        yield [
            pytest.importorskip(f"verl.trainer.ppo.{name}") for name in ("core_algos", "rollout_corr_helper")
        ]
        del sys.modules["verl"]


@pytest.fixture
def core(verl):
    return verl[0]


@pytest.fixture
def correct(verl):
    return verl[1].compute_rollout_correction_and_rejection_mask


@pytest.fixture
def same(record_property):
    def check(found, expected):
        assert expected.abs().max() > 0
        record_property("difference", (found - expected).abs().max().item())
        torch.testing.assert_close(found, expected, atol=2e-6, rtol=0)

    return check


def their_loss(core, name, batch, aggregation, old=None, mask=None, weights=None, **policy_loss):
    """With the denominators that verl's default trainer gives, which it counts before any rejection."""
    config = Settings(
        clip_ratio=0.2,
        clip_ratio_low=0.1,
        clip_ratio_high=0.15,
        clip_ratio_c=3.0,
        policy_loss=Settings(policy_loss),
        global_batch_info={"batch_num_tokens": batch.mask.sum(), "global_batch_size": len(batch.mask)},
    )
    logprobs = batch.logprobs.clone().requires_grad_()
    old, mask = batch.old if old is None else old, batch.mask if mask is None else mask
    loss, _ = core.get_policy_loss_fn(name)(
        old, logprobs, batch.advantages, mask, aggregation, config, weights
    )
    return loss.detach(), torch.autograd.grad(loss, logprobs)[0]


def our_loss(batch, **options):
    return batch.objective(clip_low=0.1, clip_high=0.15, **options)[:2]


@pytest.mark.parametrize("normalize", [True, False])
def test_gdpo(core, same, normalize):
    options = {"gdpo_reward_keys": ["right", "style"], "gdpo_reward_weights": [2, 0.5]}
    for batch in map(RandomBatch, range(BATCHES)):
        expected, _ = core.compute_gdpo_outcome_advantage(
            batch.rewards,
            batch.mask,
            batch.groups.numpy(),
            norm_adv_by_std_in_grpo=normalize,
            config=options,
            non_tensor_batch={key: part.numpy() for key, part in batch.parts.items()},
            batch={"prompts": batch.mask[:, :0], "attention_mask": batch.is_token.long()},
        )
        same(batch.estimated(advantage="gdpo", normalize_by_std=normalize, **options), expected)


@pytest.mark.parametrize("name", ["optimal_token_baseline", "tir_optimal_token_baseline"])
def test_token_baseline(core, same, name):
    for seed in range(BATCHES):
        batch = RandomBatch(seed, episodes=12 if seed else 4)  # with 4, two are alone in their groups
        expected, _ = core.get_adv_estimator_fn(name)(
            batch.rewards, batch.mask, batch.groups.numpy(), batch.old, batch.squares
        )
        same(batch.estimated(advantage=name), expected)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dppo_tv", {}),
        ("dppo_kl", {}),
        ("kl_cov", {"kl_cov_ratio": 0.1, "ppo_kl_coef": 0.7}),
        # The two draw differently, so every candidate is taken.
        ("clip_cov", {"clip_cov_ratio": 1.0, "clip_cov_lb": 0.2, "clip_cov_ub": 1.5}),
    ],
)
def test_loss(core, same, name, options, aggregation):
    for batch in map(RandomBatch, range(BATCHES)):
        found = our_loss(batch, loss=name, aggregation=aggregation, **options)
        for ours, theirs in zip(found, their_loss(core, name, batch, aggregation, **options), strict=True):
            same(ours, theirs)


def threshold(limit):
    return "_".join(map(str, limit)) if isinstance(limit, tuple) else str(limit)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("rules", [*REJECTIONS, "token_k1,seq_max_k2"])
def test_rejection(core, correct, same, rules, aggregation):
    rejection = {rule: REJECTIONS[rule] for rule in rules.split(",")}
    limits = ",".join(map(threshold, rejection.values()))
    for batch in map(RandomBatch, range(BATCHES)):
        _, mask, _ = correct(
            batch.old, batch.sampler, batch.mask, rollout_rs=rules, rollout_rs_threshold=limits
        )
        assert 0 < mask.sum() < batch.mask.sum()
        _, expected = their_loss(core, "vanilla", batch, aggregation, mask=mask)
        same(our_loss(batch, rejection=rejection, aggregation=aggregation)[1], expected)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("limit", [1.3, (0.6, 1.3)], ids=str)
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_importance(core, correct, same, level, limit, normalize):
    options = {"importance_bounds" if isinstance(limit, tuple) else "importance_cap": limit}
    for batch in map(RandomBatch, range(BATCHES)):
        weights, _, _ = correct(batch.old, batch.sampler, batch.mask, level, threshold(limit), normalize)
        _, expected = their_loss(
            core, "vanilla", batch, "token-mean", weights=weights.batch["rollout_is_weights"]
        )
        same(our_loss(batch, importance=level, importance_normalize=normalize, **options)[1], expected)


@pytest.mark.parametrize(
    ("theirs", "loss", "level"), [("ppo_clip", "ppo", "none"), ("reinforce", "pg", "token")]
)
def test_the_samplers_logprobs_as_the_old_ones(core, same, theirs, loss, level):
    correction = {
        "loss_type": theirs,
        "rollout_is": "token",
        "rollout_rs": "token_k1",
        "rollout_rs_threshold": "0.4_1.5",
    }
    options = {"old_logprobs": "sampler", "rejection": {"token_k1": (0.4, 1.5)}}
    for batch in map(RandomBatch, range(BATCHES)):
        _, expected = their_loss(
            core, "bypass_mode", batch, "token-mean", batch.sampler, rollout_correction=correction
        )
        same(our_loss(batch, loss=loss, importance=level, **options)[1], expected)
