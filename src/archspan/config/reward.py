"""The settings of rewards."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from archspan.config.engine import RoleConfig
from archspan.config.fields import (
    Fraction,
    Function,
    Number,
    Positive,
    Size,
    Source,
)


class RewardConfig(RoleConfig):
    function: Function | dict[Function, Annotated[float, Number]] | None = None
    """`file.py:function` or a built-in's name; or several, each with its weight: `{gsm8k: 1, format: 0.1}`."""
    model: Source | None = None
    """A sequence classifier whose score is added to the reward."""
    model_weight: Annotated[float, Number] = 1.0
    """The weight of that score."""
    kwargs: dict[str, Any] = {}
    """Further keyword arguments for the function."""
    timeout_s: Positive = 60
    """A call that takes longer is killed, and its episode left out."""
    workers: Size = 4
    """Processes that run the function, for each rollout worker. Raise it for rewards that wait on a network."""
    max_failed: Fraction = 0.5
    """The run stops when more than this share of a batch's rewards fail."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not self.function and not self.model:
            raise ValueError("reward.function is not set. Give file.py:function or a built-in's name")
        return self

    @property
    def functions(self) -> dict[str, float]:
        return {self.function: 1.0} if isinstance(self.function, str) else self.function or {}
