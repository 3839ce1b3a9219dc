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
from typing import Any

from archspan.children import forks_end_here, parent_connection
from archspan.errors import UserError, some
from archspan.files import find_function, split_function
from archspan.rewards.builtin import REWARDS

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
ON_REQUEST = ("finish_reason",)  # given only to a function that names it
BUILT_IN_MODULES = ("archspan.rewards.builtin", "archspan.verl.rewards")


class Reward:
    def __init__(self, spec: str, options: dict[str, Any]) -> None:
        self.function: Callable[..., Any] = find_function(spec, REWARDS, "reward.function", "compute_score")
        self.is_built_in = getattr(self.function, "__module__", None) in BUILT_IN_MODULES
        path, name = split_function(spec)
        self.name = (
            Path(path).stem
            if path.endswith(".py") and name in ("", "compute_score")
            else spec.rpartition(":")[2]
        )
        parameters = inspect.signature(self.function).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.accepted = {*named, *((*ARGUMENTS, *options) if takes_any else ())}
        self.required = [name for name, p in named.items() if p.default is p.empty]
        if unknown := [name for name in self.required if name not in (*ARGUMENTS, *ON_REQUEST, *options)]:
            raise UserError(
                f"The reward {spec} needs {some(unknown)}, which nothing supplies. It is called by keyword "
                f"with any of {some((*ARGUMENTS, *ON_REQUEST))}, and with reward.kwargs."
            )

    def __call__(self, arguments: dict[str, Any], runner: asyncio.Runner) -> tuple[float, dict[str, float]]:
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
        return score, {str(name): number for name in extras if (number := _finite(extras[name])) is not None}


def _finite(value: Any) -> float | None:
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:  # a tensor or an array
        value = value.item()
    is_number = isinstance(value, numbers.Real | Decimal)
    return float(value) if is_number and math.isfinite(value) else None


def _users_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def serve(parent: Connection) -> None:
    weights, options = parent.recv()
    try:
        with forks_end_here():
            rewards = [(Reward(spec, options), weight) for spec, weight in weights.items()]
        if unused := [name for name in options if not any(name in reward.accepted for reward, _ in rewards)]:
            raise UserError(f"reward.kwargs has {some(unused)}, which the reward function does not take.")
    except UserError as error:
        parent.send(error)
        return
    parent.send({name for reward, _ in rewards for name in reward.required})
    with asyncio.Runner() as runner:
        while True:
            arguments = parent.recv() | options
            try:
                total, metrics = 0.0, dict[str, float]()
                for number, (reward, weight) in enumerate(rewards, start=1):
                    score, extras = reward(arguments, runner)
                    total += weight * score
                    named = extras | ({reward.name: score} if len(rewards) > 1 else {})
                    metrics |= {
                        f"{key}_{number}" if key in metrics else key: value for key, value in named.items()
                    }
                parent.send((total, metrics, None))
            except BaseException as error:
                parent.send((None, {}, _users_traceback(error)))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(parent_connection())
