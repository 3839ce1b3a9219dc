"""An episode's reward, from what a function or an agent returned."""

import math
import numbers
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple


class Score(NamedTuple):
    value: float | None  # None if the reward failed
    metrics: dict[str, float]
    error: str | None


NOT_APPLICABLE = Score(None, {}, "Every reward function gave None, and the agent gave no reward.")


def as_number(value: object) -> float | None:
    if (
        hasattr(value, "item") and hasattr(value, "shape") and math.prod(value.shape) == 1
    ):  # a tensor or an array
        value = value.item()
    return float(value) if isinstance(value, numbers.Real | Decimal) else None


def finite(value: object) -> float | None:
    number = as_number(value)
    return number if number is not None and math.isfinite(number) else None


def read_score(result: object, giver: str) -> Score:
    extras = dict(result) if isinstance(result, dict) else {"score": result}
    value = finite(extras.pop("score", None))
    if value is None:
        return Score(None, {}, f"{giver} must give a finite number, or a dict with `score`: {result!r:.200}")
    metrics = {str(name): number for name, extra in extras.items() if (number := finite(extra)) is not None}
    return Score(value, metrics, None)


def weighted_sum(parts: Iterable[tuple[str | None, float, Score]]) -> Score:
    """Of scores with their weights. One that has a name is also a metric, and a taken name gets its number."""
    values = []
    metrics: dict[str, float] = {}
    for number, (name, weight, score) in enumerate(parts, start=1):
        if score == NOT_APPLICABLE:
            continue
        if score.value is None:
            return score
        values.append(weight * score.value)
        extras = score.metrics | {name: score.value} if name else score.metrics
        metrics |= {f"{key}_{number}" if key in metrics else key: value for key, value in extras.items()}
    return Score(sum(values), metrics, None) if values else NOT_APPLICABLE
