"""The built-in sampler against transformers. A whole job's sampler is checked for every family in test_families.py."""

from dataclasses import replace

import oracle
import pytest
import simulated
import tiny
import torch
from simulated import on_device
from support import DP2, PP2, TP2, flags, slow_unless

from archspan.batch.episode import Prompt
from archspan.bridge import AutoBridge
from archspan.errors import RunError, UserError
from archspan.ops import forms, fusion
from archspan.rollout.request import Request, Sampling
from archspan.rollout.sampler import Sampler, SamplerSettings, SamplingModel
from archspan.rollout.sampler.parallel import tensor_parallel
from archspan.rollout.sampler.settings import Limits

PROMPTS = [Prompt(list(range(7 + n, 12 + 4 * n))) for n in range(6)]
SMALL = Limits(block_size=16, sequences=6, chunk_tokens=24, decode_steps=3)
FAMILIES = [
    name
    for name in (*tiny.DENSE, *tiny.SPARSE, *tiny.VISION)
    if name not in ("llama-dynamic", "llama-longrope")
]
KINDS = ["qwen3", "deepseek-v3", "gemma2", "qwen3-vl-moe"]


def start(folder, tp=1, dtype=torch.float32, **settings):
    theirs = oracle.load(folder)
    vision = AutoBridge.from_pretrained(folder, any_family=True).blueprint.vision
    model = SamplingModel(theirs, vision, dtype, parallel=tensor_parallel(tp))
    sampler = Sampler(model, SamplerSettings(**{"max_tokens": 200, "limits": SMALL} | settings))
    load(sampler, theirs)
    return sampler, theirs


def load(sampler, theirs):
    tensors, device = theirs.state_dict(), sampler.model.device
    sampler.load_weights(
        (name, tensors[name].to(like.dtype).to(device)) for name, like in sampler.model.wanted().items()
    )


def complete(sampler, requests):
    answers = dict(pair for ended in sampler.generate(requests) for pair in ended)
    return [answers[index] for index in range(len(requests))]


def assert_logprobs(theirs, requests, completions, atol=1e-4):
    for request, completion in zip(requests, completions, strict=True):
        episode = {"prompt_ids": request.prompt.ids.tolist(), "response_ids": completion.ids.tolist()}
        with torch.no_grad():
            expected = oracle.logprobs(theirs, episode, request.sampling.temperature, **request.prompt.images)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=atol, rtol=0)


def prefilled(sampler):
    """Tokens that went through the model in chunks, since the last call."""
    return sum(stop - start for start, stop in sampler.chunks)


def watch_chunks(sampler):
    sampler.chunks = []
    step = sampler.step

    def watched():
        sampler.computed.clear()
        ended = step()
        sampler.chunks += [done[:2] for done in sampler.computed[: len(sampler.computed) - len(ended)]]
        return ended

    sampler.step = watched


def everything_at_once(folder, tp=1, dtype=torch.float32, atol=1e-4):
    """Groups with a common system prompt, in chunks, in a cache too small for them; and then a second turn."""
    sampler, theirs = start(folder, tp, dtype)
    sampler.cache_blocks = 12
    watch_chunks(sampler)
    system, vision = list(range(10, 45)), sampler.model.vision
    prompts = [Prompt([*system, *range(46, 55 + 6 * n)]) for n in range(2)]
    if vision:
        placeholders, images = vision.example(2)
        brighter = images | {"pixel_values": images["pixel_values"] + 1}
        prompts = [Prompt([*system[:9], *placeholders, 62, 63], own) for own in (images, brighter)] + prompts[
            :1
        ]
    requests = [
        Request(prompt, Sampling(0.8), 30 - 4 * n, seed=(row, n), group=(row,))
        for row, prompt in enumerate(prompts)
        for n in range(3)
    ]
    completions = complete(sampler, requests)
    assert_logprobs(theirs, requests, completions, atol)
    assert sampler.scheduler.preemptions > 0
    assert any(start > 0 for start, _ in sampler.chunks)

    [first] = complete(sampler, requests[:1])
    sampler.chunks.clear()
    turn = replace(requests[0], prompt=prompts[0].followed_by([*first.ids, 50, 51, 52]), max_new_tokens=4)
    assert_logprobs(theirs, [turn], complete(sampler, [turn]), atol)
    # Its last sampled token, and the three new ones. With recurrent layers, the last of those is decoded.
    assert prefilled(sampler) == (3 if sampler.runner.cache.kept else 4)
    return [completion.ids.tolist() for completion in completions]


@pytest.mark.parametrize("name", [*FAMILIES, *tiny.UNBRIDGED])
def test_log_probs_with_preemption_cache_hits_and_chunks(model, name):
    everything_at_once(model(name))


@pytest.mark.parametrize("layout", [TP2], ids=str)
@pytest.mark.parametrize("name", slow_unless(FAMILIES, [*KINDS, "llama-tied", "llama-odd-heads"]))
def test_two_ranks_draw_what_one_does(model, shared_ranks, name, layout):
    assert (
        shared_ranks.run(layout, everything_at_once, model(name), 2) == [everything_at_once(model(name))] * 2
    )


@pytest.mark.parametrize("name", slow_unless(KINDS, ["qwen3"]))
def test_compiled_on_a_cpu(model, monkeypatch, name):
    monkeypatch.setattr(fusion, "CPU_MIN_ELEMENTS", 0)
    forms.forget()
    everything_at_once(model(name))
    assert {choice.form for choice in forms.choices if choice.operation == "attend_to_blocks"} == {
        "torch.compile"
    }


@pytest.mark.slow
@on_device(eager=True)
@pytest.mark.parametrize("name", slow_unless([*FAMILIES, "gemma2"], KINDS[1:2]))
def test_on_the_simulated_device(model, name):
    forms.forget()
    everything_at_once(model(name))
    over_the_cache = ("paged attention", "index scores")
    assert {choice.form for choice in forms.choices if choice.operation in over_the_cache} == {"Triton"}
    assert not forms.new_failures()


@pytest.mark.slow
@on_device(eager=True)
@pytest.mark.parametrize("name", KINDS[:2])
def test_on_two_simulated_devices(model, name):
    first, second = simulated.run_on_ranks(TP2, everything_at_once, model(name), 2)
    assert first == second


@on_device(eager=True)
@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe"])
def test_graphs_one_sync_a_step_and_memory_given_back(tmp_path, name):
    forms.forget()
    widths = {"moe_intermediate_size": 16} if name == "qwen3-moe" else {}  # as the grouped matmul needs
    sampler, theirs = start(tiny.write(name, tmp_path / "model", **widths), dtype=torch.bfloat16)
    requests = [Request(PROMPTS[2], Sampling(1.0, 20, 0.9), 10, 10, (n,)) for n in range(2)]
    first = complete(sampler, requests)
    assert sampler.runner.graphs.recordings == 1
    for request in requests:
        sampler.add(request)
    while sampler.is_busy:
        with simulated.record() as ledger:
            sampler.step()
        assert len(ledger.syncs) == 1
    assert sampler.runner.graphs.recordings == 1

    held = torch.cuda.memory_allocated()
    size = sampler.model.weights.nbytes + sampler.runner.cache.blocks * sampler.runner.cache.block_bytes
    sampler.release()
    assert held - torch.cuda.memory_allocated() >= size
    load(sampler, theirs)
    for again, completion in zip(complete(sampler, requests), first, strict=True):
        assert again.ids.tolist() == completion.ids.tolist()
        assert again.logprobs == pytest.approx(completion.logprobs, abs=0.05)
    assert not forms.new_failures()


@on_device(eager=True)
def test_a_graph_that_is_wrong_gives_way(model):
    forms.forget()
    sampler, theirs = start(model("qwen3"))
    calls = iter(range(1, 10**6))

    def scale(module, inputs, output):
        return 2 * output if torch.cuda.is_current_stream_capturing() and next(calls) else output

    sampler.model.model.get_decoder().norm.register_forward_hook(scale)
    requests = [Request(PROMPTS[2], Sampling(), 5)]
    assert_logprobs(theirs, requests, complete(sampler, requests))
    [line] = forms.new_failures()
    assert line.startswith("decoding step: CUDA graphs gives way to eager steps (Mismatch")


@pytest.mark.parametrize("name", KINDS[:3])
def test_greedy_equals_generate(model, name):
    (sampler, theirs), stops = start(model(name)), list(range(2, 30))
    requests = [Request(prompt, Sampling(0, stop_ids=frozenset(stops)), 20) for prompt in PROMPTS]
    for prompt, completion in zip(PROMPTS, complete(sampler, requests), strict=True):
        ids = theirs.generate(
            torch.tensor([prompt.ids.tolist()]), do_sample=False, max_new_tokens=20, eos_token_id=stops
        )
        assert completion.ids.tolist() == ids[0, len(prompt.ids) :].tolist()
        assert completion.finish_reason == ("stop" if completion.ids[-1] in stops else "length")


def test_a_response_depends_on_its_seed_alone(model):
    stop_ids = frozenset(range(20))
    samplings = [
        Sampling(1, 0, 1, stop_ids),
        Sampling(0.7, 9, 1, stop_ids),
        Sampling(1, 0, 0.8),
        Sampling(0, 0, 1, stop_ids),
    ]
    requests = [
        Request(prompt, samplings[n], 40, 2, (row, n)) for row, prompt in enumerate(PROMPTS) for n in range(4)
    ]
    (roomy, _), (tight, _) = start(model("qwen3"), limits=None), start(model("qwen3"))
    tight.cache_blocks = 8
    together = [completion.ids.tolist() for completion in complete(roomy, requests)]
    assert together == [completion.ids.tolist() for completion in complete(tight, requests)]
    assert tight.scheduler.preemptions > 0
    assert together[4:8] == [complete(roomy, [request])[0].ids.tolist() for request in requests[4:8]]
    assert min(map(len, together)) >= 3 and max(map(len, together)) == 40


def test_a_request_joins_while_others_decode_and_leaves_before_them(model):
    sampler, theirs = start(model("qwen3"))
    requests = [Request(PROMPTS[0], Sampling(), 60), Request(Prompt(list(range(10, 80))), Sampling(), 3)]
    sampler.add(requests[0])
    ended = sampler.step() + sampler.step()
    sampler.add(requests[1])
    drawn = sampler.scheduler.running[0].drawn
    ended += sampler.step()
    assert sampler.scheduler.running[0].drawn == drawn + 1 and sampler.scheduler.running[1].computed == 24
    while sampler.is_busy:
        ended += sampler.step()
    assert [number for number, _ in ended] == [1, 0]
    assert_logprobs(theirs, requests[::-1], [completion for _, completion in ended])


def test_new_weights_drop_the_cache_and_unfinished_responses_go_on(model):
    sampler, theirs = start(model("qwen3"))
    request = Request(Prompt(list(range(10, 50))), Sampling(), 12)
    complete(sampler, [request])
    sampler.add(request)
    sampler.step()
    sampler.release()
    with pytest.raises(RunError, match="has no weights"):
        sampler.step()
    for parameter in theirs.parameters():
        parameter.data *= 1.2
    load(sampler, theirs)
    ended = []
    while sampler.is_busy:
        ended += sampler.step()
    [(_, completion)] = ended
    rest = replace(request, prompt=request.prompt.followed_by(completion.ids[:1]))
    assert_logprobs(
        theirs, [rest], [replace(completion, ids=completion.ids[1:], logprobs=completion.logprobs[1:])]
    )


def test_a_generous_limit_reserves_nothing_and_what_cannot_fit_alone_names_the_setting(model):
    sampler, _ = start(model("qwen3"), max_tokens=None, cache_gib=1e-4)
    requests = [Request(prompt, Sampling(stop_ids=frozenset(range(120))), 10**6) for prompt in PROMPTS]
    assert {completion.finish_reason for completion in complete(sampler, requests)} == {"stop"}
    assert sampler.runner.cache.blocks * sampler.runner.cache.block_bytes <= 1e-4 * 2**30
    with pytest.raises(RunError, match=r"whole cache holds \d+\. Raise rollout\.cache_gib"):
        complete(sampler, [Request(PROMPTS[0], Sampling(), 10**6)])


@pytest.mark.parametrize(("name", "layout"), [("qwen2", DP2), ("qwen3-moe", PP2)], ids=str)
def test_a_step_with_a_sampler_on_two_ranks(job, model, shared_ranks, name, layout):
    run = job.train("rollout.tp=2", *flags(layout), *oracle.PLAIN_DESCENT, model=name)
    oracle.assert_grpo_step(run, model(name))


def test_a_tp_that_cannot_work_is_refused(job):
    with pytest.raises(UserError, match=r"rollout\.tp \(2\) must divide the 1 ranks"):
        job.train("rollout.tp=2")
    with pytest.raises(UserError, match="needs layers that the sampler knows"):
        job.train("rollout.tp=2", "parallel.dp=2", "engine.backend=fsdp", model="gemma2")
