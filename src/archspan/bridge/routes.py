"""Plans how a bucket is put together: which rank sends which pieces, and where they land.

Pieces that lie end to end and have one sender are one message, so a rank's experts travel as a stack.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from archspan.bridge.buckets import Bucket
from archspan.bridge.mappings import Shape
from archspan.bridge.shards import Box
from archspan.bridge.state_dict_adapter import Part
from archspan.errors import UserError

PieceKey = tuple[str, Box]  # a family's tensor, and a block of it
Holders = dict[str, dict[Box, list[int]]]  # the ranks that have each piece
PartsOf = Callable[[str], Sequence[Part]]  # by an exported tensor's name


def find_holders(pieces_by_rank: Sequence[Sequence[PieceKey]]) -> Holders:
    holders: Holders = {}
    for rank, pieces in enumerate(pieces_by_rank):
        for name, box in pieces:
            holders.setdefault(name, {}).setdefault(box, []).append(rank)
    return holders


class Region(NamedTuple):
    """A view of a bucket's buffer, in elements."""

    dtype: torch.dtype
    shape: Shape
    stride: Shape
    offset: int
    is_contiguous: bool

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def of(self, buffer: Tensor) -> Tensor:
        return buffer.view(self.dtype).as_strided(self.shape, self.stride, self.offset)

    def joined(self, following: "Region") -> "Region | None":
        if not (self.is_contiguous and following.is_contiguous and self.dtype == following.dtype):
            return None
        if self.offset + self.numel != following.offset:
            return None
        return Region(self.dtype, (self.numel + following.numel,), (1,), self.offset, True)


@dataclass
class Message:
    sender: int
    region: Region
    pieces: list[PieceKey]


@dataclass
class Route:
    copies: list[tuple[PieceKey, Region]] = field(default_factory=list)  # of what the receivers hold already
    messages: list[Message] = field(default_factory=list)


def plan_route(bucket: Bucket, parts_of: PartsOf, holders: Holders, world_size: int) -> Route:
    route = Route()
    for piece, region in _regions(bucket, parts_of, holders):
        name, box = piece
        ranks = holders[name][box]
        if bucket.rank in ranks or len(ranks) == world_size:
            route.copies.append((piece, region))
            continue
        last = route.messages[-1] if route.messages else None
        if last and last.sender == ranks[0] and (joined := last.region.joined(region)):
            last.region = joined
            last.pieces.append(piece)
        else:
            route.messages.append(Message(ranks[0], region, [piece]))
    return route


def _regions(bucket: Bucket, parts_of: PartsOf, holders: Holders) -> Iterator[tuple[PieceKey, Region]]:
    buffer = torch.empty(bucket.nbytes, dtype=torch.uint8, device="meta")
    for entry in bucket.entries:
        tensor = entry.of(buffer)
        for part in parts_of(entry.name):
            boxes = holders.get(part.name, {})
            if sum(prod(box.size) for box in boxes) != prod(part.shape):
                raise UserError(f"The Megatron model has no place for {part.name}, or for a part of it.")
            for box in sorted(boxes, key=lambda box: box.start):
                view = box.of(part.of(tensor))
                offset = int(view.storage_offset())
                yield (
                    (part.name, box),
                    Region(view.dtype, box.size, view.stride(), offset, view.is_contiguous()),
                )
