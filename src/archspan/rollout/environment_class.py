"""A user's environment class: what it offers, what its methods are given, and what they give back."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from types import MethodType
from typing import Any, Self

import numpy

from archspan.chat import Messages, ToolCall
from archspan.errors import UserError
from archspan.files import find_function
from archspan.rollout.content import as_content
from archspan.rollout.reply import Reply
from archspan.rollout.tool_definitions import described
from archspan.types import JsonObject

NOT_TOOLS = ("reset", "step", "close", "get_reward")
STEP_FORMS = (
    "(observation, reward, done), with metrics as a fourth if there are any; Gymnasium's five values; "
    "or a dict or an object with those names"
)


class EnvironmentClass:
    def __init__(self, spec: str) -> None:
        self.create = find_function(spec, {}, "rollout.environments", "Environment")
        kind = self.create.func if isinstance(self.create, partial) else self.create
        if not inspect.isclass(kind) or not hasattr(kind, "reset"):
            raise UserError(f"rollout.environments: {spec} must be a class with `reset` and `step`.")
        self.name = f"The environment {kind.__name__}"
        self.has_step = hasattr(kind, "step")
        self.schemas: list[JsonObject] = []
        self._tools: dict[str, tuple[Callable[..., Any], bool]] = {}  # and whether each takes `self`
        for tool in self._listed_tools(kind):
            self._add_tool(kind, tool)
        # Tools that are only described have their calls answered by `step`.
        self.step_answers_calls = len(self.schemas) > len(self._tools)
        if self.step_answers_calls and (self._tools or not self.has_step):
            raise UserError(f"{self.name} lists schemas in `tools`, so it needs a `step` and no other tools.")
        if not self.has_step and not self.schemas and not hasattr(kind, "get_reward"):
            raise UserError(f"{self.name} has no `step`, no tools and no `get_reward`. Give it a `step`.")

    def _listed_tools(self, kind: type) -> list[object]:
        if not hasattr(kind, "tools") and not self.has_step:  # TRL's form
            names = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
            return [name for name in names if not name.startswith("_") and name not in NOT_TOOLS]
        tools = getattr(kind, "tools", [])
        if not isinstance(tools, list | tuple):
            raise self._tools_error()
        return list(tools)

    def _tools_error(self) -> UserError:
        return UserError(
            f"{self.name} must list its tools in the class's body, as in `tools = ['search']`: "
            "prompts show them before any episode starts."
        )

    def _add_tool(self, kind: type, tool: object) -> None:
        if isinstance(tool, dict) and "name" in tool.get("function", tool):
            self.schemas.append(tool if "function" in tool else {"type": "function", "function": tool})
            return
        function = getattr(kind, tool, None) if isinstance(tool, str) else tool
        if not callable(function):
            raise UserError(
                f"{self.name} lists {tool!r:.60} in `tools`, which is no method, function or schema."
            )
        schema, checked = described(function, f"{self.name}: its tool {getattr(function, '__name__', tool)}")
        name = schema["function"]["name"]
        self.schemas.append(schema)
        self._tools[name] = checked, inspect.getattr_static(kind, name, None) is function

    def tools_of(self, instance: object) -> dict[str, Callable[..., Any]]:
        if not self.schemas and getattr(instance, "tools", None):
            raise self._tools_error()
        return {
            name: MethodType(function, instance) if is_method else function
            for name, (function, is_method) in self._tools.items()
        }

    def with_row(self, function: Callable[..., Any], row: JsonObject, seed: int) -> Callable[[], Any]:
        """It gets what it names: `row`, `seed` or a column. A first argument of any other name is the row."""
        named = {"seed": seed} | {
            key: value for key, value in row.items() if key != "seed" or value is not None
        }
        arguments: JsonObject = {}
        for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments = named | arguments
            elif parameter.kind is parameter.VAR_POSITIONAL:
                continue
            elif name in named and name != "row":
                arguments[name] = named[name]
            elif name == "row" or (index == 0 and parameter.default is parameter.empty):
                arguments[name] = row
            elif parameter.default is parameter.empty:
                raise UserError(
                    f"{self.name} asks for {name}, which is not `row`, `seed` or one of its row's columns."
                )
        return partial(function, **arguments)

    def read_step(self, result: object) -> "Step":
        match result:
            case (observation, reward, done):
                info = None
            case (observation, reward, done, info) if info is None or isinstance(info, Mapping):
                pass
            case (observation, reward, terminated, truncated, info):
                done = terminated or truncated
            case _ if (done := _field(result, "done")) is not None:
                observation, reward = _field(result, "observation", "observations"), _field(result, "reward")
                info = _field(result, "metrics", "info", "metadata")
            case _:
                raise UserError(f"{self.name}: `step` gave {result!r:.80}. It must give {STEP_FORMS}.")
        if done not in (True, False):
            raise UserError(f"{self.name}: `step` gave {done!r:.60} for `done`. It must give {STEP_FORMS}.")
        metrics = {
            str(name): float(value)
            for name, value in (info or {}).items()
            if isinstance(value, Real | numpy.bool_) and math.isfinite(value)
        }
        return Step(observation, self.read_reward(reward), bool(done), metrics)

    def read_reward(self, reward: Any) -> float:
        if reward is None:
            return 0.0
        if not hasattr(reward, "__float__"):
            raise UserError(f"{self.name} gave the reward {reward!r:.60}, which is not a number.")
        if not math.isfinite(reward):
            raise ValueError(f"{self.name} gave the reward {reward}.")
        return float(reward)


@dataclass(frozen=True)
class Step:
    observation: object
    reward: float
    done: bool
    metrics: dict[str, float]


class Action(str):
    """The model's turn, as `step` gets it: what it said, without its reasoning and tool calls."""

    text: str  # all of it
    content: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: str

    @classmethod
    def of(cls, reply: Reply) -> Self:
        action = cls(reply.content)
        action.text, action.content, action.reasoning = reply.text, reply.content, reply.reasoning
        action.tool_calls, action.finish_reason = reply.tool_calls, reply.finish_reason
        return action


def first_observation(result: object) -> object:
    """From what `reset` gave, which in Gymnasium and OpenEnv holds more."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        return result[0]
    if isinstance(result, Mapping):
        return result.get("observation", result)
    return getattr(result, "observation", result)


def given_messages(observation: object) -> Messages:
    """Empty unless the observation is a message or a list of them."""
    items: list[Any] = observation if isinstance(observation, list) else [observation]
    if not all(isinstance(item, dict) and "role" in item and "content" in item for item in items):
        return []
    return [item | {"content": as_content(item["content"] or "")} for item in items]


def _field(result: object, *names: str) -> Any:
    values = (
        result.get(name) if isinstance(result, Mapping) else getattr(result, name, None) for name in names
    )
    return next((value for value in values if value is not None), None)
