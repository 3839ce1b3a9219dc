"""Environments, and agents that are plain functions, on scripted turns."""

import asyncio
import http.server
import json
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from support import played, wait_for

from archspan.batch.episode import Prompt
from archspan.config.rollout import RolloutConfig
from archspan.config.schema import DataConfig
from archspan.data.encoder import Encoder
from archspan.errors import UserError
from archspan.files import import_file
from archspan.rollout.agents import Agents
from archspan.rollout.content import as_content, shortened
from archspan.rollout.conversation import Conversation
from archspan.rollout.event_loop import EventLoop
from archspan.rollout.request import Request, Sampling
from rollout.test_agents import Script, call

PAGE = Path(__file__).parents[2] / "docs/environments.md"
GUESS, SANDBOX = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
FORMS = '''
import asyncio, time, types
from PIL import Image

LOG = []

class Given:
    def reset(self, first=None):
        return first
    def step(self, action):
        self.count = getattr(self, "count", 0) + 1
        return RESULTS[self.count - 1]

class Counter:
    def reset(self, target, **columns):
        self.target, self.count = target, 0
    def add(self, amount: int) -> int:
        """Add to the counter.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count
    async def wait(self) -> str:
        """Wait."""
        await asyncio.sleep(90)
    def look(self) -> list[str | Image.Image]:
        """Look."""
        return ["here", Image.new("RGB", (32, 32))]
    def get_reward(self):
        return float(self.count == self.target)

class Described:
    tools = [{"name": "move", "description": "Move.", "parameters": {"type": "object", "properties": {}}}]
    async def reset(self):
        pass
    async def step(self, action):
        return f"moved {action.tool_calls[0].arguments}" if action.tool_calls else None, 1, not action.tool_calls

class Faulty:
    async def reset(self, faults):
        self.faults = faults
        await self.at("reset")
    async def step(self, action):
        await self.at("step")
        return None, 1, True
    async def close(self):
        await self.at("close")
        LOG.append("closed")
    async def at(self, place):
        LOG.append(place)
        fault = self.faults.get(place, 0)
        if fault == "raise":
            raise OSError(place)
        await asyncio.sleep(fault)

def plain(conversation):
    BARRIER.wait(30)
    reply = conversation.generate()
    conversation.observe([{"role": "user", "content": reply.text + "?"}])
    conversation.generate()
    return conversation.turns

class Agent:
    async def __call__(self, conversation):
        return len((await conversation.generate()).text)

instance = Agent()
wrapped = lambda conversation: instance(conversation)
'''


@pytest.fixture
def forms(job):
    return import_file(job.file("forms.py", FORMS))


@pytest.fixture
def stage(model):
    encoder = Encoder(model("llama"), DataConfig(train="x"))

    def stage(environments=None, **options):
        config = RolloutConfig(environments=environments, **options)
        agents = Agents(config)

        async def episode(*turns, seed=(0, 0), timeout_s=None, **columns):
            task = {"data_source": "rows", "ground_truth": None, "extra_info": columns}
            messages = [{"role": "system", "content": "Rules."}, {"role": "user", "content": "Play."}]
            options = agents.template_kwargs(task)
            ids = encoder.tokenize([encoder.chat.prompt(messages, options).text])[0]
            prompt = Prompt(ids, messages=messages, task=task, template_kwargs=options)
            script = Script(encoder.tokenizer, turns)
            conversation = Conversation(
                Request(prompt, Sampling(), 2000, seed=seed), script, encoder, config.max_turns
            )
            async with asyncio.timeout(timeout_s) as conversation.deadline:
                result = await agents.of(task)(conversation)
            own = played(conversation)
            return SimpleNamespace(
                result=result,
                rewards=[value for _, value in conversation.turn_rewards],
                seen=[encoder.decode(ids, special=True) for ids in script.seen],
                trained=encoder.decode(own.response_ids[own.response_mask]),
                finish_reason=own.finish_reason,
            )

        return SimpleNamespace(
            agents=agents, episode=episode, play=lambda *turns, **row: asyncio.run(episode(*turns, **row))
        )

    return stage


def test_the_documented_game(job, stage):
    play = stage(f"{job.file('game.py', GUESS)}:Guess", max_turns=30).play
    run = play("hm", "0", "2", "1", highest=1)
    assert (run.rewards, run.result, run.trained) == ([-0.1, 0, 0, 1], {"solved": 1, "score": 0}, "hm021")
    assert re.search(
        r"Play.\n\nIt lies between 1 and 1.*hm.*a number.*0.*Higher.*2.*Lower", run.seen[-1], re.S
    )

    def secret(group, sample):
        return len(play(*map(str, range(1, 10)), highest=9, seed=(group, sample)).rewards)

    secrets = [{secret(group, sample) for sample in range(2)} for group in range(4)]
    assert all(len(group) == 1 for group in secrets) and len(set.union(*secrets)) > 1


def test_the_documented_sandbox(job, stage, monkeypatch):
    requests = []

    class Service(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            requests.append((self.command, self.path, body.get("code")))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"id": "a", "output": "printed", "exit_code": 0}')

        do_DELETE = do_POST

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("SANDBOX_URL", f"http://127.0.0.1:{server.server_port}")
        play = stage(f"{job.file('sandbox.py', SANDBOX)}:Sandbox").play
        run = play(call("python", code="print(1)"), "x = 1", tests="assert x")
        server.shutdown()
    assert run.rewards == [1] and "printed" in run.seen[-1]
    assert requests == [
        ("POST", "/boxes", None),
        ("POST", "/boxes/a/run", "print(1)"),
        ("POST", "/boxes/a/run", "x = 1\nassert x"),
        ("DELETE", "/boxes/a", None),
    ]


def test_the_forms_of_a_step(forms, stage):
    play = stage(f"{forms.__file__}:Given").play
    forms.RESULTS = [
        ("one", 1, False),
        {"observation": [{"role": "user", "content": "two"}], "reward": 2, "done": False},
        SimpleNamespace(observation={"three": 3}, reward=None, done=False, metrics={"a": 1, "b": "text"}),
        ("unread", 4, False, True, {"a": 2}),
    ]
    run = play(*"wxyz")
    assert (run.rewards, run.result) == ([1, 2, 0, 4], {"a": 2, "score": 0})
    assert re.search(r'one.*two.*\{"three": 3\}', run.seen[-1], re.S)
    for wrong in [None, "text", (1.0, True), ("a", True, 0.5), ("a", "b", True), (None, 0, False)]:
        forms.RESULTS = [wrong]
        with pytest.raises(UserError, match="The environment Given"):
            play("x")
    forms.RESULTS = [("on", 1, False)] * 2
    run = stage(f"{forms.__file__}:Given", max_turns=2).play("x", "y")
    assert (run.rewards, run.finish_reason) == ([1, 1], "max_turns")


def test_the_forms_of_an_opening(forms, stage):
    play = stage(f"{forms.__file__}:Given").play
    forms.RESULTS = [(None, 1, True)]
    plain = play("x").seen[0]
    assert play("x", first=("Board.", {})).seen == [plain.replace("Play.", "Play.\n\nBoard.")]
    assert play("x", first=[{"role": "user", "content": "Other."}]).seen == [plain.replace("Play.", "Other.")]
    with pytest.raises(ValueError, match=r"Raise rollout.max_new_tokens"):
        play("x", first="long " * 3000)


def test_tools_keep_their_environments_state(forms, stage):
    play = stage(f"{forms.__file__}:Counter", tool_timeout_s=0.3, max_turns=2).play
    faults = call("add", amount="many") + call("wait") + call("get_reward")
    run = play(call("add", amount=40) + faults, call("add", amount=2), target=42)
    assert run.result == {"score": 1}
    assert re.search("bad arguments. amount.*no answer within.*no tool get_reward", run.seen[-1], re.S)
    run = stage(f"{forms.__file__}:Described").play(call("move", to=1), "x")
    assert run.rewards == [1, 1] and "moved {'to': 1}" in run.seen[-1]


def test_each_row_gets_its_environment_and_tools(forms):
    named = {"count": f"{forms.__file__}:Counter", "walk": f"{forms.__file__}:Described"}
    agents = Agents(RolloutConfig(environments=named, tools=["calculator"]))

    def tools(source, **columns):
        options = agents.template_kwargs({"data_source": source, "extra_info": columns})
        return [schema["function"]["name"] for schema in options["tools"]]

    assert tools("walk", environment="count") == ["calculator", "add", "look", "wait"]
    assert tools("walk", environment=None) == ["move"]
    assert tools("gsm8k") == ["calculator"]
    with pytest.raises(UserError, match="Did you mean count"):
        tools("walk", environment="cont")
    agents = Agents(RolloutConfig(environments=named), has_reward=False)
    with pytest.raises(UserError, match=r"nothing would score it. Did you mean walk"):
        tools("walks")


@pytest.mark.parametrize(
    ("faults", "error", "log"),
    [
        ({}, None, "reset step close closed"),
        ({"reset": "raise"}, OSError, "reset close closed"),
        ({"step": "raise", "close": "raise"}, OSError, "reset step close"),
        ({"step": 90, "close": 0.05}, TimeoutError, "reset step close closed"),
        ({"close": 90}, None, "reset step close"),
        ({"close": "raise"}, None, "reset step close"),
    ],
)
def test_close_runs_whatever_happens(forms, stage, capsys, faults, error, log):
    play = stage(f"{forms.__file__}:Faulty", close_timeout_s=0.6).play
    if error:
        with pytest.raises(error):
            play("x", faults=faults, timeout_s=0.5)
    else:
        assert play("x", faults=faults, timeout_s=0.5).rewards == [1]
    assert log.split() == forms.LOG
    assert ("`close`" in capsys.readouterr().err) == ("closed" not in log)


def test_the_end_of_the_run_waits_for_close(forms, stage):
    run, events = stage(f"{forms.__file__}:Faulty", close_timeout_s=1.5), EventLoop()
    for faults in ({"step": 90, "close": 0.2}, {"close": 0.5}, {"step": 90, "close": 90}):
        events.start(run.episode("x", faults=faults))
    wait_for(lambda: forms.LOG.count("step") == 3)
    started = time.monotonic()
    run.agents.environments.close()
    assert (forms.LOG.count("close"), forms.LOG.count("closed")) == (3, 2)
    assert time.monotonic() - started < 10
    events.close()


def test_plain_agents_run_side_by_side(forms, stage):
    run, events = stage(agent=f"{forms.__file__}:plain"), EventLoop()
    forms.BARRIER = threading.Barrier(200)
    episodes = [events.start(run.episode(f"n{number}", "end")) for number in range(200)]
    for number, episode in enumerate(episodes):
        assert episode.result(60).result == 2 and f"n{number}?" in episode.result().seen[-1]
    events.close()
    for name in ("instance", "wrapped"):
        assert stage(agent=f"{forms.__file__}:{name}").play("abc").result == 3
    with pytest.raises(UserError, match=r"Name it in rollout.environments"):
        stage(agent=f"{forms.__file__}:Given")


def test_images_become_parts_and_their_texts_share_the_limit():
    image = Image.new("RGB", (2, 2), "red")
    content = shortened(as_content(["a" * 30, image, "b" * 10]), 8)
    image.paste("blue", (0, 0, 2, 2))
    assert [part.get("text") for part in content] == ["aaa [cut] aaa", None, "b [cut] b"]
    assert content[1]["image"].getpixel((0, 0)) == (255, 0, 0)
    assert as_content(["a", 1]) == '["a", 1]'
    with pytest.raises(TypeError, match="flat list"):
        as_content({"picture": image})
