"""Tools that the model can call. Whatever goes wrong in a call goes back to the model as text."""

import asyncio
import inspect
import json
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from archspan.chat import ToolCall
from archspan.config.load import read_sections
from archspan.config.rollout import RolloutConfig
from archspan.errors import UserError, some
from archspan.files import find_function
from archspan.rollout.calculator import calculator


class ToolResult(NamedTuple):
    text: str
    reward: float | None = None


Tool = Callable[
    [dict[str, Any], dict[str, Any]], Awaitable[ToolResult]
]  # of the arguments and the row's task


class Toolbox:
    def __init__(self, config: RolloutConfig) -> None:
        self.config = config
        self.tools: dict[str, Tool] = {}
        self.schemas: list[dict[str, Any]] = []
        for spec in config.tools:
            for schema, tool in (
                _classes(Path(spec)) if spec.endswith((".yaml", ".yml")) else [_function(spec)]
            ):
                if schema["function"]["name"] in self.tools:
                    raise UserError(f"rollout.tools has two tools named {schema['function']['name']}.")
                self.tools[schema["function"]["name"]] = tool
                self.schemas.append(schema)

    async def run(self, call: ToolCall, task: dict[str, Any], index: int = 0) -> ToolResult:
        """`index` is the call's place in its turn."""
        try:
            if index >= self.config.max_calls_per_turn:
                raise ValueError(f"a turn can make at most {self.config.max_calls_per_turn} calls")
            if call.error:
                return ToolResult(f"Error: {call.error}")
            name, arguments = self._parse(call)
            async with asyncio.timeout(self.config.tool_timeout_s):
                text, reward = await self.tools[name](arguments, task)
        except TimeoutError:
            text, reward = f"Error: no answer within {self.config.tool_timeout_s:g} s.", None
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            text, reward = f"Error: bad arguments. {'; '.join(problems)}", None
        except (Exception, SystemExit) as error:
            text, reward = f"Error: {type(error).__name__}: {error}", None
        if len(text) > (limit := self.config.max_tool_chars):
            text = f"{text[: limit - limit // 2]} [cut] {text[len(text) - limit // 2 :]}"
        return ToolResult(text.encode(errors="replace").decode(), reward)

    def _parse(self, call: ToolCall) -> tuple[str, dict[str, Any]]:
        if call.name not in self.tools:
            raise ValueError(f"there is no tool {call.name}; the tools are {some(self.tools, 30)}")
        return call.name, call.arguments


def _function(spec: str) -> tuple[dict[str, Any], Tool]:
    from transformers.utils import get_json_schema

    function = find_function(spec, {"calculator": calculator}, "rollout.tools", "tool")
    try:
        schema, checked = get_json_schema(function), pydantic.validate_call(function)
    except Exception as error:  # transformers has its own kinds
        raise UserError(
            f"rollout.tools: {spec} needs type hints, and a docstring that lists each argument under `Args:`. {error}"
        ) from None

    async def call(arguments: dict[str, Any], task: dict[str, Any]) -> ToolResult:
        bound = partial(checked, **arguments)
        result = await (bound() if inspect.iscoroutinefunction(function) else _in_thread(bound))
        return ToolResult(
            result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        )

    return schema, call


def _in_thread(action: Callable[[], Any]) -> Awaitable[Any]:
    """A thread of its own, which cannot keep the process from ending if the action never returns."""
    answer: Future[Any] = Future()
    answer.set_running_or_notify_cancel()

    def run() -> None:
        try:
            answer.set_result(action())
        except BaseException as error:
            answer.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(answer)


class _Schema(pydantic.BaseModel):
    """A tool class is given its schema as an object, and may read any field of it."""

    model_config = pydantic.ConfigDict(extra="allow")
    function: "_Schema | None" = None


def _classes(path: Path) -> list[tuple[dict[str, Any], Tool]]:
    """Classes with async `create`, `execute` and `release`, listed under `tools:`."""
    entries = read_sections(path).get("tools")
    if not isinstance(entries, list) or not all(isinstance(e, dict) and "class_name" in e for e in entries):
        raise UserError(
            f"{path} must have a list under `tools:`, each with class_name, config and tool_schema."
        )
    tools: list[tuple[dict[str, Any], Tool]] = []
    for entry in entries:
        name, options = str(entry["class_name"]), entry.get("config") or {}
        if options.get("type", "native") != "native":
            raise UserError(f"{path}: {name} is of type {options['type']}. Only native tools are supported.")
        spec = str(path.parent / name) if ".py:" in name else ":".join(name.rsplit(".", 1))
        kind = find_function(spec, {}, f"{path}, class_name", "")
        try:
            given = _Schema(**entry["tool_schema"]) if entry.get("tool_schema") else None
            instance = kind(config=options, tool_schema=given)
            schema = entry.get("tool_schema") or instance.tool_schema.model_dump(exclude_none=True)
            tools.append((schema, partial(_call_instance, instance, schema["function"]["name"])))
        except Exception as error:  # the user's constructor can raise anything
            raise UserError(f"{path}: {name} could not be set up: {type(error).__name__}: {error}") from None
    return tools


async def _call_instance(tool: Any, name: str, arguments: dict[str, Any], task: dict[str, Any]) -> ToolResult:
    options = (task["extra_info"].get("tools_kwargs") or {}).get(name) or {}
    created = await tool.create(create_kwargs=options.get("create_kwargs") or {})
    identity = created[0] if isinstance(created, tuple) else created
    try:
        response, reward, _ = await tool.execute(identity, arguments)
    finally:
        await tool.release(identity)
    if getattr(response, "image", None) or getattr(response, "video", None):
        raise ValueError("a tool can answer only with text")
    return ToolResult(str(getattr(response, "text", response) or ""), reward)
