"""A client against replicas that speak both wire formats."""

import asyncio
import functools
import threading
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import torch
from PIL import Image

from archspan.batch.episode import Prompt
from archspan.errors import RunError
from archspan.rollout.request import Request, Sampling
from archspan.rollout.servers import client as client_module
from archspan.rollout.servers import pictures
from archspan.rollout.servers.client import Client, probe
from archspan.rollout.servers.endpoint import ReplicaFailed
from archspan.rollout.servers.generation import GENERATIONS, Answer
from archspan.rollout.servers.routing import Routing
from archspan.rollout.servers.watch import Watch
from rollout import wire
from rollout.mock_replica import VOCABULARY, MockReplica, counting, until

SKEWED = torch.tensor([3.0, 3.0, 1.0, 0.0])


@pytest.fixture(params=["vllm", "sglang"])
def backend(request):
    return request.param


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


def routing_to(*replicas, version=0, **fields):
    return Routing(tuple((replica.endpoint, version) for replica in replicas), True, version, **fields)


@asynccontextmanager
async def client_of(*replicas, banned=(), **fields):
    client = Client(replicas[0].backend, list(banned))
    client.route(routing_to(*replicas, **fields))
    try:
        yield client
    finally:
        await client.close()


def asking(tokens, **fields):
    return Request(Prompt([0]), Sampling(), tokens, **fields)


def counted(tokens):
    return [(index + 1) % VOCABULARY for index in range(tokens)]


@pytest.mark.parametrize(("backend", "incremental"), [("vllm", True), ("sglang", True), ("sglang", False)])
@on_a_loop
async def test_tokens_from_before_a_death_are_kept(backend, incremental):
    options = {"incremental": incremental}
    async with MockReplica(backend, **options) as dying, MockReplica(backend, **options) as other:
        dying.dies_after = 2
        async with client_of(dying, other, adapter="lora") as client:
            completion = await client.generate(asking(200))
            assert list(Watch(client, 60).failures()) == [dying.endpoint]
    assert (list(completion.ids), completion.finish_reason) == (counted(200), "length")
    [body] = other.bodies
    assert (wire.prompt_ids(backend, body), wire.adapter(backend, body)) == ([0, *counted(65)], "lora")


@on_a_loop
async def test_a_pause_flushes_its_tokens_and_the_rest_has_the_new_version(backend):
    async with MockReplica(backend) as replica, client_of(replica) as client:
        replica.stalls_after = 1
        task = asyncio.create_task(client.generate(asking(20)))
        await until(lambda: replica.open_streams)
        client.route(replace(routing_to(replica), is_open=False, newest_version=1))
        await asyncio.sleep(0.05)
        replica.is_aborted = iter([False] * 4 + [True]).__next__
        replica.stalls_after = None
        await until(lambda: not replica.open_streams)
        await asyncio.sleep(0.05)
        assert len(replica.bodies) == 1
        replica.label, replica.is_aborted = "1", lambda: False
        client.route(routing_to(replica, version=1))
        completion = await task
    assert (list(completion.ids), completion.versions) == (counted(20), ((0, 0), (5, 1)))


@on_a_loop
async def test_a_request_that_slips_past_an_update_has_the_servers_version_but_never_an_old_one(backend):
    async with MockReplica(backend) as replica, client_of(replica) as client:
        replica.admits = lambda body: replica.label == "1"
        task = asyncio.create_task(client.generate(asking(3)))
        await until(lambda: replica.bodies)
        client.route(replace(routing_to(replica), is_open=False, newest_version=1))
        replica.label = "1"
        assert (await task).versions == ((0, 1),)
        client.route(routing_to(replica, version=2))
        with pytest.raises(RunError, match="it has version 1, and the trainer has version 2"):
            await client.generate(asking(3))


@pytest.mark.parametrize(
    ("backend", "field", "refusal"),
    [
        ("vllm", "status", 503),
        ("vllm", "only_event", wire.error_event(503, "Paused.")),
        ("sglang", "only_event", wire.sglang_abort(503, "The queue is full.")),
    ],
)
@on_a_loop
async def test_a_503_is_tried_again_and_counts_only_as_silence(backend, field, refusal, monkeypatch):
    monkeypatch.setattr(client_module, "MAX_EMPTY_ANSWERS", 0)
    async with MockReplica(backend) as replica, client_of(replica) as client:
        healthy = getattr(replica, field)
        setattr(replica, field, refusal)
        watch = Watch(client, 60)
        task = asyncio.create_task(client.generate(asking(3)))
        await until(lambda: len(replica.bodies) >= 3)
        assert not watch.failures()
        watch.timeout_s = 0.1
        assert "gave no token" in watch.failures()[replica.endpoint]
        setattr(replica, field, healthy)
        assert list((await task).ids) == counted(3)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (wire.sglang_abort(400, "Too long."), "answered 400: Too long"),
        (wire.error_event(400, "Too long."), "answered 400: Too long"),
        (wire.sglang_abort(None, "Aborted"), "keeps giving up"),
        ({"text": "?"}, "cannot be read"),
    ],
)
@on_a_loop
async def test_what_no_replica_would_answer_stops_the_run(event, message, monkeypatch):
    monkeypatch.setattr(client_module, "MAX_EMPTY_ANSWERS", 2)
    async with MockReplica("sglang") as replica, client_of(replica) as client:
        replica.only_event = event
        with pytest.raises(RunError, match=message):
            await client.generate(asking(3))


@on_a_loop
async def test_a_queue_longer_than_the_endpoints_timeout_is_no_fault(backend):
    async with MockReplica(backend, timeout_s=0.01) as replica, client_of(replica) as client:
        replica.admits = lambda body: False
        task = asyncio.create_task(client.generate(asking(3)))
        await until(lambda: replica.bodies)
        await asyncio.sleep(0.1)
        replica.admits = lambda body: True
        assert list((await task).ids) == counted(3)
        assert not Watch(client, 60).failures()
    assert len(replica.bodies) == 1


@on_a_loop
async def test_a_hung_replica_is_found_and_its_streams_go_on_elsewhere(backend):
    async with MockReplica(backend) as hung, MockReplica(backend) as other, client_of(hung, other) as client:
        hung.stalls_after = 2
        watch = Watch(client, 0.2)
        task = asyncio.create_task(client.generate(asking(100)))
        await until(lambda: hung.open_streams)
        await until(lambda: hung.endpoint in watch.failures())
        client.route(routing_to(other))
        assert list((await task).ids) == counted(100)
        await until(lambda: not hung.open_streams)
    assert wire.max_tokens(backend, other.bodies[0]) == 35


@on_a_loop
async def test_a_response_ends_at_the_context_limit(backend):
    async with MockReplica(backend, max_context=8) as replica, client_of(replica, max_tokens=8) as client:
        cut = await client.generate(asking(100))
        full = await client.generate(Request(Prompt([0] * 8), Sampling(), 100))
    assert (list(cut.ids), cut.finish_reason) == (counted(7), "length")
    assert (list(full.ids), full.finish_reason) == ([], "length")


@pytest.mark.parametrize("temperature", [0.0, 0.7])
@on_a_loop
async def test_logprobs_leave_out_the_bans(backend, temperature):
    sampling = Sampling(temperature, stop_ids=frozenset([1]))
    requests = [Request(Prompt([0]), sampling, 40, min_new_tokens=6, seed=(seed,)) for seed in range(24)]
    async with MockReplica(backend, lambda ids: SKEWED) as replica, client_of(replica, banned=[0]) as client:
        completions = await asyncio.gather(*map(client.generate, requests))
        again = await client.generate(requests[0])
    expected = (SKEWED / (temperature or 1)).log_softmax(0)
    for completion in completions:
        assert set(completion.ids[:6]) <= {2, 3}
        assert (0 in completion.ids, completion.ids[-1], completion.finish_reason) == (False, 1, "stop")
        assert completion.logprobs == pytest.approx(expected[completion.ids.tolist()].numpy(), abs=1e-5)
    if temperature:
        early = Counter(token for completion in completions for token in completion.ids[:6])
        assert 0.03 < early[3] / early.total() < 0.4  # 0.19 is expected
    if backend == "vllm":
        assert list(again.ids) == list(completions[0].ids)
        first, redraw = [body["sampling_params"] for body in replica.bodies if body["token_ids"] == [0]][
            -3:-1
        ]
        assert "logit_bias" in redraw and first["seed"] != redraw["seed"]


@on_a_loop
async def test_a_redrawn_token_is_scored_under_its_own_weights_and_without_top_k(backend):
    def logits(ids):
        if len(replica.bodies) == 2:  # an update follows the redraw
            client.route(routing_to(replica, version=1))
            replica.label = "1"
        return SKEWED if len(replica.bodies) <= 2 else torch.tensor([3.0, 3.0, 0.0, 2.0])

    async with MockReplica(backend, logits) as replica, client_of(replica, banned=[0, 1]) as client:
        completion = await client.generate(Request(Prompt([0]), Sampling(0.5, top_k=1), 1))
    assert (list(completion.ids), completion.versions) == ([3], ((0, 1),))
    assert completion.logprobs[0] == pytest.approx((logits([]) / 0.5).log_softmax(0)[3].item())


@pytest.mark.parametrize(
    ("listed", "finish"),
    [([2, 3], None), ([1, 2, 3], None), ([1, 2, 3, 4], None), ([2, 3, 1, 2, 3], {"type": "abort"})],
    ids=["incremental", "cumulative", "grown before it was sent", "merged with an abort"],
)
def test_each_of_sglangs_ways_to_list_tokens(listed, finish):
    info = {
        "output_token_logprobs": [[-1.0, token, None] for token in listed],
        "output_token_logprobs_length": 3,
        "finish_reason": finish,
    }
    answer = Answer([1], [-1.0])
    GENERATIONS["sglang"].read({"meta_info": info}, answer)
    assert answer.ids == [1, 2, 3]


@on_a_loop
async def test_a_picture_is_encoded_once_and_off_the_loop(backend, monkeypatch):
    threads, data_url = [], pictures._data_url

    def noting_thread(picture):
        threads.append(threading.current_thread())
        return data_url(picture)

    monkeypatch.setattr(pictures, "_data_url", noting_thread)
    prompts = [Prompt([0], pictures=[Image.new("L", (2, 2), shade)]) for shade in range(12)]
    async with MockReplica(backend) as replica, client_of(replica) as client:
        for turn in ([], [1]):
            requests = [Request(prompt.followed_by(turn), Sampling(), 1) for prompt in prompts * 2]
            await asyncio.gather(*map(client.generate, requests))
    assert len(threads) == 12 and threading.current_thread() not in threads
    sent = Counter(str(body.get("image_data") or body["content_parts"]) for body in replica.bodies)
    assert list(sent.values()) == [4] * 12


@on_a_loop
async def test_a_server_that_expands_images_otherwise_stops_the_run(backend):
    prompt = Prompt([0, 5, 5], unexpanded=[0, 5], added_by_images=1)
    async with MockReplica(backend) as replica, client_of(replica) as client:
        with pytest.raises(RunError, match="made 2 tokens of row 0, and we made 3"):
            await client.generate(Request(prompt, Sampling(), 1))


@pytest.mark.parametrize(
    ("field", "fault", "message"),
    [("status", 500, "answered 500"), ("status", 503, "no token"), ("stalls_after", 1, "no token")],
)
@on_a_loop
async def test_a_probe_raises_rather_than_waits(field, fault, message):
    async with MockReplica("vllm", counting) as replica:
        routing = replace(routing_to(replica), is_open=False)
        completions = await asyncio.to_thread(probe, "vllm", [], routing, [asking(2), asking(3)])
        assert [list(completion.ids) for completion in completions] == [counted(2), counted(3)]
        setattr(replica, field, fault)
        if message == "no token":
            replica.endpoint = replace(replica.endpoint, timeout_s=0.2)
        with pytest.raises(ReplicaFailed, match=message):
            await asyncio.to_thread(probe, "vllm", [], routing_to(replica), [asking(2)])
