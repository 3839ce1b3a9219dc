"""Scripted turns through `evaluate`: what rewards see of tools, and how a stuck tool is ended."""

import asyncio
import json
import subprocess
import sys

import psutil
import pytest
import tiny
from support import read_lines, wait_for, write_lines

import archspan
from archspan.errors import RunError
from archspan.rollout.mailbox import Mailbox
from archspan.rollout.request import Completion

TOOLS = '''
import asyncio, os, psutil, re, subprocess, time
from pathlib import Path

COUNT = 0
CHILD = f"sleep 90 & echo $! >> {Path(__file__).parent}/pids; wait"

def spin():
    while True:
        pass

def plain(code: str) -> str:
    """Run.

    Args:
        code: What to run.
    """
    global COUNT
    COUNT += 1
    return eval(code)

async def coroutine(code: str) -> str:
    """Await.

    Args:
        code: What to await.
    """
    return await eval(code)

def shell(**options):
    subprocess.run(CHILD, shell=True, **options)

async def async_shell():
    await (await asyncio.create_subprocess_shell(CHILD)).wait()

def stubborn():
    while True:
        try:
            spin()
        except BaseException:
            pass

def is_busy():
    before = time.process_time()
    time.sleep(0.2)
    return time.process_time() - before > 0.02

def living():
    pids = map(int, Path(__file__).with_name("pids").read_text().split())
    return sum(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids)
'''
PATIENT = "rollout.tool_timeout_s=60"
RECORDER = """
import json
def compute_score(solution_str):
    with open(__file__ + ".jsonl", "a") as file:
        print(json.dumps(solution_str), file=file)
    return "#### 7" in solution_str
"""


def call(name, code):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'code': code}})}</tool_call>"


def script(turns):
    """A back end's `generate` that says these turns. A number before a turn is a pause in seconds."""
    remaining, tokenizer = iter(turns), tiny.tokenizer()

    async def generate(self, request):
        turn = next(remaining)
        if not isinstance(turn, str):
            await asyncio.sleep(turn)
            turn = next(remaining)
        ids = [*tokenizer.encode(turn), 2]
        return Completion(ids, [-1.0] * len(ids), "stop")

    return generate


def settings(job):
    tools, rows = job.file("tools.py", TOOLS), [{"prompt": "x", "answer": "7"}]
    job.reward(RECORDER)
    job.file("pids", "")
    return [
        f"data.val={write_lines(job.folder / 'val.jsonl', rows)}",
        "data.max_prompt_tokens=900",
        f"rollout.tools=[{tools}:plain, {tools}:coroutine]",
        "rollout.max_new_tokens=1500",
        "rollout.max_turns=12",
        "rollout.tool_timeout_s=2",
    ]


@pytest.fixture
def play(job, monkeypatch, tmp_path):
    source = tiny.write("llama", tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))

    def play(turns, *overrides):
        monkeypatch.setattr(Mailbox, "generate", script(turns))
        records = archspan.evaluate(job.config, f"model.path={source}", *settings(job), *overrides)
        log = job.folder / "reward.py.jsonl"
        means = {record["measure"].removesuffix(" mean@1"): record["value"] for record in records}
        return means, read_lines(log)[-1] if log.exists() else ""

    play.source = source
    return play


def living_children(job):
    pids = map(int, (job.folder / "pids").read_text().split())
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


def test_built_in_rewards_judge_only_what_the_model_said(job, play):
    mixed = f"reward.function={{gsm8k: 1, {job.folder / 'reward.py'}: 10}}"
    means, _ = play([call("plain", "'#' * 4 + ' ' + str(3 + 4)"), "done"], mixed, PATIENT)
    assert (means["gsm8k"], means["reward"]) == (0, 10)


def test_format_counts_a_think_that_the_template_opened(job, play):
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<think>\n{% endif %}"
    chosen = f"data.chat_template={job.file('think.jinja', template)}"
    means, _ = play([r"hm</think>\boxed{7}"], chosen, "reward.function=format", "rollout.tools=[]")
    assert means["reward"] == 1


def test_stuck_calls_are_ended_and_the_module_keeps_its_state(job, play):
    stuck = [
        call("plain", "spin()"),
        call("plain", "shell()"),
        call("plain", "shell(start_new_session=True)"),
        call("plain", "time.sleep(90)"),
        call("coroutine", "asyncio.to_thread(spin)"),
        call("coroutine", "async_shell()"),
    ]
    blocking = call("coroutine", "spin()")
    check = call("plain", "f'{COUNT} calls, {is_busy()}, {living()} alive'")
    _, response = play(["".join(stuck), blocking, 1, check, "done"])
    assert response.count("no answer within 2 s") == 7
    assert "5 calls, False, 0 alive" in response


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("os.system(CHILD)", marks=pytest.mark.slow),
        "os._exit(1)",
        pytest.param("stubborn()", marks=pytest.mark.slow),
        pytest.param("re.match('(a+)+$', 'a' * 60 + 'b')", marks=pytest.mark.slow),
    ],
)
def test_a_call_that_cannot_be_ended_takes_only_its_process(job, play, code):
    check = call("plain", "f'{COUNT} calls, {is_busy()}, {living()} alive'")
    pause_s = 0 if code.startswith(("re.", "os._exit")) else 4
    overrides = [PATIENT] if code.startswith("os._exit") else []
    _, response = play([call("plain", code), pause_s, check, "done"], *overrides)
    assert "Error" in response and "1 calls, False, 0 alive" in response


def test_an_agent_that_times_out_leaves_nothing_running(job, play):
    agent = (
        "import asyncio, tools\nasync def agent(conversation):\n    await asyncio.to_thread(tools.shell)\n"
    )
    with pytest.raises(RunError, match="agent_timeout_s"):
        play([], f"rollout.agent={job.file('agent.py', agent)}", "rollout.agent_timeout_s=2")
    del sys.modules["tools"]
    assert (job.folder / "pids").read_text()
    wait_for(lambda: not living_children(job), 45)


@pytest.mark.slow
def test_the_program_exits_and_no_child_outlives_it(job, play):
    turns = [call("coroutine", "asyncio.to_thread(time.sleep, 300)") + call("plain", "shell()"), "done"]
    program = (
        "import archspan, rollout.test_tool_process as test\n"
        f"test.Mailbox.generate = test.script({turns})\n"
        f"archspan.evaluate({str(job.config)!r}, 'model.path={play.source}', *{settings(job)})\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    assert (job.folder / "pids").read_text()
    wait_for(lambda: not living_children(job), 5)
