"""Merges the sequences of some episodes into prefix trees, and lays those out in a row.

Python's work is for each run of tokens. Only numpy touches the tokens themselves.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy
from numpy.typing import NDArray

from archspan.batch.episode import Episode, Ids, PlacedImage, Prompt
from archspan.batch.size import MIN_SHARED
from archspan.errors import UserError
from archspan.ops.attention import Tree

ABSENT = -1  # the place of a token that is not in the row


@dataclass(eq=False, slots=True)
class _Node:
    """Tokens `start` to `stop` of the first episode that had them."""

    episode: int = 0
    start: int = 0
    stop: int = 0
    parent: "_Node | None" = None
    children: "dict[tuple[int, bytes], _Node]" = field(default_factory=dict)  # by their first token
    always_shared: bool = False  # a prompt ends here, or a branch begins, and the planner counts on that
    leaves: int = 0
    place: int = ABSENT  # in the row; of any one copy, if it is repeated

    @property
    def length(self) -> int:
        return self.stop - self.start


class PrefixTrees:
    """An episode's tokens are numbered as in `keys`: its prompt's, then its response's past the overlap.

    A run's last token predicts nothing, so it is left out, unless `keep_last` asks for it. An episode longer than
    `shared_up_to` has a tree of its own and keeps its last token, because some RoPE scalings make every position
    depend on the whole length. `placeholder` is the id that stands for a part of an image.

    With `routes`, tokens are equal only if their experts are too, so no episode is computed with another's.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        placeholder: int | None = None,
        shared_up_to: float = math.inf,
        keep_last: bool = False,
        routes: Sequence[numpy.ndarray] | None = None,
    ) -> None:
        self.placeholder, self.routes = placeholder, routes
        # For each episode, its ids. An image's placeholder is `~index`, for an index in `images`.
        self.keys: list[Ids] = []
        self.images: list[Prompt] = []  # each different one
        self._image_indices: dict[tuple[int, bytes], int] = {}  # by their keys and routes
        self._prompt_images: dict[Prompt, tuple[PlacedImage, ...]] = {}
        self._segments: list[list[tuple[int, int, _Node]]] = []  # for each episode: start, stop and last node

        roots = [_Node()]
        for episode in episodes:
            if episode.longest_sequence() <= shared_up_to:
                self._add(episode, roots[0], keep_last)
                continue
            if episode.branches:
                raise UserError(
                    f"Row {episode.prompt.row}: this model's RoPE scaling changes past {shared_up_to:.0f} tokens, "
                    "so a longer episode cannot have branches."
                )
            roots.append(_Node())
            self._add(episode, roots[-1], keep_last=True)

        self.pieces: list[tuple[int, slice]] = []  # the row: whose tokens, and which of them
        self.tokens = 0
        # Each node of the trees: its length, and its parent's index.
        self._runs: list[tuple[int, int | None]] = []
        for root in roots:
            self._lay_out(root)

    def trees(self, filler: int = 0) -> list[Tree]:
        """No token sees a later one, so filler can continue the last sequence, and needs no attention call."""
        if not self._runs:
            return [Tree(filler)] if filler else []
        children: dict[int | None, list[Tree]] = {}
        for index in reversed(range(len(self._runs))):
            length, parent = self._runs[index]
            if index == len(self._runs) - 1:
                length += filler
            children.setdefault(parent, []).append(Tree(length, tuple(reversed(children.pop(index, [])))))
        return children[None][::-1]

    def places(self, episode: int) -> NDArray[numpy.int64]:
        """Where each of an episode's tokens is in the row."""
        places = numpy.full(len(self.keys[episode]), ABSENT)
        for start, stop, node in self._segments[episode]:
            while stop > start:
                places[stop - node.length : stop] = numpy.arange(node.place, node.place + node.length)
                stop -= node.length
                assert node.parent is not None
                node = node.parent
        return places

    def _add(self, episode: Episode, root: _Node, keep_last: bool) -> None:
        prompt_tokens = len(episode.prompt.ids)
        keys = numpy.concatenate([episode.prompt.ids, episode.response_ids[episode.overlap :]])
        if episode.has_images:
            self._mark_images(episode, keys)
        self.keys.append(keys)
        self._segments.append([])

        starts = [0, *(prompt_tokens + branch.start for branch in episode.branches)]
        parents = [-1, *(branch.parent for branch in episode.branches)]
        followed = {prompt_tokens, *(parent + 1 for parent in parents)}
        cuts = sorted(followed)
        ending_at = {0: root}
        for (start, stop), parent in zip(pairwise([*starts, len(keys)]), parents, strict=True):
            # An image stays whole.
            if not keep_last and stop not in followed and keys[stop - 1] >= 0:
                stop -= 1
            if start == stop:
                continue
            node = ending_at[parent + 1]
            inner_cuts = cuts[bisect_right(cuts, start) : bisect_left(cuts, stop)]
            for segment_start, segment_stop in pairwise([start, *inner_cuts, stop]):
                node = ending_at[segment_stop] = self._insert(node, segment_start, segment_stop)
                node.always_shared |= segment_stop in followed
                self._segments[-1].append((segment_start, segment_stop, node))

    def _mark_images(self, episode: Episode, keys: Ids) -> None:
        """Then placeholders are equal only if their pixels are, and all their routes, so that no fork cuts an image."""
        prompt, placeholder = episode.prompt, self.placeholder
        assert placeholder is not None
        if prompt not in self._prompt_images:
            self._prompt_images[prompt] = prompt.placed_images(placeholder)
        for image in episode.placed_images(self._prompt_images[prompt]):
            routes = self._route_bytes(len(self.keys), image.start, image.stop)
            index = self._image_indices.setdefault((image.key, routes), len(self.images))
            if index == len(self.images):
                self.images.append(image.content)
            keys[image.start : image.stop][image.content.ids == placeholder] = ~index

    def _keys_of(self, node: _Node) -> Ids:
        return self.keys[node.episode][node.start : node.stop]

    def _route_bytes(self, episode: int, start: int, stop: int) -> bytes:
        return b"" if self.routes is None else self.routes[episode][start:stop].tobytes()

    def _token(self, episode: int, index: int) -> tuple[int, bytes]:
        return int(self.keys[episode][index]), self._route_bytes(episode, index, index + 1)

    def _matched(self, node: _Node, episode: int, start: int, stop: int) -> int:
        """How many of a node's tokens an episode has from `start` on."""
        length = _common_length(self._keys_of(node), self.keys[episode][start:stop])
        if self.routes is None:
            return length
        theirs = self.routes[node.episode][node.start : node.start + length]
        ours = self.routes[episode][start : start + length]
        return _common_length(theirs.ravel(), ours.ravel()) // ours[0].size

    def _insert(self, node: _Node, start: int, stop: int) -> _Node:
        """Put tokens of the newest episode below `node`, and give the node that ends with them."""
        episode = len(self.keys) - 1
        while start < stop:
            first = self._token(episode, start)
            child = node.children.get(first)
            if child is None:
                child = node.children[first] = _Node(episode, start, stop, node)
                return child
            matched = self._matched(child, episode, start, stop)
            if matched < child.length:
                # The old node keeps the end, which segments refer to.
                upper = node.children[first] = _Node(child.episode, child.start, child.start + matched, node)
                child.start, child.parent = upper.stop, upper
                upper.children[self._token(child.episode, child.start)] = child
                child = upper
            node, start = child, start + matched
        return node

    def _lay_out(self, root: _Node) -> None:
        """Depth first. A node that is too short to share is put before each of its children instead."""
        _count_leaves(root)
        pending: list[tuple[list[_Node], int | None]] = [
            ([child], None) for child in reversed(root.children.values())
        ]
        while pending:
            run, parent = pending.pop()
            node, length = run[-1], sum(part.length for part in run)
            if not node.children or node.always_shared or length >= MIN_SHARED or self._has_images(node):
                self._append(run)
                self._runs.append((length, parent))
                run, parent = [], len(self._runs) - 1
            # The child with the most forks goes first, next to its parent. Then however deep the tree is,
            # a token's ancestors are only a few stretches of the row.
            children = sorted(node.children.values(), key=lambda child: -child.leaves)
            pending += [([*run, child], parent) for child in reversed(children)]

    def _has_images(self, node: _Node) -> bool:
        return bool(self.images) and bool(self._keys_of(node).min() < 0)

    def _append(self, run: list[_Node]) -> None:
        for node in run:
            node.place = self.tokens
            self.pieces.append((node.episode, slice(node.start, node.stop)))
            self.tokens += node.length


def _common_length(first: NDArray[numpy.integer], second: NDArray[numpy.integer]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length


def _count_leaves(root: _Node) -> None:
    parents_first = [root]
    for node in parents_first:
        parents_first.extend(node.children.values())
    for node in reversed(parents_first):
        node.leaves = max(1, sum(child.leaves for child in node.children.values()))
