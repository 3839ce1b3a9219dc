"""Draws against transformers' logits processors."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from archspan.ops.draw import Bans, DrawSettings, draw

COUNT = 5000


def settings(temperature, top_k, top_p):
    return DrawSettings(
        torch.full((COUNT,), float(temperature)),
        top_k=torch.full((COUNT,), top_k),
        largest_top_k=max(1, top_k),
        top_p=torch.full((COUNT,), float(top_p)),
    )


@pytest.mark.parametrize("banned", [0, 3])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (1, 5, 1), (2, 0, 0.6), (0.7, 20, 0.8), (1, 0, 1e-6)],
)
def test_draws_follow_transformers_distribution(temperature, top_k, top_p, banned):
    logits = 3 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    likeliest = logits[0].topk(5).indices
    bans = Bans(likeliest, (torch.arange(5) < banned).expand(COUNT, -1))
    allowed = logits.index_fill(1, likeliest[:banned], -torch.inf) / temperature
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 600)(None, allowed)).softmax(1)[0]
    evenly = (torch.arange(COUNT).double() + 0.5) / COUNT
    tokens, logprobs = draw(logits.repeat(COUNT, 1), settings(temperature, top_k, top_p), evenly, bans)
    torch.testing.assert_close(tokens.bincount(minlength=600) / COUNT, expected, atol=1.1 / COUNT, rtol=0)
    torch.testing.assert_close(logprobs, (logits[0] / temperature).log_softmax(0)[tokens])


def test_a_ban_holds_when_all_that_is_allowed_is_very_unlikely():
    logits = torch.tensor([[300.0, 0.0, 1.0]] * 2)
    bans = Bans(torch.tensor([0]), torch.tensor([[True], [False]]))
    tokens, logprobs = draw(logits, DrawSettings(torch.ones(2)), torch.tensor([0.9, 0.9]).double(), bans)
    assert tokens.tolist() == [2, 0] and logprobs.tolist() == pytest.approx([-299, 0])
