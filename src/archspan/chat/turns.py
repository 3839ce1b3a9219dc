"""Finds the assistant's turns in a rendered chat: each lies between two messages that somebody else wrote."""

import re
from bisect import bisect_left
from dataclasses import dataclass

from archspan.chat.grammar import TAG, Grammar
from archspan.chat.marks import END, START, Located
from archspan.chat.messages import Messages
from archspan.errors import UserError

UNOPENED_REASONING = re.compile(r"\s*(?=</think>)")
EMPTY_REASONING = re.compile(r"\s*(<think>\s*)?</think>\s*|<\|channel>thought\s*<channel\|>")


@dataclass(frozen=True)
class Span:
    message: int  # its index
    header_end: int
    start: int  # of what the model itself would say
    stop: int  # after the tag that ends the turn


def find_turns(messages: Messages, located: Located, grammar: Grammar) -> list[Span]:
    """The text must end with a closer, if its last message is the assistant's."""
    text = located.text
    others_starts = sorted(
        place
        for (index, kind, _), place in located.places.items()
        if kind == START and messages[index]["role"] != "assistant"
    )
    spans: list[Span] = []
    cursor = 0
    role_before = None
    for index, message in enumerate(messages):
        if index == 0 and message["role"] == "system" and _is_moved_back(located):
            continue
        if message["role"] != "assistant":
            if (end := located.place(index, END)) is not None and end >= cursor:
                cursor, role_before = end, message["role"]
            continue
        if role_before is None:
            raise UserError("it starts with an assistant turn, which answers nothing.")
        if role_before == "assistant":
            spans[-1:] = _split(spans[-1], index, located, grammar)
            continue
        # The turn ends before the next message that somebody else wrote.
        following = bisect_left(others_starts, cursor + 1)
        limit = others_starts[following] if following < len(others_starts) else len(text)
        opening = grammar.openings.get(role_before, grammar.openings["user"])
        if role_before == "system" and text.find(opening.header, cursor, limit) < 0:
            opening = grammar.openings["user"]  # some templates add to the first system message only
        header = text.find(opening.header, cursor, limit)
        if header < 0:
            raise UserError(f"the chat template does not open turn {index} as it opens the assistant's.")
        header_end = header + len(opening.header)
        if role_before == "tool" and text.startswith(grammar.header, header_end):  # which its prompt lacks
            header_end += len(grammar.header)
        stop = _end_of_last_closer(text, header_end, limit, grammar)
        if stop is None and grammar.ends_with_next_role and limit < len(text):
            # A system message follows. The model never gives that role the word, so its tag is not trained.
            stop = max((tag.start() for tag in TAG.finditer(text, header_end, limit)), default=None)
        if stop is None:
            raise UserError(f"the chat template does not close turn {index} as it closes the assistant's.")
        start = _after_prefill(text, header_end, opening.prefill, grammar)
        spans.append(Span(index, header_end, start, stop))
        cursor, role_before = stop, "assistant"
    return spans


def _end_of_last_closer(text: str, start: int, stop: int, grammar: Grammar) -> int | None:
    ends = []
    for closer in grammar.closers:
        position = text.rfind(closer, start, stop)
        if position >= 0:
            ends.append(position + len(closer))
    return max(ends, default=None)


def _is_moved_back(located: Located) -> bool:
    """Whether the first message comes after the second, as Mistral's system prompt goes to the last user's."""
    first, second = located.place(0, START), located.place(1, START)
    return first is not None and second is not None and first > second


def _after_prefill(text: str, start: int, prefill: str, grammar: Grammar) -> int:
    """The model never says what a prompt writes for it."""
    if prefill and text.startswith(prefill, start):
        padding = UNOPENED_REASONING.match(text, start + len(prefill))
        return padding.end() if padding else start + len(prefill)
    if prefill and text.startswith("</think>", start) and not grammar.ends_with_next_role:
        # It stands for the prefill. TRL's masks train only GLM's, and so do we.
        return start + len("</think>")
    return start


def _split(span: Span, index: int, located: Located, grammar: Grammar) -> list[Span]:
    """Two turns in a row lie in one span. A template may also join them, and then they stay one."""
    text, opening = located.text, grammar.openings["user"]
    header = grammar.header
    first_end = located.place(span.message, END) or span.start
    second = text.find(header, first_end, span.stop) if header else -1
    if second < 0:
        return [span]
    closed = _end_of_last_closer(text, first_end, second, grammar) or second
    header_end = second + len(header)
    return [
        Span(span.message, span.header_end, span.start, closed),
        Span(index, header_end, _after_prefill(text, header_end, opening.prefill, grammar), span.stop),
    ]
