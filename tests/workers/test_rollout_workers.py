"""Rollout workers as Ray actors: the same step as in one process, and a lost one costs only its episodes."""

import pickle

import numpy
import oracle
import pytest
from support import DP2, assert_same_tensors, flags

from archspan.config.load import load_config
from archspan.config.schema import Config
from archspan.errors import RunError
from archspan.trainer.algorithm import Algorithm
from archspan.workers.ray_store import RayRef
from archspan.workers.rollout_setup import worker_count

TWO = ("rollout.workers=2", *flags(DP2))
FAULTY_AGENT = """
import os, signal, time
from pathlib import Path

async def agent(conversation):
    await conversation.generate(7)
    here = Path(__file__).parent
    with open(here / "plays", "a") as plays:
        print(conversation.task["ground_truth"], os.getpid(), file=plays)
    if conversation.task["ground_truth"] == "1" and not (here / "once").exists():
        {once}
        {fault}
"""
ONCE = '(here / "once").touch()'


def sampled(run, step=1):
    return [(episode["group"], episode["sample"], episode["response_ids"]) for episode in run.episodes(step)]


@pytest.mark.slow
def test_a_step_equals_transformers_and_no_token_reaches_the_controller(
    job, model, shared_ranks, monkeypatch
):
    fetched, sizes, update = [], [], Algorithm.update
    monkeypatch.setattr(RayRef, "get", lambda ref, get=RayRef.get: fetched.append(ref) or get(ref))

    def watched(algorithm, episodes, step):
        for episode in episodes:
            assert not any(isinstance(value, numpy.ndarray) for value in vars(episode).values())
            sizes.append(len(pickle.dumps(vars(episode) | {"handle": None})))
        return update(algorithm, episodes, step)

    monkeypatch.setattr(Algorithm, "update", watched)
    run = job.train(*TWO, *oracle.PLAIN_DESCENT, "rollout.max_new_tokens=150", "rollout.min_new_tokens=150")
    oracle.assert_grpo_step(run, model("llama"))
    assert not fetched and len(sizes) == 9 and max(sizes) < 600


def test_gae_with_a_kl_term_is_the_same_as_in_one_process(job, shared_ranks):
    options = (
        "algorithm.advantage=gae",
        "algorithm.kl_coef=0.1",
        "algorithm.kl_in=reward",
        "trainer.steps=2",
    )
    alone, spread = job.train(*options, name="alone"), job.train(*options, *TWO)
    assert sampled(spread, 2) == sampled(alone, 2)
    for name in ("advantage/max", "actor/kl", "critic/loss", "actor/grad_norm"):
        assert spread.column(name) == pytest.approx(alone.column(name), rel=1e-3, abs=1e-7)


@pytest.mark.parametrize(
    "fault",
    [
        "os.kill(os.getpid(), signal.SIGKILL)",
        pytest.param("time.sleep(600)", marks=pytest.mark.slow),
        pytest.param("os.kill(os.getpid(), signal.SIGSTOP)", marks=pytest.mark.slow),
    ],
)
def test_a_dead_or_stuck_worker_costs_only_its_episodes(job, shared_ranks, capsys, fault):
    timeout_s = 120 if "SIGKILL" in fault else 4
    options = ("trainer.prompts_per_step=4", "data.shuffle=false", f"rollout.agent_timeout_s={timeout_s}")
    unbroken = job.train(*options, name="unbroken")
    agent = job.file("agent.py", FAULTY_AGENT.format(once=ONCE, fault=fault))
    run = job.train(*options, *TWO, f"rollout.agent={agent}")
    output = capsys.readouterr().out
    assert "Rollout worker 1 is replaced" in output and "Restarting the ranks" not in output
    assert sampled(run) == sampled(unbroken)
    assert_same_tensors(run.model, unbroken.model, atol=2e-5)
    rows = [line.split()[0] for line in (job.folder / "plays").read_text().splitlines()]
    assert rows.count("0") == rows.count("2") == 3 < rows.count("1")


@pytest.mark.slow
def test_a_worker_that_a_sampler_cannot_reach_is_replaced(job, shared_ranks, capsys):
    breaks = "conversation._generator.exchange = None"
    agent = job.file(
        "agent.py", FAULTY_AGENT.format(once=ONCE, fault=f"{breaks}; await conversation.generate()")
    )
    run = job.train("data.shuffle=false", "rollout.max_new_tokens=400", *TWO, f"rollout.agent={agent}")
    assert "A sampler's call to it failed" in capsys.readouterr().out and len(run.episodes()) == 9


@pytest.mark.slow
def test_an_episode_that_kills_every_worker_stops_the_run(job, shared_ranks):
    agent = job.file("agent.py", FAULTY_AGENT.format(once="pass", fault="os._exit(1)"))
    with pytest.raises(RunError, match=r"keeps failing, which used up trainer\.max_restarts"):
        job.train("data.shuffle=false", "trainer.max_restarts=1", *TWO, f"rollout.agent={agent}")


def test_what_users_code_prints_is_shown(job, shared_ranks, capsys):
    job.reward(
        "def compute_score(solution_str):\n    print('from the reward')\n    return len(solution_str)\n"
    )
    job.train(*TWO, "trainer.steps=2")
    assert "from the reward" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("prompts", "samplers", "cores", "count"),
    [(1, 2, 2, 1), (1024, 64, 900, 16), (1024, 8, 100, 8), (1024, 6, 40, 3)],
)
def test_how_many_workers_auto_gives(job, prompts, samplers, cores, count):
    options = [f"trainer.prompts_per_step={prompts}", "rollout.samples_per_prompt=8"]
    assert worker_count(load_config(Config, job.config, options), samplers, cores) == count
