"""TRL's preference rows, plain or conversational and with or without a prompt, brought to one form."""

import math
from dataclasses import dataclass
from pathlib import Path

from archspan.chat.messages import Messages
from archspan.config.schema import DataConfig
from archspan.data.cells import chat_in_text
from archspan.data.messages import place_images, read_messages
from archspan.data.rows import CHOSEN, REJECTED, Row, parse_row
from archspan.errors import UserError, suggest
from archspan.types import JsonObject

SIDES = (CHOSEN, REJECTED)
Content = str | Messages
NO_PROMPT = "(none)"  # stands in for a prompt that is empty, which `parse_row` refuses


@dataclass
class PairRow:
    """Of a plain row, the prompt and the responses are all strings. Otherwise they are all messages."""

    row: Row  # whose messages are the prompt's, and may be none
    responses: list[Content]  # the chosen one, then the rejected one
    margin: float  # by which a reward model should prefer the chosen one

    @property
    def is_plain(self) -> bool:
        return self.row.text is not None


def parse_pair(values: object, folder: Path, config: DataConfig) -> PairRow:
    if not isinstance(values, dict):
        raise UserError(f"a row must be an object with `chosen` and `rejected`, not {values!r:.60}.")
    responses = [_response(values, name) for name in SIDES]
    if isinstance(responses[0], str) != isinstance(responses[1], str):
        raise UserError(
            "one of its chosen and rejected is a string, and the other is messages. Give both alike."
        )
    prompt, responses = _split(_prompt(values, config), responses)

    is_blank = not (prompt.strip() if isinstance(prompt, str) else prompt)
    row = parse_row(values | {config.prompt_key: NO_PROMPT if is_blank else prompt}, folder, config)
    is_plain = all(isinstance(part, str) for part in (prompt, *responses))
    if is_plain and config.string_prompts == "raw" and not row.images:
        row.text = str(prompt)
        return PairRow(row, responses, _margin(values))
    if isinstance(responses[0], str) and not values.get(config.prompt_key):
        raise UserError(f"its strings cannot become a chat without a {config.prompt_key!r} column. Add one.")
    row.text = None
    if is_blank:
        row.messages = []
    chats: list[Content] = [_as_chat(*side, folder, config) for side in zip(SIDES, responses, strict=True)]
    return PairRow(row, chats, _margin(values))


def _response(values: JsonObject, name: str) -> Content:
    if name not in values:
        raise UserError(
            f"there is no column {name!r}, which a preference pair needs. {suggest(name, values)}"
        )
    if values[name] is None or values[name] == []:
        raise UserError(f"its {name} is empty.")
    return _content(values[name], values, name)


def _prompt(values: JsonObject, config: DataConfig) -> Content | None:
    key = config.prompt_key
    if key not in values and key != "prompt":
        raise UserError(f"there is no column {key!r}, which data.prompt_key names. {suggest(key, values)}")
    if values.get(key) is None:
        return None
    if not values[key]:
        raise UserError(f"its {key} is empty.")
    return _content(values[key], values, key)


def _content(value: object, values: JsonObject, name: str) -> Content:
    if isinstance(value, str):
        chat = chat_in_text(value, name)  # as a CSV file holds one
        if chat is None:
            return value
        value = chat
    return read_messages([value] if isinstance(value, dict) else value, values.get("system"), name)


def _split(prompt: Content | None, responses: list[Content]) -> tuple[Content, list[Content]]:
    """The prompt, and the responses without it."""
    chosen, rejected = responses
    if prompt is not None and not _repeats_prompt(prompt, chosen, rejected):
        return prompt, responses
    shortest = min(len(chosen), len(rejected))
    cut = next((index for index in range(shortest) if chosen[index] != rejected[index]), None)
    if cut is None:  # each response keeps at least one message or character
        cut = max(0, shortest - 1)
    elif cut and chosen[cut - 1] == " ":  # a space belongs to the word after it
        cut -= 1
    return chosen[:cut], [chosen[cut:], rejected[cut:]]


def _repeats_prompt(prompt: Content, chosen: Content, rejected: Content) -> bool:
    """Many data sets have a prompt column beside whole chats."""
    if isinstance(chosen, str) or isinstance(rejected, str):
        return False
    if isinstance(prompt, str):
        return chosen[0]["role"] != "assistant" and rejected[0]["role"] != "assistant"
    return chosen[: len(prompt)] == prompt == rejected[: len(prompt)]


def _as_chat(name: str, response: Content, folder: Path, config: DataConfig) -> Messages:
    if isinstance(response, str):
        return [{"role": "assistant", "content": response}]
    if not any(message["role"] == "assistant" for message in response):
        raise UserError(f"its {name} has no assistant message after the prompt.")
    if place_images(response, [], folder, config):
        raise UserError(f"its {name} has an image. Only the prompt may have images.")
    return response


def _margin(values: JsonObject) -> float:
    given = values.get("margin")
    try:
        margin = 0.0 if given is None else float(given)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise UserError(f"its margin must be a number, not {given!r:.60}.")
    return margin
