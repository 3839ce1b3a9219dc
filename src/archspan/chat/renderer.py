"""One model's chats: their text and what of it is trained, what follows a sampled turn, and what that turn says."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from archspan.chat import marks
from archspan.chat.call_formats import FORMATS, HERMES, LFM
from archspan.chat.grammar import ANSWERED, OPENS_REASONING, Grammar, read_grammar
from archspan.chat.messages import (
    REASONING_KEYS,
    Message,
    Messages,
    Options,
    ToolCall,
    Turn,
    call_id,
    is_trained,
    text_of,
)
from archspan.chat.parsing import Parser
from archspan.chat.template import ANSWER, ASKED, CALLED, PROBE_ARGUMENTS, PROBE_TOOL, REPLIED, Template
from archspan.chat.turns import EMPTY_REASONING, Span, find_turns
from archspan.errors import UserError

MAX_CACHED = 256  # grammars, and shapes of prompts


@dataclass(frozen=True)
class Rendered:
    text: str
    trained: list[tuple[int, int]] = field(default_factory=list)  # ranges of characters
    dropped: frozenset[str] = frozenset()  # names for what the row says and the text does not

    def trained_tokens(self, offsets: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """The same as ranges of tokens, given each token's characters."""
        ranges = []
        for start, stop in self.trained:
            first_token = bisect_right(offsets, start, key=lambda offset: offset[1])  # by its end
            stop_token = bisect_left(offsets, stop, key=lambda offset: offset[0])  # by its start
            ranges.append((first_token, stop_token))
        return ranges


class _Shape(NamedTuple):
    """All that decides, short of the words themselves, whether a template shows a message."""

    role: str
    has_content: bool
    has_reasoning: bool
    tool_calls: int


class _ChosenParser(NamedTuple):
    parser: Parser
    can_read_calls: bool


class Renderer:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._grammars: dict[str, Grammar] = {}
        self._whole_shapes: set[object] = set()  # of prompts of which the template drops nothing

    def grammar(self, options: Options) -> Grammar:
        """Arguments such as `enable_thinking` change how a turn opens. Which tools there are does not."""
        if options.get("tools"):
            options = options | {"tools": [PROBE_TOOL]}
        key = repr(options)
        if key not in self._grammars:
            if len(self._grammars) == MAX_CACHED:
                self._grammars.clear()
            self._grammars[key] = read_grammar(self.template, options)
        return self._grammars[key]

    def text(self, messages: Messages, options: Options) -> str:
        """A finished chat, as the template alone has it."""
        return self.template.render(self.template.adapt(messages), False, options)

    def prompt(self, messages: Messages, options: Options) -> Rendered:
        """It ends where the model starts to speak; or, after words of the assistant's, where it goes on."""
        last = messages[-1]
        if last["role"] == "assistant" and not last.get("tool_calls"):
            return self._continued(messages, options)
        messages = self.template.adapt(messages)
        shape = (repr({**options, "tools": bool(options.get("tools"))}), *map(_shape, messages))
        if shape in self._whole_shapes:
            text = self.template.render(messages, True, options)
            if all(text_of(message).strip() in text for message in messages):
                return Rendered(text)
        try:
            located = marks.locate(self.template, messages, True, options)
        except UserError:  # the template may only be unable to take marks, and a prompt needs no turns
            text = self.template.render(messages, True, options)
            lost = (message for message in messages if text_of(message).strip() not in text)
            return Rendered(text, dropped=frozenset(f"{message['role']} messages" for message in lost))
        dropped = self._dropped(messages, located, options)
        if not dropped and len(self._whole_shapes) < MAX_CACHED:
            self._whole_shapes.add(shape)
        return Rendered(located.text, dropped=frozenset(dropped))

    def _continued(self, messages: Messages, options: Options) -> Rendered:
        if len(messages) == 1:
            raise UserError("it starts with an assistant turn, which answers nothing.")
        words = text_of(messages[-1])
        if words.strip() and "<think>" not in words:
            adapted = self.template.adapt(messages)
            located = marks.locate(self.template, adapted, False, options)
            if (end := located.place(len(messages) - 1, marks.END)) is not None:
                spacing = words[len(words.rstrip()) :]
                text = located.text[:end]
                if located.text.startswith(spacing, end):  # the template has not trimmed it
                    text += spacing
                return Rendered(text, dropped=frozenset(self._dropped(adapted, located, options)))
        # A template would close or drop reasoning, so it follows the opened turn as it is written.
        opened = self.prompt(messages[:-1], options)
        if any(messages[-1].get(key) for key in REASONING_KEYS):
            opened = replace(opened, dropped=opened.dropped | {"reasoning"})
        prefill = self.prefill(options)
        if "<think>" in words and prefill and opened.text.endswith(prefill):
            return replace(opened, text=opened.text.removesuffix(prefill) + words)
        return replace(opened, text=opened.text + words)

    def chat(self, messages: Messages, options: Options) -> Rendered:
        """Each of the assistant's turns is trained, up to the token that ends it, with its reasoning."""
        grammar = self.grammar(options)
        adapted = self.template.adapt(messages)
        located = marks.locate(self.template, adapted, False, options)
        dropped = self._dropped(adapted, located, options)
        if grammar.ends_with_next_role and adapted[-1]["role"] == "assistant":
            closer = grammar.call_closer if adapted[-1].get("tool_calls") else grammar.footer
            located = replace(located, text=located.text + closer)
        spans = find_turns(adapted, located, grammar)
        if not any(is_trained(adapted[span.message]) for span in spans):
            raise UserError("it has no assistant turn to learn from.")
        _require_same_weights(adapted, spans)

        # The text is built anew, turn by turn, since a turn may get back reasoning that the template dropped.
        text = ""
        trained = []
        copied = 0  # characters of the template's text
        for span in spans:
            lead, said = self._with_reasoning(adapted[span.message], span, located, grammar)
            text += located.text[copied : span.header_end] + lead
            if is_trained(adapted[span.message]):
                trained.append((len(text), len(text) + len(said)))
            text += said
            copied = span.stop
        text += located.text[copied:]
        if grammar.around_reasoning:
            dropped.discard("reasoning")
        if any(piece not in text for message in messages for piece in marks.unmarked_pieces(message)):
            dropped.add("text in or around reasoning")
        return Rendered(text, trained, frozenset(dropped))

    def _with_reasoning(
        self, message: Message, span: Span, located: marks.Located, grammar: Grammar
    ) -> tuple[str, str]:
        """What is written for the model and what it says, with any reasoning that the template dropped put back."""
        text, reasoning = located.text, marks.reasoning_of(message)
        is_shown = located.place(span.message, marks.REASONING) is not None
        if is_shown or not reasoning.strip() or grammar.around_reasoning is None:
            return text[span.header_end : span.start], text[span.start : span.stop]
        before, after = grammar.around_reasoning
        turn = text[span.header_end : span.stop]
        if empty := EMPTY_REASONING.match(turn):
            turn = turn[empty.end() :]
        if before.endswith("\n"):
            reasoning = reasoning.lstrip("\n")
        prefill = grammar.openings["user"].prefill
        lead = prefill if before.startswith(prefill) else ""
        return lead, before.removeprefix(lead) + reasoning + after + turn

    def _dropped(self, messages: Messages, located: marks.Located, options: Options) -> set[str]:
        dropped = {
            f"the argument {name}" for name in options if name != "tools" and name not in self.template.source
        }
        if options.get("tools") and not self.template.shows_tools:
            dropped.add("tools")
        for index, message in enumerate(messages):
            role = message["role"]
            said = marks.answer_of(message) if role == "assistant" else text_of(message)
            if said.strip() and located.place(index, marks.END) is None:
                dropped.add("text beside a tool call" if message.get("tool_calls") else f"{role} messages")
            if role != "assistant":
                continue
            if marks.reasoning_of(message).strip() and located.place(index, marks.REASONING) is None:
                dropped.add("reasoning")
            for number in range(len(message.get("tool_calls") or ())):
                if located.place(index, marks.CALL, number) is None:
                    dropped.add("tool calls")
        return dropped

    def prefill(self, options: Options, role_before: str = "user") -> str:
        """The start of reasoning that a prompt writes for the model, if it does."""
        openings = self.grammar(options).openings
        prefill = openings.get(role_before, openings["user"]).prefill
        return prefill if OPENS_REASONING.search(prefill) else ""

    def after_turn(
        self, system: Messages, turn: Turn, ended_with: str | None, replies: Messages, options: Options
    ) -> tuple[str, str]:
        """The text between a sampled turn and the model's next, around `replies`; and the tag before that text.

        `ended_with` is the turn's stop token, or None if it was cut off. Only the system prompt is rendered with
        them, since some templates move it, so the cost does not grow with the episode. The tools are rendered only
        if the template writes them among the replies, as Mistral's does.
        """
        if options.get("tools"):
            closer, text = self._after_turn(
                system, turn, ended_with, replies, options | {"tools": [PROBE_TOOL]}
            )
            if PROBE_TOOL["function"]["name"] not in text:
                return closer, text
        return self._after_turn(system, turn, ended_with, replies, options)

    def _after_turn(
        self, system: Messages, turn: Turn, ended_with: str | None, replies: Messages, options: Options
    ) -> tuple[str, str]:
        grammar = self.grammar(options)
        messages, located = self._locate_exchange(system, turn, replies, options)
        first_reply = len(messages) - len(replies)
        asked = located.place(len(system), marks.END) or 0
        for index, reply in enumerate(replies, first_reply):
            if text_of(reply).strip() and (located.place(index, marks.END) or 0) <= asked:
                raise UserError(
                    f"The chat template drops {reply['role']} messages, or moves them to the start, "
                    "so the model would not see this one."
                )
        as_users = [reply | {"role": "user"} for reply in replies]
        span = find_turns(messages[:first_reply] + as_users, located, grammar)[0]
        closer = next((tag for tag in grammar.closers if located.text.endswith(tag, 0, span.stop)), "")
        rest = located.text[span.stop :]
        announces_role = grammar.ends_with_next_role or closer not in grammar.footer
        if ended_with is None:
            return "", (closer if announces_role else grammar.footer) + rest
        if announces_role and ended_with != closer:
            return "", closer + rest
        return closer, rest

    def _locate_exchange(
        self, system: Messages, turn: Turn, replies: Messages, options: Options
    ) -> tuple[Messages, marks.Located]:
        """A short chat that ends with the replies, after a stand-in for the turn that they answer."""

        def locate_after(stand_in: Message) -> tuple[Messages, marks.Located]:
            messages = self.template.adapt([*system, ASKED, stand_in, *replies])
            return messages, marks.locate(self.template, messages, True, options)

        results = [reply for reply in replies if reply["role"] == "tool"]
        if not results or not self.grammar(options).call_closer:
            return locate_after(ANSWERED)
        calls = [
            ToolCall("tool" if call.error is not None else call.name, id=call.id) for call in turn.tool_calls
        ]
        for number in range(len(calls), len(results)):  # some templates take a result only after its call
            calls.append(ToolCall(results[number].get("name", "tool"), id=call_id(0, number)))
        try:
            return locate_after(CALLED | {"tool_calls": [call.as_dict() for call in calls]})
        except UserError:  # Llama's takes one call
            return locate_after(CALLED | {"tool_calls": [calls[0].as_dict()]})

    def parse(self, text: str, prefill: str, options: Options, number: int = 0) -> Turn:
        """`text` is a sampled turn without its stop token, and `number` counts the episode's turns."""
        turn = self._chosen_parser.parser.parse(text, prefill, options.get("tools") or [])
        calls = []
        for index, call in enumerate(turn.tool_calls):
            has_usable_id = len(call.id) == 9 and call.id.isalnum()  # as `call_id` makes them
            calls.append(call if has_usable_id else replace(call, id=call_id(number, index)))
        return replace(turn, tool_calls=tuple(calls))

    def parse_words(self, text: str, prefill: str) -> Turn:
        """As `parse`, but a call stays in the content as it was written."""
        return self._words_parser.parse(text, prefill, [])

    @cached_property
    def _words_parser(self) -> Parser:
        return Parser(HERMES, reads_calls=False)

    @cached_property
    def _chosen_parser(self) -> _ChosenParser:
        """The one that reads this template's own call back."""
        options = {"tools": [PROBE_TOOL]}
        try:
            rendered = self.chat([ASKED, CALLED], options)
        except UserError:
            rendered = None
        if rendered is None or "tool calls" in rendered.dropped:
            # It writes no calls. Its prompt, or the user's, tells the model how to.
            call_format = LFM if "<|tool_list_start|>" in self.template.source else HERMES
            return _ChosenParser(Parser(call_format), can_read_calls=True)
        ((start, stop),) = rendered.trained
        text = rendered.text[start:stop]
        for closer in self.grammar(options).closers:
            text = text.removesuffix(closer)
        for call_format in FORMATS:
            parser = Parser(call_format)
            calls = parser.parse(text, "", [PROBE_TOOL]).tool_calls
            if [(call.name, call.arguments) for call in calls] == [("probe_tool", PROBE_ARGUMENTS)]:
                return _ChosenParser(parser, can_read_calls=True)
        return _ChosenParser(Parser(HERMES), can_read_calls=False)

    def check_chat(self) -> None:
        """Render a chat of two turns, and read back that the answers, and only they, are trained."""
        second = {"role": "user", "content": "Qz9second"}
        rendered = self.chat([ASKED, ANSWERED, second, ANSWERED], {})
        trained = [rendered.text[start:stop] for start, stop in rendered.trained]
        if [text.count("Qz") for text in trained] != [1, 1] or not all(ANSWER in text for text in trained):
            raise UserError(
                f"the assistant's turns cannot be found in the chat template's text {rendered.text!r}."
            )

    def check_tools(self) -> None:
        """Render a call and its result, and read them back."""
        if not self._chosen_parser.can_read_calls:
            raise UserError(
                "the chat template writes tool calls in a format that cannot be read back. The known ones are "
                f"{', '.join(call_format.name for call_format in FORMATS)}. Parse them in an agent of your own."
            )
        call = ToolCall("probe_tool", PROBE_ARGUMENTS, REPLIED["tool_call_id"])
        self.after_turn([], Turn("", tool_calls=(call,)), None, [REPLIED], {"tools": [PROBE_TOOL]})


def _shape(message: Message) -> _Shape:
    return _Shape(
        role=message["role"],
        has_content=bool(message.get("content")),
        has_reasoning=message["role"] == "assistant" and bool(marks.reasoning_of(message)),
        tool_calls=len(message.get("tool_calls") or ()),
    )


def _require_same_weights(messages: Messages, spans: list[Span]) -> None:
    """A turn without a span of its own is inside the one before."""
    with_span = {span.message for span in spans}
    last = None
    for index, message in enumerate(messages):
        if index in with_span:
            last = message
        elif message["role"] == "assistant" and last and is_trained(message) != is_trained(last):
            raise UserError(
                "the chat template joins two assistant turns, of which only one is to be trained."
            )
