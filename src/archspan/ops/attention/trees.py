"""A pack is a row of prefix trees. A token sees its ancestors' tokens, and the earlier ones of its own node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

CHUNKS_A_RANK = 4  # more would balance better, and repeat more keys


@dataclass(frozen=True)
class Tree:
    """A run of tokens, and the runs that continue it. In a pack it is followed by each child's whole tree."""

    length: int
    children: tuple["Tree", ...] = ()
    size: int = field(init=False, repr=False)  # of the whole tree, in tokens
    depth: int = field(init=False, repr=False)  # the length of the longest sequence

    def __post_init__(self) -> None:
        # Children are made first, so even the deepest tree needs no recursion.
        deepest = max((child.depth for child in self.children), default=0)
        object.__setattr__(self, "size", self.length + sum(child.size for child in self.children))
        object.__setattr__(self, "depth", self.length + deepest)


@dataclass(frozen=True)
class Node:
    tree: Tree
    start: int  # in the pack
    ancestors: tuple[range, ...]  # the tokens before it in its sequences, as the fewest runs

    @property
    def tokens(self) -> range:
        return range(self.start, self.start + self.tree.length)

    @property
    def position(self) -> int:
        return sum(map(len, self.ancestors))


def nodes(trees: Sequence[Tree], start: int = 0) -> Iterator[Node]:
    """In the pack's order."""
    pending: list[tuple[Tree, tuple[range, ...]]] = [(tree, ()) for tree in reversed(trees)]
    while pending:
        tree, ancestors = pending.pop()
        node = Node(tree, start, ancestors)
        yield node
        start += tree.length
        path = tuple(join([*ancestors, node.tokens]))
        pending += [(child, path) for child in reversed(tree.children)]


def positions(trees: Sequence[Tree]) -> Tensor:
    """Each token's place in its sequences."""
    return torch.cat([node.position + torch.arange(node.tree.length) for node in nodes(trees)])


def visibility(trees: Sequence[Tree], window: int | None, images: Sequence[range] = ()) -> Tensor:
    """Whether each query sees each key. It is quadratic, and serves only the definition."""
    size = sum(tree.size for tree in trees)
    seen = torch.zeros(size, size, dtype=torch.bool)
    for node in nodes(trees):
        for keys in (*node.ancestors, node.tokens):
            seen[node.start : node.tokens.stop, keys.start : keys.stop] = True
    places = positions(trees)
    distance = places[:, None] - places
    seen &= distance >= 0
    for image in images:
        seen[image.start : image.stop, image.start : image.stop] = True
    return seen & (distance < (window or size))


def balanced_spans(trees: Sequence[Tree], ranks: int, windows: Sequence[int | None]) -> list[list[range]]:
    """For each context-parallel rank, its runs of the pack: equally many tokens, and about equal attention.

    `windows` has each layer's. The pack's size must be a multiple of `ranks * CHUNKS_A_RANK`.
    """
    if ranks == 1:
        return [[range(sum(tree.size for tree in trees))]]
    keys_seen = positions(trees) + 1
    work = torch.zeros_like(keys_seen)
    for window in set(windows):
        work += windows.count(window) * keys_seen.clamp(max=window or len(keys_seen))
    costs = work.view(ranks * CHUNKS_A_RANK, -1).sum(1).tolist()
    size = len(keys_seen) // len(costs)
    return [
        join([range(chunk * size, (chunk + 1) * size) for chunk in sorted(share)])
        for share in _equal_shares(costs, ranks)
    ]


def _equal_shares(costs: list[int], ranks: int) -> list[list[int]]:
    """In rounds from the costliest chunks on, in each of which the least loaded rank takes the costliest."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    order = sorted(range(len(costs)), key=lambda chunk: -costs[chunk])
    for first in range(0, len(order), ranks):
        by_load = sorted(shares, key=lambda share: sum(costs[chunk] for chunk in share))
        for share, chunk in zip(by_load, order[first : first + ranks], strict=True):
            share.append(chunk)
    while _relieve_slowest(shares, costs):
        pass
    return shares


def _relieve_slowest(shares: list[list[int]], costs: list[int]) -> bool:
    """Make the swap of two chunks that helps the most loaded rank most. False if none does."""
    loads = [sum(costs[chunk] for chunk in share) for share in shares]
    slowest = loads.index(max(loads))
    best_load, best_swap = loads[slowest], None
    for rank, share in enumerate(shares):
        for given, taken in product(shares[slowest], share):
            moved = costs[given] - costs[taken]
            load = max(loads[slowest] - moved, loads[rank] + moved)
            if load < best_load:
                best_load, best_swap = load, (share, given, taken)
    if best_swap is None:
        return False
    share, given, taken = best_swap
    shares[slowest][shares[slowest].index(given)] = taken
    share[share.index(taken)] = given
    return True


def join(runs: Sequence[range]) -> list[range]:
    """The same tokens in the same order, with neighbouring runs as one."""
    joined: list[range] = []
    for run in filter(None, runs):
        if joined and joined[-1].stop == run.start:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined


def indices(runs: Sequence[range]) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in runs])


def runs_of(labels: Tensor) -> list[range]:
    """The runs of equal labels, except those of 0. `labels` is on the host."""
    values, counts = labels.unique_consecutive(return_counts=True)
    stops = counts.cumsum(0)
    return list(map(range, (stops - counts)[values != 0].tolist(), stops[values != 0].tolist()))
