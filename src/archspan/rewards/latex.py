"""Finds a boxed answer, and compares two answers with math-verify at a precision that suits their size."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import product
from typing import TYPE_CHECKING

from archspan.rewards.numbers import LATEX_SEPARATOR, TIMES_TEN, ascii_minus

if TYPE_CHECKING:
    import sympy

# Without braces a box takes a number, a command or one letter, so that prose about \boxed is no answer.
BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*(?=[-{\d\\]|[a-zA-Z]\b)")
MANTISSA = r"(?P<before>(?:^|[-+=({\[;]|,\s|(?<!\d),)\s*)(?P<digits>\d+(?:\.\d+)?)"
POWER_OF_TEN = re.compile(
    rf"{MANTISSA}{TIMES_TEN}(?P<brace>\{{)?(?P<exponent>[-+]?\d{{1,3}})(?(brace)\}}|(?![\d.]))"
)
E_NOTATION = re.compile(rf"{MANTISSA}[eE](?P<exponent>[-+]?\d{{1,3}})(?![\d.])")
DECIMALS, SIGNIFICANT_DIGITS = 6, 5  # a rounded decimal must have both right
PRECISION = 15  # digits to which other expressions are compared
MAX_LEADING_ZEROS = 10_000
TIMEOUT_S = 5


def last_box(text: str) -> str:
    boxes = list(BOX.finditer(text))
    if not boxes:
        return ""
    after = text[boxes[-1].end() :]
    if not after.startswith("{"):
        return re.split(r"[\s$]|\\[)\]]", after)[0].rstrip(".,")
    depth = 0
    for token in re.finditer(r"\\.|[{}]", after):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return after[1 : token.start()]
    return ""


def are_equal(expected: object, given: str) -> bool:
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    for readings in product(_readings(expected), _readings(given)):
        gold, answer = (parse(f"\\boxed{{{reading}}}") for reading in readings)
        try:
            decimals, precision = timeout(TIMEOUT_S)(_tolerances)([*gold, *answer])
        except (TimeoutException, OverflowError, MemoryError):  # such as a tower of powers
            decimals, precision = DECIMALS, PRECISION
        decimals = max(decimals, min(PRECISION, *map(_decimals_written, readings)))
        if verify(gold, answer, float_rounding=decimals, numeric_precision=precision):
            return True
    return False


def _readings(answer: object) -> list[str]:
    """The answer with its numbers in plain digits. 2e-1 has a second reading, with Euler's number."""
    if isinstance(answer, float | Decimal):
        return [f"{Decimal(str(answer)).normalize():f}"]
    text = re.sub(r"\\?\$", "", ascii_minus(str(answer))).strip(" *").rstrip(".")
    text = re.sub(rf"(?<=\d)(?:{LATEX_SEPARATOR})(?=\d{{3}}(?!\d))", "", text)
    text = POWER_OF_TEN.sub(_in_digits, text)
    plain = E_NOTATION.sub(_in_digits, text)
    if plain != text and re.search(r"\de[-+]", text):
        return [plain, text]
    return [plain]


def _decimals_written(reading: str) -> int:
    return min(map(len, re.findall(r"\.(\d+)", reading)), default=0)


def _in_digits(number: re.Match[str]) -> str:
    value = Decimal(f"{number['digits']}e{number['exponent']}")
    return f"{number['before']}{value:f}"


def _tolerances(parsed: list[object]) -> tuple[int, int]:
    """math-verify's are absolute, so that all small numbers would be equal. These shrink with the numbers."""
    import sympy

    constants = [constant for expression in parsed for constant in _constants(expression)]
    parts = [part for constant in constants for part in sympy.preorder_traversal(constant)]
    return (
        max(DECIMALS, SIGNIFICANT_DIGITS + max(map(_leading_zeros, constants), default=0)),
        PRECISION + max(map(_leading_zeros, parts), default=0),
    )


def _constants(expression: object) -> Iterator["sympy.Expr"]:
    """The largest parts that have no variable."""
    import sympy

    if isinstance(expression, sympy.MatrixBase):
        for entry in expression.flat():
            yield from _constants(entry)
    elif isinstance(expression, sympy.Expr) and expression.is_number:
        yield expression
    elif isinstance(expression, sympy.Basic):
        for argument in expression.args:
            yield from _constants(argument)


def _leading_zeros(constant: "sympy.Expr") -> int:
    import sympy

    try:
        size = abs(constant.evalf())
    except (AttributeError, TypeError, ValueError, ZeroDivisionError):  # a model can write what has no value
        return 0
    if not isinstance(size, sympy.Float) or not 0 < size < 1:
        return 0
    return int(min(-sympy.log(size) / sympy.log(10.0), MAX_LEADING_ZEROS))
