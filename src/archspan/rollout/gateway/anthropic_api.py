"""Anthropic's messages."""

import json
import secrets
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from archspan.chat import Message, Messages, ToolCall
from archspan.chat.messages import ContentPart
from archspan.rollout.gateway.query import (
    UNCONSTRAINED,
    Answer,
    Body,
    ContextFull,
    Query,
    Refusal,
    StopStrings,
    TokenLimit,
    content_of,
    image_part,
    tool_schema,
    unsupported,
)
from archspan.types import JsonObject

# The run's own sampling holds whatever these ask.
SAMPLING = {"temperature", "top_p", "top_k"}
BOOKKEEPING = {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"}
IGNORED = frozenset(SAMPLING | BOOKKEEPING)
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}


class Text(BaseModel):
    type: Literal["text"]
    text: str

    def part(self) -> str:
        return self.text


class Encoded(BaseModel):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class Address(BaseModel):
    type: Literal["url"]
    url: str


class Image(BaseModel):
    type: Literal["image"]
    source: Annotated[Encoded | Address, Field(discriminator="type")]

    def part(self) -> ContentPart:
        return image_part(self.source.url)


class Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Text | Image, Field(discriminator="type")]] | None = None
    is_error: bool | None = None

    def message(self) -> Message:
        content = self.content or ""
        return {
            "role": "tool",
            "content": content if isinstance(content, str) else content_of(block.part() for block in content),
            "tool_call_id": self.tool_use_id,
        }


Block = Annotated[Text | Image | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


class InputMessage(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]

    def messages(self) -> Messages:
        """Each tool result is a message of its own."""
        blocks = self.content
        if isinstance(blocks, str):
            return [{"role": self.role, "content": blocks}]
        parts = [block.part() for block in blocks if isinstance(block, Text | Image)]
        message: Message = {"role": self.role, "content": content_of(parts)}
        results = [block.message() for block in blocks if isinstance(block, ToolResult)]
        calls = [
            ToolCall(block.name, block.input, block.id) for block in blocks if isinstance(block, ToolUse)
        ]
        if (calls and self.role != "assistant") or (results and self.role != "user"):
            raise Refusal("tool_use blocks are the assistant's, and tool_result blocks the user's.")
        if reasoning := "".join(block.thinking for block in blocks if isinstance(block, Thinking)):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [call.as_dict() for call in calls]
        return results if results and not parts else [*results, message]


class Tool(BaseModel):
    type: Literal["custom"] | None = None  # the others run on Anthropic's servers, or have no schema
    name: str
    description: str | None = None
    input_schema: JsonObject


class Choice(BaseModel):
    type: str
    disable_parallel_tool_use: bool | None = None


class CreateMessage(Body):
    messages: Annotated[list[InputMessage], Field(min_length=1)]
    system: str | list[Text] | None = None
    tools: list[Tool] | None = None
    tool_choice: Choice | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings | None = None
    thinking: JsonObject | None = None
    output_config: JsonObject | None = None

    def query(self) -> Query:
        self.refuse_others(IGNORED)
        choice = self.tool_choice or Choice(type="auto")
        tools = [] if choice.type == "none" else self.tools or []
        if choice.type not in ("auto", "none"):
            raise unsupported("tool_choice", f"{UNCONSTRAINED}, so only auto and none can be honoured")
        if choice.disable_parallel_tool_use and tools:
            raise unsupported("disable_parallel_tool_use", f"{UNCONSTRAINED}, so it may make several calls")
        if (self.output_config or {}).get("format"):
            raise unsupported("output_config.format", f"{UNCONSTRAINED}, so ask for the format in the prompt")
        messages = [message for given in self.messages for message in given.messages()]
        if system := self.system:
            text = system if isinstance(system, str) else content_of(block.text for block in system)
            messages.insert(0, {"role": "system", "content": text})
        schemas = [tool_schema(tool.name, tool.description, tool.input_schema) for tool in tools]
        blocks = (
            block for given in self.messages if isinstance(given.content, list) for block in given.content
        )
        failed = [block.tool_use_id for block in blocks if isinstance(block, ToolResult) and block.is_error]
        return Query(messages, self.options(schemas), self.max_tokens, self.stop_sequences or [], failed)

    def _blocks(self, answer: Answer) -> list[JsonObject]:
        turn = answer.turn
        blocks: list[JsonObject] = []
        # A client that has not asked for reasoning takes the first block for the text.
        if turn.reasoning and self.thinking and self.thinking.get("type") != "disabled":
            blocks.append({"type": "thinking", "thinking": turn.reasoning, "signature": ""})
        if turn.content or not turn.tool_calls:
            blocks.append({"type": "text", "text": turn.content})
        for call in turn.tool_calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        return blocks

    def reply(self, answer: Answer) -> JsonObject:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": self._blocks(answer),
            "stop_reason": _stop_reason(answer),
            "stop_sequence": answer.stop_string or None,
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens},
        }

    def events(self, answer: Answer) -> Iterator[str]:
        whole = self.reply(answer)
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        nothing_yet = {"content": [], "usage": whole["usage"] | {"output_tokens": 0}} | dict.fromkeys(ending)
        yield _event("message_start", message=whole | nothing_yet)
        for index, block in enumerate(whole["content"]):
            kind = block["type"]
            if kind == "tool_use":
                empty = block | {"input": {}}
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            else:
                empty = block | {kind: ""}
                delta = {"type": f"{kind}_delta", kind: block[kind]}
            yield _event("content_block_start", index=index, content_block=empty)
            yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=ending, usage=whole["usage"])
        yield _event("message_stop")


def _event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def _stop_reason(answer: Answer) -> str:
    if answer.is_cut_off:
        return "max_tokens"
    if answer.turn.tool_calls:
        return "tool_use"
    return "stop_sequence" if answer.stop_string else "end_turn"


def error(refusal: Refusal) -> JsonObject:
    message = str(refusal)
    if isinstance(refusal, ContextFull):
        message = f"prompt is too long: {refusal.tokens} tokens > {refusal.limit} maximum. {message}"
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
