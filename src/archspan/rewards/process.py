"""A process that runs reward functions. It answers its parent over a connection."""

import asyncio
import contextlib
import inspect
import math
import numbers
import traceback
from collections.abc import Callable
from decimal import Decimal
from multiprocessing.connection import Connection
from pathlib import Path

from archspan.children import forks_end_here, parent_connection
from archspan.errors import UserError, some
from archspan.files import find_function, split_function
from archspan.rewards.builtin import REWARDS
from archspan.types import JsonObject

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
ON_REQUEST = ("finish_reason",)  # given only to a function that names it
BUILT_IN_MODULES = ("archspan.rewards.builtin", "archspan.verl.rewards")


class Reward:
    def __init__(self, spec: str, options: JsonObject) -> None:
        self.function: Callable[..., object] = find_function(
            spec, REWARDS, "reward.function", "compute_score"
        )
        self.is_built_in = getattr(self.function, "__module__", None) in BUILT_IN_MODULES
        path, name = split_function(spec)
        if path.endswith(".py") and name in ("", "compute_score"):
            self.name = Path(path).stem
        else:
            self.name = spec.rpartition(":")[2]
        self.accepted: set[str] = set()
        self.required: list[str] = []
        for parameter in inspect.signature(self.function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.accepted.update(ARGUMENTS, options)
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                self.accepted.add(parameter.name)
                if parameter.default is parameter.empty:
                    self.required.append(parameter.name)
        if unknown := [name for name in self.required if name not in (*ARGUMENTS, *ON_REQUEST, *options)]:
            raise UserError(
                f"The reward {spec} needs {some(unknown)}, which nothing supplies. It is called by keyword "
                f"with any of {some((*ARGUMENTS, *ON_REQUEST))}, and with reward.kwargs."
            )
        if self.is_built_in:
            self.required.append("own_text")

    def __call__(self, arguments: JsonObject, runner: asyncio.Runner) -> tuple[float, dict[str, float]]:
        if self.is_built_in and "own_text" in arguments:  # what a tool or a user said earns nothing
            arguments = arguments | {"solution_str": arguments["own_text"]}
        accepted = {name: value for name, value in arguments.items() if name in self.accepted}
        with forks_end_here():
            result = self.function(**accepted)
            if inspect.iscoroutine(result):
                result = runner.run(result)
        extras = dict(result) if isinstance(result, dict) else {"score": result}
        score = _finite(extras.pop("score", None))
        if score is None:
            raise ValueError(
                f"{self.name} must give a finite number, or a dict with `score`: {result!r:.200}"
            )
        metrics = {}
        for name, value in extras.items():
            if (number := _finite(value)) is not None:
                metrics[str(name)] = number
        return score, metrics


def _finite(value: object) -> float | None:
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:  # a tensor or an array
        value = value.item()
    if isinstance(value, numbers.Real | Decimal) and math.isfinite(value):
        return float(value)
    return None


def _users_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _weighted_sum(
    rewards: list[tuple[Reward, float]], arguments: JsonObject, runner: asyncio.Runner
) -> tuple[float, dict[str, float]]:
    """The total, and all functions' metrics. A name that is taken gets its function's number."""
    total = 0.0
    metrics: dict[str, float] = {}
    for number, (reward, weight) in enumerate(rewards, start=1):
        score, extras = reward(arguments, runner)
        total += weight * score
        if len(rewards) > 1:
            extras[reward.name] = score
        metrics |= {f"{key}_{number}" if key in metrics else key: value for key, value in extras.items()}
    return total, metrics


def serve(parent: Connection) -> None:
    weights, options = parent.recv()
    try:
        with forks_end_here():
            rewards = [(Reward(spec, options), weight) for spec, weight in weights.items()]
        accepted = {name for reward, _ in rewards for name in reward.accepted}
        if unused := [name for name in options if name not in accepted]:
            raise UserError(f"reward.kwargs has {some(unused)}, which the reward function does not take.")
    except UserError as error:
        parent.send(error)
        return
    parent.send({name for reward, _ in rewards for name in reward.required})
    with asyncio.Runner() as runner:
        while True:
            arguments = parent.recv() | options
            try:
                total, metrics = _weighted_sum(rewards, arguments, runner)
                parent.send((total, metrics, None))
            except BaseException as error:
                parent.send((None, {}, _users_traceback(error)))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(parent_connection())
