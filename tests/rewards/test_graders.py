"""What the built-in rewards accept, what a user's reward may do, and how validation counts what drops out."""

from decimal import Decimal

import pytest
from support import write_lines

import archspan
from archspan.checkpoint import manifest
from archspan.config.reward import RewardConfig
from archspan.rewards import builtin
from archspan.rewards.pool import RewardPool


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        (r"\fbox{6}", "6", 1),
        (r"\boxed {6}", "6", 1),
        (r"So $\boxed 6$.", "6", 1),
        (r"\(\boxed 12\)", "12", 1),
        (r"\boxed{5}, no: \fbox{$6$}", "6", 1),
        (r"\boxed{6}, in a \boxed command", "6", 1),
        (r"\boxed{6}, no: \boxed{7", "6", 0),
        (r"\boxed{0.00002}", 0.00002, 1),
        (r"\boxed{2e-5}", 0.00002, 1),
        (r"\boxed{2 \cdot 10^{-5}}", "2e-05", 1),
        (r"\boxed{3 \times 10^{8}}", "3e8", 1),
        (r"\boxed{4e6}", "3e8", 0),
        (r"\boxed{-1 + 2e}", "2e-1", 1),
        (r"\boxed{6.02 \times 10^{23}}", 6.02e23, 1),
        (r"\boxed{1.6 \times 10^{-19}}", "1.7e-19", 0),
        (r"\boxed{1/3^{40}}", "1/3^{41}", 0),
        (r"\boxed{1/3^40}", "1/3^41", 0),
        (r"\boxed{3^{-40}}", r"\frac{1}{3^{40}}", 1),
        (r"\boxed{1 + \frac{1}{2^{99}}}", r"1 + \frac{1}{2^{98}}", 0),
        (r"\boxed{(1, \frac{1}{30!})}", r"(1, \frac{1}{31!})", 0),
        (r"\boxed{0.0000001}", "0.0000004", 0),
        (r"\boxed{x = 0.0000001}", "0", 0),
        (r"\boxed{0.0000001}", r"\frac{1}{10^7}", 1),
        (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        (r"\boxed{0.1234561}", "0.1234564", 0),
        (r"\boxed{0.333333}", 1 / 3, 1),
        (r"\boxed{0.083333}", r"\frac{1}{12}", 1),
        (r"\boxed{7}", 7.0, 1),
        (r"\boxed{50\%}", "0.5", 1),
        (r"\boxed{\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}}", r"\begin{pmatrix}1\\\frac12\end{pmatrix}", 1),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}", 1),
        (r"\boxed{1/0}", "1", 0),
        (r"\boxed{12{,}000}", "12000", 1),
        (r"\boxed{-\$4}", "-4", 1),
        ("Answer: -$4", "4", 0),
        ("\\boxed{\N{MINUS SIGN}4}", "-4", 1),
    ],
)
def test_math(response, answer, score):
    assert builtin.math(response, answer) == score


@pytest.mark.parametrize("name", ["last_number", "gsm8k"])
@pytest.mark.parametrize(
    ("written", "answer", "score"),
    [
        ("-$4", "4", 0),
        ("-$4", "-4", 1),
        (r"-\$4", -4, 1),
        ("$-4$", "-$4", 1),
        ("-€4", "4", 0),
        ("\N{MINUS SIGN}4", "4", 0),
        ("\N{MINUS SIGN}4", "-4", 1),
        ("12{,}000", "12000", 1),
        (r"1\,200\,000", "1,200,000", 1),
        ("12000", "12{,}000", 1),
        ("0.00002", 0.00002, 1),
        (r"3 \times 10^{8}", "3e8", 1),
        ("3e8", "8", 0),
        ("3e8", "3", 0),
        ("7/2", "7", 0),
        ("7/2", "2", 0),
        (r"-\frac{7}{2}", -3.5, 1),
        ("7", 7.0, 1),
    ],
)
def test_numbers(name, written, answer, score):
    assert builtin.REWARDS[name](f"#### {written}.", answer) == score


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("7", 7.0, 1),
        ("7.0", 7.0, 1),
        ("0.00002", 2e-5, 1),
        ("7", Decimal("7.00"), 1),
        ("7.5", 7.0, 0),
        ("007", 7.0, 0),
        ("7", "7.0", 0),
    ],
)
def test_exact_match_with_a_float_column(response, answer, score):
    assert builtin.exact_match(response, answer) == score


def test_format_takes_every_box():
    assert builtin.geometry3k(r"<think>hm</think> \fbox{6}", "6") == {"score": 1, "acc": 1}


def scores(job, source, responses):
    with RewardPool(RewardConfig(function=str(job.reward(source)), workers=1, timeout_s=30)) as pool:
        return [pool.submit({"solution_str": response}).result(60) for response in responses]


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(3)", 3), ("1 / 0", 1), ("return -1", 0)])
def test_a_forked_reward_never_answers_twice(job, ending, status):
    source = f"""
import os, sys
def compute_score(solution_str):
    if solution_str == "0":
        if (pid := os.fork()) == 0:
            {ending}
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return int(solution_str)
"""
    assert [score.value for score in scores(job, source, "0567")] == [status, 5, 6, 7]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_reward_can_use_multiprocessing(job, method):
    source = f"""
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
def double(number):
    return 2 * number
def compute_score(solution_str):
    with ProcessPoolExecutor(1, multiprocessing.get_context("{method}")) as pool:
        return pool.submit(double, int(solution_str)).result()
"""
    assert scores(job, source, "4") == [(8, {}, None)]


def test_a_reward_can_give_a_tensor_of_one_element(job):
    results = [
        "torch.tensor([0.5], requires_grad=True)",
        "{'score': numpy.array([[2]]), 'acc': torch.tensor([True])}",
        "torch.ones(2)",
    ]
    source = "import numpy, torch\ndef compute_score(solution_str):\n    return eval(solution_str)\n"
    assert [score[:2] for score in scores(job, source, results)] == [(0.5, {}), (2, {"acc": 1}), (None, {})]


BY_ANSWER = "def compute_score(ground_truth):\n    return {'score': float(ground_truth), 'acc': ground_truth == '1'}\n"


def validation_rows(job, answers):
    rows = [{"prompt": "x " * (900 if answer == "long" else 1), "answer": answer} for answer in answers]
    return f"data.val={write_lines(job.folder / 'val.jsonl', rows)}", "data.max_prompt_tokens=100"


@pytest.mark.parametrize(
    ("answers", "mean", "accuracy"),
    [(["1", "1", "fails", "long"], 0.5, 0.5), (["-2", "-10", "fails", "long"], -8, 0)],
)
def test_no_row_raises_an_evaluation_by_dropping_out(job, answers, mean, accuracy):
    job.reward(BY_ANSWER)
    records = archspan.evaluate(job.config, *validation_rows(job, answers), "rollout.val_samples=2")
    assert {record["measure"]: (record["value"], record["rows"]) for record in records} == {
        "reward mean@2": (mean, 4),
        "acc mean@2": (accuracy, 4),
        "pass@1": (accuracy, 4),
        "pass@2": (accuracy, 4),
    }


@pytest.mark.parametrize(
    ("by_step", "means"),
    [
        ([[1, 1, -1], [1, 1, None], [1, -1, -1]], [0, 0, -0.5]),
        ([[-3, -3, -3], [-1, -9, None], [-2, -2, -2]], [-3, -7, -3.75]),
        ([[1, 1, None], [1, 1.5, -1], [1, -1, -1]], [0.5, 0.125, -0.5]),
    ],
)
def test_the_best_checkpoint_gains_nothing_from_rows_that_drop_out(job, by_step, means):
    job.reward(f"""
from pathlib import Path
def compute_score(ground_truth, data_source):
    if data_source != "val":
        return 0
    log = Path({str(job.run().path / "metrics.jsonl")!r})
    return {by_step}[log.read_text().count("\\n") if log.exists() else 0][int(ground_truth)]
""")
    options = (
        "trainer.steps=3",
        "trainer.val_every=1",
        "trainer.val_at_start=false",
        "trainer.keep_best=true",
    )
    run = job.train(*validation_rows(job, ["0", "1", "2", "long"]), *options)
    assert run.column("val/reward/mean") == means
    assert run.column("val/overlong") == [1, 1, 1]
    lowest = min(value for values in by_step for value in values if value is not None)
    totals = [sum(lowest if value is None else value for value in values) for values in by_step]
    assert manifest.check(run.checkpoint(3))["progress"]["best_step"] == 1 + totals.index(max(totals))
