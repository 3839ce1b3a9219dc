"""The sampler's recurrent states against transformers. test_sampler.py also runs every hybrid family."""

import random
from dataclasses import replace

import oracle
import pytest
import simulated
import tiny
import torch
from simulated import on_device
from support import slow, slow_unless

from archspan.batch.episode import Prompt
from archspan.bridge.lora import Lora, factor_name
from archspan.errors import UserError
from archspan.ops import forms
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import Sampler, SamplerSettings, SamplingModel
from archspan.rollout.sampler.model import require_splittable
from archspan.rollout.sampler.settings import Limits

from .test_sampler import SMALL, assert_logprobs, complete, load, prefilled, start, watch_chunks

STOPS = Sampling(stop_ids=frozenset(range(10)))


@pytest.mark.parametrize(
    ("name", "seed"),
    [("qwen3.5", 0), *(slow(name, seed) for name in ("qwen3.5", "qwen3-next") for seed in range(1, 5))],
)
def test_any_mix_of_groups_turns_and_lost_caches(model, name, seed):
    """Requests join at random, in a cache with too few blocks and too few slots."""
    rng = random.Random(seed)
    sampler, theirs = start(model(name), limits=Limits(4, 6, rng.randint(5, 20), 1))
    sampler.cache_blocks, sampler.cache_states = 15, 8
    system, requests, completions = rng.choices(range(20, 200), k=14), {}, {}
    prompts, schedulers = [Prompt([30])], set()
    while len(requests) < 30 or sampler.is_busy:
        if len(requests) < 30 and rng.random() < 0.3:
            fresh = Prompt([*system, *rng.choices(range(20, 200), k=rng.randint(1, 9))])
            prompt = rng.choice([fresh, prompts[-1], rng.choice(prompts)])
            for _ in range(rng.randint(1, 3)):
                request = Request(prompt, STOPS, rng.randint(1, 20), seed=(len(requests),))
                requests[sampler.add(request)] = request
        if rng.random() < 0.02:
            sampler.release()
            load(sampler, theirs)
        if sampler.is_busy:
            for number, completion in sampler.step():
                completions[number] = completion
                turn = requests[number].prompt.followed_by([*completion.ids, 50, 51])
                if len(turn.ids) < 35:
                    prompts.append(turn)
            schedulers.add(sampler.scheduler)
    assert_logprobs(theirs, requests.values(), [completions[number] for number in requests])
    assert any(scheduler.preemptions for scheduler in schedulers)


def test_no_state_outlives_its_weights_or_an_abandoned_call(model):
    sampler, theirs = start(model("qwen3.5"))
    request = Request(Prompt(list(range(10, 50))), Sampling(), 6)
    [first] = complete(sampler, [request])
    for parameter in theirs.parameters():
        parameter.data *= 1.2
    load(sampler, theirs)
    requests = [request, replace(request, prompt=request.prompt.followed_by([*first.ids, 50]))]
    assert_logprobs(theirs, requests, complete(sampler, requests))

    steps = sampler.generate(requests)
    next(steps), next(steps)
    steps.close()
    assert_logprobs(theirs, requests, complete(sampler, requests))


@pytest.mark.parametrize("max_tokens", [None, 40, 1500])
def test_states_and_blocks_share_the_budget_and_the_longest_episode_fits(model, max_tokens):
    budget = 2**20
    sampler, _ = start(
        model("qwen3.5"),
        max_tokens=max_tokens,
        cache_gib=budget / 2**30,
        limits=replace(SMALL, sequences=256),
    )
    complete(sampler, [Request(Prompt([7, 8]), Sampling(), 2)])
    cache = sampler.runner.cache
    tensors = [*cache.tensors.values(), *(tensor for kept in cache.states.values() for tensor in kept)]
    assert 0.95 * budget < sum(tensor.nbytes for tensor in tensors) <= budget
    assert sampler.scheduler.blocks.capacity * SMALL.block_size >= (max_tokens or 0)


def test_a_model_without_attention(tmp_path):
    sampler, theirs = start(tiny.write("qwen3.5", tmp_path, layer_types=["linear_attention"] * 4))
    requests = [Request(Prompt(list(range(10, 50))), Sampling(), 5, seed=(seed,)) for seed in range(2)]
    assert_logprobs(theirs, requests, complete(sampler, requests))


@pytest.mark.parametrize("name", slow_unless(["qwen3.5", "qwen3-next"], ["qwen3-next"]))
def test_unmerged_adapters_equal_merged_weights(model, name):
    theirs, lora, generator = oracle.load(model(name)), Lora(3, alpha=5), torch.Generator().manual_seed(0)
    tensors = {name: tensor.clone() for name, tensor in theirs.state_dict().items()}
    adapted = {
        name: weight for name, weight in theirs.named_parameters() if "attn." in name and weight.dim() == 2
    }
    for key, weight in adapted.items():
        a = tensors[factor_name(key, "A")] = 0.2 * torch.randn(3, weight.shape[1], generator=generator)
        b = tensors[factor_name(key, "B")] = 0.2 * torch.randn(len(weight), 3, generator=generator)
        weight.data += lora.scale * b @ a
    sampler = Sampler(
        SamplingModel(theirs, None, torch.float32, lora, adapted), SamplerSettings(max_tokens=99)
    )
    device = sampler.model.device
    sampler.load_weights((key, tensors[key].to(device)) for key in sampler.model.wanted())
    requests = [Request(Prompt(list(range(10, 40))), Sampling(), 6)]
    assert_logprobs(theirs, requests, complete(sampler, requests))


def test_a_tp_that_cannot_divide_the_linear_heads_is_refused(model):
    with pytest.raises(UserError, match=r"rollout\.tp=4 cannot divide 6 heads that share 3"):
        require_splittable(oracle.load(model("qwen3.5")), 4)


@pytest.mark.slow
@on_device(eager=True)
def test_graphs_advance_a_state_once_and_leave_it_where_its_sequence_ends(model):
    """Three sequences in a larger graph. One stops and one reaches its limit within a step's repeats."""
    forms.forget()
    sampler, theirs = start(model("qwen3.5"), limits=replace(SMALL, decode_steps=4))
    request = Request(Prompt(list(range(10, 20))), Sampling(), 4)
    whole, _, _ = complete(sampler, [request] * 3)
    assert_logprobs(theirs, [request], [whole])

    stopping = Sampling(stop_ids=frozenset([int(whole.ids[1])]))
    requests = [replace(request, sampling=stopping), replace(request, max_new_tokens=3, seed=(1,)), request]
    numbers, ended = [sampler.add(request) for request in requests], {}
    while sampler.is_busy:
        with simulated.record() as ledger:
            ended |= sampler.step()
        assert len(ledger.syncs) == 1
    completions = [ended[number] for number in numbers]
    assert [len(completion.ids) for completion in completions] == [2, 3, 4]
    assert_logprobs(theirs, requests, completions)

    watch_chunks(sampler)
    turns = [
        Request(request.prompt.followed_by([*completion.ids, 50, 51]), Sampling(), 1)
        for completion in completions
    ]
    assert_logprobs(theirs, turns, complete(sampler, turns))
    assert prefilled(sampler) == 3 * 2
    assert sampler.runner.graphs.recordings == 1 and not forms.new_failures()

    cache, held = sampler.runner.cache, torch.cuda.memory_allocated()
    size = cache.blocks * cache.block_bytes + cache.state_count * cache.state_bytes
    sampler.drop_cache()
    assert held - torch.cuda.memory_allocated() >= size
