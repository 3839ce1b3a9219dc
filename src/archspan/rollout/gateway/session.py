"""One episode's side of the gateway. Its requests are answered on the agents' event loop."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from archspan.batch.episode import Prompt
from archspan.batch.summary import FinishReason
from archspan.chat import Turn
from archspan.chat.messages import Options, text_of
from archspan.errors import RunError, UserError
from archspan.rollout.activity import current_activity
from archspan.rollout.gateway import stops
from archspan.rollout.gateway.contexts import Contexts, Recent, is_lead
from archspan.rollout.gateway.matching import Given, chat_keys
from archspan.rollout.gateway.query import Answer, ContextFull, Query, Refusal, unknown_key
from archspan.rollout.history import Cue, History
from archspan.rollout.trajectory import Trajectory

# Text is not even tokenized if it has more characters than this for each token that could fit.
MOST_CHARS_PER_TOKEN = 32
ALWAYS_TOKENIZED_CHARS = 2**18


class Session:
    def __init__(self, history: History, recent: Recent, positions: float) -> None:
        self.history, self.encoder, self.positions = history, history.encoder, positions
        self.key = f"sk-{secrets.token_urlsafe(32)}"
        self.activity = current_activity()  # the agent's
        self.contexts = Contexts(history, recent)
        self.repeats: Counter[bytes] = Counter()  # how often each chat has been sent
        self.shortage: FinishReason | None = None  # for which the latest request was refused
        self.failure: RunError | UserError | None = None  # the back end's
        self.tasks: set[asyncio.Task[object]] = set()
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        for task in self.tasks:
            task.cancel()
        if self.shortage:
            self.history.finish_reason = self.shortage
        if self.failure:
            raise self.failure

    @contextmanager
    def _ending_with_episode(self) -> Iterator[None]:
        task = asyncio.current_task()
        if self.is_closed or task is None:
            raise unknown_key()
        self.tasks.add(task)
        try:
            yield
        finally:
            self.tasks.remove(task)

    async def count_tokens(self, query: Query) -> int:
        with self._ending_with_episode():
            cue, _ = await self._read(query)
            return len(cue.context.ids)

    async def answer(self, query: Query) -> Answer:
        with self._ending_with_episode():
            try:
                return await self._answer(query)
            except ContextFull:
                self.shortage = "length" if self.history.has_turns_left else "max_turns"
                self.history.finish_reason = self.shortage
                raise

    async def _read(self, query: Query) -> tuple[Cue, list[bytes]]:
        self._check_characters(query)
        row = self.history.opening.prompt
        options = {name: value for name, value in row.template_kwargs.items() if name != "tools"}
        options |= query.options
        keys = chat_keys(query.messages, options)
        try:
            return self.contexts.cue(await self.contexts.with_images(query.messages), options, keys), keys
        except UserError as error:
            raise Refusal(f"The messages cannot be used: {error}", param="messages") from None

    def _check_characters(self, query: Query) -> None:
        """Encoding megabytes would hold up every other episode."""
        most = self.encoder.config.max_prompt_tokens + self.history.opening.max_new_tokens
        characters = len(repr(query.options))
        for message in query.messages:
            # Each message takes a token at the least.
            characters += MOST_CHARS_PER_TOKEN + len(text_of(message))
            characters += len(message.get("reasoning_content", "")) + len(str(message.get("tool_calls", "")))
        if characters > max(ALWAYS_TOKENIZED_CHARS, MOST_CHARS_PER_TOKEN * most):
            reason = "That is an estimate. The limit is data.max_prompt_tokens plus rollout.max_new_tokens."
            raise ContextFull(characters // 4, most, reason)

    async def _answer(self, query: Query) -> Answer:
        history = self.history
        cue, keys = await self._read(query)
        context = cue.context
        if not history.has_turns_left:
            reason = f"The episode has had its {history.max_turns} turns, by rollout.max_turns."
            raise ContextFull(len(context.ids), 0, reason)
        if not history.turn_ends and not history.waiting:
            self._open_with(context)
        room = self._room(context)
        self.shortage = None
        history.failed_call_ids.update(query.failed_call_ids)

        # What is drawn depends on what is asked, and not on the order in which parallel requests arrive.
        repeat, name = self.repeats[keys[-1]], int.from_bytes(keys[-1][:6])
        self.repeats[keys[-1]] += 1
        limit = min(room, query.max_tokens or room)
        try:
            with history.sampling():
                completion, stop_string = await stops.sample(
                    history, context, limit, (name, repeat), query.stop_strings
                )
        except (RunError, UserError) as error:
            self.failure = error
            raise
        if not len(completion.ids):
            raise ContextFull(len(context.ids), len(context.ids) - 1, "The server's context is full.")
        # Parallel requests are each given all of the room, and those that end first take it.
        room = self._room(context)
        if len(completion.ids) > room:
            completion, stop_string = completion.cut(room), ""

        lead = text_of(query.messages[-1]) if is_lead(query.messages[-1]) else ""
        parse = partial(self._parse, context.template_kwargs, name + repeat, stop_string, bool(lead))
        exchange = history.record(cue, completion, parse)
        if stop_string:
            history.finish_reason = "stop"
        given = Given(exchange, repeat, stop_string)
        self.contexts.given.add(keys[-1], given)
        if lead:  # it may come back as one message with the client's own words
            self.contexts.given.add(keys[-2], replace(given, lead=lead))
        is_cut_off = history.finish_reason == "length"
        return Answer(exchange.reply.turn, is_cut_off, stop_string, len(context.ids), len(completion.ids))

    def _open_with(self, context: Prompt) -> None:
        """The first request takes the place of the row's prompt, which the model may never read."""
        limit = self.encoder.config.max_prompt_tokens
        if len(context.ids) > limit:
            reason = "An episode's first request is its prompt. Raise data.max_prompt_tokens."
            raise ContextFull(len(context.ids), limit, reason)
        self.history.trajectory = Trajectory(context)

    def _room(self, context: Prompt) -> int:
        tokens, room = len(context.ids), self.history.room(context)
        if tokens >= self.positions:
            raise ContextFull(tokens, int(self.positions) - 1, "The model has no more positions.")
        if room <= 0:
            reason = (
                "All that an episode adds to its first request, in the model's words or the agent's, must fit "
                f"in rollout.max_new_tokens ({self.history.opening.max_new_tokens})."
            )
            raise ContextFull(tokens, tokens + room - 1, reason)
        return int(min(room, self.positions - tokens))

    def _parse(
        self, options: Options, number: int, stop_string: str, goes_on: bool, text: str, prefill: str
    ) -> Turn:
        """A call stays text if it cannot be read, or if the request has no tools."""
        chat = self.encoder.chat
        if stop_string:
            text = text.partition(stop_string)[0]
        turn = chat.parse(text, prefill, options, number) if options.get("tools") else None
        if turn is None or any(call.error is not None for call in turn.tool_calls):
            turn = chat.parse_words(text, prefill)
        if goes_on and text.strip() == turn.content:  # the space after the client's last word matters
            return replace(turn, content=text)
        return turn
