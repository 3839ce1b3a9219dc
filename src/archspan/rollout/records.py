"""Episodes as a run folder keeps them. A rollout worker writes the lines, so the controller only copies bytes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from archspan.batch.handles import Fetcher
from archspan.batch.summary import Summary
from archspan.data import images
from archspan.data.dataset import Record
from archspan.data.encoder import Encoder
from archspan.data.later_images import thumbnail


@dataclass(frozen=True)
class GroupRecords:
    lines: bytes  # of JSON, one for each episode
    thumbnails: dict[str, bytes]  # by their path in the run folder


def group_records(record: Record, group: Sequence[Summary], encoder: Encoder) -> GroupRecords:
    fetch = Fetcher()
    episodes = [fetch(summary.handle.with_columns(["old_logprobs"])) for summary in group]
    thumbnails = [thumbnail(images.decode(image, encoder.config)) for image in record.row.images]
    prompt_ids = episodes[0].prompt.ids.tolist()
    shared = {
        "row": group[0].row,
        "data_source": group[0].data_source,
        "prompt_ids": prompt_ids,
        "prompt": encoder.decode(prompt_ids, special=True),
        "images": list(map(_name, thumbnails)),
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
        if episode.images:
            values["response_images"] = [
                {"start": image.start, "stop": image.stop, "image": _name(image.thumbnail)}
                for image in episode.images
            ]
            thumbnails += [image.thumbnail for image in episode.images]
        lines.append(json.dumps(values) + "\n")
    return GroupRecords("".join(lines).encode(), {_name(jpeg): jpeg for jpeg in thumbnails})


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
