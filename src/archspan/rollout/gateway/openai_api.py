"""OpenAI's chat completions."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from archspan.chat import Message, ToolCall
from archspan.chat.messages import ContentPart
from archspan.rollout.gateway.query import (
    UNCONSTRAINED,
    Answer,
    Body,
    ContextFull,
    Query,
    Refusal,
    StopString,
    StopStrings,
    TokenLimit,
    content_of,
    image_part,
    tool_schema,
    unsupported,
)
from archspan.types import JsonObject

# The run's own sampling holds whatever these ask.
SAMPLING = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "reasoning_effort",
    "verbosity",
}
BOOKKEEPING = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}
IGNORED = frozenset(SAMPLING | BOOKKEEPING)


class Text(BaseModel):
    type: Literal["text"]
    text: str

    def part(self) -> str:
        return self.text


class Address(BaseModel):
    url: str


class Image(BaseModel):
    type: Literal["image_url"]
    image_url: Address | str

    def part(self) -> ContentPart:
        return image_part(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class RowImage(BaseModel):
    """As it stands in `conversation.messages`."""

    type: Literal["image"]
    image: None = None

    def part(self) -> ContentPart:
        return {"type": "image"}


class Arguments(BaseModel):
    name: str
    arguments: str | JsonObject | None = None


class Call(BaseModel):
    id: str | None = None
    function: Arguments

    def call(self) -> ToolCall:
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                arguments = ""
        if not isinstance(arguments, dict):
            raise Refusal("A tool call's arguments must be a JSON object.", param="messages")
        return ToolCall(self.function.name, arguments, self.id or "")


class ChatMessage(BaseModel):
    """Clients send back whatever fields they were given, so others are passed over."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[Text | Image | RowImage, Field(discriminator="type")]] | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        content = self.content or ""
        message: Message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else content_of(part.part() for part in content),
        }
        if self.role == "assistant" and self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.role == "assistant" and self.tool_calls:
            message["tool_calls"] = [call.call().as_dict() for call in self.tool_calls]
        if self.role == "tool" and self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        return message


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatCompletion(Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    tools: list[Tool] | None = None
    tool_choice: str | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: StopString | StopStrings | None = None
    stream_options: StreamOptions | None = None
    response_format: JsonObject | None = None
    modalities: list[Literal["text"]] | None = None
    n: int | None = None

    def query(self) -> Query:
        self.refuse_others(IGNORED)
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools or ()]
        if self.tool_choice not in (None, "auto", "none"):
            raise unsupported("tool_choice", f"{UNCONSTRAINED}, so only auto and none can be honoured")
        if self.parallel_tool_calls is False and functions:
            raise unsupported("parallel_tool_calls", f"{UNCONSTRAINED}, so it may make several calls")
        if self.response_format not in (None, {"type": "text"}):
            raise unsupported("response_format", f"{UNCONSTRAINED}, so ask for the format in the prompt")
        if self.n not in (None, 1):
            raise unsupported("n", "send the request several times instead")
        return Query(
            [message.message() for message in self.messages],
            self.options([tool_schema(tool.name, tool.description, tool.parameters) for tool in functions]),
            self.max_completion_tokens or self.max_tokens,
            [self.stop] if isinstance(self.stop, str) else self.stop or [],
        )

    def _heading(self, kind: str) -> JsonObject:
        completion_id = f"chatcmpl-{secrets.token_hex(12)}"
        return {"id": completion_id, "object": kind, "created": int(time.time()), "model": self.model}

    def reply(self, answer: Answer) -> JsonObject:
        turn = answer.turn
        message: Message = {"role": "assistant", "content": turn.content, "refusal": None}
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
        if turn.tool_calls:
            message |= {"content": turn.content or None, "tool_calls": list(map(_call, turn.tool_calls))}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(answer)}
        return self._heading("chat.completion") | {"choices": [choice], "usage": _usage(answer)}

    def events(self, answer: Answer) -> Iterator[str]:
        heading, turn = self._heading("chat.completion.chunk"), answer.turn

        def chunk(delta: JsonObject, finish_reason: str | None = None) -> str:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
            return f"data: {json.dumps(heading | {'choices': [choice]})}\n\n"

        yield chunk({"role": "assistant", "content": ""})
        if turn.reasoning:
            yield chunk({"reasoning_content": turn.reasoning})
        if turn.content:
            yield chunk({"content": turn.content})
        for index, call in enumerate(turn.tool_calls):
            yield chunk({"tool_calls": [{"index": index} | _call(call)]})
        yield chunk({}, _finish_reason(answer))
        if self.stream_options and self.stream_options.include_usage:
            yield f"data: {json.dumps(heading | {'choices': [], 'usage': _usage(answer)})}\n\n"
        yield "data: [DONE]\n\n"


def _call(call: ToolCall) -> JsonObject:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _finish_reason(answer: Answer) -> str:
    if answer.is_cut_off:
        return "length"
    return "tool_calls" if answer.turn.tool_calls else "stop"


def _usage(answer: Answer) -> JsonObject:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }


def error(refusal: Refusal) -> JsonObject:
    message = str(refusal)
    if isinstance(refusal, ContextFull):
        message = (
            f"This model's maximum context length is {refusal.limit} tokens. "
            f"However, your messages resulted in {refusal.tokens} tokens. {message}"
        )
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}}
