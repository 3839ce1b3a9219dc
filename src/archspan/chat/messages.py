"""What a chat is made of."""

import re
from dataclasses import dataclass, field

from archspan.errors import UserError
from archspan.types import JsonObject

# In OpenAI's form: `role`, `content` (text, or a list of parts), and maybe `tool_calls` or reasoning.
# A row may add any key that its template reads.
Message = JsonObject
Messages = list[Message]
ContentPart = JsonObject  # {"type": "text", "text": ...} or {"type": "image"}
Options = JsonObject  # a template's further arguments, such as `tools`

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read
INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: JsonObject = field(default_factory=dict)
    id: str = ""
    error: str | None = None  # why it could not be read

    def as_dict(self) -> JsonObject:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


@dataclass(frozen=True)
class Turn:
    """What the model said."""

    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


def call_id(turn: int, index: int) -> str:
    """Nine letters and digits, which is all that Mistral's templates accept."""
    return f"c{turn % 10**5:05d}{index % 10**3:03d}"


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def is_trained(message: Message) -> bool:
    """An assistant's turn is, unless its `weight` or `loss_mask` is 0."""
    flags = [message[key] for key in ("weight", "loss_mask") if message.get(key) is not None]
    if any(flag not in (0, 1) for flag in flags):
        raise UserError(f"a turn's weight or loss_mask must be 0 or 1, not {flags!r:.40}.")
    return all(flags)
