"""Faults planted in real tiny runs, so that what a run writes and what the report reads are held to agree."""

import json

import pytest
import tiny
from rollout.test_backends import SERVERS, SHAPE, choose
from support import DP2, PP2, REWARD, flags
from trainer.test_resume import stop_after

from archspan.chat import ToolCall
from archspan.rollout.reply import Reply
from archspan.trainer.run_files import read_timeline, timeline_path, timeline_steps

from .test_findings import diagnose

TOOL = '''
import time

def look_up(seconds: float) -> str:
    """Fail.

    Args:
        seconds: After how long.
    """
    time.sleep(seconds)
    raise KeyError("no such page")
'''
SLOWED = """
import time
import torch
from archspan.megatron.model import PackedModel

def slowed(function):
    def call(*args, **kwargs):
        if torch.distributed.get_rank() == 1:
            time.sleep({seconds})
        return function(*args, **kwargs)
    return call

{name} = slowed({name})
"""


def found(run):
    return {finding.what: finding for finding in diagnose(run.path)}


def lanes(run, step):
    return {lane["name"]: lane for lane in read_timeline(run.path, step)["lanes"]}


def train_with_tool(job, monkeypatch, seconds, *overrides):
    """No tiny model writes a call, so each of its turns is read as the same two."""
    calls = (
        ToolCall(id="a", name="look_up", arguments={"seconds": seconds}),
        ToolCall(id="b", name="calculator", arguments={"expression": "1"}),
    )
    monkeypatch.setattr(Reply, "tool_calls", calls)
    source = tiny.write("llama", job.folder / "source")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(100, 260)]}))
    return job.train(
        f"model.path={source}",
        f"rollout.tools=[calculator, '{job.file('tools.py', TOOL)}:look_up']",
        *("rollout.max_turns=2", "rollout.max_new_tokens=200", "data.max_prompt_tokens=1000"),
        *overrides,
    )


def test_failing_tools_and_the_last_turn_are_counted_in_episodes_that_are_not_saved(job, monkeypatch):
    run = train_with_tool(job, monkeypatch, 0, "trainer.saved_episodes=0")
    (metrics,) = run.metrics
    assert (metrics["tools/calls"], metrics["tools/failed"]) == (2, 0.5)
    assert (metrics["response/out_of_turns"], metrics["response/cut_off"]) == (1, 0)
    assert found(run)["Tools are failing"].evidence == "50% of the latest calls got an error."
    assert "Episodes run out of turns" in found(run)
    assert {"sample", "update", "passes", "sync"} <= lanes(run, 1)["rank 0"]["busy"].keys()
    assert "tools" in lanes(run, 1)["rollout worker 0"]["busy"]


@pytest.mark.slow
def test_a_wait_for_tools_is_not_put_down_to_the_reward(job, monkeypatch):
    run = train_with_tool(job, monkeypatch, 4, "trainer.steps=2")
    assert run.column("timing_s/tools")[-1] > 3 > run.column("timing_s/reward")[-1]
    assert "KeyError: 'no such page'" in found(run)["Tools are failing"].evidence
    assert "The ranks wait for tools" in found(run)
    assert {(episode["tool_calls"], len(episode["tool_errors"])) for episode in run.episodes()} == {(2, 1)}


@pytest.mark.slow
def test_a_slow_reward_leaves_the_ranks_idle(job):
    job.reward("import time\n" + REWARD.replace("    return", "    time.sleep(0.3)\n    return"))
    run = job.train("trainer.steps=2")
    assert "The ranks wait for rewards" in found(run) and not run.column("timing_s/tools")


@pytest.mark.slow
@pytest.mark.parametrize(("lr", "is_stale"), [(0.05, True), (1e-5, False)])
def test_a_lag_is_a_fault_if_the_weights_move_far(job, lr, is_stale):
    run = job.train("rollout.max_staleness=2", f"optim.lr={lr}", "trainer.steps=6")
    assert max(run.column("rollout/staleness")) >= 1
    assert ("Episodes are too stale" in found(run)) == is_stale


@pytest.mark.slow
def test_the_slow_rank_is_named_and_sound_ranks_are_not(job, shared_ranks, request):
    request.addfinalizer(shared_ranks.close)  # they stay patched

    def train(name, layout, slowed=None, seconds=0):
        files = [str(job.file(f"{name}.py", SLOWED.format(name=slowed, seconds=seconds)))] if slowed else []
        run = job.train(*flags(layout), f"model.families={files}", "trainer.steps=8", name=name)
        assert {"controller", "rollout worker 0", "rank 0", "rank 1"} <= lanes(run, 8).keys()
        return [what for what, finding in found(run).items() if "at" in finding.shows]

    assert train("replicas", DP2) == []
    assert train("stages", PP2) == []
    assert train("host", DP2, "PackedModel.forward", 0.5) == ["A slow rank: rank 1"]
    assert train("device", DP2, "torch.nn.functional.linear", 0.01) == ["A slow device: rank 1"]


@pytest.mark.parametrize("backend", SERVERS)
def test_a_server_that_samples_ahead_is_seen_during_the_update(job, backend):
    source = tiny.write("LlamaForCausalLM", job.folder / "source", **SHAPE)
    # The later a row, the longer it is sampled, so the next step's are under way during each update.
    agent = "async def agent(talk):\n    await talk.generate(5 + 150 * int(talk.task['ground_truth']))\n"
    run = job.train(
        *choose(backend),
        f"model.path={source}",
        f"rollout.agent={job.file('agent.py', agent)}",
        *("rollout.max_staleness=1", "rollout.max_new_tokens=400", "rollout.min_new_tokens=400"),
        *("rollout.servers.placement=separate", "trainer.steps=3", "trainer.prompts_per_step=1"),
        "data.shuffle=false",
    )
    update_start, _ = lanes(run, 1)["controller"]["busy"]["update"]
    assert lanes(run, 1)["server 0"]["busy"]["sample"][-1] > update_start
    assert "sample" not in lanes(run, 1)["rank 0"]["busy"]


def test_timelines_are_cut_back_on_resume_and_the_saved_groups_are_a_seeded_sample(job, monkeypatch):
    options = (
        *("trainer.steps=3", "trainer.prompts_per_step=10", "data.shuffle=false"),
        *("trainer.saved_episodes=10", "trainer.save_every=1"),
    )
    stop_after(1, monkeypatch, lambda: job.train(*options))
    run = job.run()
    timeline_path(run.path, 3).write_bytes(b"of a step that was lost")
    stop_after(2, monkeypatch, lambda: job.train(*options))
    assert timeline_steps(run.path) == [1, 2]
    first, second = ([episode["row"] for episode in run.episodes(step)] for step in (1, 2))
    assert first == second == sorted(3 * list(set(first))) and len(first) == 9 and max(first) > 2
