"""Async rewards run side by side, and one that goes wrong costs only its own episode."""

import asyncio
import re
import threading
from pathlib import Path

import pytest
from aiohttp import web
from support import slow

from archspan.config.reward import RewardConfig
from archspan.rewards.pool import RewardPool

MOODY = """
import asyncio, os, re, signal, sys, time

async def stubborn():
    while True:
        try:
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            pass

async def crash():
    os._exit(3)

async def compute_score(solution_str):
    await asyncio.sleep(0.1)
    match solution_str:
        case "hang": await asyncio.sleep(100)
        case "stubborn": await stubborn()
        case "block": time.sleep(100)
        case "hold the GIL": re.match("(a+)+$", "a" * 60 + "b")
        case "crash in a task": await asyncio.gather(crash())
        case "crash in a thread": await asyncio.to_thread(lambda: (time.sleep(0.05), os._exit(3)))
        case "exit": sys.exit(1)
        case "raise": 1 / 0
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # which only the main thread may
    await asyncio.sleep(0.2)
    return int(solution_str)
"""
CROWD = """
import asyncio
running = 0

async def compute_score(solution_str):
    global running
    running += 1
    await asyncio.sleep(0.1)
    seen, running = running, running - 1
    return seen
"""


def scores(function, responses, **settings):
    with RewardPool(RewardConfig(function=function, **{"workers": 1} | settings)) as pool:
        pending = [pool.submit({"solution_str": response}) for response in responses]
        return [score.result(120) for score in pending]


@pytest.fixture
def source(tmp_path):
    def write(text):
        (tmp_path / "mine.py").write_text(text)
        return str(tmp_path / "mine.py")

    return write


@pytest.mark.parametrize(
    ("mood", "message"),
    [
        ("hang", "reward.timeout_s"),
        slow("stubborn", "reward.timeout_s"),
        ("block", "reward.timeout_s"),
        slow("hold the GIL", "reward.timeout_s"),
        ("crash in a task", "died with status 3"),
        slow("crash in a thread", "died with status 3"),
        ("exit", "SystemExit"),
        ("raise", "ZeroDivisionError"),
    ],
)
def test_one_that_goes_wrong_costs_only_its_episode(source, mood, message):
    timeout_s = 2 if message == "reward.timeout_s" else 60
    found = scores(source(MOODY), ["1", "2", mood, "3"], timeout_s=timeout_s)
    assert [score.value for score in found] == [1, 2, None, 3]
    assert message in found[2].error


def test_the_limit_is_reached_and_kept_and_waiting_for_a_place_is_not_timed(source):
    found = scores(source(CROWD), ["x"] * 125, concurrency=5, timeout_s=2)
    assert max(score.value for score in found) == 5


def test_time_for_which_others_block_is_not_counted(source):
    function = source("import time\nasync def compute_score():\n    time.sleep(0.1)\n    return 1")
    assert [score.value for score in scores(function, ["x"] * 30, timeout_s=2)] == [1] * 30


def test_the_functions_of_an_episode_do_not_wait_for_each_other(source):
    path = source("""
import asyncio, pathlib, time

def meet(name):
    folder = pathlib.Path(__file__).parent
    (folder / f"{name}.here").touch()
    while len(list(folder.glob("*.here"))) < 4:
        time.sleep(0.01)
    return 1

def a(): return meet("a")
def b(): return meet("b")
async def c(): return await asyncio.to_thread(meet, "c")
async def d(): return await asyncio.to_thread(meet, "d")
""")
    (score,) = scores([f"{path}:{name}" for name in "abcd"], ["x"], workers=2, timeout_s=20)
    assert score == (4, dict.fromkeys("abcd", 1), None)


@pytest.fixture
def judge_server():
    """It answers only once eight requests are open together. A response's grade is its last word."""
    together = asyncio.Barrier(8)

    async def complete(request):
        body = await request.json()
        await together.wait()
        message = {"role": "assistant", "content": body["messages"][-1]["content"].split()[-1]}
        return web.json_response({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


def test_the_judge_in_the_docs(source, judge_server, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/rewards.md").read_text()
    example = next(code for code in re.findall(r"(?s)```python\n(.*?)```", page) if "AsyncOpenAI" in code)
    monkeypatch.setenv("JUDGE_URL", judge_server)
    monkeypatch.setenv("JUDGE_KEY", "test")
    config = RewardConfig(function=f"{source(example)}:judge", workers=1, kwargs={"model": "mock"})
    with RewardPool(config) as pool:
        pending = [
            pool.submit({"prompt": "Say a grade.", "solution_str": f"I deserve {grade}"})
            for grade in (0, 1, 2, 3, 5, 10, 11, "praise")
        ]
        assert [score.result(120).value for score in pending] == [0, 0.1, 0.2, 0.3, 0.5, 1, None, None]
