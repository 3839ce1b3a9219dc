"""The built-in sampler. Its log-probs for every family are checked in test_families.py."""

import oracle
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from archspan.batch.episode import Prompt
from archspan.errors import UserError
from archspan.ops import forms, fusion
from archspan.rollout import graphs
from archspan.rollout.draw import draw
from archspan.rollout.model import SamplingModel
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import Sampler

PROMPTS = [Prompt(list(range(7 + n, 12 + 4 * n))) for n in range(6)]


def sampler(theirs, cache_gib=None):
    model = SamplingModel(theirs, None, torch.float32)
    model.load_weights((name, theirs.state_dict()[name]) for name in model.wanted())
    return Sampler(model, cache_gib)


def complete(own, requests):
    answers = dict(pair for ended in own.generate(requests) for pair in ended)
    return [answers[index] for index in range(len(requests))]


@pytest.mark.parametrize(
    ("name", "compiled"),
    [
        ("qwen3", False),
        ("deepseek-v3", False),
        ("gemma2", False),
        ("qwen3", True),
        pytest.param("deepseek-v3", True, marks=pytest.mark.slow),
        pytest.param("gemma2", True, marks=pytest.mark.slow),
    ],
)
def test_greedy_equals_generate(model, monkeypatch, name, compiled):
    if compiled:
        monkeypatch.setattr(fusion, "CPU_MIN_ELEMENTS", 0)
        forms.forget()
    theirs, stops = oracle.load(model(name)), list(range(2, 30))
    completions = complete(
        sampler(theirs), [Request(prompt, Sampling(0, stop_ids=frozenset(stops)), 20) for prompt in PROMPTS]
    )
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        ids = theirs.generate(
            torch.tensor([prompt.ids.tolist()]), do_sample=False, max_new_tokens=20, eos_token_id=stops
        )
        assert completion.ids.tolist() == ids[0, len(prompt.ids) :].tolist()
        assert completion.finish_reason == ("stop" if completion.ids[-1] in stops else "length")
    if compiled:
        pair = complete(
            sampler(theirs), [Request(PROMPTS[1], Sampling(0, stop_ids=frozenset(stops)), 20)] * 2
        )
        assert [completion.ids.tolist() for completion in pair] == [completions[1].ids.tolist()] * 2
        chosen = {choice.form for choice in forms.choices if choice.operation == "decoding_attention"}
        assert chosen == {"torch.compile"}


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_recorded_steps_give_the_same_responses(model, monkeypatch, name):
    """Like a CUDA graph, a trace fixes every shape and Python value, and refuses to read a tensor's values."""
    monkeypatch.setattr(graphs, "KEY_BLOCK", 8)
    recorded = []

    def trace(step, *inputs):
        recorded.append(len(inputs[0]))
        return make_fx(lambda *own: step(*own))(*inputs)

    if not torch.cuda.is_available():
        monkeypatch.setattr("archspan.rollout.sampler.CudaRecorder", lambda: trace)
    theirs, sampling = oracle.load(model(name)), Sampling(stop_ids=frozenset(range(25)))
    requests = [Request(p, sampling, 14, 0, (row, n)) for row, p in enumerate(PROMPTS) for n in range(3)]
    replaying = sampler(theirs, 2e-4)
    replaying.graphs = True
    for found, expected in zip(
        complete(replaying, requests), complete(sampler(theirs), requests), strict=True
    ):
        assert found.ids.tolist() == expected.ids.tolist()
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert torch.cuda.is_available() or 2 < len(recorded) <= 10


@pytest.mark.parametrize("name", ["qwen3-moe", "llama-longrope"])
def test_steps_that_depend_on_values_are_not_recorded(job, name):
    job.rows([{"prompt": "a", "answer": "x"}])
    with pytest.raises(UserError, match="cuda_graphs needs"):
        job.train("rollout.cuda_graphs=true", "data.string_prompts=raw", model=name)


def test_a_response_depends_on_neither_the_batch_nor_the_cache_budget(model):
    theirs, sampling = oracle.load(model("qwen3")), Sampling(stop_ids=frozenset(range(40)))
    requests = [
        Request(prompt, sampling, 12, 2, (row, n)) for row, prompt in enumerate(PROMPTS) for n in range(4)
    ]
    tight, sizes = sampler(theirs, 5e-5), set()
    for _ in tight.generate(requests):
        sizes.add(
            sum(
                t.nbytes
                for held in (tight.model.cache.prompts, tight.model.cache.responses)
                for pair in held.values()
                for t in pair
            )
        )
    assert max(sizes) <= 5e-5 * 2**30
    together = [completion.ids.tolist() for completion in complete(sampler(theirs), requests)]
    assert together == [completion.ids.tolist() for completion in complete(tight, requests)]
    assert together[5] == complete(tight, requests[5:6])[0].ids.tolist()
    assert min(map(len, together)) == 3 and max(map(len, together)) == 12


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (1, 5, 1), (2, 0, 0.6), (0.7, 20, 0.8)]
)
def test_draws_follow_transformers_distribution(temperature, top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits, count = 3 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0)), 5000
    expected = TopPLogitsWarper(top_p)(
        None, TopKLogitsWarper(top_k or 600)(None, logits / temperature)
    ).softmax(1)[0]
    evenly = (torch.arange(count).double() + 0.5) / count
    tokens, logprobs = draw(
        logits.repeat(count, 1), Sampling(temperature, top_k, top_p), evenly, [], torch.zeros(count).bool()
    )
    torch.testing.assert_close(tokens.bincount(minlength=600) / count, expected, atol=1.1 / count, rtol=0)
    torch.testing.assert_close(logprobs, (logits[0] / temperature).log_softmax(0)[tokens])
