"""Rewards that can be named in a config. Each gives 1 for a right answer and 0 for a wrong one."""

import re
from decimal import Decimal

from archspan.rewards.latex import are_equal, last_box
from archspan.rewards.numbers import NUMBER, expected_number, value_of

TAIL = 10_000  # characters at the end of a response in which an answer is looked for
ANSWER_LINE = re.compile(r"(?i)answer\**\s*:[\s*]*(.+)")
JSON_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d{1,4})?")


def exact_match(solution_str: str, ground_truth: object) -> float:
    """The response is the answer, apart from surrounding white space and an empty <think> block."""
    response = re.sub(r"^\s*<think>\s*</think>", "", solution_str).strip()
    if isinstance(ground_truth, float | Decimal) and JSON_NUMBER.fullmatch(response):
        return float(Decimal(response) == Decimal(str(ground_truth)))  # the column does not say if 7 or 7.0
    return float(str(ground_truth).strip() in (response, solution_str.strip()))


def last_number(solution_str: str, ground_truth: object, finish_reason: str = "stop") -> float:
    """The response ends by itself, and its last number is the answer."""
    expected = expected_number(ground_truth)
    numbers = list(NUMBER.finditer(solution_str[-TAIL:]))
    if finish_reason != "stop" or not numbers:
        return 0.0
    return float(value_of(numbers[-1]) == expected)


def gsm8k(solution_str: str, ground_truth: object) -> float:
    """The number after the last `####` is the answer."""
    expected = expected_number(ground_truth)
    _, mark, after = solution_str[-TAIL:].rpartition("####")
    found = NUMBER.match(after.lstrip(" $"))
    if not mark or found is None:
        return 0.0
    return float(value_of(found) == expected)


def math(solution_str: str, ground_truth: object) -> float:
    """The last box, or else the last `Answer:` line, is mathematically the answer, as math-verify judges."""
    tail = solution_str[-TAIL:]
    given = last_box(tail)
    if not given:
        answer_lines = ANSWER_LINE.findall(tail)
        if not answer_lines:
            return 0.0
        given = answer_lines[-1]
    return float(are_equal(ground_truth, given))


def format(solution_str: str) -> float:
    """Reasoning in one <think> block, followed by a boxed answer."""
    thought, closed, answer = solution_str.strip().partition("</think>")
    is_single = (
        thought.startswith("<think>") and solution_str.count("<think>") == 1 and "</think>" not in answer
    )
    if closed and is_single and last_box(answer):
        return 1.0
    return 0.0


def geometry3k(solution_str: str, ground_truth: object) -> dict[str, float]:
    """0.9 for a right boxed answer, and 0.1 for the format."""
    right = math(solution_str, ground_truth) if last_box(solution_str[-TAIL:]) else 0.0
    return {"score": 0.9 * right + 0.1 * format(solution_str), "acc": right}


REWARDS = {reward.__name__: reward for reward in (exact_match, last_number, gsm8k, math, format, geometry3k)}
