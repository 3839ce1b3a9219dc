"""Sampling ahead of training: which groups a step takes, and what becomes of the others."""

import itertools
import json
import random
from concurrent.futures import Future
from dataclasses import asdict

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rollout.sampler.test_sampler import PROMPTS, assert_logprobs, complete, load, start
from support import DP2, ONE, flags, slow

from archspan.batch.episode import Prompt
from archspan.bridge import AutoBridge
from archspan.bridge.convert import to_hugging_face
from archspan.rollout import serving
from archspan.rollout.request import Completion, Request, Sampling
from archspan.rollout.sampler import Sampler
from archspan.rollout.trajectory import Trajectory
from archspan.trainer.collector import Collector
from archspan.trainer.lookahead import Lookahead
from archspan.trainer.performance import idle_shares
from archspan.trainer.state import Progress
from archspan.trainer.timer import Timer
from trainer.test_resume import stop_after


def simulate(size, bound, steps, latency, rounds=lambda: 1):
    """An update takes 1. Gives each batch as (step, places), each place's first step, and the time taken."""
    lookahead, places, now = Lookahead(size, bound, steps), itertools.count(), 0.0
    ends, begun, batches = {}, {}, []

    def finished():
        return [place for place, end in ends.items() if end <= now]

    for step in range(1, steps + 1):
        for _ in range(rounds()):
            new = list(itertools.islice(places, lookahead.wanted(step, finished())))
            lookahead.start(step, new)
            ends |= {place: now + latency(place) for place in new}
            begun |= dict.fromkeys(new, step)
            assert len(ends) <= (bound + 1) * size
            while (chosen := lookahead.choose(step, finished())) is None:
                now = min(end for end in ends.values() if end > now)  # in a deadlock there is none
            lookahead.take(step, chosen)
            assert all(ends.pop(place) <= now for place in chosen)
            batches.append((step, chosen))
        now += 1
    return batches, begun, now


@given(st.integers(1, 5), st.integers(0, 4), st.integers(1, 20), st.integers(1, 3), st.integers(0, 9999))
def test_each_place_is_taken_once_and_in_time(size, bound, steps, most_rounds, seed):
    rng = random.Random(seed)
    median = rng.choice([0.05, 1, 10])
    batches, begun, _ = simulate(
        size, bound, steps, lambda _: median * rng.lognormvariate(0, 1.5), lambda: rng.randint(1, most_rounds)
    )
    assert sorted(place for _, places in batches for place in places) == list(range(len(begun)))
    for step, places in batches:
        assert len(places) == size and places == sorted(places)
        assert all(step - begun[place] <= bound for place in places)


def test_a_slow_group_is_overtaken_until_its_deadline():
    batches, _, _ = simulate(2, 2, 5, lambda place: 100 if place == 0 else 0.5)
    assert [places for _, places in batches[:3]] == [[1, 2], [3, 4], [0, 5]]


def test_a_slow_trainer_gets_groups_that_are_one_step_old():
    batches, begun, _ = simulate(3, 4, 20, lambda _: 0.5)
    assert {step - begun[place] for step, places in batches[10:] for place in places} == {1}


def test_groups_still_overtake_late_in_a_run():
    batches, begun, _ = simulate(8, 3, 40, lambda place: 2.5 if place % 20 == 0 else 0.5)
    taken = {place: step for step, places in batches for place in places}
    assert all(taken[place] > taken[place + 1] for place in (200, 220, 240))
    assert sum(taken[place] - begun[place] for place in range(200, 280)) < 2 * 80


@pytest.mark.parametrize("bound", [1, 2, 4])
@pytest.mark.parametrize("latency", [0.5, 1.5, 2.5, 3.5, 9])
def test_starting_fewer_groups_costs_no_time(bound, latency):
    """Against a queue that is always `bound` batches ahead."""
    ends, now = [], 0.0
    for step in range(30):
        ends += [now + latency] * (step + bound + 1 - len(ends))
        now = max(now, ends[step]) + 1
    assert simulate(3, bound, 30, lambda _: latency)[2] <= now


def test_progress_keeps_the_places_that_overtook():
    progress = Progress(**{"step": 1, "position": 3})  # as in a checkpoint that has no such list
    progress.consume([3, 5, 8])
    progress = Progress(**json.loads(json.dumps(asdict(progress))))
    assert list(itertools.islice(progress.unconsumed(), 4)) == [4, 6, 7, 9]
    progress.consume([4, 6])
    assert (progress.position, progress.consumed_ahead) == (7, [8])


@pytest.mark.parametrize("bound_after", [0, 2])
def test_a_resumed_run_takes_up_the_group_that_was_passed_over(job, monkeypatch, bound_after):
    options, is_finished = ("trainer.steps=4", "trainer.save_every=2"), Collector.is_finished
    with monkeypatch.context() as patch:
        patch.setattr(
            Collector, "is_finished", lambda self, group: group.ticket != 1 and is_finished(self, group)
        )
        stop_after(2, monkeypatch, lambda: job.train(*options, "rollout.max_staleness=2"))
    saved = json.loads((job.run().checkpoint(2) / "archspan.json").read_text())["progress"]
    assert saved["position"] <= 1 and saved["position"] + len(saved["consumed_ahead"]) == 6
    run = job.train(*options, f"rollout.max_staleness={bound_after}")
    firsts = [e for step in range(1, 5) for e in run.episodes(step) if e["sample"] == 0]
    assert sorted(e["group"] for e in firsts) == list(range(12))
    assert sorted(e["row"] for e in firsts if e["group"] < 10) == list(range(10))


def sampled_logprobs(models, episode):
    """Each token's from the model of its version."""
    expected = torch.full([len(episode["response_ids"])], torch.nan)
    for first, version in episode["versions"]:
        with torch.no_grad():
            expected[first:] = oracle.logprobs(models[version], episode)[first:]
    return expected


def test_unfinished_sequences_outlast_an_update_and_a_probe(model):
    sampler, old = start(model("llama"))
    new = oracle.load(model("llama"))
    torch.manual_seed(0)
    for parameter in new.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    request = Request(PROMPTS[1], Sampling(), 20)
    sampler.add(request)
    assert not sampler.step() and not sampler.step()
    [sequence] = sampler.scheduler.running
    cut = sequence.drawn
    sampler.count_unfinished()
    assert sum(done.outputs for done in sampler.take_computed()) == cut > 1

    sampler.release()
    sampler.version = 1
    load(sampler, new)
    probes = [Request(PROMPTS[2], Sampling(), 5)]
    assert_logprobs(new, probes, complete(sampler, probes))
    assert sequence.drawn == cut
    sampler.take_computed()
    ended = []
    while sampler.is_busy:
        ended += sampler.step()
    [(_, completion)] = ended
    computed = sampler.take_computed()
    assert sum(done.outputs for done in computed) == 20 - cut
    assert sum(done.stop - done.start for done in computed) == len(request.prompt.ids) + 19
    assert completion.versions == ((0, 0), (cut, 1))
    episode = {
        "prompt_ids": request.prompt.ids.tolist(),
        "response_ids": completion.ids.tolist(),
        "versions": completion.versions,
    }
    found = torch.tensor(completion.logprobs)
    torch.testing.assert_close(found, sampled_logprobs([old, new], episode), atol=1e-4, rtol=0)
    assert (found - oracle.logprobs(new, episode))[:cut].abs().max() > 0.01


def test_a_round_that_runs_out_of_time_delivers_what_has_ended(model, monkeypatch):
    monkeypatch.setattr(serving, "ROUND_S", 0)
    monkeypatch.setattr(serving, "EXCHANGE_S", 1000)
    asked = [[(0, Request(PROMPTS[0], Sampling(), 1)), (1, Request(PROMPTS[1], Sampling(), 50))]]
    delivered = []

    def exchange(completions):
        delivered.extend(request_id for request_id, _ in completions)
        answer = Future()
        answer.set_result(asked.pop() if asked else [])
        return answer

    loop = serving.SamplingLoop(start(model("llama"))[0], len, patience_s=1)
    loop.connect(0, 0, exchange)
    assert loop.serve(lambda: None, 0).has_more
    assert delivered == [0]


def test_versions_count_from_the_start_of_the_response():
    trajectory = Trajectory(Prompt([1, 2]))
    trajectory.add(Prompt([1, 2]), Completion([3, 4, 5], [0] * 3, versions=((0, 4), (2, 5))))
    trajectory.add(Prompt([1, 2, 3, 4, 5, 6, 7]), Completion([8, 9], [0] * 2, versions=((0, 5), (1, 6))))
    assert trajectory.episode().versions == ((0, 4), (2, 5), (6, 6))


# Row 0's responses are long, and the others end at once.
UNEVEN = """
async def agent(conversation):
    await conversation.generate(None if conversation.task["ground_truth"] == "0" else 2)
"""
# So that the long ones outlast the first step however slow the machine is.
STALLING = """
from archspan.rollout.sampler import Sampler

def step(self, step=Sampler.step):
    if self.version == 0 and self.scheduler and not self.scheduler.waiting:
        if all(sequence.drawn > 2 for sequence in self.scheduler.running):
            return []
    return step(self)

Sampler.step = step
"""


@pytest.mark.parametrize("layout", [ONE, slow(DP2)], ids=str)
def test_a_response_that_an_update_cuts_has_each_versions_log_probs(
    job, model, monkeypatch, request, shared_ranks, layout
):
    monkeypatch.setattr(Sampler, "step", Sampler.step)  # so that it is put back
    if layout != ONE:
        request.addfinalizer(shared_ranks.close)  # their samplers stay patched
    run = job.train(
        *flags(layout),
        f"rollout.tp={layout.ranks}",
        f"rollout.agent={job.file('agent.py', UNEVEN)}",
        f"model.families=[{job.file('stalling.py', STALLING)}]",  # which the ranks import
        *("rollout.max_staleness=1", "rollout.max_new_tokens=100", "rollout.min_new_tokens=100"),
        *("data.shuffle=false", "trainer.steps=2", "trainer.save_every=1", "optim.lr=0.02"),
        *(f"data.val={job.folder / 'rows.jsonl'}", "trainer.val_every=1", "trainer.val_at_start=false"),
    )
    to_hugging_face(AutoBridge.from_pretrained(run.checkpoint(1)), job.folder / "updated")
    models = [oracle.load(model("llama")), oracle.load(job.folder / "updated")]
    cut = [episode for episode in run.episodes(2) if episode["row"] == 0]
    assert [[version for _, version in episode["versions"]] for episode in cut] == [[0, 1]] * 3
    for episode in run.episodes(2):
        found = torch.tensor(episode["rollout_logprobs"])
        torch.testing.assert_close(found, sampled_logprobs(models, episode), atol=1e-4, rtol=0)
    assert run.column("val/count") == [10, 10]
    assert 0 < run.column("perf/trainer_idle")[0] < 1 and 0 < run.column("perf/sampler_idle")[0] < 1


def test_idle_shares(monkeypatch):
    timer = Timer()
    timer.phases = {"sample": 2.0, "reward": 1.0, "update": 7.0}
    monkeypatch.setattr(timer, "elapsed", lambda: 10.0)
    assert idle_shares(timer, None) == {"perf/trainer_idle": 0.3, "perf/sampler_idle": 0.8}
    assert idle_shares(timer, 0.0)["perf/sampler_idle"] == 0
