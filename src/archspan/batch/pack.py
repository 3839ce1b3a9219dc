"""A micro-batch without padding: a row of prefix trees, which holds what its sequences share only once."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from archspan.batch.episode import Episode, Prompt
from archspan.batch.prefix_tree import ABSENT, PrefixTrees
from archspan.batch.replay import routes_of
from archspan.batch.routes import unknown_routes
from archspan.errors import UserError
from archspan.ops.attention import Tree
from archspan.ops.attention.trees import runs_of

MASKED = ABSENT  # the source of a token that is outside the loss; its outputs are 0

Indices = NDArray[numpy.int64]


class ImageTokens(Protocol):
    """What packing needs to know of a vision-language model."""

    placeholder: int

    def positions(self, prompt: Prompt) -> Tensor: ...


@dataclass(frozen=True)
class Pack:
    trees: list[Tree]
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], or [3, tokens] for three-axis positions
    is_image: Tensor  # [tokens]; a placeholder that was sampled stands for no image
    images: list[Prompt]  # each `PlacedImage.content` that fills the placeholders, in that order
    image_runs: list[range]  # the placeholders of each image
    # One entry for each response token, in the order of the episodes:
    sources: Tensor  # the index of the token whose output predicts it
    targets: Tensor  # its id
    places: list[Indices]  # for each episode, the indices of those of its tokens that are computed
    routes: numpy.ndarray | None  # the experts that each token must use


def text_positions(prompt: Prompt) -> Tensor:
    return torch.arange(len(prompt.ids))


def pack(
    episodes: Sequence[Episode],
    multiple: int = 1,
    vision: ImageTokens | None = None,
    shared_up_to: float = math.inf,
    score_last: bool = False,
    with_routes: bool = False,
) -> Pack:
    """Lay episodes out in a row, filled up to a multiple that the ranks can divide.

    `score_last` asks for the output at each episode's last token alone. `PrefixTrees` explains `shared_up_to`.
    """
    if vision is None and any(episode.has_images for episode in episodes):
        raise UserError("Images were given to a text model.")
    placeholder = vision.placeholder if vision else None
    positions_of = vision.positions if vision else text_positions
    routes = routes_of(episodes) if with_routes else None
    merged = PrefixTrees(episodes, placeholder, shared_up_to, keep_last=score_last, routes=routes)
    filler = -merged.tokens % multiple if merged.tokens else multiple

    prompts = dict.fromkeys(episode.prompt for episode in episodes)
    prompt_positions = {prompt: positions_of(prompt).numpy() for prompt in prompts}
    positions = [_positions(episode, prompt_positions[episode.prompt], positions_of) for episode in episodes]
    axes = positions_of(Prompt([0])).shape[:-1]
    row_positions = [positions[episode][..., span] for episode, span in merged.pieces]
    row_positions.append(numpy.zeros((*axes, filler), numpy.int64))

    row_keys = [merged.keys[episode][span] for episode, span in merged.pieces]
    tokens = _joined([*row_keys, numpy.zeros(filler, numpy.int32)])
    is_image = tokens < 0
    images, image_runs = _images_in(tokens, merged)
    if vision:
        tokens[is_image] = vision.placeholder

    row_routes = None
    if routes is not None:
        pieces = [routes[episode][span] for episode, span in merged.pieces]
        row_routes = numpy.concatenate([*pieces, unknown_routes(filler, routes[0])])

    places = [merged.places(index) for index in range(len(episodes))]
    if score_last:
        sources = _joined([own[-1:] for own in places])
        targets = torch.zeros_like(sources)
    else:
        sources = _joined([_sources(episode, own) for episode, own in zip(episodes, places, strict=True)])
        targets = _joined([episode.response_ids for episode in episodes])
    return Pack(
        trees=merged.trees(filler),
        tokens=tokens,
        positions=torch.from_numpy(numpy.concatenate(row_positions, axis=-1)),
        is_image=is_image,
        images=images,
        image_runs=image_runs,
        sources=sources,
        targets=targets,
        places=[own[own != ABSENT] for own in places],
        routes=row_routes,
    )


def _joined(parts: Sequence[NDArray[numpy.integer]]) -> Tensor:
    return torch.from_numpy(numpy.concatenate([numpy.empty(0, numpy.int64), *parts]))


def _images_in(keys: Tensor, merged: PrefixTrees) -> tuple[list[Prompt], list[range]]:
    """The row's images, and each one's runs of placeholders. Equal images in different contexts each count."""
    images: list[Prompt] = []
    runs: list[range] = []
    places, done = numpy.flatnonzero(keys.numpy() < 0), 0
    while done < len(places):
        start = int(places[done])
        images.append(merged.images[~int(keys[start])])
        is_placeholder = torch.from_numpy(images[-1].ids == merged.placeholder)
        runs += [range(start + run.start, start + run.stop) for run in runs_of(is_placeholder)]
        done += int(is_placeholder.sum())
    return images, runs


def _positions(episode: Episode, of_prompt: Indices, positions_of: Callable[[Prompt], Tensor]) -> Indices:
    """Text and images go on, on every axis, from the largest position before them in their sequence."""
    prompt_tokens = of_prompt.shape[-1]
    total = prompt_tokens + max(0, len(episode.response_ids) - episode.overlap)
    positions = numpy.empty((*of_prompt.shape[:-1], total), numpy.int64)
    positions[..., :prompt_tokens] = of_prompt

    images = deque(episode.placed_images(()))
    starts = [prompt_tokens, *(prompt_tokens + branch.start for branch in episode.branches)]
    parents = [prompt_tokens - 1, *(branch.parent for branch in episode.branches)]
    for start, stop, parent in zip(starts, [*starts[1:], total], parents, strict=True):
        if parent < prompt_tokens:
            first = of_prompt[..., : parent + 1].max(initial=-1) + 1
        else:
            first = positions[..., parent].max() + 1
        while images and images[0].start < stop:
            image = images.popleft()
            positions[..., start : image.start] = numpy.arange(first, first + image.start - start)
            own = positions_of(image.content).numpy() + first + image.start - start
            positions[..., image.start : image.stop] = own
            start, first = image.stop, own.max() + 1
        positions[..., start:stop] = numpy.arange(first, first + stop - start)
    return positions


def _sources(episode: Episode, places: Indices) -> Indices:
    first = len(episode.prompt.ids) - episode.overlap
    before = numpy.concatenate([[MASKED], places])  # for each token, the place of the one before it
    sources = before[first : first + len(episode.response_ids)].copy()
    for branch in episode.branches:
        sources[branch.start] = before[branch.parent + 1]
    sources[~episode.response_mask] = MASKED
    return sources
