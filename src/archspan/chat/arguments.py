"""Reads a call's arguments in the notations that models write them in."""

import ast
import json
import re

from archspan.types import JsonObject, JsonValue

Schema = JsonObject  # one parameter's JSON Schema
JSON_NAMES = {"true": True, "false": False, "null": None}
NEXT_OBJECT = re.compile(r"(?:[\s;,]|<tool_call>)*+(?=\{)")
GEMMA_TOKEN = re.compile(
    r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([^\s:,{}\[\]<"][^:,{}\[\]<]*):|\b(None)\b', re.DOTALL
)


def leading_json(text: str) -> JsonValue:
    """Models put raw line breaks in strings, and whatever follows the value is the format's."""
    return json.JSONDecoder(strict=False).raw_decode(text.lstrip())[0]


def json_values(text: str) -> list[JsonValue]:
    """The leading value, and each object that follows it directly or after a separator."""
    decoder = json.JSONDecoder(strict=False)
    text = text.lstrip()
    value, end = decoder.raw_decode(text)
    values = [value]
    while separator := NEXT_OBJECT.match(text, end):
        value, end = decoder.raw_decode(text, separator.end())
        values.append(value)
    return values


def python_value(node: ast.expr) -> JsonValue:
    """A literal, in which JSON's spelling of true, false and null may stand too. Nothing is run."""
    if isinstance(node, ast.Name) and node.id in JSON_NAMES:
        return JSON_NAMES[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return [python_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        return {
            python_value(key): python_value(value)
            for key, value in zip(node.keys, node.values, strict=True)
            if key
        }
    return ast.literal_eval(node)


def untyped_value(text: str, schema: Schema) -> JsonValue:
    """In a tag, "7" and 7 look alike, so the tool's schema decides. What is no other value is text."""
    options = schema.get("anyOf") or [schema]
    kinds = {kind for option in options for kind in _listed(option.get("type"))}
    may_be_null = "null" in kinds or schema.get("nullable")
    if kinds - {"null"} == {"string"}:
        return None if may_be_null and text in ("null", "None") else text
    try:
        return json.loads(text, strict=False)
    except ValueError:
        pass
    try:
        return python_value(ast.parse(text.strip(), mode="eval").body)
    except (ValueError, SyntaxError, TypeError):
        return text


def gemma_object(text: str) -> JsonValue:
    """JSON with bare keys, and with a token of its own around strings."""

    def as_json(match: re.Match[str]) -> str:
        string, key, _ = match.groups()
        if string is not None:
            return json.dumps(string)
        return "null" if key is None else f"{json.dumps(key)}:"

    return leading_json(GEMMA_TOKEN.sub(as_json, text))


def _listed(kind: JsonValue) -> list[JsonValue]:
    return kind if isinstance(kind, list) else [kind]
