"""The string rules by which verl compares answers: the MATH paper's, and Minerva's for DAPO.

Their order and their gaps decide published scores, so both are kept.
"""

import re

MATH_REPLACED = (
    ("\n", ""),
    ("\\!", ""),
    ("\\\\", "\\"),
    ("tfrac", "frac"),
    ("dfrac", "frac"),
    *((mark, "") for mark in ("\\left", "\\right", "^{\\circ}", "^\\circ", "\\$")),
)
UNIT_WORDS = (
    r"square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees "
    "cm gm pounds meters meals edges students childrentickets multiples"
)
UNIT_TEXTS = ("\\text{s}", "\\text{.}", "\\text{\ns}", "\\text{}^2", "\\text{}^3", "\\text{\n}", "\\text{}")
UNIT_MARKS = r'\mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots'
DAPO_REPLACED = (
    ("an ", ""),
    ("a ", ""),
    (".$", "$"),
    *((mark, "") for mark in ("\\$", "\\ ", " ")),
    ("mbox", "text"),
    (",\\text{and}", ","),
    ("\\text{and}", ","),
    ("\\text{m}", "\\text{}"),
    *((unit, "") for unit in (*UNIT_WORDS.split(), *UNIT_TEXTS, *UNIT_MARKS.split())),
)
DAPO_REWRITTEN = (
    (r"(?m)^.*?\$(.*?)\$.*", r"$\1$"),
    *((rf"\\{command}\{{(.*?)\}}", r"\1") for command in ("text", "textbf", "overline")),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
)
INTEGER = r"(0|-?[1-9][0-9]*)"


def last_braced(text: str, opening: str) -> str | None:
    """What lies between the last `opening`, which ends in a brace, and the brace that closes it."""
    _, found, after = text.rpartition(opening)
    if not found:
        return None
    depth = 1
    for brace in re.finditer("[{}]", after):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return after[: brace.start()]
    return None


def math_answer(response: str) -> str | None:
    """A box without braces wins wherever it is, and runs to the next dollar sign."""
    _, found, after = response.rpartition("\\boxed ")
    if found:
        return after.partition("$")[0]
    if response.rfind("\\boxed") != response.rfind("\\boxed{"):
        return None
    return last_braced(response, "\\boxed{")


def math_form(answer: str) -> str | None:
    """None where the rules break down. Answers are then compared as they were written."""
    answer, *units = _replaced(answer, MATH_REPLACED).split("\\text{ ")
    answer = _replaced(answer, (("\\\\%", ""), ("\\%", ""), (" .", " 0."), ("{.", "{0.")))
    answer = re.sub(r"^\.", "0.", answer)
    answer = re.sub(r"^[^=]{0,2}=(?=[^=]*\Z)", "", answer)
    if len(units) > 1 or _lacks_argument(answer, "sqrt"):
        return None
    answer = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", answer).replace(" ", "")
    answer_with_braces = _with_fraction_braces(answer)
    if answer_with_braces is None:
        return None
    if answer_with_braces == "0.5":
        return "\\frac{1}{2}"
    return re.sub(rf"^{INTEGER}/{INTEGER}\Z", r"\\frac{\1}{\2}", answer_with_braces)


def _lacks_argument(answer: str, command: str) -> bool:
    return "" in answer.split(f"\\{command}")[1:]


def _with_fraction_braces(answer: str) -> str | None:
    pieces = answer.split("\\frac")
    for index, piece in enumerate(pieces[1:], start=1):
        if not piece:
            return None
        if piece.startswith("{"):
            continue
        if len(piece) == 1:
            return answer
        rest = piece[1:] if piece[1] == "{" else f"{{{piece[1]}}}{piece[2:]}"
        pieces[index] = f"{{{piece[0]}}}{rest}"
    return "\\frac".join(pieces)


def dapo_form(answer: str) -> str:
    answer = _replaced(answer.rpartition("=")[2], DAPO_REPLACED)
    for pattern, replacement in DAPO_REWRITTEN:
        answer = re.sub(pattern, replacement, answer)
    answer = answer.replace("$", "")
    digits = answer.replace(",", "")
    return digits if digits.isdigit() else answer.strip()


def _replaced(text: str, pairs: tuple[tuple[str, str], ...]) -> str:
    for old, new in pairs:
        text = text.replace(old, new)
    return text
