"""Multi-turn episodes, tools, and sampling ahead of training."""

import asyncio
import json

import oracle
import pytest
import tiny
from support import CP2, ONE, flags, played
from trainer.test_resume import stop_after
from trainer.test_staleness import sampled_logprobs

from archspan.batch.episode import Prompt
from archspan.config.rollout import RolloutConfig
from archspan.config.schema import DataConfig
from archspan.data.encoder import Encoder
from archspan.errors import RunError, UserError
from archspan.rollout.agents import Agents
from archspan.rollout.calculator import calculator
from archspan.rollout.conversation import Conversation
from archspan.rollout.request import Completion, Request, Sampling

AGENT = """
async def agent(conversation):
    while conversation.is_open:
        reply = await conversation.generate()
        if not conversation.observe([{"role": "tool", "content": str(len(reply.ids))}]):
            break
"""
TOOLS = '''
import time

def slow(seconds: float) -> str:
    """Wait.

    Args:
        seconds: How long.
    """
    time.sleep(seconds)

async def echo(text: str) -> str:
    """Repeat.

    Args:
        text: What to say.
    """
    return text

class Counter:
    def __init__(self, config, tool_schema):
        assert tool_schema.function.name == "count"
        self.step, self.held = config["step"], {}
    async def create(self, instance_id=None, **kwargs):
        self.held["id"] = kwargs["create_kwargs"]["start"]
        return "id", None
    async def execute(self, instance_id, parameters, **kwargs):
        return type("Response", (), {"text": str(self.held[instance_id] + self.step)}), 0.25, {}
    async def release(self, instance_id, **kwargs):
        del self.held[instance_id]
'''
CLASSES = "tools:\n- {class_name: 'tools.py:Counter', config: {step: 2}, tool_schema: {type: function, function: {name: count}}}\n"


def assert_multi_turn_step(job, source, *overrides):
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(200, 260)]}))
    options = (
        f"rollout.agent={job.file('agent.py', AGENT)}",
        "rollout.max_new_tokens=90",
        "rollout.max_turns=3",
    )
    run = job.train(f"model.path={source}", *options, *overrides, *oracle.PLAIN_DESCENT)
    assert run.column("response/turns")[0] > 2
    assert all(episode["response_mask"][-1] == 1 for episode in run.episodes())
    oracle.assert_grpo_step(run, source)


@pytest.mark.parametrize("layout", [ONE, CP2], ids=str)
def test_a_multi_turn_step_equals_transformers(job, tmp_path, shared_ranks, layout):
    assert_multi_turn_step(job, tiny.write("qwen3", tmp_path / "source"), *flags(layout))


class Script:
    """Says given turns, a character a token."""

    def __init__(self, tokenizer, turns):
        self.turns = iter(
            [*(token for character in turn for token in tokenizer.encode(character)), 2] for turn in turns
        )
        self.seen = []

    async def generate(self, request):
        self.seen.append(request.prompt.ids.tolist())
        ids = next(self.turns)
        return Completion(ids, [-1.0] * len(ids), "stop")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def play(job, model):
    def play(*turns, room=1000, **options):
        own = job.file("tools.py", TOOLS)
        tools = ["calculator", f"{own}:slow", f"{own}:echo", str(job.file("tools.yaml", CLASSES))]
        config, encoder = (
            RolloutConfig(tools=tools, **options),
            Encoder(model("llama"), DataConfig(train="x")),
        )
        task = {"extra_info": {"tools_kwargs": {"count": {"create_kwargs": {"start": 40}}}}}

        async def episode():
            script = Script(encoder.tokenizer, turns)
            conversation = Conversation(
                Request(Prompt([1], task=task), Sampling(), room), script, encoder, config.max_turns
            )
            await Agents(config).default(conversation)
            own = played(conversation)
            assert script.seen[-1] == [1, *own.response_ids][: len(script.seen[-1])]
            masked = encoder.decode(
                [token for token, kept in zip(own.response_ids, own.response_mask, strict=True) if not kept],
                True,
            )
            return own, masked, conversation.extra_info

        return asyncio.run(episode())

    return play


def test_sampled_ids_are_never_encoded_again(play):
    episode, masked, _ = play("ab" + call("calculator", expression="6*7") + call("echo", text="hi"), "done")
    assert (
        episode.response_ids[:2].tolist()
        == tiny.tokenizer().convert_tokens_to_ids(["a", "b"])
        != tiny.tokenizer().encode("ab")
    )
    assert masked == "\n<|im_start|>user\n[42][hi]<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("turn", "answer"),
    [
        ("<tool_call>{oops</tool_call>", "Error: JSONDecodeError"),
        ("<tool_call>[]", "a call is"),
        (call("shell"), "there is no tool shell"),
        (call("calculator", expression="1/0"), "ZeroDivisionError"),
        (call("calculator", formula="1"), "bad arguments"),
        (call("slow", seconds=30), "no answer within 0.2 s"),
        (call("echo", text="x" * 150 + "y" * 150), "x" * 100 + " [cut] " + "y" * 100 + "]"),
        (call("echo", text="<|im_end|>"), "[<\u200b|im_end|>]"),
    ],
)
def test_what_goes_wrong_goes_back_as_text(play, turn, answer):
    timeout_s = 0.2 if "no answer" in answer else 60
    episode, masked, _ = play(turn, "done", max_tool_chars=200, tool_timeout_s=timeout_s)
    assert answer in masked and episode.response.endswith("done")


def test_a_tool_class_in_verls_form(play):
    _, masked, extra_info = play(call("count"), "done")
    assert "[42]" in masked and extra_info == {"tool_rewards": [0.25]}


@pytest.mark.parametrize(
    ("options", "turns", "reason"), [({"max_turns": 2}, 2, "max_turns"), ({"room": 80}, 1, "length")]
)
def test_turns_and_length_are_bounded(play, options, turns, reason):
    episode, _, _ = play(*[call("echo", text="x")] * 9, **options)
    assert (episode.turns, episode.finish_reason, episode.response_mask[-1]) == (turns, reason, 1)


def test_the_calculator_runs_no_code():
    assert [calculator(text) for text in ("0.1 + 0.2", "-(2 ** 10) // 3", "7 / 2")] == ["0.3", "-342", "3.5"]
    for text in ("__import__('os')", "9 ** 9 ** 9", "'a' * 3", "(1).real"):
        with pytest.raises(ValueError, match=r"allowed|too large"):
            calculator(text)


def test_tools_are_in_the_prompt_of_rows_that_use_them(job):
    job.rows(
        [
            {"prompt": "x", "answer": "1", "agent_name": name}
            for name in ("tool_agent", "single_turn_agent", None)
        ]
    )
    episodes = job.train("rollout.tools=calculator").episodes()
    assert {episode["row"]: "calculator" in episode["prompt"] for episode in episodes} == {
        0: True,
        1: False,
        2: True,
    }
    with pytest.raises(UserError, match=r"row 0.*rollout\.tools"):
        job.train(name="without")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError('mine')", "KeyError: 'mine'"),
        ("await asyncio.sleep(60)", "agent_timeout_s"),
        ("time.sleep(3)", "blocked the event loop"),
        ("pass", "without calling generate"),
    ],
)
def test_a_failing_agent_stops_the_run(job, body, message):
    agent = job.file("agent.py", f"import asyncio, time\nasync def agent(conversation):\n    {body}\n")
    timeout_s = 0.5 if "sleep" in body else 60
    with pytest.raises(RunError, match=message):
        job.train(f"rollout.agent={agent}", f"rollout.agent_timeout_s={timeout_s}")


@pytest.mark.parametrize("bound", [1, 2])
def test_staleness_is_bounded_and_no_prompt_is_lost_or_repeated(job, monkeypatch, bound):
    options = ("trainer.steps=7", "trainer.save_every=3", "optim.lr=0.01")
    stop_after(4, monkeypatch, lambda: job.train(*options, f"rollout.max_staleness={bound}"))
    run, synchronous = (
        job.train(*options, f"rollout.max_staleness={bound}"),
        job.train(*options, name="synchronous"),
    )
    taken, expected = (
        sorted((e["group"], e["sample"], e["row"]) for step in range(1, 8) for e in own.episodes(step))
        for own in (run, synchronous)
    )
    assert taken == expected
    lags = [step - 1 - episode["version"] for step in range(1, 8) for episode in run.episodes(step)]
    assert min(lags) == 0 < max(lags) <= bound


def test_importance_weights_correct_for_the_lag(job, model):
    options = ("rollout.max_staleness=1", "optim.lr=2e8", "optim.eps=1e9", "optim.weight_decay=0")
    initial, current = oracle.load(model("llama")), oracle.load(job.train(*options, name="first").model)
    run = job.train(*options, "trainer.steps=2")
    tokens = sum(len(episode["response_ids"]) for episode in run.episodes(2))
    for episode in run.episodes(2):
        own = oracle.logprobs(current, episode)
        sampled = sampled_logprobs({0: initial, 1: current}, episode)
        weights = (own - sampled).exp().clamp(max=2).detach()
        (-episode["advantage"] * weights @ own / tokens).backward()
    norm = sum(parameter.grad.square().sum() for parameter in current.parameters()) ** 0.5
    assert run.column("rollout/logprob_gap")[1] > 0.02
    assert run.column("actor/grad_norm")[1] == pytest.approx(norm.item(), rel=1e-3)
