"""What one episode's agent or environment does must reach its own reward, and no other episode."""

import os

import pytest

AGENT = """
import httpx

async def changes_its_messages(conversation):
    conversation.messages.append({"role": "user", "content": "more"})
    conversation.task["extra_info"].setdefault("seen", []).append(1)
    await conversation.generate()
    count = len(conversation.messages) + len(conversation.task["extra_info"]["seen"])
    return {"messages": count} if STATE else count

STARTED = []

async def loops(conversation):
    STARTED.append(1)
    turns, reward = [(9, 5.0), (1, -2.0), (1, 1.0)][len(STARTED) - 1]
    url, headers = conversation.base_url, {"Authorization": f"Bearer {conversation.api_key}"}
    async with httpx.AsyncClient(headers=headers) as client:
        for _ in range(turns):
            body = {"model": "m", "messages": conversation.messages, "max_tokens": 1}
            (await client.post(f"{url}/chat/completions", json=body)).raise_for_status()
    return reward
"""
ENVIRONMENT = """
class Game:
    def reset(self, question):
        return "SECRET " + question

    def step(self, action):
        return None, 0.0, True

def leaked(solution_str, prompt="SECRET"):
    return 1.0 if prompt == "SECRET" and prompt not in solution_str else -1.0

def needs_answer(ground_truth):
    return 100.0
"""


def rewards(run):
    return [episode["reward"] for episode in run.episodes()]


def test_an_agent_changes_only_its_own_messages_and_task(job):
    file = job.file("agent.py", AGENT + "STATE = False")
    run = job.train(f"rollout.agent={file}:changes_its_messages", "reward.function=null")
    assert rewards(run) == [3] * 9


def test_a_frameworks_state_is_no_reward(job):
    file = job.file("agent.py", AGENT + "STATE = True")
    job.reward("def compute_score(prompt):\n    return 0.5")
    assert rewards(job.train(f"rollout.agent={file}:changes_its_messages")) == [0.5] * 9


def test_looping_past_the_limit_gets_the_lowest_reward_and_no_proxy_sees_it(job, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    job.rows([{"prompt": "go"}])
    options = ("reward.function=null", "rollout.max_turns=2", "trainer.prompts_per_step=1")
    run = job.train(f"rollout.agent={job.file('agent.py', AGENT)}:loops", *options)
    assert rewards(run) == [-2, -2, 1]
    assert os.environ["no_proxy"] == "127.0.0.1"


def test_an_environments_opening_is_the_prompt_and_each_function_applies_by_itself(job):
    file = job.file("game.py", ENVIRONMENT)
    job.rows([{"question": f"number {n}"} for n in range(3)])
    functions = f"reward.function={{'{file}:leaked': 0.5, '{file}:needs_answer': 1}}"
    run = job.train(f"rollout.environments={file}:Game", "data.prompt_key=question", functions)
    assert rewards(run) == pytest.approx([0.5] * 9)
    assert all("SECRET number" in episode["prompt"] for episode in run.episodes())
