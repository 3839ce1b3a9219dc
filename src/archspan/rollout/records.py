"""Episodes as a run folder keeps them. A rollout worker writes the lines, so the controller only copies bytes."""

import hashlib
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from PIL import Image

from archspan.batch.handles import Fetcher
from archspan.batch.summary import Summary
from archspan.data import images
from archspan.data.dataset import Record
from archspan.data.encoder import Encoder

THUMBNAIL = (256, 256)


@dataclass(frozen=True)
class GroupRecords:
    lines: bytes  # of JSON, one for each episode
    thumbnails: dict[str, bytes]  # by their path in the run folder


def group_records(record: Record, group: Sequence[Summary], encoder: Encoder) -> GroupRecords:
    fetch = Fetcher()
    episodes = [fetch(summary.handle.with_columns(["old_logprobs"])) for summary in group]
    thumbnails = [_thumbnail(images.decode(image, encoder.config)) for image in record.row.images]
    prompt_ids = episodes[0].prompt.ids.tolist()
    shared = {
        "row": group[0].row,
        "data_source": group[0].data_source,
        "prompt_ids": prompt_ids,
        "prompt": encoder.decode(prompt_ids, special=True),
        "images": [name for name, _ in thumbnails],
    }
    lines = []
    for summary, episode in zip(group, episodes, strict=True):
        response_ids = episode.response_ids.tolist()
        values = shared | {
            "group": summary.group,
            "sample": summary.sample,
            "version": summary.version,
            "versions": episode.versions,
            "response_ids": response_ids,
            "response_mask": episode.response_mask.astype(int).tolist(),
            "response": encoder.decode(response_ids),
            "finish_reason": summary.finish_reason,
            "rollout_logprobs": _numbers(episode.per_token["rollout_logprobs"]),
            "logprobs": _numbers(episode.per_token.get("old_logprobs")),
            "reward": summary.reward,
            "reward_metrics": summary.reward_metrics,
            "reward_error": summary.reward_error,
            "advantage": summary.advantage if numpy.isfinite(summary.advantage or 0.0) else None,
        }
        if episode.branches:
            values["branches"] = [branch._asdict() for branch in episode.branches]
        lines.append(json.dumps(values) + "\n")
    return GroupRecords("".join(lines).encode(), dict(thumbnails))


def _numbers(column: numpy.ndarray | None) -> list[float | None] | None:
    """JSON has no NaN."""
    if column is None:
        return None
    numbers = column.astype(object)
    numbers[~numpy.isfinite(column)] = None
    return numbers.tolist()


def _thumbnail(picture: Image.Image) -> tuple[str, bytes]:
    """Named by its content, so that a picture is kept once however often it is trained on."""
    encoded = io.BytesIO()
    picture.thumbnail(THUMBNAIL)
    picture.save(encoded, "JPEG")
    return f"images/{hashlib.sha256(encoded.getvalue()).hexdigest()[:20]}.jpg", encoded.getvalue()
