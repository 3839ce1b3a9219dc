"""Which replica and socket a request gets, and what the fleet learns from the clients' traffic."""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from archspan.rollout.busy import Interval
from archspan.rollout.servers import routing as routing_module
from archspan.rollout.servers import watch as watch_module
from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.router import preference_order
from archspan.rollout.servers.routing import Routing
from archspan.rollout.servers.sockets import Sockets
from archspan.rollout.servers.traffic import Traffic
from archspan.rollout.servers.watch import Watch
from rollout import crowd, wire
from rollout.mock_replica import MockReplica, counting, until
from rollout.test_client import asking, client_of, on_a_loop, routing_to

FIRST, SECOND = Endpoint("first", "", 1), Endpoint("second", "", 1)


@pytest.mark.parametrize("replicas", [1, 2, 3, 6, 8])
def test_clients_deal_groups_evenly_and_each_uses_every_replica(replicas):
    endpoints = [Endpoint(str(number), "", 1) for number in range(replicas)]
    for clients in (1, 2, 3, 4, 9, 16):
        routing = Routing(tuple((endpoint, 0) for endpoint in endpoints), True, 0, clients)
        orders = [preference_order(routing, index) for index in range(clients)]
        assert all(set(order) == set(endpoints) for order in orders)
        load = Counter(dict.fromkeys(endpoints, 0))
        for turn in zip(*orders, strict=True):
            for endpoint in turn:
                load[endpoint] += 1
                assert max(load.values()) - min(load.values()) <= 1


@on_a_loop
async def test_a_group_and_its_later_turns_stay_with_one_replica():
    async with (
        MockReplica("vllm") as first,
        MockReplica("vllm") as second,
        client_of(first, second) as client,
    ):
        requests = [asking(group, group=(group,)) for group in (1, 1, 1, 2, 2, 2)]
        await asyncio.gather(*map(client.generate, requests))
        await client.generate(requests[-1])
    assert [wire.max_tokens("vllm", body) for body in first.bodies] == [1] * 3
    assert [wire.max_tokens("vllm", body) for body in second.bodies] == [2] * 4


@on_a_loop
async def test_a_client_keeps_to_its_share_and_a_closed_routing_holds_its_queue(monkeypatch):
    monkeypatch.setattr(routing_module, "CONCURRENT_REQUESTS", 4)
    async with MockReplica("vllm") as replica, client_of(replica, client_count=2) as client:
        replica.admits = lambda body: False
        tasks = [asyncio.create_task(client.generate(asking(1))) for _ in range(8)]
        await until(lambda: len(replica.bodies) >= 2)
        client.route(replace(routing_to(replica), is_open=False))
        replica.admits = lambda body: True
        await until(lambda: client.waiting <= 6)
        await asyncio.sleep(0.1)
        assert len(replica.bodies) == 2
        client.route(routing_to(replica))
        await asyncio.gather(*tasks)


@on_a_loop
async def test_a_restarted_replica_is_told_from_its_earlier_process():
    async with (
        MockReplica("vllm") as broken,
        MockReplica("vllm") as other,
        client_of(broken, other) as client,
    ):
        broken.status = 500
        for group in range(2):
            await client.generate(asking(1, group=(group,)))
        assert (len(broken.bodies), len(other.bodies)) == (1, 2)  # before the fleet has heard of it
        broken.status, broken.endpoint = 200, replace(broken.endpoint, serial=1)
        client.route(routing_to(broken, other))
        await client.generate(asking(1, group=(2,)))
        assert (len(broken.bodies), len(other.bodies)) == (2, 2)


@on_a_loop
async def test_a_free_socket_goes_to_the_replica_with_the_fewest_and_a_cancelled_request_loses_none():
    sockets, served = Sockets(2, lambda: 10), []

    async def hold(endpoint):
        async with sockets.hold(endpoint):
            served.append(endpoint)
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(hold(endpoint)) for endpoint in [FIRST] * 4 + [SECOND] * 2]
    await until(lambda: len(served) == 2)
    tasks[4].cancel()
    tasks[0].cancel()
    await until(lambda: len(served) == 3)
    assert served == [FIRST, FIRST, SECOND]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert sockets.free == 2


@pytest.mark.slow
def test_8192_requests_to_8_replicas_within_1024_open_files():
    body = {"stream": True, "input_ids": [0]}
    body["sampling_params"] = {"max_new_tokens": 1, "temperature": 0, "stop_token_ids": []}
    [event] = wire.events("sglang", body, counting, lambda: "0")
    command = [sys.executable, "-P", crowd.__file__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "serve", json.dumps(event)], **pipes) as replicas:
        try:
            ports = replicas.stdout.readline()
            asked = subprocess.run([*command, "ask", ports], capture_output=True, text=True, timeout=180)
            assert (asked.stdout.strip(), asked.stderr) == ("8192", "")
            assert min(json.loads(replicas.communicate(timeout=60)[0])) >= 24  # of at most 96 each
        finally:
            replicas.kill()


@pytest.fixture
def watched(monkeypatch):
    """A watch on two clients, with a timeout of 10 s, on a clock that the test sets."""
    state = SimpleNamespace(now=0.0, reports=[])

    def take_traffic():
        reports, state.reports = state.reports, []
        return reports

    monkeypatch.setattr(watch_module, "time", SimpleNamespace(time=lambda: state.now))
    state.watch = Watch(SimpleNamespace(count=2, take_traffic=take_traffic), 10)
    return state


def test_a_replica_is_silent_only_if_it_has_requests_and_no_client_gets_a_token(watched):
    queued = {FIRST: [Interval(0, 30)], SECOND: [Interval(0, 30)]}
    watched.reports = [Traffic(0, 30, queued), Traffic(1, 30, {FIRST: [Interval(0, 30)]}, {FIRST: 22})]
    assert list(watched.watch.failures()) == [SECOND]
    watched.now, watched.reports = 500, [Traffic(0, 500, {FIRST: [Interval(499, 500)]})]
    assert not watched.watch.failures()  # it had nothing to do in between
    watched.reports = [Traffic(0, 502, {FIRST: [Interval(500, 502)]})]
    assert list(watched.watch.failures()) == [FIRST]


def test_the_silence_of_a_pause_is_forgiven_even_if_it_is_reported_late(watched):
    watched.now = 100
    watched.watch.restart_clocks()
    watched.reports = [Traffic(0, 105, {FIRST: [Interval(0, 105)]})]
    assert not watched.watch.failures()
    watched.reports = [Traffic(0, 111, {FIRST: [Interval(105, 111)]})]
    assert list(watched.watch.failures()) == [FIRST]


def test_idle_time_is_what_no_client_used_up_to_the_oldest_report(watched):
    watched.reports = [Traffic(0, 10, {FIRST: [Interval(0, 4)]}), Traffic(1, 20, {FIRST: [Interval(2, 6)]})]
    watched.reports += [Traffic(1, 30, {SECOND: [Interval(20, 30)]})]
    assert watched.watch.take_idle_share([FIRST, SECOND]) == pytest.approx(0.7)
    watched.reports = [Traffic(0, 30)]
    assert watched.watch.take_idle_share([FIRST, SECOND]) == pytest.approx(0.75)
