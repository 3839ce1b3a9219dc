"""Episodes as they are kept in a run folder."""

import hashlib
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from archspan.batch.episode import Episode, by_group
from archspan.data.encoder import Encoder
from archspan.files import PARTIAL

THUMBNAIL = (256, 256)


def whole_groups(episodes: Sequence[Episode], limit: int) -> list[Episode]:
    kept: list[Episode] = []
    for group in by_group(episodes):
        if len(kept) + len(group) > limit:
            break
        kept += group
    return kept


def as_records(episodes: Sequence[Episode], encoder: Encoder, folder: Path) -> Iterator[dict[str, Any]]:
    for group in by_group(episodes):
        prompt = group[0].prompt
        shared = {
            "row": prompt.row,
            "data_source": str(prompt.task.get("data_source")),
            "prompt_ids": prompt.ids.tolist(),
            "prompt": encoder.decode(prompt.ids.tolist(), special=True),
            "images": [_thumbnail(picture, folder) for picture in prompt.pictures],
        }
        for episode in group:
            advantages = _numbers(episode, "advantages")
            yield shared | {
                "group": episode.group,
                "sample": episode.sample,
                "version": episode.version,
                "response_ids": episode.response_ids.tolist(),
                "response_mask": episode.response_mask.astype(int).tolist(),
                "response": episode.response,
                "finish_reason": episode.finish_reason,
                "rollout_logprobs": _numbers(episode, "rollout_logprobs"),
                "logprobs": _numbers(episode, "old_logprobs"),
                "reward": episode.reward,
                "reward_metrics": episode.reward_metrics,
                "reward_error": episode.reward_error,
                "advantage": advantages and advantages[0],  # at the first token, if it differs between them
            }


def _numbers(episode: Episode, name: str) -> list[float | None] | None:
    values = episode.per_token.get(name)
    return None if values is None else [value if math.isfinite(value) else None for value in values.tolist()]


def _thumbnail(picture: Any, folder: Path) -> str:
    """Named by its content, so that a picture is kept once however often it is trained on."""
    small, encoded = picture.copy(), io.BytesIO()
    small.thumbnail(THUMBNAIL)
    small.save(encoded, "JPEG")
    name = f"images/{hashlib.sha256(encoded.getvalue()).hexdigest()[:20]}.jpg"
    if not (folder / name).exists():
        (folder / "images").mkdir(exist_ok=True)
        (draft := folder / "images" / f".thumbnail{PARTIAL}").write_bytes(encoded.getvalue())
        draft.replace(folder / name)
    return name
