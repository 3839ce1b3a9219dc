"""Numbers as models and data sets write them."""

import re
from decimal import Decimal, InvalidOperation
from fractions import Fraction

MINUS = "-\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}"
LATEX_SEPARATOR = r"\{,\}|,\\!|\\,|[\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]"
TIMES_TEN = r"\s*(?:\\times|\\cdot|[*\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}])\s*10\^"
NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)])(?<!\d\$)[{MINUS}])?  # after an operand it is a subtraction
    (?:\\?[$€£¥₹])?
    (?P<latex_fraction>\\[dt]?frac\{{(?=-?\d+\}}\{{[1-9]\d*\}})(?P<inner_minus>-)?)?
    (?P<digits>
        (?:\d{{1,3}}(?:(?:{LATEX_SEPARATOR}|,)\d{{3}})+(?!\d)|\d+)(?:\.\d+)?  # separators only between threes
        |(?<![\w.])\.\d+
    )
    (?:
        (?(latex_fraction)\}}\{{|/)(?P<denominator>[1-9]\d*)(?(latex_fraction)\}}|(?![.,]?\d))
        |(?:[eE]|{TIMES_TEN}(?P<brace>\{{)?)(?P<exponent>[+{MINUS}]?\d{{1,4}})(?(brace)\}}|(?!\d))
    )?
    """,
    re.VERBOSE,
)


def ascii_minus(text: str) -> str:
    return re.sub(f"[{MINUS}]", "-", text)


def value_of(number: re.Match[str]) -> Fraction:
    digits = re.sub(r"[^\d.]", "", number["digits"])
    value = Fraction(Decimal(f"{digits}e{ascii_minus(number['exponent'] or '0')}"))
    value /= Fraction(Decimal(number["denominator"] or 1))
    if number["minus"]:
        value = -value
    if number["inner_minus"]:  # as in \frac{-1}{2}
        value = -value
    return value


def expected_number(ground_truth: object) -> Fraction:
    text = str(ground_truth).rpartition("####")[2].strip().strip("$")
    if number := NUMBER.fullmatch(text):
        return value_of(number)
    try:
        return Fraction(Decimal(text))
    except (InvalidOperation, ValueError, OverflowError):
        raise ValueError(
            f"This reward compares numbers, but the row's answer is {ground_truth!r:.80}"
        ) from None
