"""An episode as an agent builds it. Sampled ids are kept as they were drawn, and never encoded again."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

import numpy

from archspan.batch.episode import Episode
from archspan.batch.summary import FinishReason
from archspan.chat import Messages, ToolCall, Turn
from archspan.chat.messages import text_of
from archspan.data.encoder import Encoder
from archspan.rollout.request import Generator, Request
from archspan.rollout.trajectory import Trajectory
from archspan.types import JsonObject

OPENED_REASONING = re.compile(r"(<think>|<\|channel>thought|\[THINK\])\s*\Z")
TAIL_TOKENS = 24  # enough for any of those


@dataclass(frozen=True)
class Reply:
    """Its text is made only if the agent reads it."""

    finish_reason: Literal["stop", "length"]
    _ids: numpy.ndarray = field(repr=False, compare=False)
    _decode: Callable[[], str] = field(repr=False, compare=False)
    _parse: Callable[[], Turn] = field(repr=False, compare=False)

    @cached_property
    def ids(self) -> list[int]:
        return self._ids.tolist()

    @cached_property
    def text(self) -> str:
        """With any special tokens but the one that ended it."""
        return self._decode()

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
    ids: numpy.ndarray
    replies: Messages = field(default_factory=list)


class Conversation:
    def __init__(self, opening: Request, generator: Generator, encoder: Encoder, max_turns: int) -> None:
        self.messages = opening.prompt.messages
        self.task = opening.prompt.task
        self.extra_info: JsonObject = {}  # added to what the reward function is given
        self.turns = 0
        self.finish_reason: FinishReason = "stop"
        self.deadline = asyncio.timeout(None)
        self._opening, self._generator, self._encoder = opening, generator, encoder
        self._max_turns = max_turns
        self._trajectory = Trajectory(opening.prompt)
        self._exchanges: list[_Exchange] = []
        self._last: Reply | None = None  # the turn that the context ends with, but for its replies

    @property
    def room(self) -> int:
        """How many more tokens the response can hold, tool output included."""
        return self._opening.max_new_tokens - self._trajectory.length

    @property
    def is_open(self) -> bool:
        """Whether the model may speak again."""
        return self.room > 0 and self.turns < self._max_turns

    async def generate(self, max_new_tokens: int | None = None) -> Reply:
        if not self.is_open:
            raise RuntimeError("The episode has reached max_new_tokens or max_turns. Check `is_open` first.")
        opening, limit = self._opening, min(self.room, max_new_tokens or self.room)
        request = replace(
            opening,
            prompt=self._trajectory.context,
            max_new_tokens=limit,
            min_new_tokens=min(limit, max(0, opening.min_new_tokens - self._trajectory.length)),
            seed=(*opening.seed, self.turns),
        )
        with self._clock_stopped():
            completion = await self._generator.generate(request)

        if self._last is None or self._exchanges[-1].replies:
            self._exchanges.append(_Exchange(self._prefill(request.prompt.ids), completion.ids))
        else:  # the same turn goes on
            self._exchanges[-1].ids = numpy.concatenate([self._exchanges[-1].ids, completion.ids])
        exchange = self._exchanges[-1]
        self.turns += 1
        self.finish_reason = completion.finish_reason
        self._trajectory.add_sampled(completion)
        end = -1 if completion.finish_reason == "stop" else None
        self._last = Reply(
            completion.finish_reason,
            completion.ids,
            partial(self._encoder.decode, completion.ids[:end], special=True),
            partial(self._parse, exchange.prefill, exchange.ids[:end], self.turns),
        )
        return self._last

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        """Waiting for the sampler is not the agent's time."""
        clock, due = asyncio.get_running_loop().time, self.deadline.when()
        started = clock()
        if due:
            self.deadline.reschedule(None)
        try:
            yield
        finally:
            if due:
                self.deadline.reschedule(due + clock() - started)

    def _prefill(self, context: numpy.ndarray) -> str:
        opened = OPENED_REASONING.search(self._encoder.decode(context[-TAIL_TOKENS:], special=True))
        if not self._exchanges and self.messages and self.messages[-1]["role"] == "assistant":
            words = text_of(self.messages[-1])
            if words.rfind("<think>") > words.rfind("</think>"):
                return "<think>"
        return opened[0] if opened else ""

    def _parse(self, prefill: str, ids: numpy.ndarray, number: int) -> Turn:
        text = self._encoder.decode(ids, special=True)
        return self._encoder.chat.parse(text, prefill, self._opening.prompt.template_kwargs, number)

    def ends_here(self) -> bool:
        """For an agent that has more to say. If the model could not reply, that becomes the finish reason."""
        if not self.is_open:
            self.finish_reason = "max_turns" if self.room > 0 else "length"
        return not self.is_open

    def observe(self, messages: Messages) -> bool:
        """Add tool or user messages, outside the loss. Gives False, and adds nothing, if no reply would fit.

        A turn that `generate` cut off is closed first, also outside the loss.
        """
        if self._last is None or self.ends_here():
            return False
        _check_messages(messages, "observe")
        exchange = self._exchanges[-1]
        replies = [*exchange.replies, *messages]  # a second call adds to the first
        stop_id = int(exchange.ids[-1]) if self._last.finish_reason == "stop" else None
        ids = self._encoder.after_turn(self._opening.prompt, self._last.turn, stop_id, replies)
        if not self._trajectory.follow_with(ids, self._opening.max_new_tokens):
            self.finish_reason = "length"
            return False
        exchange.replies = replies
        return True

    def rewrite(self, messages: Messages) -> bool:
        """Go on with `messages` as the whole chat. Gives False, and changes nothing, if no reply would fit.

        What was sampled so far is still trained, in the context that it was sampled in.
        """
        if self.ends_here():
            return False
        _check_messages(messages, "rewrite", allowed=self.messages)
        context = self._encoder.rewritten(self._opening.prompt, messages)
        if not self._trajectory.switch_to(context, self._opening.max_new_tokens):
            self.finish_reason = "length"
            return False
        if self._exchanges:
            self._exchanges[-1].replies = messages[-1:]
        self._last = None
        return True

    def response_text(self) -> str:
        return self._encoder.decode(self._trajectory.response_ids())

    def own_text(self) -> str:
        """What the model itself said, with any <think> that the template opened for it."""
        return "\n".join(map(self._said, self._exchanges))

    def _said(self, exchange: _Exchange) -> str:
        return exchange.prefill + self._encoder.spoken(exchange.ids)

    def transcript(self) -> Messages:
        """With several turns: the model's, and what was answered to each, as assistant and user messages."""
        if len(self._exchanges) < 2:
            return []
        messages: Messages = []
        for exchange in self._exchanges:
            messages.append({"role": "assistant", "content": self._said(exchange)})
            replies = "\n".join(map(text_of, exchange.replies))
            messages.append({"role": "user", "content": self._encoder.defused(replies)})
        return messages[:-1]

    def episode(self) -> Episode:
        return self._trajectory.episode()


def _check_messages(messages: Messages, method: str, allowed: Messages | None = None) -> None:
    """Only those among `allowed` may hold images."""
    if not messages:
        raise ValueError(f"{method}() needs at least one message.")
    for message in messages:
        content = message.get("content")
        if isinstance(content, list) and message not in (allowed or []):
            if any("text" not in part for part in content):
                raise ValueError(
                    f"{method}() takes only text, so the model would not see this message's other parts."
                )
