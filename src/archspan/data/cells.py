"""Lists and objects that a table holds as text: as JSON, or as pandas prints them."""

import ast
import json
import re

from archspan.chat.messages import Messages
from archspan.errors import UserError
from archspan.types import JsonValue

STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# pandas holds Parquet's lists as NumPy arrays, which print with no commas or, when nested, as `array(...)`.
NUMPY_SYNTAX = re.compile(
    rf"(?P<item>{STRING}|[}}\]])(?P<gap>\s+(?=['\"{{\[]))?|\barray(?=\()|,\s*dtype=\w+(?=\))"
)
OPENS_OBJECT = re.compile(r"\s*\[?\s*\{")
OPENS_CHAT = re.compile(r"""\s*\[\s*\{.*?['"](role|from)['"]\s*:\s*['"](system|user|human)['"]""", re.DOTALL)
TEXT_AFTER_LIST = re.compile(r"\}\s*\]\s*[^\s,}\])]")


def parse_cell(text: str, name: str) -> JsonValue:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = error
    try:
        return ast.literal_eval(NUMPY_SYNTAX.sub(_as_python, text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UserError(f"its {name} is text, but not JSON or a Python literal: {reason}.") from None


def _as_python(match: re.Match[str]) -> str:
    if match["gap"]:  # between two items, where NumPy prints no comma
        return f"{match['item']}, "
    return match["item"] or ""  # `array` and its dtype are dropped


def chat_in_text(text: str, name: str) -> Messages | None:
    """The messages, if the whole text spells a chat. A prompt that only quotes one stays a prompt."""
    if not OPENS_OBJECT.match(text) or ("role" not in text and "from" not in text):
        return None
    try:
        value = parse_cell(text, name)
    except UserError as error:
        if not OPENS_CHAT.match(text) or TEXT_AFTER_LIST.search(text):
            return None
        raise UserError(
            f"{error} It starts as a list of messages, so it may have been cut off. Save chats as JSON Lines or "
            "Parquet, or set data.string_prompts=raw if this text is the prompt."
        ) from None
    messages = value if isinstance(value, list) else [value]
    return messages if _is_message(messages[0]) else None


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and (
        value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"}
    )
