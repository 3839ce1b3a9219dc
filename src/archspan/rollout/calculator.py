"""An example tool. It walks the expression's syntax tree, so nothing that the model writes is run."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction

MAX_CHARACTERS = 500
MAX_BITS = 4096
OPERATORS: dict[type, Callable[..., Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (17 + 5) * 3.
    """
    if len(expression) > MAX_CHARACTERS:
        raise ValueError(f"the expression is longer than {MAX_CHARACTERS} characters")
    value = _value(ast.parse(expression.strip(), mode="eval").body)
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return Fraction(str(number))
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return Fraction(OPERATORS[type(op)](_value(operand)))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            first, second = _value(left), _value(right)
            bits = first.numerator.bit_length() + first.denominator.bit_length()
            if bits * (abs(second) if isinstance(op, ast.Pow) else 1) > MAX_BITS:
                raise ValueError("the result is too large")
            return Fraction(OPERATORS[type(op)](first, second))
    raise ValueError("only numbers and + - * / // % ** are allowed")
