"""Environments, and agents that are plain functions, on scripted turns."""

import asyncio
import http.server
import json
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import oracle
import pytest
import tiny
from PIL import Image
from support import played, wait_for

import archspan
from archspan.batch.episode import Prompt
from archspan.config.rollout import RolloutConfig
from archspan.config.schema import DataConfig
from archspan.data.encoder import Encoder
from archspan.errors import RunError, UserError
from archspan.files import import_file
from archspan.rollout.agents import Agents
from archspan.rollout.content import as_content, shortened
from archspan.rollout.conversation import Conversation
from archspan.rollout.event_loop import EventLoop
from archspan.rollout.request import Request, Sampling
from rollout.test_agents import Script, call
from rollout.test_later_images import turns_of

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
MIXED = """
import random
from PIL import Image

class Walk:
    async def reset(self, row, seed):
        self.steps = 0
        return f"From {random.Random(seed).randrange(1000)}."
    async def step(self, action):
        self.steps += 1
        return "On.", len(action.text) / 10, self.steps == 2, {"steps": self.steps}

class Screen(Walk):
    async def reset(self):
        self.steps = 0
        return Image.new("RGB", (16, 24), "red")
    async def step(self, action):
        return (["Now", Image.new("RGB", (24, 16), "blue")], *(await super().step(action))[1:])
"""
EARLY_STOPS = json.dumps({"eos_token_id": [2, *range(200, 260)]})


@pytest.fixture
def forms(job):
    return import_file(job.file("forms.py", FORMS))


@pytest.fixture
def stage(model):
    encoder = Encoder(model("llama"), DataConfig(train="x"))
    encoder.model_config.max_position_embeddings = 4096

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
                tool_use=conversation.tool_use(),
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
    with pytest.raises(ValueError, match=r"data.max_prompt_tokens.*allow 1024"):
        play("x", first="long " * 3000)


def test_tools_keep_their_environments_state(forms, stage):
    play = stage(f"{forms.__file__}:Counter", tool_timeout_s=1.5, max_turns=2).play
    faults = call("add", amount="many") + call("wait") + call("get_reward")
    run = play(call("add", amount=40) + faults, call("add", amount=2), target=42)
    assert run.result == {"score": 1}
    assert re.search("bad arguments. amount.*no answer within.*no tool get_reward", run.seen[-1], re.S)
    assert (run.tool_use.calls, len(run.tool_use.errors)) == (5, 3)
    run = stage(f"{forms.__file__}:Described").play(call("move", to=1), "x")
    assert run.rewards == [1, 1] and "moved {'to': 1}" in run.seen[-1]
    assert (run.tool_use.calls, run.tool_use.errors) == (1, [])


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
    # Only what hangs has a short limit. A `close` that hangs outlasts the agent's, and does not count against it.
    timeout_s = 1.5 if 90 in faults.values() else 60
    close_timeout_s = 1.6 if faults.get("close") == 90 else 60
    play = stage(f"{forms.__file__}:Faulty", close_timeout_s=close_timeout_s).play
    if error:
        with pytest.raises(error):
            play("x", faults=faults, timeout_s=timeout_s)
    else:
        assert play("x", faults=faults, timeout_s=timeout_s).rewards == [1]
    assert log.split() == forms.LOG
    assert ("`close`" in capsys.readouterr().err) == ("closed" not in log)


def test_the_end_of_the_run_waits_for_close(forms, stage):
    run, events = stage(f"{forms.__file__}:Faulty", close_timeout_s=2.5), EventLoop()
    for faults in ({"step": 90, "close": 0.2}, {"close": 0.5}, {"step": 90, "close": 90}):
        events.start(run.episode("x", faults=faults))
    wait_for(lambda: forms.LOG.count("step") == 3)
    started = time.monotonic()
    run.agents.environments.close()
    assert (forms.LOG.count("close"), forms.LOG.count("closed")) == (3, 2)
    assert time.monotonic() - started < 60  # and not the 90 s of the last one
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


def test_a_text_model_is_refused_a_tools_image(forms, stage):
    with pytest.raises(UserError, match="vision-language model"):
        stage(f"{forms.__file__}:Counter").play(call("look"), "x", target=0)


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["auto", 2], ids=["in_process", "on_ray"])
def test_a_mixed_step_equals_transformers(job, tmp_path, workers):
    source = tiny.write("qwen3", tmp_path / "source")
    (source / "generation_config.json").write_text(EARLY_STOPS)
    job.reward(
        "def compute_score(solution_str, ground_truth):\n    return len(solution_str) / int(ground_truth)\n"
    )
    rows = [{"environment": "walk"}, {"data_source": "walk"}, {"answer": "7"}]
    job.rows([{"prompt": "Go."} | row for row in rows])
    options = [f"model.path={source}", f"rollout.environments={{walk: {job.file('walk.py', MIXED)}:Walk}}"]
    run = job.train(
        *options, "rollout.max_new_tokens=120", f"rollout.workers={workers}", *oracle.PLAIN_DESCENT
    )
    model, episodes, tokenizer = oracle.load(source), run.episodes(), tiny.tokenizer()
    tokens = sum(sum(episode["response_mask"]) for episode in episodes)
    for episode, advantage in zip(episodes, oracle.grpo_advantages(episodes), strict=True):
        turns = turns_of({"branches": []} | episode)
        if episode["row"] < 2:
            assert len(turns) == 2
            assert re.search(r"Go.\n\nFrom \d+", tokenizer.decode(turns[0]["prompt_ids"]))
        (-advantage * sum(oracle.logprobs(model, turn).sum() for turn in turns) / tokens).backward()
    oracle.assert_descended(run, model)
    for row in (0, 1):
        group = [episode for episode in run.episodes() if episode["row"] == row]
        assert len({re.search(r"From \d+", episode["response"])[0] for episode in group}) == 1
        assert all("On." in episode["response"] for episode in group)
    assert run.column("reward/steps/mean") == [2]

    job.rows([{"prompt": "Go.", "environment": "wakl"}])
    with pytest.raises(UserError, match=r"row 0.*Did you mean walk"):
        job.train(*options, name="refused")


@pytest.mark.slow
def test_an_environments_images_are_trained_without_a_reward_function(job, tmp_path):
    source = tiny.write("qwen3-vl", tmp_path / "source")
    (source / "generation_config.json").write_text(EARLY_STOPS)
    Image.new("RGB", (16, 16), "green").save(job.folder / "row.png")
    job.rows([{"prompt": "Go."}, {"prompt": "<image> Go.", "images": ["row.png"]}])
    run = job.train(
        f"model.path={source}",
        f"rollout.environments={job.file('walk.py', MIXED)}:Screen",
        "reward.function=null",
        "rollout.max_new_tokens=160",
        "trainer.prompts_per_step=2",
    )
    assert run.column("actor/grad_norm")[0] > 0
    for episode in run.episodes():
        assert len(episode["response_images"]) == 2 and episode["reward"] is not None
        sampled = [index for index, kept in enumerate(episode["response_mask"]) if kept]
        trained, drawn = (
            [episode[key][index] for index in sampled] for key in ("logprobs", "rollout_logprobs")
        )
        assert trained == pytest.approx(drawn, abs=1e-4)


@pytest.mark.slow
def test_a_plain_agent_that_times_out_is_ended(job):
    agent = "SPINS = [0]\ndef agent(conversation):\n    while True:\n        SPINS[0] += 1\n"
    path = job.file("agent.py", agent)
    with pytest.raises(RunError, match="agent_timeout_s"):
        job.train(f"rollout.agent={path}", "rollout.agent_timeout_s=2", "trainer.prompts_per_step=1")
    spins = import_file(path).SPINS
    before = spins[0]
    time.sleep(0.3)
    assert spins[0] == before > 0


@pytest.mark.slow
def test_a_run_that_fails_closes_its_environments(job):
    log = []

    class Failing:
        async def reset(self, answer):
            log.append("reset")
            await asyncio.sleep(0 if answer == "0" else 90)

        async def step(self, action):
            return "not a step"

        async def close(self):
            await asyncio.sleep(0.1)
            log.append("closed")

    job.rows([{"prompt": "Go.", "answer": str(number)} for number in range(3)])
    job.values["rollout"]["environments"] = Failing
    with pytest.raises(UserError, match="`step` gave 'not a step'"):
        archspan.train(job.values, f"trainer.output_dir={job.folder / 'run'}")
    assert log == ["reset"] * 9 + ["closed"] * 9
