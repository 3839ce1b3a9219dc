import math

import oracle
import psutil
import pytest

from archspan.config.reward import RewardConfig
from archspan.errors import RunError, UserError
from archspan.rewards import builtin
from archspan.rewards.pool import RewardPool

MOODY = """
import os, time

def compute_score(solution_str, **_):
    if solution_str == "loop":
        while True: pass
    return {"exit": lambda: os._exit(3), "raise": lambda: 1 / 0, "nan": lambda: float("nan"), "none": lambda: None,
            "text": lambda: "1", "fine": lambda: {"score": 2, "extra": True, "note": "x"}}[solution_str]()
"""


@pytest.mark.parametrize(
    ("mood", "message"),
    [
        ("loop", "reward.timeout_s"),
        ("exit", "died"),
        ("raise", "ZeroDivisionError"),
        ("nan", "finite"),
        ("none", "finite"),
        ("text", "finite"),
    ],
)
def test_a_failure_is_never_a_score_and_the_pool_goes_on(job, mood, message):
    timeout_s = 1.5 if mood == "loop" else 60
    with RewardPool(RewardConfig(function=str(job.reward(MOODY)), workers=1, timeout_s=timeout_s)) as pool:
        failed, fine = (pool.submit({"solution_str": text}).result(120) for text in (mood, "fine"))
        children = [psutil.Process(process.child.pid) for process in pool.for_plain.members]
    assert failed.value is None and message in failed.error
    assert fine == (2, {"extra": 1}, None)
    assert not any(child.is_running() for child in children)


def test_verls_signature_async_with_kwargs_and_weights(job):
    job.rows(
        [
            {
                "prompt": [{"role": "user", "content": "hi"}],
                "data_source": "mine",
                "reward_model": {"ground_truth": "007"},
                "extra_info": {"index": 5},
            }
        ]
    )
    own = job.reward(
        "async def compute_score(data_source, solution_str, ground_truth, extra_info, bonus):\n"
        "    assert (data_source, ground_truth, extra_info) == ('mine', '007', {'index': 5})\n"
        "    assert '<|im_end|>' not in solution_str\n"
        "    return bonus\n"
    )
    run = job.train(f"reward.function={{{own}: 0.5, exact_match: 100}}", "reward.kwargs.bonus=3")
    assert (run.column("reward/mean"), run.column("reward/exact_match/mean")) == ([1.5], [0])


def test_failed_episodes_are_left_out_of_the_baseline_and_the_loss(job, model):
    job.reward(
        "import zlib\ndef compute_score(solution_str):\n    n = zlib.crc32(solution_str.encode())\n    return n % 97 / (n % 4 > 0)\n"
    )
    run = job.train("rollout.samples_per_prompt=8", *oracle.PLAIN_DESCENT)
    failed = [episode for episode in run.episodes() if episode["reward"] is None]
    assert run.column("reward/failed") == [len(failed)] != [0]
    oracle.assert_grpo_step(run, model("llama"))


def test_a_reward_that_keeps_failing_stops_the_run_with_its_traceback_and_a_checkpoint(job):
    job.reward("def compute_score(ground_truth):\n    return 1 if int(ground_truth) < 3 else {}['oops']\n")
    with pytest.raises(
        RunError, match=r"""(?s)9 of 9 episodes. For row 3.*reward\.py", line 2.*KeyError: 'oops'"""
    ):
        job.train("trainer.steps=5", "data.shuffle=false")
    assert job.run().checkpoint(1).is_dir()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import nothing_like_this", "line 1, failed to load: ModuleNotFoundError"),
        ("def compute_scores(): pass", "Did you mean compute_scores"),
        ("def compute_score(solution_str, /): pass", "called by keyword"),
        ("def compute_score(:", "SyntaxError"),
    ],
)
def test_the_reward_is_checked_before_the_model(job, source, message):
    job.reward(source)
    with pytest.raises(UserError, match=message):
        job.train("model.path=/no/such/model")


@pytest.mark.parametrize(
    ("name", "response", "answer", "score"),
    [
        ("exact_match", " 007\n", "007", 1),
        ("exact_match", "7", "007", 0),
        ("last_number", "12 + 30 = 42.", "42", 1),
        ("last_number", "It is 1,234.50", 1234.5, 1),
        ("last_number", "50-8", "8", 1),
        ("last_number", "so -8", "8", 0),
        ("last_number", "42, or 41", "42", 0),
        ("gsm8k", "#### 3\nno: #### 1,000", "steps\n#### 1000", 1),
        ("gsm8k", "1000", "1000", 0),
        ("math", r"So \boxed{0.5}.", r"\frac{1}{2}", 1),
        ("math", r"Answer: $\sqrt{8}$", r"2\sqrt{2}", 1),
        ("math", r"\boxed{3}", "4", 0),
        ("math", "Let me try 4", "4", 0),
        ("math", r"\boxed{4}, no: \boxed{\frac{6}{2}}, not 4", "3", 1),
        ("math", "**Answer:** 12\nThat took 3 steps.", "12", 1),
    ],
)
def test_builtin(name, response, answer, score):
    assert builtin.REWARDS[name](response, answer) == score


def test_geometry3k_and_format():
    assert builtin.geometry3k(r"<think>hm</think> \boxed{48}", "48") == {"score": 1, "acc": 1}
    assert math.isclose(builtin.geometry3k(r"\boxed{48}", "48")["score"], 0.9)
    assert builtin.format(r"<think>\boxed{1}</think>") == 0
    assert builtin.last_number("42", "42", "length") == 0
