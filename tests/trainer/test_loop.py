"""Callbacks, a filter on groups, a sampler of rows and weights for sources, and how they resume."""

import collections
import json
import math
import random
import re
from collections import Counter, deque
from pathlib import Path

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_tensors

import archspan
from archspan.errors import RunError, UserError
from archspan.report import write_report
from archspan.trainer.collector import Collector
from archspan.trainer.json_state import from_json, to_json
from archspan.workers.executor import RankLost
from trainer.test_resume import assert_same_run, stop_after

pytestmark = pytest.mark.usefixtures("few_rows")
SIX = ("trainer.steps=6", "trainer.save_every=2", "trainer.val_every=3", "rollout.max_new_tokens=4")
ROWS = [{"prompt": f"count {n}", "answer": str(n), "data_source": "ab"[n // 7]} for n in range(10)]


@pytest.fixture
def few_rows(job):
    job.rows(ROWS)


class Curriculum:
    """Every choice depends on all rewards so far, and on a generator of its own."""

    def __init__(self):
        self.random, self.totals = random.Random(1), {}

    def sample(self, draw):
        weights = [1 + 9 * self.totals.get(index, 0) for index in range(len(draw.rows))]
        least = int(
            numpy.argmin(draw.visits + numpy.nan_to_num(draw.rewards) + draw.rng.random(len(weights)))
        )
        return [least, *self.random.choices(range(len(weights)), weights, k=draw.count - 1)]

    def observe(self, group):
        self.totals[group.index] = self.totals.get(group.index, 0) + sum(group.rewards)

    def state_dict(self):
        return {"random": self.random.getstate(), "totals": self.totals}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])
        self.totals = state["totals"]


class Counts:
    def __init__(self):
        self.counts = Counter()

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = Counter(state)


class DropsEveryFourth(Counts):
    def __call__(self, group):
        self.counts["groups"] += 1
        return self.counts["groups"] % 4 > 0


class Listener(Counts):
    def __init__(self, fails_at=None, stops_at=None):
        super().__init__()
        self.fails_at, self.stops_at, self.calls = fails_at, stops_at, []

    def hear(self, kind, event):
        self.counts[kind] += 1
        self.counts["reward"] += sum(sum(group.rewards) for group in event.groups)
        event.log({f"heard/{kind}": sum(self.counts.values())})
        if (kind, event.step) == self.fails_at:
            raise ZeroDivisionError("in the callback")
        self.calls.append((kind, event.step))
        if (kind, event.step) == self.stops_at:
            event.stop()

    def on_step(self, event):
        self.hear("step", event)

    def on_validation(self, event):
        assert event.metrics["val/count"] == 2
        self.hear("validation", event)

    def on_save(self, event):
        assert (event.path / "archspan.json").is_file()
        self.hear("save", event)


def train(job, *overrides, name="run", **keywords):
    archspan.train(job.config, *job.arguments(overrides, name, None), val_data=ROWS[:2], **keywords)
    return job.run(name)


def open_run(job, listener, *overrides, name="run"):
    hooks = {"sampler": Curriculum(), "group_filter": DropsEveryFourth, "callbacks": listener}
    return train(job, *SIX, *overrides, name=name, **hooks)


def progress(run, step):
    return json.loads((run.checkpoint(step) / "archspan.json").read_text())["progress"]


def assert_same_open_run(run, unbroken):
    assert [row for row in run.column("step") if row] == [1, 2, 3, 4, 5, 6]
    assert_same_run(run, unbroken)
    for key in ("heard/step", "heard/validation", "heard/save", "rollout/rounds"):
        assert run.column(key) == unbroken.column(key) != []
    assert progress(run, 6) == progress(unbroken, 6)


def test_a_run_with_a_curriculum_a_filter_and_callbacks_resumes_exactly(job, monkeypatch):
    whole = Listener()
    unbroken = open_run(job, whole, name="unbroken")
    assert [step for kind, step in whole.calls if kind == "save"] == [2, 4, 6]
    assert [step for kind, step in whole.calls if kind == "validation"] == [0, 3, 6]
    assert 2 in unbroken.column("rollout/rounds")

    # It is broken in every way in turn: by an error in each event, and by a kill after an unsaved step.
    for fails_at in (("step", 1), ("save", 2), ("validation", 3)):
        with pytest.raises(RunError, match=r"(?s)Listener failed.*ZeroDivisionError: in the callback"):
            open_run(job, Listener(fails_at))
        assert progress(job.run(), fails_at[1])["due"]
    stop_after(5, monkeypatch, lambda: open_run(job, Listener()))
    with pytest.raises(RunError, match="in the callback"):
        open_run(job, Listener(("step", 6)))
    last = Listener()
    assert_same_open_run(open_run(job, last), unbroken)
    assert last.calls == [("validation", 6), ("step", 6), ("save", 6)]


@pytest.mark.slow
def test_a_restart_takes_the_state_back_to_the_checkpoint_or_the_start(job, monkeypatch):
    unbroken = open_run(job, Listener(), name="unbroken")
    losses, load_weights = [1, 4], Collector.load_weights

    def losing(collector, version):
        if losses and version == losses[0]:
            raise RankLost(f"Lost at step {losses.pop(0)}.")
        load_weights(collector, version)

    monkeypatch.setattr(Collector, "load_weights", losing)
    assert_same_open_run(open_run(job, Listener()), unbroken)
    assert not losses


@pytest.mark.slow
def test_rows_in_flight_are_played_after_a_resume_without_being_drawn_again(job, monkeypatch):
    class InTurn(Counts):
        def __call__(self, draw):
            self.counts["drawn"] += draw.count
            return [3 * n % 10 for n in range(self.counts["drawn"] - draw.count, self.counts["drawn"])]

    options = (*SIX, "rollout.max_staleness=1")
    stop_after(3, monkeypatch, lambda: train(job, *options, sampler=InTurn))
    assert len(progress(job.run(), 2)["rows_in_flight"]) == 3
    run = train(job, *options, sampler=InTurn)
    played = {episode["group"]: episode["row"] for step in range(1, 7) for episode in run.episodes(step)}
    assert played == {place: 3 * place % 10 for place in range(18)}


@pytest.mark.slow
@pytest.mark.parametrize("stops_at", [("step", 1), ("save", 2), ("validation", 0)], ids=str)
def test_a_stopped_run_is_finished_until_it_is_told_to_go_on(job, capsys, stops_at):
    step = stops_at[1]
    run = train(job, *SIX, callbacks=Listener(stops_at=stops_at))
    assert f"Listener stopped the run after step {step}" in capsys.readouterr().out
    assert run.column("step")[-1] == step and (run.model / "config.json").exists()
    if step:
        again = Listener()
        assert train(job, *SIX, callbacks=again).column("step")[-1] == step and not again.calls
        assert_same_tensors(run.model, train(job, *SIX, f"trainer.steps={step}", name="short").model)
        assert train(job, *SIX, "trainer.steps=7", callbacks=again).column("step") == list(range(8))


@pytest.mark.slow
def test_rejected_groups_are_never_trained_on(job):
    options = ("trainer.steps=2", "algorithm.max_sampling_rounds=2", "data.shuffle=false")
    run = train(job, *options, group_filter=lambda group: group.row in (7, 9))
    assert run.column("rollout/kept_groups") == [0, 2] and len(run.column("actor/grad_norm")) == 1
    assert {episode["row"] for episode in run.episodes(2)} == {7, 9}
    assert write_report([run.path]).is_file()


@pytest.mark.slow
def test_weights_mix_sources_and_resume(job, monkeypatch):
    options = (*SIX, "data.weights={a: 1, b: 3}", "trainer.prompts_per_step=4")
    stop_after(3, monkeypatch, lambda: train(job, *options))
    run = train(job, *options)
    assert_same_run(run, train(job, *options, name="unbroken"))
    drawn = [episode["row"] for step in range(1, 7) for episode in run.episodes(step)[::3]]
    of_a, of_b = [row for row in drawn if row < 7], [row for row in drawn if row >= 7]
    assert abs(len(of_a) - 6) <= 1 and len(set(of_a)) == len(of_a)
    assert all(sorted(of_b[first : first + 3]) == [7, 8, 9] for first in range(0, 15, 3))
    rewards = [episode["reward"] for episode in run.episodes(1) if episode["data_source"] == "b"]
    assert run.column("train/b/reward/mean")[0] == pytest.approx(numpy.mean(rewards))
    assert run.column("train/b/episodes")[0] == len(rewards)


def test_sft_calls_back_from_a_file_and_takes_weights(job):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    job.rows([{"messages": chat, "data_source": "a"}, {"messages": chat * 2, "data_source": "b"}])
    source = "def on_step(event):\n    event.log(twice=2 * event.metrics['actor/loss'])\n    if event.step == 2: event.stop()"
    run = job.sft(
        "trainer.steps=5", f"trainer.callbacks={job.file('own.py', source)}", "data.weights={a: 1, b: 0}"
    )
    assert run.column("twice") == [2 * loss for loss in run.column("actor/loss")]
    assert run.column("step") == [1, 2] and progress(run, 2)["drawn_by_source"] == {"a": 6}


class Misspelt:
    def on_step_end(self, event):
        pass


class Forgets:
    def __call__(self, event):
        pass

    def state_dict(self):
        return {}


class KeepsAnObject(Listener):
    def state_dict(self):
        return {"where": object()}


@pytest.mark.parametrize(
    ("overrides", "keywords", "message"),
    [
        ([], {"callbacks": Misspelt}, "no event on_step_end. Did you mean on_step"),
        ([], {"callbacks": [Forgets()]}, "both state_dict and load_state_dict"),
        ([], {"callbacks": KeepsAnObject}, "holds a object"),
        ([], {"callback": print}, "Did you mean callbacks"),
        ([], {"sampler": Counts}, "the method sample"),
        (["data.weights={a: 1}"], {"sampler": Curriculum}, "set one of them"),
        (["data.weights={a: 1}"], {}, "lacks b"),
        (["data.weights={a: 1, b: 1, c: 1}"], {}, "data_source 'c'"),
        pytest.param([], {"sampler": lambda draw: [0, 1, -1]}, "from 0 to 9", marks=pytest.mark.slow),
        pytest.param([], {"group_filter": lambda group: None}, "must return True", marks=pytest.mark.slow),
    ],
)
def test_mistakes_are_named(job, overrides, keywords, message):
    with pytest.raises(UserError, match=message):
        train(job, *overrides, **keywords)


KEYS = st.integers() | st.sampled_from(["a", "1", "$type"]) | st.tuples(st.integers())
STATES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.sets(KEYS),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner) | st.lists(inner).map(deque)
    ),
    max_leaves=8,
)


def test_a_state_comes_back_from_json_as_it_was():
    def reread(state):
        return from_json(json.loads(json.dumps(to_json(state))))

    @given(STATES)
    def check(state):
        assert reread(state) == state

    check()
    counts = reread([collections.defaultdict(list, {1: [2]}), collections.Counter("aab")])
    assert (counts[0][1], counts[0]["new"], counts[1].most_common(1)) == ([2], [], [("a", 2)])
    array = numpy.array([[0.1, math.nan]], numpy.float32)
    numpy.testing.assert_array_equal(reread(array), array, strict=True)


@pytest.mark.slow
def test_the_manuals_examples_run_from_a_config(job):
    page = (Path(__file__).parents[2] / "docs/loop.md").read_text()
    _, *blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    hooks = job.file("hooks.py", "\n".join(["import numpy", *blocks, "stop = EarlyStop(patience=2)"]))
    run = train(
        job,
        *("trainer.steps=9", "trainer.val_every=1", "optim.lr=0", f"trainer.callbacks=[{hooks}:stop]"),
        *(f"trainer.group_filter={hooks}:not_too_easy", f"data.sampler={hooks}:hardest_first"),
    )
    assert run.column("stop/waited") == [0, 1, 2]
    assert sum(progress(run, 2)["row_visits"].values()) == 3 * sum(run.column("rollout/rounds"))
