"""Loads what `rollout.tools` names: typed functions, verl's classes and MCP servers."""

import asyncio
import importlib.util
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from archspan.config.load import read_sections
from archspan.config.rollout import is_mcp_file, is_mcp_url
from archspan.errors import UserError
from archspan.files import find_function
from archspan.rollout.calculator import calculator
from archspan.rollout.content import Content, as_content
from archspan.types import JsonObject


class ToolResult(NamedTuple):
    content: Content
    reward: float | None = None

    @classmethod
    def of_error(cls, error: BaseException) -> "ToolResult":
        if isinstance(error, pydantic.ValidationError):
            problems = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
            return cls(f"Error: bad arguments. {'; '.join(problems)}")
        return cls(f"Error: {type(error).__name__}: {error}")


# Takes a call's arguments, and the row's `tools_kwargs` for this tool.
Tool = Callable[[JsonObject, JsonObject], ToolResult | Awaitable[ToolResult]]


def load_tools(specs: list[str]) -> tuple[list[JsonObject], dict[str, Tool]]:
    """Their schemas, and the tools by name."""
    schemas, tools = [], {}
    for spec in specs:
        for schema, tool in _load(spec):
            name = schema["function"]["name"]
            if name in tools:
                raise UserError(f"rollout.tools has two tools named {name}.")
            tools[name] = tool
            schemas.append(schema)
    return schemas, tools


def _load(spec: str) -> list[tuple[JsonObject, Tool]]:
    if is_mcp_url(spec) or is_mcp_file(spec):
        return _mcp_tools(spec)
    if spec.endswith((".yaml", ".yml")):
        return _classes(Path(spec))
    return [_function(spec)]


def _mcp_tools(spec: str) -> list[tuple[JsonObject, Tool]]:
    if not importlib.util.find_spec("mcp"):
        raise UserError("rollout.tools names an MCP server, which needs: pip install 'archspan[mcp]'")
    from archspan.rollout.mcp_servers import Server, servers_of

    async def call(server: Server, name: str, arguments: JsonObject, options: JsonObject) -> ToolResult:
        return ToolResult(await server.call(name, arguments))

    loop = asyncio.get_event_loop()  # the one that will run the calls
    return [
        (schema, partial(call, server, schema["function"]["name"]))
        for server in servers_of(spec)
        for schema in loop.run_until_complete(server.schemas())
    ]


def described(function: Callable[..., Any], where: str) -> tuple[JsonObject, Callable[..., Any]]:
    """A function's schema, and the function with its arguments checked. A method's `self` is left out."""
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function), pydantic.validate_call(function)
    except Exception as error:  # transformers has its own kinds
        raise UserError(
            f"{where} needs type hints, and a docstring that lists each argument under `Args:`. {error}"
        ) from None


def _function(spec: str) -> tuple[JsonObject, Tool]:
    function = find_function(spec, {"calculator": calculator}, "rollout.tools", "tool")
    schema, checked = described(function, f"rollout.tools: {spec}")

    def call_plain(arguments: JsonObject, options: JsonObject) -> ToolResult:
        return ToolResult(as_content(checked(**arguments)))

    async def call_async(arguments: JsonObject, options: JsonObject) -> ToolResult:
        return ToolResult(as_content(await checked(**arguments)))

    return schema, call_async if inspect.iscoroutinefunction(function) else call_plain


class _Schema(pydantic.BaseModel):
    """A tool class is given its schema as an object, and may read any field of it."""

    model_config = pydantic.ConfigDict(extra="allow")
    function: "_Schema | None" = None


def _classes(path: Path) -> list[tuple[JsonObject, Tool]]:
    """Classes with async `create`, `execute` and `release`, listed under `tools:`."""
    entries = read_sections(path).get("tools")
    if not isinstance(entries, list) or not all(isinstance(e, dict) and "class_name" in e for e in entries):
        raise UserError(
            f"{path} must have a list under `tools:`, each with class_name, config and tool_schema."
        )
    tools: list[tuple[JsonObject, Tool]] = []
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
            if not schema["function"]["name"]:
                raise ValueError("its schema has no name")
            tools.append((schema, partial(_call_instance, instance)))
        except Exception as error:  # the user's constructor can raise anything
            raise UserError(f"{path}: {name} could not be set up: {type(error).__name__}: {error}") from None
    return tools


async def _call_instance(tool: Any, arguments: JsonObject, options: JsonObject) -> ToolResult:
    created = await tool.create(create_kwargs=options.get("create_kwargs") or {})
    identity = created[0] if isinstance(created, tuple) else created
    try:
        response, reward, _ = await tool.execute(identity, arguments)
    finally:
        await tool.release(identity)
    if getattr(response, "video", None):
        raise ValueError("a tool cannot answer with a video")
    text = str(getattr(response, "text", response) or "")
    images = getattr(response, "image", None) or []
    if not isinstance(images, list):
        images = [images]
    content = as_content([*images, text]) if images else text
    return ToolResult(content, None if reward is None else float(reward))
