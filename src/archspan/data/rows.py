"""verl's and TRL's rows, brought to one form."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from archspan.config.schema import DataConfig
from archspan.data.images import Reference, reference
from archspan.errors import UserError, some, suggest

MAX_DEPTH = 32
IMAGE_MARK = "<image>"
ANSWER_COLUMNS = ("ground_truth", "answer", "solution")
NO_VIDEO = "it has a video, and video is not supported. Give frames as images."


@dataclass
class Row:
    messages: list[dict[str, Any]]
    text: str | None = None  # the prompt, if the row gave it as a plain string
    images: list[Reference] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)


def parse_row(row: Any, folder: Path, config: DataConfig) -> Row:
    """Errors leave out where the row is; the caller adds that."""
    if not isinstance(row, dict):
        raise UserError(f"a row must be an object with a {config.prompt_key!r} key, not {row!r:.60}.")
    _check_depth(row)
    if config.prompt_key not in row:
        raise UserError(
            f"there is no column {config.prompt_key!r}. {suggest(config.prompt_key, row)} "
            "data.prompt_key names the column to use."
        )
    if row.get("videos") or row.get("video"):
        raise UserError(NO_VIDEO)
    prompt = row[config.prompt_key]
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise UserError(f"its {config.prompt_key} is empty.")
    given = row.get(config.image_key) or row.get("image") or []
    column = [reference(image, folder, config) for image in (given if isinstance(given, list) else [given])]
    is_text = isinstance(prompt, str)
    messages, pictures = _messages(
        [{"role": "user", "content": prompt}] if is_text else prompt, column, folder, config
    )

    template_kwargs = {key: row[key] for key in ("tools", "enable_thinking") if row.get(key) is not None}
    if isinstance(template_kwargs.get("tools"), str):
        template_kwargs["tools"] = _embedded_json(template_kwargs["tools"], "tools")
    text = prompt if is_text and not pictures else None
    return Row(messages, text, pictures, without_nulls(template_kwargs), _task(row, config))


def _check_depth(row: dict[str, Any]) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        inner = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return
    raise UserError(f"it nests deeper than {MAX_DEPTH} levels.")


def _embedded_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"its {name} is text, but not JSON: {error}") from None


def without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all, and templates test whether a key is there."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _messages(
    prompt: Any, column: list[Reference], folder: Path, config: DataConfig
) -> tuple[list[dict[str, Any]], list[Reference]]:
    """Messages whose content is text or text and image parts, and the images in their order."""
    if not isinstance(prompt, list) or not all(
        isinstance(m, dict) and isinstance(m.get("role"), str) for m in prompt
    ):
        raise UserError(
            f"its {config.prompt_key} must be a string or a list of {{role, content}}: {prompt!r:.60}"
        )
    messages = without_nulls(prompt)
    slots: list[Reference | None] = []  # None takes the next image of the column
    for message in messages:
        content = message.get("content", "" if message.get("tool_calls") else None)
        if not isinstance(content, str | list):
            raise UserError(f"a message's content must be text or a list of parts, not {content!r:.60}.")
        parts: list[dict[str, Any]] = []
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind == "text" and isinstance(part.get("text"), str):
                for index, text in enumerate(part["text"].split(IMAGE_MARK) if column else [part["text"]]):
                    parts += [{"type": "image"}] * (index > 0) + [{"type": "text", "text": text}] * bool(text)
                    slots += [None] * (index > 0)
            elif kind in ("image", "image_url"):
                parts.append({"type": "image"})
                slots.append(
                    reference(part, folder, config) if part.keys() - {"type", "text", "index"} else None
                )
            else:
                raise UserError(
                    NO_VIDEO if kind in ("video", "video_url") else f"a content part is {part!r:.60}."
                )
        is_text = all(part["type"] == "text" for part in parts)
        message["content"] = "".join(part["text"] for part in parts) if is_text else parts
    if slots.count(None) != len(column):
        raise UserError(
            f"it has {len(column)} images for {slots.count(None)} {IMAGE_MARK} marks or image parts."
        )
    remaining = iter(column)
    return messages, [next(remaining) if slot is None else slot for slot in slots]


def _task(row: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    extra = row.get("extra_info") or {}
    extra = _embedded_json(extra, "extra_info") if isinstance(extra, str) else extra
    if not isinstance(extra, dict):
        raise UserError(f"its extra_info must be an object, not {extra!r:.60}.")
    known = (config.prompt_key, config.image_key, "image", "data_source", "reward_model", "extra_info")
    others = {key: value for key, value in row.items() if key not in known}
    return {
        "data_source": row.get("data_source"),
        "ground_truth": _answer(row, config),
        "extra_info": others | extra,
    }


def _answer(row: dict[str, Any], config: DataConfig) -> Any:
    if config.answer_key:
        if config.answer_key not in row:
            raise UserError(f"there is no column {config.answer_key!r}. {suggest(config.answer_key, row)}")
        return row[config.answer_key]
    if isinstance(row.get("reward_model"), dict):
        return row["reward_model"].get("ground_truth")
    present = [name for name in ANSWER_COLUMNS if name in row]
    if len(present) > 1 and "ground_truth" not in present:
        raise UserError(f"it has both {some(present)}. Set data.answer_key to the one that the reward needs.")
    return row[present[0]] if present else None
