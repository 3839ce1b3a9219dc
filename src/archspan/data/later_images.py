"""Images in the messages that an agent adds to its chat."""

import hashlib
import io
from pathlib import Path

from PIL import Image

from archspan.batch.episode import Prompt
from archspan.chat.messages import ContentPart, Message, Messages
from archspan.config.schema import DataConfig
from archspan.data import images
from archspan.errors import UserError

IMAGE_PART: ContentPart = {"type": "image"}
THUMBNAIL = (256, 256)


def parts_of(message: Message) -> list[ContentPart]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def is_image(part: ContentPart) -> bool:
    """Refuses a part that is neither text nor an image, since the model would not see it."""
    if isinstance(part, dict):
        if part.get("type") in ("image", "image_url"):
            return True
        if isinstance(part.get("text"), str):
            return False
    raise UserError(f"A message's part is {part!r:.60}. The model takes only text and images.")


def count_images(message: Message) -> int:
    return sum(map(is_image, parts_of(message)))


def pictures_in(messages: Messages, row: Prompt, config: DataConfig) -> list[Image.Image]:
    """In their order. An image part without an image stands for one of the row's."""
    found: list[Image.Image] = []
    unclaimed = _pictures_by_message(row)
    for message in messages:
        own = iter(_claim(message, unclaimed, row))
        for part in filter(is_image, parts_of(message)):
            if _is_bare(part):
                found.append(next(own))
            else:
                found.append(_read(part, config))
    return found


def _is_bare(part: ContentPart) -> bool:
    return part.keys() <= {"type", "text", "index"}


def _pictures_by_message(row: Prompt) -> list[tuple[Message, list[Image.Image]]]:
    pictures = iter(row.pictures)
    counts = [(message, count_images(message)) for message in row.messages] if row.pictures else []
    return [(message, [next(pictures) for _ in range(count)]) for message, count in counts if count]


def _claim(
    message: Message, unclaimed: list[tuple[Message, list[Image.Image]]], row: Prompt
) -> list[Image.Image]:
    """The row's pictures for a message's bare parts. An edited message must leave no doubt which they are."""
    count = sum(is_image(part) and _is_bare(part) for part in parts_of(message))
    if not count:
        return []
    for is_match in (lambda own: own is message, lambda own: own == message):
        for index, (own, pictures) in enumerate(unclaimed):
            if is_match(own):
                unclaimed.append(unclaimed.pop(index))  # an equal message takes the next one's
                return pictures
    if count == len(row.pictures):
        return row.pictures
    raise UserError(
        "A message has an image part without an image, and is not one of the row's messages. "
        "Put the picture in the part's `image`."
    )


def _read(value: object, config: DataConfig) -> Image.Image:
    """Text never names a file or a host here, since a model or a client may have written it."""
    if isinstance(value, dict):
        given = [
            value[key] for key in ("bytes", "image", "url", "image_url", "path") if value.get(key) is not None
        ]
        return _read(given[0] if given else None, config)
    if isinstance(value, Image.Image):
        images.check_size(value, "in a message", config)
        return images.as_seen(value)
    if isinstance(value, str) and value.startswith("data:"):
        value = images.reference(value, Path(), config)
    if isinstance(value, bytes | Path):
        return images.decode(value, config, "in a message")
    raise UserError(
        f"An image in a message is {value!r:.80}. Give a data: URL, or from Python also a PIL image, "
        "encoded bytes or a pathlib.Path. No address is fetched."
    )


def with_tool_images_apart(messages: Messages) -> Messages:
    """For a template that shows no image in a tool's result: they follow the results, as a user's message."""
    moved: Messages = []
    waiting: list[ContentPart] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool" and count_images(message):
            waiting += filter(is_image, parts_of(message))
            text = "".join(part["text"] for part in parts_of(message) if not is_image(part))
            message = message | {"content": text}
        moved.append(message)
        if waiting and (index + 1 == len(messages) or messages[index + 1]["role"] != "tool"):
            moved.append({"role": "user", "content": waiting})
            waiting = []
    return moved


def digest(picture: Image.Image) -> bytes:
    """Of an RGB picture's pixels."""
    return hashlib.sha256(picture.tobytes()).digest() + repr(picture.size).encode()


def is_same(first: Image.Image, second: Image.Image) -> bool:
    return first is second or (first.size == second.size and first.tobytes() == second.tobytes())


def thumbnail(picture: Image.Image) -> bytes:
    small, encoded = picture.copy(), io.BytesIO()
    small.thumbnail(THUMBNAIL)
    small.save(encoded, "JPEG")
    return encoded.getvalue()
