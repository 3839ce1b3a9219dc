"""The settings of rewards."""

from collections import Counter
from typing import Annotated, Any

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from archspan.config.engine import RoleConfig
from archspan.config.fields import (
    Fraction,
    Function,
    Number,
    Positive,
    Size,
    Source,
)


def _weighted(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Each function of a list has the weight 1."""
    if isinstance(value, list | tuple) and not any(isinstance(spec, dict) for spec in value):
        value = dict(Counter(map(validate, value)))
    return validate(value)


class RewardConfig(RoleConfig):
    function: Annotated[
        Function | dict[Function, Annotated[float, Number]] | None, WrapValidator(_weighted)
    ] = None
    """`file.py:function`, `package.module:function` or a built-in's name; or several, as a list or each with
    its weight: `{gsm8k: 1, format: 0.1}`. It is added to any reward that the agent gives."""
    model: Source | None = None
    """A sequence classifier whose score is added to the reward."""
    model_weight: Annotated[float, Number] = 1.0
    """The weight of that score."""
    kwargs: dict[str, Any] = {}
    """Further keyword arguments for the functions, or for a factory that makes one."""
    timeout_s: Positive = 60
    """A call that takes longer is killed, and its episode left out."""
    workers: Size = 4
    """Processes that run plain functions, one call at a time, for each rollout worker. Async functions get as many."""
    concurrency: Size = 256
    """Calls of async functions that run side by side, for each rollout worker."""
    max_failed: Fraction = 0.5
    """The run stops when more than this share of a batch's rewards fail."""

    @property
    def functions(self) -> dict[str, float]:
        return {self.function: 1.0} if isinstance(self.function, str) else self.function or {}
