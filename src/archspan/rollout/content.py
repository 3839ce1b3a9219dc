"""What a tool or an environment gives, as the content of a message."""

import json

from PIL.Image import Image

from archspan.chat.messages import ContentPart

Content = str | list[ContentPart]


def as_content(value: object) -> Content:
    """Text, unless there is an image in it. Other values are written as JSON."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if any(map(_is_image, items)) or (items and all(map(_is_text_part, items))):
        return list(map(_as_part, items))
    return _as_text(value)


def as_parts(content: Content) -> list[ContentPart]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def shortened(content: Content, limit: int) -> Content:
    """Text past `limit` characters loses its middle. Several texts share the limit by their lengths."""
    if isinstance(content, str):
        if len(content) > limit:
            content = f"{content[: limit - limit // 2]} [cut] {content[len(content) - limit // 2 :]}"
        return content.encode(errors="replace").decode()
    total = max(1, sum(len(part.get("text", "")) for part in content))
    return [
        part | {"text": shortened(part["text"], limit * len(part["text"]) // total)}
        if "text" in part
        else part
        for part in content
    ]


def _is_image(item: object) -> bool:
    return isinstance(item, Image) or (isinstance(item, dict) and _has_type(item, "image", "image_url"))


def _is_text_part(item: object) -> bool:
    return isinstance(item, dict) and _has_type(item, "text")


def _has_type(item: ContentPart, *types: str) -> bool:
    return item.get("type") in types and item["type"] in item


def _as_part(item: object) -> ContentPart:
    if isinstance(item, Image):
        # Its owner may draw on it again, or close its file.
        return {"type": "image", "image": item.copy()}
    if isinstance(item, dict) and _has_type(item, "text", "image", "image_url"):
        return item
    return {"type": "text", "text": _as_text(item)}


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_spelled)


def _spelled(value: object) -> str:
    if isinstance(value, Image):
        raise TypeError("an image must be given alone, or in a flat list of text and images")
    return str(value)
