"""A model's chat template, and the form in which it wants its messages."""

import json
from functools import cached_property

import jinja2

from archspan.chat.messages import INLINE_REASONING, REASONING_KEYS, Message, Messages, Options, call_id
from archspan.errors import UserError
from archspan.types import HfProcessor, HfTokenizer, JsonObject, JsonValue, ToolSchema

# Probes are plain words that no template or escaping changes.
QUESTION, ANSWER, THOUGHT, RESULT = "Qz1question", "Qz2answer", "Qz3thought", "Qz4result"
THINKING = {"enable_thinking": True}
ASKED: Message = {"role": "user", "content": QUESTION}
PROBE_ARGUMENTS = {"text": "two words", "nested": {"list": [1, "b"]}}
PROBE_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Qz5description",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "Some text."},
                "nested": {"type": "object", "description": "An object."},
            },
            "required": ["text"],
        },
    },
}
PROBE_CALL: JsonObject = {
    "id": "Qz6callid",
    "type": "function",
    "function": {"name": "probe_tool", "arguments": PROBE_ARGUMENTS},
}
CALLED: Message = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
REPLIED: Message = {"role": "tool", "name": "probe_tool", "tool_call_id": "Qz6callid", "content": RESULT}


class Template:
    def __init__(self, templater: HfTokenizer | HfProcessor, is_processor: bool, defaults: Options) -> None:
        self.templater = templater
        self.is_processor = is_processor
        self.defaults = defaults

    @cached_property
    def source(self) -> str:
        source = self.templater.chat_template
        if isinstance(source, dict):  # several templates, by name
            return "\n".join(source.values())
        return source or ""

    def render(self, messages: Messages, opened: bool, options: Options) -> str:
        """`messages` must come from `adapt`. With `opened`, the text ends where the model starts to speak."""
        return self._apply(_as_parts(messages) if self._wants_parts else messages, opened, options)

    def probe(self, messages: Messages, opened: bool, options: Options) -> str:
        """The rendering of a chat of our own, or nothing if the template refuses it."""
        try:
            return self.render(self.adapt(messages), opened, options)
        except UserError:
            return ""

    def _apply(self, messages: Messages, opened: bool, options: Options) -> str:
        if not self.source:
            raise UserError(
                "the model has no chat template to render messages with. "
                "Give prompts as plain strings, or set data.chat_template to a Jinja file."
            )
        try:
            return self.templater.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opened, **self.defaults | options
            )
        except (jinja2.TemplateError, TypeError, ValueError, AttributeError, LookupError) as error:
            raise UserError(f"the chat template refuses it: {error}") from None

    def _shows(self, word: str, messages: Messages, options: Options) -> bool:
        try:
            return word in self.render(messages, False, options)
        except UserError:
            return False

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates, and most processors', take a message's content only as typed parts."""
        if self.is_processor:
            return True
        for messages, as_parts in (([ASKED], False), (_as_parts([ASKED]), True)):
            try:
                if QUESTION in self._apply(messages, True, {}):
                    return as_parts
            except UserError:
                continue
        return False

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which it takes reasoning, if any."""
        for key in REASONING_KEYS:
            answer = {"role": "assistant", "content": ANSWER, key: THOUGHT}
            if self._shows(THOUGHT, [ASKED, answer], THINKING):
                return key
        return None

    @cached_property
    def _wants_argument_text(self) -> bool:
        """DeepSeek's join a call's arguments to a string, and so fail on an object."""
        as_text = PROBE_CALL | {"function": {"name": "probe_tool", "arguments": json.dumps(PROBE_ARGUMENTS)}}
        return self._shows_arguments(as_text) and not self._shows_arguments(PROBE_CALL)

    def _shows_arguments(self, call: JsonObject) -> bool:
        return self._shows("two words", [ASKED, CALLED | {"tool_calls": [call]}], {"tools": [PROBE_TOOL]})

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows("probe_tool", [ASKED], {"tools": [PROBE_TOOL]})

    def adapt(self, messages: Messages) -> Messages:
        """The same chat as this template reads it: reasoning under its key, arguments in its form, calls with ids."""
        adapted: Messages = []
        unanswered: list[JsonObject] = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                message = self._with_reasoning(message)
                if calls := message.get("tool_calls"):
                    calls = [
                        self._call(call, call_id(index, number)) for number, call in enumerate(_listed(calls))
                    ]
                    message = message | {"tool_calls": calls}
                unanswered = list(calls or ())
            elif message["role"] == "tool" and unanswered:
                named = [call for call in unanswered if call["id"] == message.get("tool_call_id")]
                call = named[0] if named else unanswered[0]
                unanswered.remove(call)
                message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
            adapted.append(message)
        return adapted

    def _with_reasoning(self, message: Message) -> Message:
        content = message.get("content")
        inline = INLINE_REASONING.match(content) if isinstance(content, str) else None
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
        if inline and reasoning:  # both cannot go under one key
            return message
        if not (inline or reasoning) or self.reasoning_key is None:
            return message
        adapted = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        if inline:
            adapted["content"] = inline.string[inline.end() :].lstrip("\n")
            reasoning = inline[1].strip("\n")
        if reasoning:
            adapted[self.reasoning_key] = reasoning
        return adapted

    def _call(self, call: JsonValue, default_id: str) -> JsonObject:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(f"a tool call must have a name and arguments, not {call!r:.60}.")
        given = function.get("arguments")
        given_text = given if isinstance(given, str) and given.strip() else None
        arguments = _json(given_text, "a call's arguments") if given_text else given or {}
        if not isinstance(arguments, dict):
            raise UserError(f"a call's arguments must be an object, not {given!r:.60}.")
        if self._wants_argument_text:
            arguments = given_text or json.dumps(arguments, ensure_ascii=False)
        return {
            "id": call.get("id") or default_id,
            "type": "function",
            "function": {"name": function["name"], "arguments": arguments},
        }


def _json(text: str, what: str) -> JsonValue:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{what} are text, but not JSON: {error}") from None


def _listed(calls: JsonValue) -> list[JsonValue]:
    if isinstance(calls, str):
        calls = _json(calls, "its tool_calls")
    return calls if isinstance(calls, list) else [calls]


def _as_parts(messages: Messages) -> Messages:
    converted = []
    for message in messages:
        if isinstance(message.get("content"), str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        converted.append(message)
    return converted
