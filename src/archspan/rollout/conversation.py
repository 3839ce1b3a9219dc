"""An episode as an agent builds it. Sampled ids are kept as they were drawn, and never encoded again."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy

from archspan.batch.episode import Episode, FinishReason
from archspan.chat import Messages, ToolCall, Turn
from archspan.chat.messages import text_of
from archspan.data.encoder import Encoder
from archspan.rollout.backend import Backend
from archspan.rollout.request import Request

OPENED_REASONING = re.compile(r"(<think>|<\|channel>thought|\[THINK\])\s*\Z")
TAIL_TOKENS = 24  # enough for any of those


@dataclass(frozen=True)
class Reply:
    text: str  # with any special tokens but the one that ended it
    ids: list[int]
    finish_reason: Literal["stop", "length"]
    _parse: Callable[[], Turn] = field(repr=False, compare=False)

    @cached_property
    def turn(self) -> Turn:
        return self._parse()

    @property
    def content(self) -> str:
        return self.turn.content

    @property
    def reasoning(self) -> str:
        return self.turn.reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.turn.tool_calls


@dataclass
class _Exchange:
    """One of the model's turns, and the messages that answer it."""

    prefill: str  # the start of reasoning that was written for the model
    ids: list[int] = field(default_factory=list)
    replies: Messages = field(default_factory=list)


class Conversation:
    def __init__(self, opening: Request, backend: Backend, encoder: Encoder, max_turns: int) -> None:
        self.messages = opening.prompt.messages
        self.task = opening.prompt.task
        self.extra_info: dict[str, Any] = {}  # added to what the reward function is given
        self.turns = 0
        self._opening, self._backend, self._encoder, self._max_turns = opening, backend, encoder, max_turns
        self._ids: list[int] = []
        self._mask: list[int] = []
        self._logprobs: list[float] = []
        self._exchanges: list[_Exchange] = []
        self._finish_reason: FinishReason = "stop"
        self.deadline = asyncio.timeout(None)

    @property
    def room(self) -> int:
        """How many more tokens the response can hold, tool output included."""
        return self._opening.max_new_tokens - len(self._ids)

    @property
    def is_open(self) -> bool:
        """Whether the model may speak again."""
        return self.room > 0 and self.turns < self._max_turns

    async def generate(self, max_new_tokens: int | None = None) -> Reply:
        if not self.is_open:
            raise RuntimeError("The episode has reached max_new_tokens or max_turns. Check `is_open` first.")
        opening, limit = self._opening, min(self.room, max_new_tokens or self.room)
        if self._ids:
            opening = replace(
                opening, prompt=replace(opening.prompt, ids=opening.prompt.ids.tolist() + self._ids)
            )
        shortest = min(limit, max(0, opening.min_new_tokens - len(self._ids)))
        request = replace(
            opening, max_new_tokens=limit, min_new_tokens=shortest, seed=(*opening.seed, self.turns)
        )

        clock, due = asyncio.get_running_loop().time, self.deadline.when()
        started = clock()
        if due:  # waiting for the sampler is not the agent's time
            self.deadline.reschedule(None)
        completion = await self._backend.generate(request)
        if due:
            self.deadline.reschedule(due + clock() - started)

        if not self._exchanges or self._exchanges[-1].replies:  # else the same turn goes on
            self._exchanges.append(_Exchange(self._prefill(request.prompt.ids[-TAIL_TOKENS:].tolist())))
        exchange, sampled = self._exchanges[-1], completion.ids.tolist()
        exchange.ids = exchange.ids + sampled
        self.turns += 1
        self._finish_reason = completion.finish_reason
        self._extend(sampled, 1, completion.logprobs.tolist())
        self._stop_id = sampled[-1] if completion.finish_reason == "stop" else None
        end = None if self._stop_id is None else -1
        text = self._encoder.decode(sampled[:end], special=True)
        parse = partial(self._parse, exchange.prefill, exchange.ids[:end], self.turns)
        self._last = Reply(text, sampled, completion.finish_reason, parse)
        self._sampled_up_to = len(self._ids)
        return self._last

    def _prefill(self, context: list[int]) -> str:
        opened = OPENED_REASONING.search(self._encoder.decode(context[-TAIL_TOKENS:], special=True))
        if not self._exchanges and self.messages and self.messages[-1]["role"] == "assistant":
            words = text_of(self.messages[-1])
            if words.rfind("<think>") > words.rfind("</think>"):
                return "<think>"
        return opened[0] if opened else ""

    def _parse(self, prefill: str, ids: list[int], number: int) -> Turn:
        text = self._encoder.decode(ids, special=True)
        return self._encoder.chat.parse(text, prefill, self._opening.prompt.template_kwargs, number)

    def observe(self, messages: Messages) -> bool:
        """Add tool or user messages, outside the loss. Gives False, and adds nothing, if no reply would fit.

        A turn that `generate` cut off is closed first, also outside the loss.
        """
        if not self.turns:
            return False
        if not self.is_open:
            self._finish_reason = "max_turns" if self.room > 0 else "length"
            return False
        if not messages:
            raise ValueError("observe() needs at least one message.")
        for content in (message.get("content") for message in messages):
            if isinstance(content, list) and any("text" not in part for part in content):
                raise ValueError(
                    "observe() takes only text, so the model would not see this message's other parts."
                )
        exchange, sampled = self._exchanges[-1], self._sampled_up_to
        replies = [*exchange.replies, *messages]  # a second call adds to the first
        ids = self._encoder.after_turn(self._opening.prompt, self._last.turn, self._stop_id, replies)
        if sampled + len(ids) >= self._opening.max_new_tokens:
            self._finish_reason = "length"
            return False
        exchange.replies = replies
        del self._ids[sampled:], self._mask[sampled:], self._logprobs[sampled:]
        self._extend(ids, 0, [0.0] * len(ids))
        return True

    def own_text(self) -> str:
        """What the model itself said, with any <think> that the template opened for it."""
        return "\n".join(map(self._said, self._exchanges))

    def _said(self, exchange: _Exchange) -> str:
        return exchange.prefill + self._encoder.spoken(exchange.ids)

    def _transcript(self) -> Messages:
        messages = []
        for exchange in self._exchanges:
            messages.append({"role": "assistant", "content": self._said(exchange)})
            replies = "\n".join(map(text_of, exchange.replies))
            messages.append({"role": "user", "content": self._encoder.defused(replies)})
        return messages[:-1]

    def _extend(self, ids: list[int], mask: int, logprobs: list[float]) -> None:
        self._ids += ids
        self._mask += [mask] * len(ids)
        self._logprobs += logprobs

    def episode(self) -> Episode:
        """It ends at the last sampled token."""
        end = len(self._mask) - self._mask[::-1].index(1) if self.turns else 0
        return Episode(
            self._opening.prompt,
            self._ids[:end],
            self._mask[:end],
            finish_reason=self._finish_reason,
            response=self._encoder.decode(self._ids[:end]),
            transcript=self._transcript() if len(self._exchanges) > 1 else [],
            turns=self.turns,
            per_token={"rollout_logprobs": numpy.array(self._logprobs[:end], numpy.float32)},
        )
