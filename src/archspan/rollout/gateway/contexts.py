"""From a request's messages to what the model reads."""

import asyncio
import base64
import hashlib
from contextlib import suppress
from pathlib import Path

import numpy

from archspan.batch.episode import Prompt
from archspan.chat import Message, Messages
from archspan.chat.messages import ContentPart, Options, text_of
from archspan.data import images
from archspan.errors import UserError, some
from archspan.rollout.gateway.matching import GivenTurns
from archspan.rollout.gateway.query import Refusal, image_part
from archspan.rollout.history import Cue, History
from archspan.types import JsonValue

MAX_RECENT = 256

# Chats that were encoded whole, by their row and their hash. A group's episodes mostly open with the same one.
Recent = dict[tuple[Prompt, bytes], Prompt]


def is_lead(message: Message) -> bool:
    """Whether a chat that ends with this message is for the model to go on with."""
    return message["role"] == "assistant" and not message.get("tool_calls")


class Contexts:
    def __init__(self, history: History, recent: Recent) -> None:
        self.history, self.encoder, self.recent = history, history.encoder, recent
        self.given = GivenTurns()
        self.fetched: dict[str, str] = {}  # data URLs, by address

    async def with_images(self, messages: Messages) -> Messages:
        """Each image as a data URL."""
        return [
            message
            if isinstance(message["content"], str)
            else message | {"content": [await self._fetch(part) for part in message["content"]]}
            for message in messages
        ]

    async def _fetch(self, part: ContentPart) -> ContentPart:
        if "image_url" not in part or (url := part["image_url"]["url"]).startswith("data:"):
            return part
        if not url.startswith(("http://", "https://")):
            raise Refusal("An image must be a data: URL. Files are not read.", param="messages")
        if url not in self.fetched:
            image = await asyncio.to_thread(images.reference, url, Path(), self.encoder.config)
            self.fetched[url] = f"data:image/*;base64,{base64.b64encode(images.read_bytes(image)).decode()}"
        return image_part(self.fetched[url])

    def cue(self, messages: Messages, options: Options, keys: list[bytes]) -> Cue:
        if is_lead(messages[-1]):
            return self._within_turn(messages, options, keys) or self._whole(messages, options)
        return self._after_turn(messages, keys) or self._whole(messages, options)

    def _after_turn(self, messages: Messages, keys: list[bytes]) -> Cue | None:
        """If the last of the assistant's turns is one that was sampled, and all before it is as it was then."""
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns or turns[-1] == len(messages) - 1:
            return None
        last = turns[-1]
        if given := self.given.find(keys[last], messages[last]):
            replies = _with_sampled_ids(messages[last + 1 :], messages[last], given.exchange.reply.message())
            with suppress(UserError):  # the template moves one of them to the start
                return self.history.cue_after(given.exchange, self._defused(replies))
        return None

    def _within_turn(self, messages: Messages, options: Options, keys: list[bytes]) -> Cue | None:
        """The last message is a turn that was cut off, or words that the client has written for the model."""
        lead = self._defused(messages[-1])
        given = self.given.find(keys[-2], messages[-1])
        if given and given.exchange.stop_id is None and not given.stop_string and text_of(lead).strip():
            exchange = given.exchange
            asked = exchange.messages[:-1] if given.lead else exchange.messages
            return Cue(exchange.context, [*asked, lead], exchange.after)
        cue = self._after_turn(messages[:-1], keys)
        if cue is None or self.encoder.chat.prefill(options):
            return None
        ids = numpy.array(self.encoder.tokenize([text_of(lead)])[0], dtype=numpy.int32)
        return Cue(cue.context.followed_by(ids), [*cue.messages, lead], cue.after)

    def _whole(self, messages: Messages, options: Options) -> Cue:
        row = self.history.opening.prompt
        key = (row, hashlib.sha256(repr((messages, options)).encode()).digest())
        if context := self.recent.get(key):
            return Cue(context, context.messages)
        messages, options = self._defused(messages), self._defused(options)
        self._check_shown(messages, options)
        context = self.history.cue_of(messages, options).context
        if not row.has_images and not context.has_images:  # they would take too much memory
            self.recent[key] = context
        if len(self.recent) > MAX_RECENT:
            del self.recent[next(iter(self.recent))]
        return Cue(context, messages)

    def _check_shown(self, messages: Messages, options: Options) -> None:
        texts = [message | {"content": text_of(message)} for message in messages]
        dropped = self.encoder.chat.prompt(texts, options).dropped
        if lost := sorted(name for name in dropped if name.endswith(("messages", "tools", "tool calls"))):
            raise Refusal(f"The model's chat template drops {some(lost)}. Set data.chat_template.")
        if options.get("tools"):
            self.encoder.chat.check_tools()

    def _defused(self, value: JsonValue) -> JsonValue:
        """Wherever a client spells a special token, it stays text."""
        if isinstance(value, str):
            return self.encoder.defused(value)
        if isinstance(value, list):
            return [self._defused(item) for item in value]
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        return value


def _with_sampled_ids(replies: Messages, echo: Message, sampled: Message) -> Messages:
    """A client may have given the calls ids of its own."""
    pairs = zip(echo.get("tool_calls", ()), sampled.get("tool_calls", ()), strict=True)
    ids = {echoed["id"]: call["id"] for echoed, call in pairs}
    return [
        reply | {"tool_call_id": ids[reply["tool_call_id"]]} if reply.get("tool_call_id") in ids else reply
        for reply in replies
    ]
