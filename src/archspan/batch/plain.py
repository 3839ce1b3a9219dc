"""Episodes as plain sequences, from their roots to their leaves, for a model that cannot take packs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from archspan.batch.episode import Episode, Ids, PlacedImage, Prompt

Indices = NDArray[numpy.int64]


@dataclass(frozen=True)
class Row:
    """One sequence, and the outputs that are read from it."""

    ids: Ids
    images: Prompt | None  # the sequence with its images, if it shows any
    sources: Indices  # places in `ids`
    targets: Ids  # the token that each of them predicts
    outputs: Indices  # where each result goes, among its episode's


def rows_of(episode: Episode, placeholder: int | None = None, score_last: bool = False) -> list[Row]:
    """Each output comes from one row. A sequence that would give none is left out."""
    prompt = episode.prompt
    tokens = numpy.concatenate([prompt.ids, episode.response_ids[episode.overlap :]])
    if score_last:
        sources, targets = numpy.array([len(tokens) - 1]), numpy.zeros(1, numpy.int32)
        is_wanted = numpy.ones(1, bool)
    else:
        targets = episode.response_ids
        sources = len(prompt.ids) - episode.overlap - 1 + numpy.arange(len(targets))
        for branch in episode.branches:
            sources[branch.start] = branch.parent
        is_wanted = episode.response_mask & (sources >= 0)

    images = [] if placeholder is None else episode.placed_images(prompt.placed_images(placeholder))
    rows = []
    for path in reversed(paths_of(episode, len(tokens))):  # a path comes before any that it goes on from
        outputs = numpy.flatnonzero(is_wanted & numpy.isin(sources, path))
        if len(outputs):
            is_wanted[outputs] = False
            ids, shown = tokens[path], _on_path(images, path)
            with_images = Prompt(ids, row=prompt.row, later_images=shown) if shown else None
            places = numpy.searchsorted(path, sources[outputs])
            rows.append(Row(ids, with_images, places, targets[outputs], outputs))
    return rows


def _on_path(images: list[PlacedImage], path: Indices) -> tuple[PlacedImage, ...]:
    """Those that the sequence shows, placed in it."""
    return tuple(
        image._replace(start=int(numpy.searchsorted(path, image.start)))
        for image in images
        if image.start in path
    )


def paths_of(episode: Episode, total: int) -> list[Indices]:
    """For each run: the indices of its context and of its own tokens, in prompt + response."""
    starts = [0, *(len(episode.prompt.ids) + branch.start for branch in episode.branches)]
    parents = [-1, *(branch.parent for branch in episode.branches)]
    paths: list[Indices] = []
    for start, stop, parent in zip(starts, [*starts[1:], total], parents, strict=True):
        path = numpy.arange(start, stop)
        if parent >= 0:
            earlier = paths[numpy.searchsorted(starts, parent, side="right") - 1]
            path = numpy.concatenate([earlier[earlier <= parent], path])
        paths.append(path)
    return paths


def into_batches(rows: Sequence[Row], budget: int) -> list[list[int]]:
    """Indices of `rows`, for one forward each. Padded, a batch has at most `budget` tokens, or is one row.

    A row with images is always alone.
    """
    batches: list[list[int]] = []
    for index in sorted(
        range(len(rows)), key=lambda index: (bool(rows[index].images), -len(rows[index].ids))
    ):
        last = batches[-1] if batches else None
        if last and not rows[index].images and (len(last) + 1) * len(rows[last[0]].ids) <= budget:
            last.append(index)
        else:
            batches.append([index])
    return batches


def into_passes(episodes: Sequence[Episode], budget: int) -> list[list[Episode]]:
    """In their order. The episodes of a pass meet in one loss, and are one batch unless it is a single episode."""
    passes: list[list[Episode]] = []
    count = longest = 0
    is_open = False
    for episode in episodes:
        rows = len(episode.branches) + 1
        length = episode.longest_sequence()
        is_alone = episode.has_images
        if not is_open or is_alone or (count + rows) * max(longest, length) > budget:
            passes.append([])
            count = longest = 0
        passes[-1].append(episode)
        count, longest, is_open = count + rows, max(longest, length), not is_alone
    return passes
