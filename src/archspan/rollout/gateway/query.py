"""A request and its answer, apart from the API that carries them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from archspan.chat import Messages, Turn
from archspan.chat.messages import ContentPart, Options
from archspan.types import JsonObject, ToolSchema

MODEL = "policy"  # the name that is listed. A request may give any.
UNCONSTRAINED = "the model is trained on what it samples freely"

TokenLimit = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]
StopStrings = Annotated[list[StopString], Field(max_length=64)]


@dataclass(frozen=True)
class Query:
    messages: Messages  # in OpenAI's form, with each call's arguments as an object
    options: Options  # for the template, with any `tools`
    max_tokens: int | None = None
    stop_strings: Sequence[str] = field(default_factory=list)
    failed_call_ids: Sequence[str] = ()  # of the tool calls whose results are marked as errors


@dataclass(frozen=True)
class Answer:
    turn: Turn
    is_cut_off: bool
    stop_string: str  # that ended it, if one did
    prompt_tokens: int
    completion_tokens: int


class Refusal(Exception):
    """An error for the client, who gets it in the shape of its API."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class ContextFull(Refusal):
    """Frameworks know this error by each API's own words for it."""

    def __init__(self, tokens: int, limit: int, reason: str) -> None:
        super().__init__(reason, param="messages", code="context_length_exceeded")
        self.tokens, self.limit = tokens, max(0, limit)


def unsupported(param: str, reason: str) -> Refusal:
    return Refusal(f"{param} is not supported: {reason}.", param=param, code="unsupported_parameter")


def unknown_key() -> Refusal:
    return Refusal("The API key is wrong, or its episode has ended.", 401, code="invalid_api_key")


class Body(BaseModel):
    """What both APIs' requests have."""

    model_config = ConfigDict(extra="allow")

    model: str = MODEL
    stream: bool | None = None
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] | None = None  # as vLLM and SGLang take it

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as invalid:
            # Of a union's errors, the deepest is about the form that was meant.
            error = max(invalid.errors(include_input=False), key=lambda error: len(error["loc"]))
            param = ".".join(str(part) for part in error["loc"] if "[" not in str(part))[:200]
            raise Refusal(f"{param or 'The body'}: {error['msg']:.300}", param=param or None) from None

    def refuse_others(self, ignored: frozenset[str]) -> None:
        for name, value in (self.model_extra or {}).items():
            if value and name not in ignored:
                raise unsupported(name[:100], "the gateway could not honour it")

    def options(self, tools: list[ToolSchema]) -> Options:
        options: Options = {str(name): value for name, value in (self.chat_template_kwargs or {}).items()}
        return options | {"tools": tools} if tools else options

    def query(self) -> Query:
        raise NotImplementedError

    def reply(self, answer: Answer) -> JsonObject:
        raise NotImplementedError

    def events(self, answer: Answer) -> Iterable[str]:
        """The same as server-sent events."""
        raise NotImplementedError


def tool_schema(name: str, description: str | None, parameters: JsonObject | None) -> ToolSchema:
    function = {
        "name": name,
        "description": description or "",
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    if not isinstance((parameters or {}).get("properties", {}), dict):
        raise Refusal(f"The properties of the tool {name:.100} must be an object.", param="tools")
    return {"type": "function", "function": function}


def content_of(parts: Iterable[str | ContentPart]) -> str | list[ContentPart]:
    """Texts in a row become one, with a line for each. Without an image, that is the whole content."""
    joined: list[ContentPart] = []
    for part in parts:
        if not isinstance(part, str):
            joined.append(part)
        elif joined and "text" in joined[-1]:
            joined[-1]["text"] += f"\n{part}"
        else:
            joined.append({"type": "text", "text": part})
    if all("text" in part for part in joined):
        return joined[0]["text"] if joined else ""
    return joined


def image_part(url: str) -> ContentPart:
    return {"type": "image_url", "image_url": {"url": url}}
