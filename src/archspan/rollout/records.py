"""Episodes as a run folder keeps them. A rollout worker writes the lines, so the controller only copies bytes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy

from archspan.batch.episode import PlacedImage, Prompt
from archspan.batch.handles import Fetcher
from archspan.batch.summary import Summary
from archspan.data import images
from archspan.data.dataset import Record
from archspan.data.encoder import Encoder
from archspan.data.later_images import thumbnail
from archspan.types import JsonObject


@dataclass(frozen=True)
class GroupRecords:
    lines: bytes  # of JSON, one for each episode
    thumbnails: dict[str, bytes]  # by their path in the run folder


def group_records(record: Record, group: Sequence[Summary], encoder: Encoder) -> GroupRecords:
    fetch = Fetcher()
    episodes = [fetch(summary.handle.with_columns(["old_logprobs"])) for summary in group]
    of_row = [thumbnail(images.decode(image, encoder.config)) for image in record.row.images]
    thumbnails: dict[str, bytes] = {}

    def saved(jpegs: list[bytes]) -> list[str]:
        names = list(map(_name, jpegs))
        thumbnails.update(zip(names, jpegs, strict=True))
        return names

    def names_of(image: PlacedImage) -> list[str]:
        return saved([image.thumbnail] if image.thumbnail else of_row)

    @cache
    def about(prompt: Prompt) -> JsonObject:
        """Through the gateway, each episode can have its own."""
        names = saved(of_row) if prompt.images else []
        return {
            "row": group[0].row,
            "data_source": group[0].data_source,
            "prompt_ids": prompt.ids.tolist(),
            "prompt": encoder.decode(prompt.ids, special=True),
            "images": names + [name for image in prompt.later_images for name in names_of(image)],
        }

    lines = []
    for summary, episode in zip(group, episodes, strict=True):
        response_ids = episode.response_ids.tolist()
        values = about(episode.prompt) | {
            "group": summary.group,
            "sample": summary.sample,
            "version": summary.version,
            "versions": episode.versions,
            "response_ids": response_ids,
            "response_mask": episode.response_mask.astype(int).tolist(),
            "response": encoder.decode(response_ids),
            "finish_reason": summary.finish_reason,
            "tool_calls": summary.tool_calls,
            "tool_errors": summary.tool_errors,
            "rollout_logprobs": _numbers(episode.per_token["rollout_logprobs"]),
            "logprobs": _numbers(episode.per_token.get("old_logprobs")),
            "reward": summary.reward,
            "reward_metrics": summary.reward_metrics,
            "reward_error": summary.reward_error,
            "advantage": summary.advantage if numpy.isfinite(summary.advantage or 0.0) else None,
        }
        if episode.branches:
            values["branches"] = [branch._asdict() for branch in episode.branches]
        if episode.images:
            values["response_images"] = [
                {"start": image.start, "stop": image.stop, "images": names_of(image)}
                for image in episode.images
            ]
        lines.append(json.dumps(values) + "\n")
    return GroupRecords("".join(lines).encode(), thumbnails)


def _numbers(column: numpy.ndarray | None) -> list[float | None] | None:
    """JSON has no NaN."""
    if column is None:
        return None
    numbers = column.astype(object)
    numbers[~numpy.isfinite(column)] = None
    return numbers.tolist()


def _name(jpeg: bytes) -> str:
    """By its content, so that a picture is kept once however often it is trained on."""
    return f"images/{hashlib.sha256(jpeg).hexdigest()[:20]}.jpg"
