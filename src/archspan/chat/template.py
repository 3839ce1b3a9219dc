"""A model's chat template, and the form in which it wants its messages."""

import json
from functools import cached_property
from typing import Any

import jinja2

from archspan.chat.messages import INLINE_REASONING, REASONING_KEYS, Message, Messages, Options, call_id
from archspan.errors import UserError

# Probes are plain words that no template or escaping changes.
QUESTION, ANSWER, THOUGHT, RESULT = "Qz1question", "Qz2answer", "Qz3thought", "Qz4result"
THINKING = {"enable_thinking": True}
ASKED: Message = {"role": "user", "content": QUESTION}
PROBE_ARGUMENTS = {"text": "two words", "nested": {"list": [1, "b"]}}
PROBE_TOOL = {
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
PROBE_CALL: dict[str, Any] = {
    "id": "Qz6callid",
    "type": "function",
    "function": {"name": "probe_tool", "arguments": PROBE_ARGUMENTS},
}
CALLED: Message = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
REPLIED: Message = {"role": "tool", "name": "probe_tool", "tool_call_id": "Qz6callid", "content": RESULT}


class Template:
    def __init__(self, templater: Any, is_processor: bool, defaults: Options) -> None:
        """`templater` is a tokenizer or a processor of transformers'."""
        self.templater, self.is_processor, self.defaults = templater, is_processor, defaults

    @cached_property
    def source(self) -> str:
        source = self.templater.chat_template
        return "\n".join(source.values()) if isinstance(source, dict) else source or ""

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
            if self._shows(
                THOUGHT, [ASKED, {"role": "assistant", "content": ANSWER, key: THOUGHT}], THINKING
            ):
                return key
        return None

    @cached_property
    def _wants_argument_text(self) -> bool:
        """DeepSeek's join a call's arguments to a string, and so fail on an object."""
        as_text = PROBE_CALL | {"function": {"name": "probe_tool", "arguments": json.dumps(PROBE_ARGUMENTS)}}
        takes_object, takes_text = (
            self._shows("two words", [ASKED, CALLED | {"tool_calls": [call]}], {"tools": [PROBE_TOOL]})
            for call in (PROBE_CALL, as_text)
        )
        return takes_text and not takes_object

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows("probe_tool", [ASKED], {"tools": [PROBE_TOOL]})

    def adapt(self, messages: Messages) -> Messages:
        """The same chat as this template reads it: reasoning under its key, arguments in its form, calls with ids."""
        adapted: Messages = []
        unanswered: list[dict[str, Any]] = []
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
                call = (named or unanswered)[0]
                unanswered.remove(call)
                message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
            adapted.append(message)
        return adapted

    def _with_reasoning(self, message: Message) -> Message:
        content = message.get("content")
        inline = INLINE_REASONING.match(content) if isinstance(content, str) else None
        given = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
        if not (inline or given) or self.reasoning_key is None or (inline and given):
            return message
        plain = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        if inline:
            plain["content"], given = inline.string[inline.end() :].lstrip("\n"), inline[1].strip("\n")
        return plain | {self.reasoning_key: given} if given else plain

    def _call(self, call: Any, default_id: str) -> dict[str, Any]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(f"a tool call must have a name and arguments, not {call!r:.60}.")
        given = function.get("arguments")
        arguments = (
            _json(given, "a call's arguments") if isinstance(given, str) and given.strip() else given or {}
        )
        if not isinstance(arguments, dict):
            raise UserError(f"a call's arguments must be an object, not {given!r:.60}.")
        if self._wants_argument_text:
            arguments = (
                given
                if isinstance(given, str) and given.strip()
                else json.dumps(arguments, ensure_ascii=False)
            )
        return {
            "id": call.get("id") or default_id,
            "type": "function",
            "function": {"name": function["name"], "arguments": arguments},
        }


def _json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{what} are text, but not JSON: {error}") from None


def _listed(calls: Any) -> list[Any]:
    calls = _json(calls, "its tool_calls") if isinstance(calls, str) else calls
    return calls if isinstance(calls, list) else [calls]


def _as_parts(messages: Messages) -> Messages:
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]
