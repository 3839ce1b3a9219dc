"""One of the model's turns, as an agent gets it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy

from archspan.chat import Message, ToolCall, Turn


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

    def message(self) -> Message:
        """In OpenAI's form, but with each call's arguments as an object, as chat templates take them."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if calls := [call.as_dict() for call in self.tool_calls if call.error is None]:
            message["tool_calls"] = calls
        return message
