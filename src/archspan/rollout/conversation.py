"""An episode as an agent builds it. Sampled ids are kept as they were drawn, and never encoded again."""

import asyncio
import copy
import math
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from itertools import pairwise

from archspan.batch.episode import Episode
from archspan.batch.summary import FinishReason
from archspan.chat import Messages
from archspan.chat.messages import text_of
from archspan.data.encoder import Encoder
from archspan.rollout.gateway import Gateway, Session
from archspan.rollout.history import Cue, Exchange, History
from archspan.rollout.reply import Reply
from archspan.rollout.request import Generator, Request
from archspan.rollout.tool_use import ToolUse
from archspan.rollout.trajectory import Trajectory
from archspan.types import JsonObject


class Conversation:
    def __init__(
        self,
        opening: Request,
        generator: Generator,
        encoder: Encoder,
        max_turns: int,
        gateway: Gateway | None = None,
    ) -> None:
        # As its group shares them. The agent gets copies, which it may change.
        self.opening_messages, self.row_task = opening.prompt.messages, opening.prompt.task
        self.prompt_text: str | None = None  # if the row gave its prompt as a string; the runner sets it
        self.extra_info: JsonObject = {}  # added to what the reward function is given
        # The same for all samples of a group.
        self.group_seed = zlib.crc32(repr(opening.seed[:-1]).encode()) >> 1
        self.turn_rewards: list[tuple[int, float]] = []  # each at its turn's last token in the response
        self.toolbox_use = ToolUse()  # the calls that a built-in agent or an environment has run
        self._prompt, self._encoder, self._gateway = opening.prompt, encoder, gateway
        self._history = History(opening, generator, encoder, max_turns)
        self._cue = Cue(opening.prompt, self.opening_messages)  # where `generate` goes on
        self._session: Session | None = None
        self._session_lock = threading.Lock()
        self._is_closed = False

    @cached_property
    def messages(self) -> Messages:
        return copy.deepcopy(self.opening_messages)

    @cached_property
    def task(self) -> JsonObject:
        return copy.deepcopy(self.row_task)

    def row(self) -> JsonObject:
        """A copy of all the row's columns."""
        prompt = self.prompt_text or self.opening_messages
        prompts = {self._encoder.config.prompt_key: prompt, "prompt": prompt}
        return copy.deepcopy(self.row_task["extra_info"] | self.row_task | prompts)

    @property
    def base_url(self) -> str:
        """For an OpenAI or Anthropic client. The first agent to read it starts the gateway."""
        return self._require_gateway().base_url

    @property
    def api_key(self) -> str:
        """It names this episode, and ends with it."""
        with self._session_lock:
            if self._session is None:
                if self._is_closed:
                    raise RuntimeError("The episode has ended.")
                self._session = self._require_gateway().open(self._history)
            return self._session.key

    def _require_gateway(self) -> Gateway:
        if self._gateway is None:
            raise RuntimeError("This conversation was made without a gateway.")
        return self._gateway

    @property
    def deadline(self) -> asyncio.Timeout:
        return self._history.deadline

    @deadline.setter
    def deadline(self, deadline: asyncio.Timeout) -> None:
        self._history.deadline = deadline

    @property
    def finish_reason(self) -> FinishReason:
        return self._history.finish_reason

    @finish_reason.setter
    def finish_reason(self, reason: FinishReason) -> None:
        self._history.finish_reason = reason

    @property
    def turns(self) -> int:
        return len(self._history.turn_ends)

    @property
    def room(self) -> int:
        """How many more tokens the response can hold, tool output included."""
        history = self._history
        # An agent that has only used the gateway has no context waiting.
        is_unused = self._cue.context is self._prompt
        return history.room(history.trajectory.prompt if is_unused else self._cue.context)

    @property
    def is_open(self) -> bool:
        """Whether the model may speak again."""
        return self.room > 0 and self._history.has_turns_left

    @property
    def ran_out(self) -> bool:
        """Whether the gateway has refused a request for lack of tokens or turns, at which most agents raise."""
        return bool(self._session and self._session.shortage)

    @property
    def chat(self) -> Messages:
        """The branch that was sampled last, from its first message to the model's last turn."""
        exchanges = self._history.exchanges
        return exchanges[-1].chat() if exchanges else list(self.opening_messages)

    async def generate(self, max_new_tokens: int | None = None) -> Reply:
        if not self.is_open:
            raise RuntimeError("The episode has reached max_new_tokens or max_turns. Check `is_open` first.")
        history = self._history
        cue = self._cue
        if cue.context.images and cue.context.images is not history.trajectory.prompt.images:
            # A request to the gateway has taken the place of the row's prompt.
            cue = history.cue_of(self.opening_messages, self._prompt.template_kwargs)
        room = history.room(cue.context)
        if room <= 0:
            raise RuntimeError(
                "The row's prompt does not fit in what the gateway has left of max_new_tokens."
            )
        if history.waiting:
            raise RuntimeError("generate() takes one turn at a time. Send parallel requests to `base_url`.")
        request = history.request(cue.context, min(room, max_new_tokens or room), seed=(self.turns,))
        with history.sampling():
            completion = await history.generator.generate(request)
        parse = partial(self._encoder.chat.parse, options=self._prompt.template_kwargs, number=self.turns + 1)
        exchange = history.record(cue, completion, parse)
        self._cue = Cue(exchange.context, [], exchange)
        return exchange.reply

    def clock_stopped(self) -> AbstractContextManager[None]:
        """What is done meanwhile does not count against the deadline."""
        return self._history.clock_stopped()

    @contextmanager
    def reporting_work(self, report: Callable[[bool], None]) -> Iterator[None]:
        """`report` hears whether the agent and its tools are at work, rather than the sampler."""
        self._history.on_agents_turn = report
        report(True)
        try:
            yield
        finally:
            self._history.on_agents_turn = None
            report(False)

    def ends_here(self) -> bool:
        """For an agent that has more to say. If the model could not reply, that becomes the finish reason."""
        if not self.is_open:
            self.finish_reason = "max_turns" if self.room > 0 else "length"
        return not self.is_open

    def observe(self, messages: Messages) -> bool:
        """Add tool or user messages, outside the loss. Gives False, and adds nothing, if no reply would fit.

        A turn that `generate` cut off is closed first, also outside the loss.
        """
        last = self._cue.after
        if last is None or self.ends_here():
            return False
        _check_messages(messages, "observe")
        # A second call adds to the first.
        return self._move_to(self._history.cue_after(last, [*self._cue.messages, *messages]))

    def rewrite(self, messages: Messages) -> bool:
        """Go on with `messages` as the whole chat. Gives False, and changes nothing, if no reply would fit.

        What was sampled so far is still trained, in the context that it was sampled in.
        """
        if self.ends_here():
            return False
        _check_messages(messages, "rewrite")
        return self._move_to(self._history.cue_of(list(messages), self._prompt.template_kwargs))

    def begin_with(self, messages: Messages) -> None:
        """Before the first turn: they take the place of the row's prompt, and are no part of the response."""
        _check_messages(messages, "reset")
        history = self._history
        cue = history.cue_of(messages, self._prompt.template_kwargs)
        limit = min(
            self._encoder.config.max_prompt_tokens, history.positions - history.opening.max_new_tokens
        )
        if len(cue.context.ids) > limit:
            raise ValueError(
                f"The episode's opening has {len(cue.context.ids)} tokens. data.max_prompt_tokens, and the model's "
                f"positions less rollout.max_new_tokens, allow {limit:.0f}."
            )
        history.trajectory = Trajectory(cue.context)
        self._cue, self.opening_messages = cue, messages

    def _move_to(self, cue: Cue) -> bool:
        if self._history.room(cue.context) <= 0:
            self.finish_reason = "length"
            return False
        self._cue = cue
        return True

    def reward_turn(self, value: float, turn: int = -1) -> None:
        """Reward one of the model's turns. They count from 0 in the order in which they ended, as in a list."""
        if not math.isfinite(value):
            raise ValueError(f"reward_turn() takes a finite number, not {value}.")
        if not -self.turns <= turn < self.turns:
            raise ValueError(f"reward_turn() has no turn {turn}: the model has spoken {self.turns} times.")
        self.turn_rewards.append((self._history.turn_ends[turn], float(value)))

    def close(self) -> None:
        """Ends the key. Raises any error that a request met and that must end the run."""
        with self._session_lock:
            self._is_closed = True
        if self._session:
            self._require_gateway().end(self._session)

    def response_text(self) -> str:
        return self._encoder.decode(self._history.trajectory.response_ids())

    def own_text(self) -> str:
        """What the model itself said, with any <think> that the template opened for it."""
        return "\n".join(map(self._said, self._history.exchanges))

    def _said(self, exchange: Exchange) -> str:
        return exchange.prefill + self._encoder.spoken(exchange.ids)

    def transcript(self) -> Messages:
        """With several turns: the model's, and what was answered to each, as assistant and user messages."""
        exchanges = self._history.exchanges
        if len(exchanges) < 2:
            return []
        messages: Messages = []
        for exchange, following in pairwise(exchanges):
            replies = following.messages if following.after else following.messages[-1:]
            messages.append({"role": "assistant", "content": self._said(exchange)})
            messages.append(
                {"role": "user", "content": self._encoder.defused("\n".join(map(text_of, replies)))}
            )
        return [*messages, {"role": "assistant", "content": self._said(exchanges[-1])}]

    def tool_use(self) -> ToolUse:
        if self.toolbox_use.calls:
            return self.toolbox_use
        return ToolUse.shown_in(self._history.exchanges, self._history.failed_call_ids)

    def episode(self) -> Episode:
        return self._history.trajectory.episode()


def _check_messages(messages: Messages, method: str) -> None:
    if not messages:
        raise ValueError(f"{method}() needs at least one message.")
