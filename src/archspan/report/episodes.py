"""As many of a run's episodes as fit in a page: all of a short run, and an even sample of a long one."""

import base64
import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from archspan.trainer.run_files import TOKENIZER, read_records, step_of
from archspan.types import JsonObject

MIN_STEPS = 60  # a step gets at most this share of the budget, but always one group
IMAGE_NAME = re.compile(r"images/[0-9a-f]+\.jpg")
REPEATS = re.compile(r"(<[^<>]{1,30}>)\1{3,}")  # an image's placeholders


def sample_episodes(folder: Path, budget: int) -> JsonObject:
    files = {step: path for path in folder.glob("rollouts/step_*.jsonl") if (step := step_of(path))}
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER)) if (folder / TOKENIZER).exists() else None
    allowance = budget // max(1, min(len(files), MIN_STEPS))
    steps: dict[int, list[JsonObject]] = {}
    images: dict[str, str] = {}
    for step in _coarse_to_fine(sorted(files)):
        spent = 0
        for _, records in groupby(read_records(files[step]), lambda record: record.get("group")):
            group = _group(list(records), tokenizer)
            names = [name for owner in (group, *group["responses"]) for name in owner["images"]]
            new = {name: _data_url(folder / name) for name in dict.fromkeys(names) if name not in images}
            text = json.dumps([group, new], separators=(",", ":"))
            size = len(text) + 5 * text.count("<")  # as it is escaped in the page
            if size > budget - spent or (spent and spent + size > allowance):
                break
            steps.setdefault(step, []).append(group)
            images |= new
            spent += size
        budget -= spent
        if budget < allowance // 4:
            break
    return {"steps": steps, "images": images}


def _coarse_to_fine(steps: list[int]) -> Iterator[int]:
    """The ends, then the middle, then the quarters: wherever the budget runs out, the sample is even."""
    yield from dict.fromkeys(steps[-1:] + steps[:1])
    for index in sorted(range(1, len(steps) - 1), key=_largest_power_of_two_in, reverse=True):
        yield steps[index]


def _largest_power_of_two_in(number: int) -> int:
    return number & -number


def _data_url(path: Path) -> str:
    if not path.is_file():
        return ""
    return f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}"


def _group(records: list[JsonObject], tokenizer: Tokenizer | None) -> JsonObject:
    first = records[0]
    return {
        "row": first.get("row"),
        "prompt": REPEATS.sub(r"\1…", str(first.get("prompt", ""))),
        "images": _image_names(first),
        "responses": [_response(record, tokenizer) for record in records],
    }


def _image_names(owner: JsonObject) -> list[str]:
    return [name for name in owner.get("images", ()) if IMAGE_NAME.fullmatch(name)]


def _response(record: JsonObject, tokenizer: Tokenizer | None) -> JsonObject:
    shown = {key: record.get(key) for key in ("reward", "advantage", "finish_reason", "reward_error")}
    later_images = record.get("response_images", ())
    shown["images"] = [name for image in later_images for name in _image_names(image)]
    if tokenizer is None:
        return shown | {"tokens": [str(record.get("response"))], "logprobs": [0], "gaps": None}
    stream = DecodeStream(skip_special_tokens=False)
    tokens = [stream.step(tokenizer, token) or "" for token in record["response_ids"]]
    for image in later_images:  # one placeholder stands for all of them
        for index in range(image["start"] + 1, image["stop"]):
            tokens[index] = "…" if index == image["start"] + 1 else ""
    sampler_logprobs = [logprob or 0 for logprob in record["rollout_logprobs"]]
    logprobs = [
        round(logprob, 2) if is_trained else None
        for logprob, is_trained in zip(sampler_logprobs, record["response_mask"], strict=True)
    ]
    gaps = None
    if trainer_logprobs := record.get("logprobs"):
        gaps = [
            round(abs(sampler - (trainer or 0)), 3)
            for sampler, trainer in zip(sampler_logprobs, trainer_logprobs, strict=True)
        ]
    return shown | {"tokens": tokens, "logprobs": logprobs, "gaps": gaps}
