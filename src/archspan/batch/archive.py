"""Whole episodes in a safetensors file. Its metadata is JSON that names each episode's arrays."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from archspan.batch.episode import Episode, PlacedImage, Prompt
from archspan.errors import UserError
from archspan.types import JsonObject


def write_episodes(path: Path, episodes: Sequence[Episode]) -> None:
    """What episodes share, such as a prompt's pixels, is written once."""
    tensors: dict[str, Tensor] = {}
    keys: dict[int, str] = {}  # by an array's id
    numbers: dict[Prompt, int] = {}
    prompts: list[JsonObject] = []

    def key(array: numpy.ndarray | Tensor) -> str:
        if id(array) not in keys:
            keys[id(array)] = str(len(keys))
            tensor = array.cpu().clone() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
            tensors[keys[id(array)]] = tensor.contiguous()
        return keys[id(array)]

    def placed(images: Sequence[PlacedImage]) -> list[JsonObject]:
        return [
            {"start": image.start, "content": number(image.content), "key": image.key} for image in images
        ]

    def number(prompt: Prompt) -> int:
        if prompt not in numbers:
            described = {
                "ids": key(prompt.ids),
                "images": {name: key(tensor) for name, tensor in prompt.images.items()},
                "row": prompt.row,
                "later_images": placed(prompt.later_images),
            }
            numbers[prompt] = len(prompts)
            prompts.append(described)
        return numbers[prompt]

    described = [
        {
            "prompt": number(episode.prompt),
            "response_ids": key(episode.response_ids),
            "response_mask": key(episode.response_mask),
            "overlap": episode.overlap,
            "branches": episode.branches,
            "per_token": {name: key(column) for name, column in episode.per_token.items()},
            "versions": episode.versions,
            "images": placed(episode.images),
            "routes": None if episode.routes is None else key(episode.routes),
        }
        for episode in episodes
    ]
    metadata = {"prompts": prompts, "episodes": described}
    save_file(tensors, path, {name: json.dumps(value, default=int) for name, value in metadata.items()})


def read_episodes(path: Path) -> list[Episode]:
    try:
        with safe_open(path, "pt") as file:
            prompts, episodes = (json.loads(file.metadata()[name]) for name in ("prompts", "episodes"))
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - it is no dict
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from None

    def array(key: str) -> numpy.ndarray:
        return tensors[key].numpy()

    def placed(images: list[JsonObject]) -> tuple[PlacedImage, ...]:
        return tuple(PlacedImage(image["start"], prompt(image["content"]), image["key"]) for image in images)

    @cache
    def prompt(number: int) -> Prompt:
        own = prompts[number]
        images = {name: tensors[key] for name, key in own["images"].items()}
        return Prompt(array(own["ids"]), images, own["row"], later_images=placed(own["later_images"]))

    return [
        Episode(
            prompt(own["prompt"]),
            array(own["response_ids"]),
            array(own["response_mask"]),
            overlap=own["overlap"],
            branches=own["branches"],
            per_token={name: array(key) for name, key in own["per_token"].items()},
            versions=tuple((start, version) for start, version in own["versions"]),
            images=placed(own["images"]),
            routes=None if own["routes"] is None else array(own["routes"]),
        )
        for own in episodes
    ]
