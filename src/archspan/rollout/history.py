"""The turns of an episode and its limits, whether the agent asks for them itself or through the gateway."""

import asyncio
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy

from archspan.batch.episode import Prompt
from archspan.batch.summary import FinishReason
from archspan.chat import Messages, Turn
from archspan.chat.messages import Options, text_of
from archspan.data.encoder import Encoder
from archspan.data.later_messages import later_messages
from archspan.modeling.rope import fixed_up_to, max_positions
from archspan.rollout.reply import Reply
from archspan.rollout.request import Completion, Generator, Request
from archspan.rollout.trajectory import Trajectory

OPENED_REASONING = re.compile(r"(<think>|<\|channel>thought|\[THINK\])\s*\Z")
TAIL_TOKENS = 24  # enough for any of those


@dataclass(frozen=True, eq=False)
class Cue:
    """A place where the model may speak."""

    context: Prompt
    messages: Messages  # those since `after`, or the whole chat. With none, that turn goes on.
    after: "Exchange | None" = None


@dataclass(frozen=True, eq=False)
class Exchange:
    """One of the model's turns, and the messages that it answers."""

    after: "Exchange | None"
    messages: Messages
    prefill: str  # the start of reasoning that was written for the model
    ids: numpy.ndarray
    reply: Reply
    context: Prompt  # up to its last token

    @property
    def stop_id(self) -> int | None:
        return int(self.ids[-1]) if self.reply.finish_reason == "stop" else None

    def branch(self) -> "list[Exchange]":
        """The turns that lead to this one, and itself."""
        backwards = [self]
        while earlier := backwards[-1].after:
            backwards.append(earlier)
        return backwards[::-1]

    def chat(self) -> Messages:
        return [message for turn in self.branch() for message in (*turn.messages, turn.reply.message())]


class History:
    """It is made and changed on the agents' event loop."""

    def __init__(self, opening: Request, generator: Generator, encoder: Encoder, max_turns: int) -> None:
        self.opening, self.generator, self.encoder, self.max_turns = opening, generator, encoder, max_turns
        self.loop, self.thread_id = asyncio.get_running_loop(), threading.get_ident()
        self.deadline = asyncio.timeout(None)
        self.trajectory = Trajectory(opening.prompt)
        self.exchanges: list[Exchange] = []  # in the order in which they ended
        self.turn_ends: list[int] = []  # the index in the response of each turn's last token
        self.finish_reason: FinishReason = "stop"
        self.waiting = 0  # turns that are being sampled
        self.failed_call_ids: set[str] = set()  # of tool calls, as the gateway's client has marked them
        self.on_agents_turn: Callable[[bool], None] | None = None  # hears whether no turn is being sampled
        self._clock_stops = 0
        self._time_left: float | None = None

    @property
    def positions(self) -> float:
        """The longest sequence that the model can read."""
        config = self.encoder.model_config.get_text_config()
        return min(max_positions(config), fixed_up_to(config))

    @property
    def has_turns_left(self) -> bool:
        return len(self.turn_ends) + self.waiting < self.max_turns

    def room(self, context: Prompt) -> int:
        """How many tokens may be sampled in this context."""
        return self.opening.max_new_tokens - self.trajectory.length_with(context)

    def cue_after(self, exchange: Exchange, replies: Messages) -> Cue:
        """It goes on from the sampled ids. Only the replies are rendered and encoded."""
        context = exchange.context
        piece = later_messages(self.encoder).continuation(
            context, exchange.reply.turn, exchange.stop_id, replies
        )
        return Cue(context.joined(piece), replies, exchange)

    def cue_of(self, messages: Messages, options: Options) -> Cue:
        """A whole chat, with these arguments for its template."""
        row = replace(self.opening.prompt, template_kwargs=options)
        return Cue(later_messages(self.encoder).rewritten(row, messages), messages)

    def request(self, context: Prompt, max_new_tokens: int, seed: tuple[int, ...]) -> Request:
        still_needed = self.opening.min_new_tokens - self.trajectory.length_with(context)
        return replace(
            self.opening,
            prompt=context,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min(max_new_tokens, max(0, still_needed)),
            seed=(*self.opening.seed, *seed),
            routes_from=self.trajectory.routed_length(context),
        )

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Holds a turn. Waiting for the sampler is not the agent's time."""
        self._count_waiting(1)
        try:
            with self.clock_stopped():
                yield
        finally:
            self._count_waiting(-1)

    def _count_waiting(self, change: int) -> None:
        self.waiting += change
        if self.on_agents_turn:
            self.on_agents_turn(not self.waiting)

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Stops may overlap, and the clock runs again after the last."""
        self._clock_stops += 1
        if self._clock_stops == 1:
            due = self.deadline.when()
            self._time_left = None if due is None else due - self.loop.time()
            self._reschedule(None)
        try:
            yield
        finally:
            self._clock_stops -= 1
            if not self._clock_stops and self._time_left is not None:
                self._reschedule(self.loop.time() + self._time_left)

    def _reschedule(self, due: float | None) -> None:
        with suppress(RuntimeError):  # the agent has ended, or has no deadline
            self.deadline.reschedule(due)

    def record(self, cue: Cue, completion: Completion, parse: Callable[[str, str], Turn]) -> Exchange:
        """`parse` takes the turn's text and its prefill, and is called only if the turn is read."""
        after, messages, ids = cue.after, cue.messages, completion.ids
        if after and not messages:  # the same turn goes on
            prefill, ids = after.prefill, numpy.concatenate([after.ids, ids])
            if after in self.exchanges:
                self.exchanges.remove(after)
            messages = after.messages
            after = after.after
        else:
            prefill = self._prefill(cue)
        end = -1 if completion.finish_reason == "stop" else None
        decode = partial(self.encoder.decode, special=True)
        reply = Reply(
            completion.finish_reason,
            completion.ids,
            partial(decode, completion.ids[:end]),
            lambda: parse(decode(ids[:end]), prefill),
        )
        exchange = Exchange(
            after, messages, prefill, ids, reply, self.trajectory.add(cue.context, completion)
        )
        # One array serves a whole branch, or memory would be quadratic in its turns.
        for earlier in exchange.branch()[:-1]:
            earlier.context.ids = exchange.context.ids[: len(earlier.context.ids)]
        self.exchanges.append(exchange)
        self.turn_ends.append(self.trajectory.length - 1)
        self.finish_reason = completion.finish_reason
        return exchange

    def _prefill(self, cue: Cue) -> str:
        if cue.messages and cue.messages[-1]["role"] == "assistant":
            words = text_of(cue.messages[-1])
            if words.rfind("<think>") > words.rfind("</think>"):
                return "<think>"
        opened = OPENED_REASONING.search(self.encoder.decode(cue.context.ids[-TAIL_TOKENS:], special=True))
        return opened[0] if opened else ""
