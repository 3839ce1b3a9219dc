"""How a template opens and closes the assistant's turns, read from its rendering of probe chats."""

import os
import re
from dataclasses import dataclass

from archspan.chat.messages import Message, Options
from archspan.chat.template import (
    ANSWER,
    ASKED,
    CALLED,
    PROBE_TOOL,
    QUESTION,
    REPLIED,
    RESULT,
    THOUGHT,
    Template,
)
from archspan.errors import UserError

TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")
OPENS_REASONING = re.compile(r"</?think>|<\|channel>thought|\[THINK\]")
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
AGAIN, SYSTEM = "Qz7again", "Qz8system"


@dataclass(frozen=True)
class Opening:
    header: str  # from the end of the message before, to where the turn begins
    prefill: str  # what a prompt then writes for the model, such as <think>


@dataclass(frozen=True)
class Grammar:
    openings: dict[str, Opening]  # by the role of the message before
    header: str  # what opens a turn after a finished chat
    footer: str  # from an answer's last word to the tag that ends its turn, before a user's
    final_footer: str  # the same at the end of a chat
    call_closer: str  # the tag that ends a turn of tool calls
    ends_with_next_role: bool  # a turn has no closing tag, and the model says who speaks next
    around_reasoning: tuple[str, str] | None  # what stands before and after it

    @property
    def closers(self) -> list[str]:
        """The tags that can end a turn."""
        tags = [TAG.findall(footer)[-1] for footer in (self.footer, self.final_footer)]
        return list(dict.fromkeys([*tags, self.call_closer or tags[0]]))


def _after(text: str, *words: str) -> str:
    """The text after the last of these words."""
    ends = [text.rfind(word) + len(word) for word in words if word in text]
    return text[max(ends) :] if ends else ""


def _between(text: str, first: str, last: str) -> str:
    return _after(text.rpartition(last)[0], first)


def _common_start(first: str, second: str) -> str:
    """Their common start, without a tag of which they share only the beginning."""
    common = os.path.commonprefix([first, second])  # noqa: RUF071 - texts, not paths
    tags = [*TAG.finditer(first), *TAG.finditer(second)]
    cut_tag_starts = [tag.start() for tag in tags if tag.start() < len(common) < tag.end()]
    return common[: min(cut_tag_starts, default=len(common))]


def _through_last_tag(text: str) -> str:
    return text[: max((tag.end() for tag in TAG.finditer(text)), default=0)]


def _through_first_tag(text: str) -> str:
    tag = TAG.search(text)
    return text[: tag.end()] if tag else ""


def _opening(prompt: str, finished: str) -> Opening:
    """From what follows a message in a prompt, and what follows it before a recorded answer."""
    reasoning = OPENS_REASONING.search(prompt)
    header = _common_start(prompt[: reasoning.start()] if reasoning else prompt, finished)
    return Opening(header, prompt[len(header) :])


def read_grammar(template: Template, options: Options) -> Grammar:
    prompt = template.render([ASKED], True, options)
    final = template.render([ASKED, ANSWERED], False, options)
    continued = template.probe([ASKED, ANSWERED, {"role": "user", "content": AGAIN}], True, options)
    if QUESTION not in prompt or ANSWER not in final:
        raise UserError("the chat template does not show what the user and the assistant say.")
    before_answer = _between(final, QUESTION, ANSWER)
    openings = {"user": _opening(_after(prompt, QUESTION), before_answer)}
    if after_system := _opening_after_system(template, options):
        openings["system"] = after_system

    # What follows an answer at the end of a chat, and before the next message.
    tail = _after(final, ANSWER)
    next_tail = _between(continued, ANSWER, AGAIN)
    generation_prompt = _after(template.probe([ASKED, ANSWERED], True, options), ANSWER)
    generation_prompt = generation_prompt[len(_common_start(generation_prompt, tail)) :]
    ends_with_next_role = not TAG.search(tail)
    footer = _footer(tail, next_tail, openings["user"].header)
    final_footer = footer if tail.startswith(footer) or ends_with_next_role else _through_first_tag(tail)
    if not footer or not final_footer:
        raise UserError(
            "the chat template ends an assistant's turn with no token, so the model could not learn to stop. "
            "Set data.chat_template to a template that does."
        )

    with_tools = options | {"tools": [PROBE_TOOL]}
    reply_words = (RESULT, "probe_tool", "Qz6callid")
    asking = template.probe([ASKED, CALLED, REPLIED], True, with_tools)
    answering = template.probe([ASKED, CALLED, REPLIED, ANSWERED], False, with_tools)
    if RESULT in asking and ANSWER in answering:
        openings["tool"] = _opening(
            _after(asking, *reply_words), _after(answering.rpartition(ANSWER)[0], *reply_words)
        )
    call_tail = _after(template.probe([ASKED, CALLED], False, with_tools), "two words")
    call_next_tail = _between(asking, "two words", RESULT)
    if ends_with_next_role:
        call_footer = _through_first_tag(call_next_tail[len(_common_start(call_tail, call_next_tail)) :])
    else:
        call_footer = _through_last_tag(_common_start(call_tail, call_next_tail))
    call_closer = TAG.findall(footer)[-1]
    if call_closer not in call_next_tail:  # a turn of calls ends otherwise than an answer
        call_tags = TAG.findall(call_footer)
        call_closer = call_tags[-1] if call_tags else ""

    return Grammar(
        openings=openings,
        header=generation_prompt.removesuffix(openings["user"].prefill),
        footer=footer,
        final_footer=final_footer,
        call_closer=call_closer,
        ends_with_next_role=ends_with_next_role,
        around_reasoning=_around_reasoning(template, options, openings["user"], before_answer),
    )


def _opening_after_system(template: Template, options: Options) -> Opening | None:
    """From a chat that starts with a system message or, if the template refuses that, one that has it later."""
    system = {"role": "system", "content": SYSTEM}
    for before in ([system], [ASKED, ANSWERED, system]):
        asking = template.probe(before, True, options)
        answering = template.probe([*before, ANSWERED], False, options)
        if SYSTEM in asking and ANSWER in _after(answering, SYSTEM):
            return _opening(_after(asking, SYSTEM), _between(answering, SYSTEM, ANSWER))
    return None


def _footer(final_tail: str, next_tail: str, header: str) -> str:
    """What closes a turn both at the end of a chat and before the next message; or else that one's first tag."""
    shared = _through_last_tag(_common_start(final_tail, next_tail or final_tail))
    if final_tail.endswith(header) and shared:  # a template that opens another turn whether asked or not
        return _through_first_tag(final_tail)
    return shared or _through_first_tag(next_tail)


def _around_reasoning(
    template: Template, options: Options, opening: Opening, plain_lead: str
) -> tuple[str, str] | None:
    if template.reasoning_key:
        thoughtful = ANSWERED | {template.reasoning_key: THOUGHT}
        text = template.probe([ASKED, thoughtful], False, options)
        if THOUGHT in text:
            before = _between(text, QUESTION, THOUGHT).removeprefix(opening.header)
            after = _between(text, THOUGHT, ANSWER)
            plain = plain_lead.removeprefix(opening.header)
            if not OPENS_REASONING.search(plain):
                after = after.removesuffix(plain)
            return before, after
    if "</think>" not in template.source:
        return None
    if opening.prefill.strip() == "<think>":
        return opening.prefill, "</think>"
    return "<think>", "</think>"
