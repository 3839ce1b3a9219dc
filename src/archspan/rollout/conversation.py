"""An episode as an agent builds it. Sampled ids are kept as they were drawn, and never encoded again."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from archspan.data.encoder import Encoder, Messages
from archspan.data.turns import reply_ids
from archspan.episode import Episode
from archspan.rollout.backend import Backend
from archspan.rollout.request import Request


@dataclass(frozen=True)
class Reply:
    text: str  # with any special tokens but the one that ended it
    ids: list[int]
    finish_reason: Literal["stop", "length"]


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
        self._finish_reason: Literal["stop", "length"] = "stop"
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
            opening = replace(opening, prompt=replace(opening.prompt, ids=opening.prompt.ids + self._ids))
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

        self.turns += 1
        self._finish_reason = completion.finish_reason
        self._extend(completion.ids, 1, completion.logprobs)
        spoken = completion.ids[:-1] if completion.finish_reason == "stop" else completion.ids
        return Reply(self._encoder.decode(spoken, special=True), completion.ids, completion.finish_reason)

    def observe(self, messages: Messages) -> bool:
        """Add tool or user messages, outside the loss. Gives False, and adds nothing, if no reply would fit."""
        if self._finish_reason != "stop" or not self.turns:
            return False
        ids = reply_ids(self._encoder, messages, self._opening.prompt.template_kwargs)
        if not self.is_open or len(ids) >= self.room:
            self._finish_reason = "length"
            return False
        self._extend(ids, 0, [0.0] * len(ids))
        return True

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
            turns=self.turns,
            per_token={"rollout_logprobs": torch.tensor(self._logprobs[:end])},
        )
