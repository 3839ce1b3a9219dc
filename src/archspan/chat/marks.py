"""Finds where each part of a chat lands in its rendering, by rendering it once more with marks in it.

Templates move the system prompt, drop or merge messages, and rewrite earlier turns. Marks go wherever their text goes.
"""

import re
from dataclasses import dataclass

from archspan.chat.messages import INLINE_REASONING, REASONING_KEYS, ContentPart, Message, Messages, Options
from archspan.chat.template import Template
from archspan.errors import UserError
from archspan.types import JsonObject

START, END, REASONING, CALL = "s", "e", "r", "c"
MARK = re.compile(r"Zq7(\d+)([serc])(\d*)qZ")  # letters and digits, which no escaping changes
# Marks go inside the white space that templates trim, and inside the edges that some look at.
FRONT = re.compile(r"\s*(<tool_response>)?")
BACK = re.compile(r"(</tool_response>|/no_?think)\Z")


@dataclass(frozen=True)
class Located:
    """A rendered chat, without marks, and where in it each mark stood."""

    text: str
    places: dict[tuple[int, str, int], int]  # by a message's index, the kind of mark, and a call's number

    def place(self, index: int, kind: str, number: int = 0) -> int | None:
        return self.places.get((index, kind, number))


def locate(template: Template, messages: Messages, opened: bool, options: Options) -> Located:
    """`messages` must come from `template.adapt`."""
    text, marked_text = _render_both(template, messages, opened, options)
    places: dict[tuple[int, str, int], int] = {}
    removed = 0
    for mark in MARK.finditer(marked_text):
        index, kind, number = mark.groups()
        places.setdefault((int(index), kind, int(number or 0)), mark.start() - removed)
        removed += len(mark[0])
    return Located(text, places)


def _render_both(template: Template, messages: Messages, opened: bool, options: Options) -> tuple[str, str]:
    """The text without marks and with them. They differ in nothing else."""
    with_marks = [_marked(message, index) for index, message in enumerate(messages)]
    attempts = [("", with_marks)]
    if messages[0]["role"] in ("system", "developer"):
        # A system prompt can hold switches, such as SmolLM3's /no_think. The template reads it, so it is not lost.
        attempts.append((_enclosed("", 0), [messages[0], *with_marks[1:]]))
    for _ in range(2):  # a template may write the time, which can change between two renderings
        for leading_marks, marked_messages in attempts:
            text = template.render(messages, opened, options)
            marked_text = leading_marks + template.render(marked_messages, opened, options)
            if MARK.sub("", marked_text) == text:
                return text, marked_text
    raise UserError(
        "the chat template treats one of its messages by what it says, so its turns cannot be told apart. "
        "Set data.chat_template to a template that does not."
    )


def _mark(index: int, kind: str, number: int | str = "") -> str:
    return f"Zq7{index}{kind}{number}qZ"


def _with_start(text: str, mark: str) -> str:
    front = FRONT.match(text).end()  # type: ignore[union-attr]
    return text[:front] + mark + text[front:]


def _with_end(text: str, mark: str) -> str:
    body = text.rstrip()
    edge = BACK.search(body, max(0, len(body) - 20))
    back = edge.start() if edge else len(body)
    return text[:back] + mark + text[back:]


def _enclosed(text: str, index: int) -> str:
    if not text.strip():
        return _mark(index, START) + _mark(index, END) + text
    return _with_end(_with_start(text, _mark(index, START)), _mark(index, END))


def _marked(message: Message, index: int) -> Message:
    content = message.get("content") or ""
    if message["role"] == "assistant":
        return _marked_assistant(message, index)
    if not isinstance(content, str):
        return message | {"content": _marked_parts(content, index)}
    if index == 0 and message["role"] in ("system", "developer") and not content.strip():
        return message  # templates test whether there is one
    return message | {"content": _enclosed(content, index)}


def _marked_parts(parts: list[ContentPart], index: int) -> list[ContentPart]:
    texts = [number for number, part in enumerate(parts) if part.get("text", "").strip()]
    if not texts:
        return [*parts, {"type": "text", "text": _enclosed("", index)}]
    marked = list(parts)
    first, last = texts[0], texts[-1]
    marked[first] = marked[first] | {"text": _with_start(marked[first]["text"], _mark(index, START))}
    marked[last] = marked[last] | {"text": _with_end(marked[last]["text"], _mark(index, END))}
    return marked


def answer_of(message: Message) -> str:
    """An assistant's content, less any reasoning that is written into it."""
    content = message.get("content")
    if not isinstance(content, str):
        return "".join(part.get("text", "") for part in content or ())
    return content.rpartition("</think>")[2]


def reasoning_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, str) and "</think>" in content:
        inline = INLINE_REASONING.match(content)
        return inline[1] if inline else content.partition("</think>")[0].replace("<think>", "")
    given = _reasoning_fields(message)
    return given[0] if given else ""


def _reasoning_fields(message: Message) -> list[str]:
    """Reasoning that stands under a key of its own, and not in the content."""
    return [message[key] for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key]]


def unmarked_pieces(message: Message) -> list[str]:
    """All that a turn says, if that is more than the one reasoning and one answer that marks follow."""
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, str) or "</think>" not in content:
        return []
    given = _reasoning_fields(message)
    if not given and content.count("</think>") == 1 and INLINE_REASONING.match(content):
        return []
    return [piece.strip() for piece in (*given, *re.split("</?think>", content))]


def _marked_assistant(message: Message, index: int) -> Message:
    marked = dict(message)
    content = message.get("content")
    if isinstance(content, str):
        thought, closing, answer = content.rpartition("</think>")
        if closing and reasoning_of(message).strip():
            first, inner_closing, rest = thought.partition("</think>")
            thought = _with_end(first, _mark(index, REASONING)) + inner_closing + rest
        if answer.strip():
            answer = _with_end(answer, _mark(index, END))
        marked["content"] = thought + closing + answer
    elif content and answer_of(message).strip():
        marked["content"] = _marked_parts(content, index)
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str) and message[key].strip():
            marked[key] = _with_end(message[key], _mark(index, REASONING))
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [
            _marked_call(call, _mark(index, CALL, number)) for number, call in enumerate(calls)
        ]
    return marked


def _marked_call(call: JsonObject, mark: str) -> JsonObject:
    function = call["function"]
    return call | {"function": function | {"name": function["name"] + mark}}
