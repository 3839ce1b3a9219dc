"""How many tools an episode called, and which calls failed."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Self

from archspan.chat import Message
from archspan.chat.messages import text_of
from archspan.rollout.history import Exchange

# The toolbox words every failure so, and so do many tools and agents.
FAILURE = re.compile(r"\s*(Error\b|An error occurred)")
ERROR_CHARS = 120


@dataclass
class ToolUse:
    calls: int = 0
    errors: list[str] = field(default_factory=list)  # the start of each one's text

    def add(self, result: Message, is_error: bool = False) -> None:
        text = text_of(result)
        self.calls += 1
        if is_error or FAILURE.match(text):
            self.errors.append(text.strip().partition("\n")[0][:ERROR_CHARS])

    @classmethod
    def shown_in(cls, exchanges: Sequence[Exchange], failed_ids: Collection[str]) -> Self:
        """For an agent that runs its tools itself. Only the results that reached the model are known."""
        use = cls()
        for result in _results(exchanges):
            use.add(result, is_error=result.get("tool_call_id") in failed_ids)
        return use


def _results(exchanges: Sequence[Exchange]) -> Iterator[Message]:
    def is_result(message: Message) -> bool:
        return bool(message["role"] == "tool")

    # Any in the first turn's messages are part of the prompt.
    for exchange in exchanges[1:]:
        if exchange.after:
            yield from filter(is_result, exchange.messages)
        else:  # a rewritten chat repeats the earlier ones
            yield from takewhile(is_result, reversed(exchange.messages))
