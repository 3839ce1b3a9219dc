"""Advantages of whole batches against the recurrences, written out token by token."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from archspan.algorithms import segments
from archspan.algorithms.advantages import Rollouts, discounted_sums
from archspan.algorithms.estimation import estimate
from archspan.algorithms.ragged import Ragged
from archspan.config.algorithm import GROUP_ESTIMATORS, TOKEN_BASELINES, AlgorithmConfig
from archspan.errors import UserError

LENGTHS = [1, 31, 32, 33, 5, 1024, 1100, 64]


class Batch:
    def __init__(self, has_values=False):
        generator, total = torch.Generator().manual_seed(0), sum(LENGTHS)
        self.flat = {
            "rewards": torch.randn(total, generator=generator, dtype=torch.float64),
            "values": torch.randn(total, generator=generator),
            "mask": torch.rand(total, generator=generator) > 0.03,
        }
        self.rewards, self.values, self.mask = (flat.split(LENGTHS) for flat in self.flat.values())
        for row in self.mask:
            row[0] = True
        self.mask[4][:] = False
        self.loaded = []
        self.rollouts = Rollouts(
            torch.stack([row.sum() for row in self.rewards]),
            torch.tensor(LENGTHS),
            torch.stack([row.sum() for row in self.mask]),
            torch.tensor([70, 70, 70, 70, 9, 9, 9, 9]),
            load_rewards=lambda: self.load("rewards"),
            load_mask=lambda: self.load("mask"),
            load_values=(lambda: self.load("values")) if has_values else None,
        )

    def load(self, name):
        self.loaded.append(name)
        return self.flat[name]

    def gae(self, gamma, lam, values):
        result = []
        for rows in zip(self.rewards, values, self.mask, strict=True):
            row, advantage, next_value = [], 0.0, 0.0
            for reward, value, is_trained in zip(*(row.flip(0).tolist() for row in rows), strict=True):
                if is_trained:
                    advantage = reward + gamma * next_value - value + gamma * lam * advantage
                    next_value = value
                row.append(advantage if is_trained else 0.0)
            result += reversed(row)
        return torch.tensor(result, dtype=torch.float64)

    def assert_gives(self, advantages, expected):
        mask = self.flat["mask"]
        found = advantages.per_token
        if advantages.per_episode is not None:
            found = advantages.per_episode.repeat_interleave(torch.tensor(LENGTHS)) * mask
        rows, trained = (expected * mask).float().split(LENGTHS), expected[mask]
        torch.testing.assert_close(found, torch.cat(rows))
        torch.testing.assert_close(advantages.first, torch.stack([row[0] for row in rows]))
        assert advantages.is_nonzero.tolist() == [row.any() for row in rows]
        summary = [trained.mean().item(), trained.min().item(), trained.max().item()]
        assert [advantages.mean, advantages.min, advantages.max] == pytest.approx(summary, abs=1e-9)

    def whitened(self, values):
        trained = values[self.flat["mask"]]
        return (values - trained.mean()) / (trained.var() + 1e-8).sqrt()


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(segments, "BLOCK_TOKENS", 48)


def users(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"def advantage(batch, config):\n    {body}\n")
    return AlgorithmConfig(advantage=str(tmp_path / "mine.py"))


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.999, 0.95), (0.5, 0), (1, 0.1)])
def test_gae_and_its_targets(gamma, lam, monkeypatch):
    monkeypatch.delattr(Ragged, "pad")
    batch = Batch(has_values=True)
    advantages = estimate(batch.rollouts, AlgorithmConfig(advantage="gae", gamma=gamma, lam=lam))
    raw = batch.gae(gamma, lam, batch.values)
    batch.assert_gives(advantages, batch.whitened(raw))
    torch.testing.assert_close(advantages.value_targets, (raw + batch.flat["values"]).float())
    assert sorted(batch.loaded) == ["mask", "rewards", "values"]


def test_discounted_sums_of_padded_tensors_keep_exact_zeros():
    batch = Batch()
    batch.rewards[5][500:] = 0
    rewards, mask = pad_sequence(batch.rewards, True), pad_sequence(batch.mask, True).double()
    expected = pad_sequence(batch.gae(0.99, 1, [0 * row for row in batch.values]).split(LENGTHS), True)
    for arguments in [(rewards, mask), (rewards, batch.rollouts.mask), (batch.rollouts.rewards, mask)]:
        sums = discounted_sums(*arguments, 0.99)[:]
        torch.testing.assert_close(sums, expected, rtol=0, atol=1e-11)
        assert not sums[5, 500:].any()


@pytest.mark.parametrize(
    "name", [name for name in GROUP_ESTIMATORS if name not in ("gdpo", *TOKEN_BASELINES)]
)
def test_a_group_estimator_loads_no_tokens(name):
    batch = Batch()
    advantages = estimate(batch.rollouts, AlgorithmConfig(advantage=name))
    assert (batch.loaded, advantages.per_token, advantages.per_episode.shape) == ([], None, (8,))


def test_whitening_by_episode_equals_whitening_by_token():
    batch = Batch()
    scores = batch.rollouts.scores.view(2, 4)
    centered = (scores - scores.mean(1, keepdim=True)).flatten().repeat_interleave(torch.tensor(LENGTHS))
    advantages = estimate(batch.rollouts, AlgorithmConfig(advantage="reinforce_pp_baseline"))
    batch.assert_gives(advantages, batch.whitened(centered))


@pytest.mark.parametrize(
    ("body", "loaded"),
    [
        ("return batch.per_token(2 * batch.scores)", []),
        ("scores = batch.scores; scores *= 0; return batch.per_token(2 * batch.scores)", []),
        ("result = batch.per_token(batch.scores); result *= 2; return result", ["mask"]),
        ("result = batch.per_token(batch.scores); result[:] *= 2; return result", ["mask"]),
        ("batch.rewards.mul_(2); return batch.per_token(batch.scores)", ["rewards"]),
        ("return 2 * batch.rewards.cumsum(1)[:, -1:].expand(batch.mask.shape)", ["rewards", "mask"]),
    ],
)
def test_a_users_function(tmp_path, body, loaded):
    batch = Batch()
    expected = 2 * batch.rollouts.scores.repeat_interleave(torch.tensor(LENGTHS))
    batch.assert_gives(estimate(batch.rollouts, users(tmp_path, body)), expected)
    assert batch.loaded == loaded


@pytest.mark.parametrize(("body", "found"), [("return batch.scores", r"\[8\]"), ("pass", "NoneType")])
def test_a_result_of_the_wrong_shape(tmp_path, body, found):
    with pytest.raises(UserError, match=rf"\[episodes, tokens\], here \[8, 1100\], and gave {found}"):
        estimate(Batch().rollouts, users(tmp_path, body))
