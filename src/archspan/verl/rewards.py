"""Without a reward function, verl picks one by the row's `data_source`. These score as those do."""

import re
import string

from archspan.rewards.latex import are_equal
from archspan.verl.answers import dapo_form, last_braced, math_answer, math_form

MATH_SETS = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
DAPO_SETS = ("math", "math_dapo", "math_dapo_reasoning")
SEARCH_SETS = tuple(
    f"searchR1_{name}"
    for name in ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")
)
TAIL = 300  # characters at the end of a response in which GSM8K's and DAPO's answers count
BOX_TAIL = 100  # the same for DAPO's box
MAX_TAGS = 10
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def by_data_source(data_source: str, solution_str: str, ground_truth: object) -> float | dict[str, float]:
    if data_source == "openai/gsm8k":
        return _gsm8k(solution_str, str(ground_truth))
    if data_source in MATH_SETS:
        return _math(solution_str, str(ground_truth))
    if data_source in DAPO_SETS or data_source.startswith("aime"):
        right = _dapo(solution_str, str(ground_truth))
        return {"score": 2 * right - 1, "acc": right}
    if data_source == "hiyouga/geometry3k":
        return _geometry3k(solution_str, ground_truth)
    if data_source in SEARCH_SETS and isinstance(ground_truth, dict):
        return _search(solution_str, ground_truth["target"])
    raise ValueError(
        f"There is no built-in reward for the data_source {data_source!r}. Set custom_reward_function.path."
    )


def _gsm8k(response: str, expected: str) -> float:
    """As text, so that 72. and 72.00 are not 72."""
    numbers = re.findall(r"(?<=#### )-?[0-9.,]+", response[-TAIL:])
    return float(bool(numbers) and numbers[-1].replace(",", "") == expected)


def _math(response: str, expected: str) -> float:
    answer = math_answer(response)
    if answer is None:
        return 0.0
    forms = math_form(answer), math_form(expected)
    return float(answer == expected if None in forms else forms[0] == forms[1])


def _dapo(response: str, expected: str) -> float:
    """The last `Answer:` line decides. Without one, a box must hold the very text."""
    lines = re.findall(r"answer\s*:\s*(.+)", response[-TAIL:], re.IGNORECASE)
    if lines:
        return float(dapo_form(lines[-1]) == dapo_form(expected))
    return float(last_braced(response[-BOX_TAIL:], "\\boxed{") == expected)


def _geometry3k(response: str, expected: object) -> dict[str, float]:
    """verl judges the answer with mathruler, and we with math-verify."""
    answer = last_braced(response, "\\boxed{")
    right = float(are_equal(expected, answer)) if answer else 0.0
    after_thought = response.partition("</think>")[2]
    is_formatted = response.startswith("<think>") and "}" in after_thought.partition("\\boxed{")[2]
    return {"score": 0.9 * right + 0.1 * is_formatted, "acc": right}


def _search(response: str, targets: str | list[str]) -> float:
    answers = re.findall(r"<answer>(.*?)</answer>", response, re.DOTALL)
    if isinstance(targets, str):
        targets = [targets]
    if not answers or _words(answers[-1]) not in map(_words, targets):
        return 0.0
    is_spam = max(response.count("<answer>"), response.count("</answer>")) > MAX_TAGS
    return 0.25 if is_spam else 1.0


def _words(text: str) -> list[str]:
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()
