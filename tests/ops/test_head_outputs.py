"""The head's further outputs, against a softmax over all logits."""

from functools import partial

import pytest
import torch

from archspan.ops import head
from archspan.ops.head_outputs import NO_EXTRAS, Extras, head_outputs

TOKENS, HIDDEN, VOCAB, TEMPERATURE = 23, 8, 19, 0.7


@pytest.mark.parametrize("cap", [None, 3.0])
def test_outputs_and_gradients_equal_a_whole_softmax(cap, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 100)
    monkeypatch.setattr(head, "KEPT_BYTES", 800)
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, HIDDEN, requires_grad=True)
    weight = torch.randn(VOCAB + 2, HIDDEN, requires_grad=True)  # with padding rows
    targets = torch.randint(VOCAB, (TOKENS,))
    ids = torch.randint(-1, VOCAB, (TOKENS, 9))  # with repeats
    within = torch.rand(TOKENS, VOCAB).argsort(1)[:, :6].masked_fill(torch.rand(TOKENS, 6) < 0.3, -1)
    within[4] = -1
    score = partial(head.scores, hidden, weight, vocab_size=VOCAB, cap=cap)
    found = head_outputs(score, targets, "logprobs", TEMPERATURE, Extras(ids, within, top_k=5))

    logits = head.tempered(hidden @ weight[:VOCAB].T, TEMPERATURE, cap)
    logprobs, tokens = logits.log_softmax(1), torch.arange(TOKENS)
    is_kept = (torch.cat([within, targets[:, None]], 1)[:, :, None] == torch.arange(VOCAB)).any(1)
    is_kept[(within < 0).all(1)] = True
    expected = {
        "logprobs": logits.masked_fill(~is_kept, -torch.inf).log_softmax(1)[tokens, targets],
        "entropy": -(logprobs.exp() * logprobs).sum(1),
        "logprobs_at": logprobs.gather(1, ids.clamp(min=0)) * (ids >= 0),
    }
    top = logprobs.topk(5)
    torch.testing.assert_close(found, expected | {"top_logprobs": top.values, "top_ids": top.indices.int()})
    grads = [torch.randn_like(output) for output in expected.values()]
    torch.testing.assert_close(
        torch.autograd.grad([found[name] for name in expected], [hidden, weight], grads),
        torch.autograd.grad(list(expected.values()), [hidden, weight], grads, retain_graph=True),
        atol=1e-4,
        rtol=1e-5,
    )

    [slopes] = torch.autograd.grad(logprobs[tokens, targets].sum(), logits)
    norms = head_outputs(score, targets, "score_norms", TEMPERATURE, NO_EXTRAS)["score_norms"]
    torch.testing.assert_close(norms, slopes.square().sum(1))
