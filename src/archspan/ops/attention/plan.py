"""Cuts a pack's attention into blocks, and gathers the blocks into a few kernel calls.

Each query is in exactly one causal block, which holds its own run of tokens. What it sees of a shared prefix is in
full blocks, one for all the prefix's branches, whose results are merged in by their log-sum-exp. So are
the later tokens of its own image, where it sees them: read backwards, they are a causal block.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from archspan.device import to_device
from archspan.ops.attention.trees import Tree, indices, join, nodes

DENSE_QUERIES = 2048  # a block with fewer would not fill a GPU by itself
DENSE_KEYS = 1024

Rows = slice | Tensor


@dataclass(frozen=True)
class Block:
    """In a causal block, the last query sees all keys, and each query before it one fewer."""

    queries: range
    keys: tuple[range, ...]
    causal: bool
    backwards: bool = False  # queries and keys are both taken from the last to the first

    @property
    def key_count(self) -> int:
        return sum(map(len, self.keys))


class Call:
    """Blocks of one kind, end to end, as a variable-length kernel takes them."""

    def __init__(
        self, blocks: Sequence[Block], window: int | None, device: torch.device, dense: bool = False
    ) -> None:
        self.causal, self.dense = blocks[0].causal, dense
        in_order, backwards = blocks, blocks[0].backwards
        self.merges = backwards or not self.causal  # into what an earlier call gave for its queries
        if backwards:
            blocks = blocks[::-1]
        self.query_lengths = [len(block.queries) for block in blocks]
        self.key_lengths = [block.key_count for block in blocks]
        self.window = None
        if self.causal and window and max(self.key_lengths) > window:
            self.window = window
        key_runs = join([run for block in in_order for run in block.keys])
        self.queries = _rows(join([block.queries for block in in_order]), device, backwards)
        self.keys = _rows(key_runs, device, backwards)
        self.repeats_keys = any(earlier.stop > later.start for earlier, later in pairwise(key_runs))
        self.query_starts, self.key_starts = (
            to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
            for lengths in (self.query_lengths, self.key_lengths)
        )


def _rows(runs: list[range], device: torch.device, backwards: bool) -> Rows:
    """A slice where that will do, since it copies nothing."""
    if backwards:
        return to_device(indices(runs).flip(0), device)
    if len(runs) == 1:
        return slice(runs[0].start, runs[0].stop)
    return to_device(indices(runs), device)


class Plan:
    """For the queries in `spans`, laid end to end, against the keys of the whole pack. Layers share it."""

    def __init__(
        self,
        trees: Sequence[Tree],
        window: int | None,
        device: torch.device,
        spans: Sequence[range] = (),
        images: Sequence[range] = (),
    ) -> None:
        """A token in one of `images`, each a run of one sequence, also sees the later tokens of that run."""
        self.trees, self.window, self.device, self.images = trees, window, device, images
        self.spans = spans or [range(sum(tree.size for tree in trees))]
        self._calls: dict[bool, list[Call]] = {}

    def calls(self, with_dense: bool) -> list[Call]:
        """Those that merge come last. `with_dense` gives each large block a call of its own."""
        if with_dense not in self._calls:
            blocks = list(_held(list(_blocks(self.trees, self.window)), self.spans))
            large: list[Block] = []
            if with_dense:
                large, blocks = _take_dense(blocks, self.window)
            calls = [Call(batch, self.window, self.device) for batch in _batches(blocks)]
            calls += [Call([block], None, self.device, dense=True) for block in large]
            if ahead := list(_image_blocks(self.images, self.spans)):
                calls.append(Call(ahead, None, self.device))
            self._calls[with_dense] = sorted(calls, key=lambda call: call.merges)
        return self._calls[with_dense]


class _Run(NamedTuple):
    """Consecutive tokens of the pack, each of which follows the one before it."""

    tokens: range
    ancestors: tuple[range, ...]


class _Reader(NamedTuple):
    queries: range
    keys_stop: int


def _blocks(trees: Sequence[Tree], window: int | None) -> Iterator[Block]:
    start = 0
    for root in trees:
        runs = _runs(root, start)
        if window is None or root.depth <= window:
            for run in runs:
                yield Block(run.tokens, tuple(join([run.tokens])), causal=True)
            yield from _prefix_blocks(runs)
        else:
            for run in runs:
                keys = join([*_last(run.ancestors, window - 1), run.tokens])
                yield Block(run.tokens, tuple(keys), causal=True)
        start += root.size


def _runs(root: Tree, start: int) -> list[_Run]:
    runs: list[_Run] = []
    for node in nodes([root], start):
        # A first child goes on where its parent ends, so the two are one causal run.
        if node.ancestors and node.ancestors[-1].stop == node.start:
            runs[-1] = _Run(range(runs[-1].tokens.start, node.tokens.stop), runs[-1].ancestors)
        else:
            runs.append(_Run(node.tokens, node.ancestors))
    return runs


def _prefix_blocks(runs: Sequence[_Run]) -> Iterator[Block]:
    """Neighbouring runs that see the same stretch of the pack share a block."""
    readers: dict[int, list[_Reader]] = {}  # by their first key
    for run in runs:
        for keys in run.ancestors:
            readers.setdefault(keys.start, []).append(_Reader(run.tokens, keys.stop))
    for keys_start, of_stretch in readers.items():
        yield from _staircase(keys_start, of_stretch)


def _staircase(keys_start: int, readers: Sequence[_Reader]) -> Iterator[Block]:
    """Branches that leave one run at n places each see a different length of it.

    A block for each would gather the run's keys n times, and a block for each step between them would take n
    calls. Halving does with log n of both.
    """
    if not readers:
        return
    stops = sorted({reader.keys_stop for reader in readers})
    middle = stops[len(stops) // 2]
    for queries in join([reader.queries for reader in readers if reader.keys_stop >= middle]):
        yield Block(queries, (range(keys_start, middle),), causal=False)
    yield from _staircase(keys_start, [reader for reader in readers if reader.keys_stop < middle])
    yield from _staircase(middle, [reader for reader in readers if reader.keys_stop > middle])


def _last(runs: Sequence[range], count: int) -> tuple[range, ...]:
    kept: list[range] = []
    for run in reversed(runs):
        if count > 0:
            kept.insert(0, run[-count:])
            count -= len(run)
    return tuple(kept)


def _first(runs: Sequence[range], count: int) -> tuple[range, ...]:
    kept: list[range] = []
    for run in runs:
        if count > 0:
            kept.append(run[:count])
            count -= len(run)
    return tuple(kept)


def _held(blocks: Sequence[Block], spans: Sequence[range]) -> Iterator[Block]:
    """The parts of the blocks whose queries are in `spans`, with those numbered as this rank holds them."""
    row = 0
    for span in spans:
        for block in blocks:
            start, stop = max(block.queries.start, span.start), min(block.queries.stop, span.stop)
            if start < stop:
                later = block.queries.stop - stop if block.causal else 0
                queries = range(row + start - span.start, row + stop - span.start)
                yield Block(queries, _first(block.keys, block.key_count - later), block.causal)
        row += len(span)


def _image_blocks(images: Sequence[range], spans: Sequence[range]) -> Iterator[Block]:
    """What the queries in `spans` see after themselves. An image's last token has nothing there."""
    row = 0
    for span in spans:
        for image in images:
            start, stop = max(image.start, span.start), min(image.stop - 1, span.stop)
            if start < stop:
                queries = range(row + start - span.start, row + stop - span.start)
                yield Block(queries, (range(start + 1, image.stop),), causal=True, backwards=True)
        row += len(span)


def _take_dense(blocks: Sequence[Block], window: int | None) -> tuple[list[Block], list[Block]]:
    """The blocks for a kernel that takes one at a time, and the rest.

    Such a kernel is built anew for each shape. It can pad queries, and the keys of a square causal block, so only
    a full block's keys need cutting to a few sizes: powers of two.
    """
    large, rest = [], []
    for block in blocks:
        has_window = window is not None and block.causal and block.key_count > window
        if len(block.queries) < DENSE_QUERIES or len(block.keys) > 1 or has_window:
            rest.append(block)
            continue
        (keys,) = block.keys
        if block.causal:
            large.append(replace(block, keys=(keys[-len(block.queries) :],)))
            keys = keys[: -len(block.queries)]
        while len(keys) >= DENSE_KEYS:
            size = 1 << (len(keys).bit_length() - 1)
            large.append(Block(block.queries, (keys[:size],), causal=False))
            keys = keys[size:]
        if keys:
            rest.append(Block(block.queries, (keys,), causal=False))
    return large, rest


def _batches(blocks: Sequence[Block]) -> list[list[Block]]:
    """As few as hold no query twice: one for the causal blocks, and one for each level of shared prefixes."""
    batches: list[list[Block]] = []
    for block in sorted(blocks, key=lambda block: block.queries.start):
        for batch in batches:
            if batch[0].causal == block.causal and batch[-1].queries.stop <= block.queries.start:
                batch.append(block)
                break
        else:
            batches.append([block])
    return batches
