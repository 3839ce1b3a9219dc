"""One reward function, in the process that runs it."""

import inspect
import math
from collections.abc import Callable, Iterable
from inspect import Parameter
from pathlib import Path
from typing import Any

from archspan.errors import UserError, some
from archspan.files import find_function, split_function
from archspan.rewards.builtin import REWARDS
from archspan.rewards.score import NOT_APPLICABLE, Score, as_number, finite, read_score
from archspan.rewards.signature import ARGUMENTS, LOGGERS, Signature
from archspan.types import JsonObject

BUILT_IN_MODULES = ("archspan.rewards.builtin", "archspan.verl.rewards")
FACTORY_PREFIXES = ("get_", "make_")
OF_ONE_EPISODE = {"prompt", "completion", "messages", "finish_reason"}


class Log:
    """What a function of a group reports through TRL's two loggers. Only numbers are kept."""

    def __init__(self, episodes: int) -> None:
        self.metrics: list[dict[str, float]] = [{} for _ in range(episodes)]

    def log_metric(self, name: str, value: object) -> None:
        self.log_extra(name, [value] * len(self.metrics))

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        for metrics, value in zip(self.metrics, values, strict=False):
            if (number := finite(value)) is not None:
                metrics[str(column)] = number


class Reward:
    def __init__(self, spec: str, options: JsonObject) -> None:
        self.function: Callable[..., Any] = find_function(spec, REWARDS, "reward.function", "compute_score")
        name = _name_of(spec)
        self.used_options: set[str] = set()
        if _is_factory(self.function, options):
            settings = _options_for(self.function, options)
            self.used_options.update(settings)
            self.function = _make(self.function, settings, name)
            name = getattr(self.function, "__name__", name)
        self.options = _options_for(self.function, options)
        self.used_options.update(self.options)
        self.signature = _signature(self.function, name, options)
        parameters = _parameters(self.function)
        self.loggers = [
            logger
            for logger in LOGGERS
            if logger in parameters or (self.signature.takes_group and self.signature.takes_any)
        ]

    def call(self, arguments: JsonObject, log: Log) -> object:
        loggers = {logger: getattr(log, logger) for logger in self.loggers}
        return self.function(**(arguments | loggers | self.options))

    def scores(self, result: object, log: Log) -> list[Score]:
        scores = self._read(result, len(log.metrics))
        return [
            score if score.value is None else score._replace(metrics=logged | score.metrics)
            for score, logged in zip(scores, log.metrics, strict=True)
        ]

    def _read(self, result: object, episodes: int) -> list[Score]:
        name = self.signature.name
        if callable(result):
            raise TypeError(f"{name} gave a function. Call it in a file, and name what it makes there.")
        if not self.signature.takes_group:
            return [read_score(result, name)]
        if result is None:
            return [NOT_APPLICABLE] * episodes
        is_listed = isinstance(result, Iterable) and not isinstance(result, str | dict)
        values = list(result) if isinstance(result, Iterable) and is_listed else []
        if len(values) != episodes:
            raise ValueError(f"{name} must give a list of {episodes} rewards, one each: {result!r:.200}")
        return [NOT_APPLICABLE if _is_missing(value) else read_score(value, name) for value in values]


def _is_missing(value: object) -> bool:
    """TRL reads NaN as None."""
    return value is None or math.isnan(as_number(value) or 0.0)


def _name_of(spec: str) -> str:
    path, name = split_function(spec)
    if path.endswith(".py") and name in ("", "compute_score"):
        return Path(path).stem
    return spec.rpartition(":")[2]


def _parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    return {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
    }


def _takes_any(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


def _options_for(function: Callable[..., Any], options: JsonObject) -> JsonObject:
    parameters, takes_any = _parameters(function), _takes_any(function)
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def _is_factory(function: Callable[..., Any], options: JsonObject) -> bool:
    if inspect.isclass(function) or "Callable" in str(inspect.signature(function).return_annotation):
        return True
    if _takes_any(function) or not getattr(function, "__name__", "").startswith(FACTORY_PREFIXES):
        return False
    return not _signature(function, "", options).named


def _make(factory: Callable[..., Any], settings: JsonObject, name: str) -> Callable[..., Any]:
    try:
        made = factory(**settings)
    except Exception as error:
        raise UserError(
            f"{name} makes a reward function from reward.kwargs, and failed: {type(error).__name__}: {error}"
        ) from error
    return made if callable(made) else factory


def _is_async(function: Callable[..., Any]) -> bool:
    candidates = (function, type(function).__call__)
    return any(inspect.iscoroutinefunction(candidate) for candidate in candidates)


def _signature(function: Callable[..., Any], name: str, options: JsonObject) -> Signature:
    parameters = {
        key: value for key, value in _parameters(function).items() if key not in (*options, *LOGGERS)
    }
    if positional := [key for key, value in parameters.items() if value.kind is Parameter.POSITIONAL_ONLY]:
        raise UserError(
            f"The reward {name} is called by keyword, so {some(positional)} cannot be before a /."
        )
    takes_group = "solution_str" not in parameters and (
        "prompts" in parameters
        or "completions" in parameters
        or ("completion_ids" in parameters and OF_ONE_EPISODE.isdisjoint(parameters))
    )
    # In `score=1.0` the default is a setting, which a column of the same name must not change.
    named = [
        key
        for key, parameter in parameters.items()
        if takes_group
        or key in (*ARGUMENTS, "finish_reason")
        or parameter.default is Parameter.empty
        or parameter.default is None
    ]
    annotation = str(parameters["completions"].annotation).lower() if "completions" in parameters else ""
    return Signature(
        name,
        named=tuple(named),
        required=tuple(key for key, parameter in parameters.items() if parameter.default is Parameter.empty),
        takes_any=_takes_any(function),
        takes_group=takes_group,
        takes_chats=annotation.replace("typing.", "").startswith("list[list"),
        is_async=_is_async(function),
        is_built_in=getattr(function, "__module__", None) in BUILT_IN_MODULES,
    )
