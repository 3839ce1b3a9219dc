"""Finds the sampled turn that a request goes on from, although clients change a message as they send it back."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass

from archspan.chat import Message, Messages
from archspan.chat.messages import INLINE_REASONING, Options, text_of
from archspan.rollout.history import Exchange


def chat_keys(messages: Messages, options: Options) -> list[bytes]:
    """A name for each start of the chat, from the empty one on. Reasoning and the calls' ids play no part."""
    digest = hashlib.sha256(json.dumps(options, sort_keys=True).encode())
    keys = [digest.digest()]
    call_numbers: dict[str, int] = {}
    for message in messages:
        if message["role"] == "assistant":
            calls = message.get("tool_calls", ())
            call_numbers = {call["id"]: number for number, call in enumerate(calls)}
            text, others = _words(message), [call["function"] for call in calls]
        elif isinstance(message["content"], str):
            text, others = message["content"], []
        else:
            text, others = "", message["content"]
        answered = call_numbers.get(message.get("tool_call_id", ""))
        digest.update(f"{message['role']} {answered} {len(text)} {text}".encode(errors="replace"))
        if others:
            digest.update(json.dumps(others, sort_keys=True).encode())
        keys.append(digest.digest())
    return keys


def _words(message: Message) -> str:
    text = text_of(message)
    inline = INLINE_REASONING.match(text)
    return text[inline.end() if inline else 0 :].strip()


@dataclass(frozen=True)
class Given:
    """A turn that a client has had."""

    exchange: Exchange
    repeat: int  # how often its request had been sent before
    stop_string: str
    lead: str = ""  # the words that the client had written for the model

    def is_echoed_by(self, message: Message) -> bool:
        turn = self.exchange.reply.turn
        calls = [call["function"] for call in message.get("tool_calls", ())]
        if calls != [call.as_dict()["function"] for call in turn.tool_calls]:
            return False
        words, said = _squeezed(_words(message)), _squeezed(self.lead + turn.content)
        if calls and not words:  # some clients keep only the calls
            return True
        return words in (said, said + _squeezed(self.stop_string))

    def likeness(self, message: Message) -> tuple[bool, bool, int]:
        """Tells apart turns that read alike."""
        turn = self.exchange.reply.turn
        ids = [call["id"] for call in message.get("tool_calls", ())]
        has_same_ids = ids == [call.id for call in turn.tool_calls]
        return has_same_ids, message.get("reasoning_content", "") == turn.reasoning, self.repeat


def _squeezed(text: str) -> str:
    return "".join(text.split())


class GivenTurns:
    def __init__(self) -> None:
        self.by_key: dict[bytes, list[Given]] = defaultdict(list)  # of the chat that each answers

    def add(self, key: bytes, given: Given) -> None:
        self.by_key[key].append(given)

    def find(self, key: bytes, message: Message) -> Given | None:
        echoed = [given for given in self.by_key.get(key, ()) if given.is_echoed_by(message)]
        return max(echoed, key=lambda given: given.likeness(message), default=None)
