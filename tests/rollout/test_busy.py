"""Intervals of work, against sets of whole seconds, and what an episode's tools are known to have done."""

import random
from types import SimpleNamespace

import pytest
import templates

from archspan.rollout import busy
from archspan.rollout.busy import Interval
from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.traffic import Meter
from archspan.rollout.worker import RolloutWorker
from archspan.trainer.timer import Timer
from rollout.gateway.scripted import ANTHROPIC_TOOLS, ASKED, CALL, TOOLS, play


def seconds_in(intervals):
    return {second for start, end in intervals for second in range(start, end)}


def test_a_phase_is_split_at_the_intervals():
    rng = random.Random(0)
    for _ in range(200):
        waits, tools = (
            [
                Interval(start, start + rng.randrange(6))
                for start in rng.choices(range(30), k=rng.randrange(6))
            ]
            for _ in range(2)
        )
        timer = Timer()
        timer.spans, timer.phases = {"reward": busy.union(waits)}, {"reward": len(seconds_in(waits))}
        timer.move("reward", "tools", tools)
        expected = {
            "reward": seconds_in(waits) - seconds_in(tools),
            "tools": seconds_in(waits) & seconds_in(tools),
        }
        for phase, seconds in expected.items():
            assert seconds_in(timer.spans.get(phase, ())) == seconds
            assert timer.phases.get(phase, 0) == len(seconds)


def test_a_workers_times_are_put_on_the_callers_clock(monkeypatch):
    host = SimpleNamespace(now=5000)
    monkeypatch.setattr(busy, "time", SimpleNamespace(time=lambda: host.now))
    meter, server = Meter(0), Endpoint("server", "", 1)
    worker = SimpleNamespace(
        client=SimpleNamespace(meter=meter), runner=SimpleNamespace(busy=busy.BusyClock())
    )
    with meter.request(server):
        host.now += 1
        with meter.request(server):
            host.now += 2
        assert meter.take().busy == {server: [(5000, 5003)]}
        assert RolloutWorker.take_times(worker, 10).servers == {server.url: [(7, 10)]}
        host.now += 4
    host.now += 1
    assert RolloutWorker.take_times(worker, 5).servers == {server.url: [(0, 4)]}


@pytest.fixture
def encoder(tmp_path_factory):
    return templates.encoder("qwen3", tmp_path_factory.getbasetemp())


@pytest.mark.parametrize("rewrites", [False, True])
def test_a_gateway_agents_results_are_counted_once(encoder, rewrites):
    async def agent(played):
        chat = list(ASKED)
        for result in ("Error: too large\nin line 1", "ValueError is what the code raised"):
            message = (await played.ask(chat, tools=TOOLS)).choices[0].message
            chat += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}]
            if rewrites:
                chat[0] = {"role": "system", "content": result}
        await played.ask(chat, tools=TOOLS)

    use = play(encoder, agent, [CALL, CALL, "42"], room=9000).conversation.tool_use()
    assert (use.calls, use.errors) == (2, ["Error: too large"])


def test_anthropics_mark_of_an_error_counts(encoder):
    async def agent(played):
        said = (await played.ask_anthropic(tools=ANTHROPIC_TOOLS)).content
        result = {"type": "tool_result", "tool_use_id": said[-1].id, "content": "denied", "is_error": True}
        chat = [ASKED[1], {"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
        await played.ask_anthropic(chat, tools=ANTHROPIC_TOOLS)

    use = play(encoder, agent, [CALL, "42"]).conversation.tool_use()
    assert (use.calls, use.errors) == (1, ["denied"])
