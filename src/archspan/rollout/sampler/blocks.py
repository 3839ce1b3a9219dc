"""The block manager: which blocks of the cache each sequence has, and which hold a prefix that can be used again.

A full block is shared as it is, and never written again. A sequence that matches only the start of a block gets a
copy. A block that nobody uses keeps its content until its room is needed, the longest unused first.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from archspan.batch.episode import common_length
from archspan.rollout.sampler.sequence import Sequence

PADDING_BLOCK = 0  # belongs to nobody; a step's padding writes there

Key = tuple[int, bytes]  # all that comes before a block, and ids that it starts with


@dataclass(frozen=True)
class Content:
    block: int
    ids: numpy.ndarray  # those whose state it holds, as `Sequence.keys` gives them
    before: int  # a name for all that comes before them
    prefix: int  # a new name for that and these ids together

    @property
    def full_key(self) -> Key:
        return self.before, self.ids.tobytes()

    @property
    def start_key(self) -> Key:
        return self.before, self.ids[:1].tobytes()


class Hit(NamedTuple):
    """What the cache holds of a sequence."""

    full: list[Content]
    partial: Content | None  # a block that starts as the sequence goes on
    tokens: int
    work: Key  # sequences with the same one are about to compute the same
    # With recurrent layers: the slot of the state after those tokens, and how far other prompts are known to agree.
    state: int = 0
    branch: int = 0


class BlockManager:
    def __init__(self, blocks: int, block_size: int) -> None:
        """`blocks` includes the padding block."""
        self.capacity, self.block_size = blocks - 1, block_size
        self.users: dict[int, int] = {}  # of each block that has any
        self.empty = list(range(blocks - 1, PADDING_BLOCK, -1))  # low ones first, so a CPU touches few pages
        self.idle: OrderedDict[int, None] = OrderedDict()  # without a user, and with content
        self.contents: dict[int, Content] = {}
        self.by_ids: dict[Key, Content] = {}  # full blocks
        self.by_start: dict[Key, Content] = {}  # the newest block with each first id
        self.names = itertools.count(1)  # never used twice, so a key cannot lead to another prefix's block
        self.copies: list[tuple[int, int]] = []  # from and to, to be made before the next step

    @property
    def free(self) -> int:
        return len(self.empty) + len(self.idle)

    def blocks_for(self, tokens: int) -> int:
        return (tokens + self.block_size - 1) // self.block_size

    def _before(self, prefixes: list[int]) -> int:
        return prefixes[-1] if prefixes else 0

    def _block_ids(self, sequence: Sequence, index: int, stop: int) -> numpy.ndarray:
        return sequence.keys(index * self.block_size, min(stop, (index + 1) * self.block_size))

    def look_up(self, sequence: Sequence) -> Hit:
        """Never its last token, whose logits are wanted; and all of an image or none."""
        hit = self._longest_hit(sequence, sequence.length - 1)
        while not sequence.can_be_cut_at(hit.tokens):
            hit = self._longest_hit(sequence, sequence.last_cut(hit.tokens))
        return hit

    def _longest_hit(self, sequence: Sequence, stop: int) -> Hit:
        full: list[Content] = []
        before = self._before([])
        while True:
            ids = self._block_ids(sequence, len(full), stop)
            content = self.by_ids.get((before, ids.tobytes()))
            if content is None:
                break
            full.append(content)
            before = content.prefix
        partial = self.by_start.get((before, ids[:1].tobytes()))
        matched = common_length(partial.ids, ids) if partial else 0
        work = before, self._block_ids(sequence, len(full), sequence.length).tobytes()
        return Hit(full, partial, len(full) * self.block_size + matched, work)

    def needed(self, sequence: Sequence, hit: Hit) -> int:
        """How many of the free blocks `admit` would take."""
        in_use = sum(content.block in self.users for content in hit.full)
        return self.blocks_for(sequence.length) - in_use

    def admit(self, sequence: Sequence, hit: Hit) -> None:
        """Give it blocks for all of its tokens so far."""
        for content in hit.full:
            self.idle.pop(content.block, None)
            self.users[content.block] = self.users.get(content.block, 0) + 1
        sequence.blocks = [content.block for content in hit.full]
        sequence.prefixes = [content.prefix for content in hit.full]
        sequence.computed = hit.tokens
        self.grow(sequence, sequence.length)
        if hit.partial:
            # Even if that block has just been given away, nothing is written to it before the copy.
            self.copies.append((hit.partial.block, sequence.blocks[len(hit.full)]))

    def pauses(self, sequence: Sequence, hit: Hit) -> tuple[int, ...]:
        """The lengths at which its chunks must end."""
        return ()

    def lacking(self, sequence: Sequence, tokens: int) -> int:
        return max(0, self.blocks_for(tokens) - len(sequence.blocks))

    def grow(self, sequence: Sequence, tokens: int) -> None:
        for _ in range(self.lacking(sequence, tokens)):
            if self.empty:
                block = self.empty.pop()
            else:
                block, _ = self.idle.popitem(last=False)
                self._forget(block)
            self.users[block] = 1
            sequence.blocks.append(block)

    def publish(self, sequence: Sequence) -> None:
        """Let others use what it has computed."""
        for index in range(len(sequence.prefixes), self.blocks_for(sequence.computed)):
            block, ids = sequence.blocks[index], self._block_ids(sequence, index, sequence.computed)
            content = Content(block, ids, self._before(sequence.prefixes), next(self.names))
            self._forget(block)  # it may have been published when it held less
            if len(ids) == self.block_size:
                first = self.by_ids.setdefault(content.full_key, content)
                sequence.prefixes.append(first.prefix)
                if first is not content:  # another has computed the same meanwhile
                    continue
            self.contents[block] = self.by_start[content.start_key] = content

    def _forget(self, block: int) -> None:
        if content := self.contents.pop(block, None):
            self.by_ids.pop(content.full_key, None)
            if self.by_start.get(content.start_key) is content:
                del self.by_start[content.start_key]

    def release(self, sequence: Sequence) -> None:
        """Its last blocks are the first to be given away, since a prefix is of use without them."""
        self.publish(sequence)
        for block in reversed(sequence.blocks):
            self.users[block] -= 1
            if not self.users[block]:
                del self.users[block]
                if block in self.contents:
                    self.idle[block] = None
                else:
                    self.empty.append(block)
        sequence.forget_cache()

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self.copies = self.copies, []
        return copies

    def take_state_copies(self) -> list[tuple[int, int]]:
        return []
