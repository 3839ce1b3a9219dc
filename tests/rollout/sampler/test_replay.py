"""The built-in sampler's routes and sampling mask, against transformers."""

from dataclasses import replace

import numpy
import oracle
import pytest
import simulated
import tiny
import torch
from simulated import on_device
from support import TP2, slow_unless
from transformers import TopKLogitsWarper, TopPLogitsWarper

from archspan.batch.episode import Prompt
from archspan.errors import UserError
from archspan.ops import forms
from archspan.ops.draw import DrawSettings, draw
from archspan.rollout.request import Request, Sampling
from archspan.rollout.trajectory import Trajectory
from rollout.experts import chosen_experts
from rollout.sampler.test_sampler import complete, load, start

ROUTED = Sampling(0.8, with_routes=True)


def assert_routes(theirs, request, completion):
    expected = chosen_experts(theirs, [*request.prompt.ids, *completion.ids[:-1]])
    assert completion.routes.start == request.routes_from
    numpy.testing.assert_array_equal(numpy.sort(completion.routes.choices), expected[request.routes_from :])


def routes_under_pressure(folder, tp=1):
    """Groups with a common system prompt, in chunks, in a cache too small for them."""
    sampler, theirs = start(folder, tp, router_replay=True)
    sampler.cache_blocks = 12
    prompts = [Prompt([*range(10, 45), *range(46, 55 + 6 * n)]) for n in range(2)]
    requests = [
        Request(prompt, ROUTED, 30 - 4 * n, seed=(row, n), group=(row,), routes_from=7 * n)
        for row, prompt in enumerate(prompts)
        for n in range(3)
    ]
    for request, completion in zip(requests, complete(sampler, requests), strict=True):
        assert_routes(theirs, request, completion)
        assert completion.routes.choices.dtype == numpy.uint8
    assert sampler.scheduler.preemptions > 0


EXPERT_FAMILIES = [*tiny.SPARSE, *(name for name in tiny.VISION if "moe" in name)]


@pytest.mark.parametrize("name", slow_unless(EXPERT_FAMILIES, ["deepseek-v3"]))
def test_routes_with_preemption_cache_hits_and_chunks(model, name):
    routes_under_pressure(model(name))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP2], ids=str)
def test_routes_on_two_ranks(model, shared_ranks, layout):
    shared_ranks.run(layout, routes_under_pressure, model("deepseek-v3"), 2)


@pytest.mark.slow
@on_device(eager=True)
def test_graphs_give_the_eager_routes_and_wait_for_them_only_at_the_end(tmp_path):
    forms.forget()
    folder = tiny.write("qwen3-moe", tmp_path / "model", moe_intermediate_size=16)
    sampling = Sampling(1.0, 20, 0.9, with_kept_ids=True, with_routes=True)
    requests = [Request(Prompt(range(10, 25)), sampling, 10, seed=(n,)) for n in range(2)]
    eager, _ = start(folder, dtype=torch.bfloat16, router_replay=True, cuda_graphs=False)
    sampler, _ = start(folder, dtype=torch.bfloat16, router_replay=True)
    for expected, completion in zip(complete(eager, requests), complete(sampler, requests), strict=True):
        numpy.testing.assert_array_equal(completion.routes.choices, expected.routes.choices)
        numpy.testing.assert_array_equal(completion.kept_ids, expected.kept_ids)
    for request in requests:
        sampler.add(request)
    while sampler.is_busy:
        with simulated.record() as ledger:
            ended = sampler.step()
        assert len(ledger.syncs) == (2 if ended else 1)
    assert sampler.runner.graphs.recordings == 1
    assert not forms.new_failures()


def test_an_episode_gets_each_route_once_through_turns_and_branches(model):
    sampler, theirs = start(model("qwen3-moe"), router_replay=True)
    trajectory, sent = Trajectory(Prompt(range(10, 30))), []

    def speak(context):
        request = Request(
            context, ROUTED, 5, seed=(len(sent),), routes_from=trajectory.routed_length(context)
        )
        [completion] = complete(sampler, [request])
        sent.append(len(completion.routes.choices))
        return trajectory.add(context, completion)

    first = speak(trajectory.prompt)
    second = speak(first.followed_by([50, 51, 52]))
    speak(Prompt([*second.ids[:27], 60, 61]))
    speak(Prompt([70, 71, 72]))
    episode = trajectory.episode()
    assert len(episode.branches) == 2
    assert sum(sent) == len(episode.routes) - 3
    for sequence in trajectory.sequences:
        routes = numpy.sort(episode.routes[sequence.places])
        numpy.testing.assert_array_equal(routes[:-1], chosen_experts(theirs, sequence.context.ids[:-1]))
        assert (routes[-1] == 255).all()
    other = replace(episode, routes=numpy.roll(episode.routes, 1, axis=0))
    assert other.size().prompt_hash != episode.size().prompt_hash


def test_a_token_keeps_the_route_of_the_weights_that_drew_the_next(model):
    sampler, theirs = start(model("qwen3-moe"), router_replay=True)
    request = Request(Prompt(range(10, 30)), ROUTED, 12)
    steps = sampler.generate([request])
    assert next(steps) == next(steps) == []
    computed = sampler.scheduler.running[0].computed
    newer = oracle.load(model("qwen3-moe"))
    for layer in newer.model.layers:
        if hasattr(layer.mlp, "gate"):
            layer.mlp.gate.weight.data.neg_()
    load(sampler, newer)
    [(_, completion)] = [pair for ended in steps for pair in ended]
    ids = [*request.prompt.ids, *completion.ids[:-1]]
    expected = numpy.concatenate(
        [chosen_experts(theirs, ids)[:computed], chosen_experts(newer, ids)[computed:]]
    )
    numpy.testing.assert_array_equal(numpy.sort(completion.routes.choices), expected)


@pytest.mark.slow
def test_many_experts_take_two_bytes(model, tmp_path):
    config = oracle.load(model("qwen3-moe")).config
    config.num_experts = 300
    torch.manual_seed(0)
    type(oracle.load(model("qwen3-moe")))(config).save_pretrained(tmp_path)
    sampler, theirs = start(tmp_path, router_replay=True)
    request = Request(Prompt(range(10, 40)), ROUTED, 3)
    [completion] = complete(sampler, [request])
    assert_routes(theirs, request, completion)
    assert completion.routes.choices.dtype == numpy.uint16
    assert completion.routes.choices.max() > 255


def test_a_dense_model_is_refused(model):
    with pytest.raises(UserError, match=r"rollout\.router_replay .* Qwen3ForCausalLM has none"):
        start(model("qwen3"), router_replay=True)


def test_the_mask_is_what_transformers_warpers_leave(model):
    sampler, theirs = start(model("qwen3"))
    samplings = [
        Sampling(0.7, 8, 0.8, with_kept_ids=True),
        Sampling(1.3, 5, with_kept_ids=True),
        Sampling(0.7, 20),
    ]
    requests = [Request(Prompt(range(10, 20)), sampling, 9) for sampling in samplings]
    for sampling, completion in zip(samplings, complete(sampler, requests), strict=True):
        with torch.no_grad():
            ids = torch.tensor([[*range(10, 20), *completion.ids[:-1]]], device=theirs.device)
            logits = theirs(input_ids=ids).logits[0, 9:].cpu() / sampling.temperature
        if sampling.with_kept_ids:
            logits = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k)(None, logits))
            assert completion.kept_ids.shape == (9, sampling.top_k)
            for row, left in zip(completion.kept_ids, logits.isfinite(), strict=True):
                assert sorted(row[row >= 0]) == left.nonzero().flatten().tolist()
        else:
            assert completion.kept_ids is None
        expected = logits.log_softmax(1)[range(9), completion.ids.tolist()]
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)


def test_a_masked_row_draws_no_tie_that_it_does_not_list():
    rows = 64
    logits = torch.tensor([0.0, 1, 1, 1, 1, 1, 2]).repeat(rows, 1)
    is_masked = torch.ones(rows, dtype=torch.bool)
    settings = DrawSettings(torch.ones(rows), None, torch.full((rows,), 3), 4, None, is_masked)
    kept_ids = torch.empty(rows, 4, dtype=torch.int32)
    tokens, logprobs = draw(logits, settings, (torch.arange(rows).double() + 0.5) / rows, None, kept_ids)
    assert set(tokens.tolist()) == set(kept_ids[:, :3].flatten().tolist())
    assert (kept_ids[:, 3] == -1).all()
    torch.testing.assert_close(logprobs, logits[0, tokens] - torch.tensor([1.0, 1, 2]).logsumexp(0))
