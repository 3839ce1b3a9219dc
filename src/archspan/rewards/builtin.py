"""Rewards that can be named in a config. Each gives 1 for a right answer and 0 for a wrong one."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

# A minus sign that follows a digit is a subtraction. Commas count only between groups of three.
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
TAIL = 10_000  # characters at the end of a response in which an answer is looked for


def _number(text: str) -> Decimal:
    return Decimal(text.replace(",", ""))


def _expected_number(ground_truth: Any) -> Decimal:
    text = str(ground_truth).rpartition("####")[2].strip().removeprefix("$")
    try:
        if "," not in text or NUMBER.fullmatch(text):
            return _number(text)
    except InvalidOperation:
        pass
    raise ValueError(f"This reward compares numbers, but the row's answer is {ground_truth!r:.80}")


def exact_match(solution_str: str, ground_truth: Any) -> float:
    """The response is the answer, apart from surrounding white space."""
    return float(solution_str.strip() == str(ground_truth).strip())


def last_number(solution_str: str, ground_truth: Any, finish_reason: str = "stop") -> float:
    """The response ends by itself, and its last number is the answer."""
    expected, numbers = _expected_number(ground_truth), NUMBER.findall(solution_str[-TAIL:])
    return float(finish_reason == "stop" and bool(numbers) and _number(numbers[-1]) == expected)


def gsm8k(solution_str: str, ground_truth: Any) -> float:
    """The number after the last `####` is the answer."""
    expected = _expected_number(ground_truth)
    _, mark, after = solution_str[-TAIL:].rpartition("####")
    found = NUMBER.match(after.lstrip(" $"))
    return float(bool(mark) and found is not None and _number(found[0]) == expected)


def math(solution_str: str, ground_truth: Any) -> float:
    """The last box, or else the last `Answer:` line, is mathematically the answer, as math-verify judges."""
    from math_verify import parse, verify

    def parsed(answer: object) -> Any:
        return parse(f"\\boxed{{{str(answer).strip(' *$').rstrip('.$')}}}")

    tail = solution_str[-TAIL:]
    given = _last_box(tail) or "".join(re.findall(r"(?i)answer\**\s*:[\s*]*(.+)", tail)[-1:])
    return float(bool(given) and verify(parsed(ground_truth), parsed(given)))


def _last_box(text: str) -> str:
    _, box, after = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(after if box else ""):
        if (depth := depth + (character == "{") - (character == "}")) == 0:
            return after[:index]
    return ""


def format(solution_str: str) -> float:
    """Reasoning in one <think> block, followed by a boxed answer."""
    thought, closed, answer = solution_str.strip().partition("</think>")
    is_single = (
        thought.startswith("<think>") and solution_str.count("<think>") == 1 and "</think>" not in answer
    )
    return float(bool(closed) and is_single and "}" in answer.partition("\\boxed{")[2])


def geometry3k(solution_str: str, ground_truth: Any) -> dict[str, float]:
    """0.9 for a right boxed answer, and 0.1 for the format."""
    right = math(solution_str, ground_truth) if _last_box(solution_str[-TAIL:]) else 0.0
    return {"score": 0.9 * right + 0.1 * format(solution_str), "acc": right}


REWARDS = {reward.__name__: reward for reward in (exact_match, last_number, gsm8k, math, format, geometry3k)}
