"""A row's chat, brought to the form that templates take."""

from pathlib import Path

from archspan.chat.messages import ContentPart, Message
from archspan.config.schema import DataConfig
from archspan.data.cells import parse_cell
from archspan.data.images import Reference, reference
from archspan.errors import UserError, some
from archspan.types import JsonObject, JsonValue

IMAGE_MARK = "<image>"
NO_VIDEO = "it has a video, and video is not supported. Give frames as images."
SHAREGPT_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "observation": "tool",
    "tool": "tool",
}
# In a call or a tool's schema, a null under one of these keys is a value.
VALUE_KEYS = frozenset(("arguments", "default", "const", "enum", "examples"))
IN_PLACE_OF_CONTENT = ("tool_calls", "reasoning_content", "thinking")


def without_padding(value: JsonValue) -> JsonValue:
    """Tables and API dumps give every message and tool the keys of all, and templates test for a key."""
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept: JsonObject = {}
    for key, item in value.items():
        if item is None:
            if key in ("default", "const"):
                kept[key] = None
        elif isinstance(item, str) or key in VALUE_KEYS:
            kept[key] = item
        else:
            kept[key] = without_padding(item)
    return kept


def read_messages(prompt: object, system: object, name: str) -> list[Message]:
    """`system` is the row's column of that name, in which ShareGPT's rows keep their system prompt."""
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        hint = ""
        if isinstance(prompt, dict) and "0" in prompt:
            hint = " If pandas wrote the file, give to_json orient='records'."
        raise UserError(f"its {name} must be a string or a list of {{role, content}}: {prompt!r:.60}{hint}")
    messages: list[Message] = without_padding(prompt)
    if all("from" in message and "role" not in message for message in messages):
        messages = [_from_sharegpt(message) for message in messages]
        if system and isinstance(system, str) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
    for index, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise UserError(
                f"its {name} must be a string or a list of {{role, content}}, but message {index} has no role: "
                f"{message!r:.60}"
            )
        if (calls := message.get("tool_calls")) and isinstance(calls, str):
            message["tool_calls"] = without_padding(parse_cell(calls, "tool_calls"))
        if "content" not in message:
            if not any(message.get(key) for key in IN_PLACE_OF_CONTENT):
                raise UserError(
                    f"message {index} ({message['role']}) has no content, or null, and no tool_calls. "
                    f"It has: {some(message)}."
                )
            message["content"] = ""
        if not isinstance(message["content"], str | list):
            raise UserError(
                f"a message's content must be text or a list of parts, not {message['content']!r:.60} "
                f"(message {index}, {message['role']})."
            )
    return messages


def _from_sharegpt(turn: Message) -> Message:
    speaker = str(turn.pop("from"))
    if speaker not in SHAREGPT_ROLES:
        raise UserError(
            f"a ShareGPT turn is from {speaker!r}, which is not one of {some(SHAREGPT_ROLES, 10)}. "
            "Write the chat as {role, content}, with calls in tool_calls."
        )
    if "value" in turn:
        turn["content"] = turn.pop("value")
    return {"role": SHAREGPT_ROLES[speaker]} | turn


def place_images(
    messages: list[Message], column: list[Reference], folder: Path, config: DataConfig
) -> list[Reference]:
    """Makes each content text, or text and image parts. Gives the images in their order."""
    placed: list[Reference | None] = []  # for each image part; None takes the next image of the column
    for message in messages:
        if not column and isinstance(message["content"], str):
            continue
        parts: list[ContentPart] = []
        for part in _as_parts(message["content"]):
            kind = part.get("type") if isinstance(part, dict) else None
            if kind == "text" and isinstance(part.get("text"), str):
                # Without images, a mark is only text.
                pieces = part["text"].split(IMAGE_MARK) if column else [part["text"]]
                for index, text in enumerate(pieces):
                    if index > 0:  # a mark stood before this piece
                        parts.append({"type": "image"})
                        placed.append(None)
                    if text:
                        parts.append({"type": "text", "text": text})
            elif kind in ("image", "image_url"):
                parts.append({"type": "image"})
                has_image = part.keys() - {"type", "text", "index"}
                placed.append(reference(part, folder, config) if has_image else None)
            elif kind in ("video", "video_url"):
                raise UserError(NO_VIDEO)
            else:
                raise UserError(f"a content part is {part!r:.60}. Its type must be text, image or image_url.")
        is_text = all(part["type"] == "text" for part in parts)
        message["content"] = "".join(part["text"] for part in parts) if is_text else parts

    if column and not placed:  # TRL's rows have no marks
        for message in messages:
            if message["role"] == "user":
                image_parts = [{"type": "image"} for _ in column]
                message["content"] = image_parts + _as_parts(message["content"])
                return column
    if placed.count(None) != len(column):
        raise UserError(
            f"it has {len(column)} images for {placed.count(None)} {IMAGE_MARK} marks or image parts."
        )
    remaining = iter(column)
    return [next(remaining) if image is None else image for image in placed]


def _as_parts(content: str | list[ContentPart]) -> list[ContentPart]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []
