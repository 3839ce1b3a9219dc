"""How each family writes a tool call. A template's format is the first here that reads its own call back."""

# ruff: noqa: RUF001 - DeepSeek's tokens are spelled with full-width bars

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from archspan.chat.arguments import (
    Schema,
    gemma_object,
    json_values,
    leading_json,
    python_value,
    untyped_value,
)
from archspan.chat.messages import ToolCall
from archspan.types import JsonObject, JsonValue

Parameters = dict[str, dict[str, Schema]]  # each tool's, by name
Reader = Callable[[str, Parameters], list[ToolCall]]


@dataclass(frozen=True)
class CallFormat:
    name: str
    opening: str  # patterns around the text that `read` is given
    closing: str
    read: Reader
    framing: str = ""  # a pattern for what stands around all of a turn's calls


def _call(name: object, arguments: object, call_id: object = "") -> ToolCall:
    if isinstance(arguments, str):
        arguments = leading_json(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call is a name with an object of arguments")
    return ToolCall(name.strip(), arguments, call_id if isinstance(call_id, str) else "")


def _json_calls(body: str, _: Parameters) -> list[ToolCall]:
    calls = []
    for value in json_values(body):
        calls += value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) for call in calls):
        raise ValueError('a call is {"name": ..., "arguments": {...}}')
    return [_call(call.get("name"), _json_arguments(call), call.get("id")) for call in calls]


def _json_arguments(call: JsonObject) -> JsonValue:
    for key in ("arguments", "parameters", "args"):
        if key in call:
            return call[key]
    return {}


def _name_then(
    pattern: str, read_arguments: Callable[[str], JsonValue], body: str, _: Parameters
) -> list[ToolCall]:
    match = re.match(pattern, body, re.DOTALL)
    if match is None:
        raise ValueError("a call is the tool's name, then its arguments")
    return [_call(match["name"], read_arguments(body[match.end() :]))]


def _tagged(name_pattern: str, argument_pattern: str, body: str, parameters: Parameters) -> list[ToolCall]:
    """Each argument in a tag of its own."""
    named = re.match(name_pattern, body)
    if named is None:
        raise ValueError("a call starts with the tool's name")
    schemas = parameters.get(named["name"].strip(), {})
    arguments = {}
    rest = body[named.end() :]
    for match in re.finditer(argument_pattern, rest, re.DOTALL):
        key, value = match["key"], match["value"]
        if value.startswith("<![CDATA[") and value.endswith("]]>"):
            value = value.removeprefix("<![CDATA[").removesuffix("]]>")
        is_string = match.groupdict().get("is_string")  # DeepSeek-V4's tags say so themselves
        if is_string is None:
            schema = schemas.get(key, {})
        elif is_string == "true":
            schema = {"type": "string"}
        else:
            schema = {}
        arguments[key] = untyped_value(value, schema)
    if re.sub(argument_pattern, "", rest, flags=re.DOTALL).replace("</function>", "").strip():
        raise ValueError("an argument's tags are not complete")
    return [_call(named["name"], arguments)]


def _python_calls(body: str, _: Parameters) -> list[ToolCall]:
    calls = []
    for statement in ast.parse(body.strip()).body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        nodes = value.elts if isinstance(value, ast.List) else [value]
        for node in nodes:
            if not isinstance(node, ast.Call) or node.args:
                raise ValueError("a call is name(argument=value, ...)")
            arguments = {str(keyword.arg): python_value(keyword.value) for keyword in node.keywords}
            calls.append(_call(ast.unparse(node.func), arguments))
    return calls


def _closed(tag: str, opening: str, start: str = "") -> str:
    """An argument may spell a closing tag, so one counts only if it is the last before the next call or the end.

    After other words, the next call is known by its `opening` and the `start` of its body.
    """
    return rf"{tag}(?=\s*{opening}|(?:(?!{tag}).)*?(?:{opening}{start}|\Z))"


TOOL_CALL = ("<tool_call>", _closed("</tool_call>", "<tool_call>", r'\s*(?:\{\s*"|<function=|[\w.-]+\s*<)'))
# Llama's calls need no tag, so only their keys tell them from an answer in JSON.
LLAMA_CALL = (
    r'\A\s*+(?:<\|python_tag\|>\s*+(?=\{)|(?=\{\s*(?:"type"\s*:\s*"function"'
    r'|"name"\s*:\s*"[^"]*"\s*(?:\}|,\s*"(?:parameters|arguments)"))))'
)
DEEPSEEK_CALL = ("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>")
DEEPSEEK_FRAMING = "<｜tool▁calls▁(?:begin|end)｜>"
HERMES = CallFormat("Hermes", *TOOL_CALL, _json_calls)
LFM = CallFormat("LFM", r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python_calls)

FORMATS = (
    HERMES,
    CallFormat(
        "Qwen3-Coder",
        *TOOL_CALL,
        partial(
            _tagged,
            r"\s*<function=(?P<name>[^>\n]+)>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>\s*\Z|\Z))",
        ),
    ),
    CallFormat(
        "GLM",
        *TOOL_CALL,
        partial(
            _tagged,
            r"\s*(?P<name>[\w.-]+)",
            r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
        ),
    ),
    CallFormat("Llama", LLAMA_CALL, r"\Z", _json_calls),
    CallFormat(
        "DeepSeek-V3",
        *DEEPSEEK_CALL,
        partial(_name_then, r"function<｜tool▁sep｜>(?P<name>[^\n]+)\n```json", leading_json),
        DEEPSEEK_FRAMING,
    ),
    CallFormat(
        "DeepSeek-V3.1",
        *DEEPSEEK_CALL,
        partial(_name_then, r"(?P<name>[^<]+)<｜tool▁sep｜>", leading_json),
        DEEPSEEK_FRAMING,
    ),
    CallFormat(
        "DeepSeek-V4",
        r"<｜DSML｜ ?invoke ",
        r"</｜DSML｜ ?invoke>",
        partial(
            _tagged,
            r'name="(?P<name>[^"]+)">',
            r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<is_string>true|false)">'
            r"(?P<value>.*?)</｜DSML｜ ?parameter>",
        ),
        r"</?｜DSML｜ ?\w*calls>",
    ),
    CallFormat("Mistral's list", r"\[TOOL_CALLS\]", r"\Z", _json_calls),
    CallFormat(
        "Mistral",
        r"\[TOOL_CALLS\]",
        r"(?=\[TOOL_CALLS\][\w.-]+\[(?:ARGS|CALL_ID)\])|\Z",
        partial(_name_then, r"(?P<name>[^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", leading_json),
    ),
    CallFormat(
        "GPT-OSS",
        r" to=functions\.(?=[\w.-]+[^<]*(?:<\|(?:channel|constrain)\|>[^<]*)*<\|message\|>)",
        r"<\|call\|>\Z|\Z",
        partial(_name_then, r"(?P<name>[\w.-]+).*?<\|message\|>", leading_json),
        r"<\|channel\|>\w+\Z",  # not in the opening, which is searched for far faster if it starts with fixed text
    ),
    CallFormat(
        "Gemma",
        r"<\|tool_call>",
        _closed(r"<tool_call\|>", r"<\|tool_call>"),
        partial(_name_then, r"call:(?P<name>[^{]+)", gemma_object),
    ),
    LFM,
    CallFormat("OLMo", "<function_calls>", "</function_calls>", _python_calls),
    CallFormat(
        "MiniCPM",
        "<function (?=name=)",
        _closed("</function>", "<function "),
        partial(
            _tagged,
            r'name="(?P<name>[^"]+)">',
            r'<param name="(?P<key>[^"]+)">(?P<value>.*?)</param>(?=\s*(?:<param |\Z))',
        ),
    ),
    CallFormat(
        "Muse",
        "<atem:invoke ",
        "</atem:invoke>",
        partial(
            _tagged,
            r'name="(?P<name>[^"]+)">',
            r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        r"</?atem:function_calls>",
    ),
    CallFormat("Inkling", r"[\w.-]*+<\|content_invoke_tool_json\|>", r"<\|end_message\|>|\Z", _json_calls),
)


def read_calls(call_format: CallFormat, body: str, parameters: Parameters) -> list[ToolCall]:
    """A call that cannot be read is still a call, so that the model is told what was wrong with it."""
    try:
        calls = call_format.read(body, parameters)
        json.dumps([call.arguments for call in calls])  # Python's literals include sets and bytes
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        return [ToolCall("", error=f"{type(error).__name__}: {error}")]
    return calls
