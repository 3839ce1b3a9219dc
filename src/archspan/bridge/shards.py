"""Which block of which whole tensor each of a rank's parameters holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from operator import add, sub
from typing import NamedTuple, Self

from torch import Tensor

from archspan.bridge.mappings import Rows, Shape, Weight


@dataclass(frozen=True)
class Box:
    """A rectangular block of a tensor: where it starts, and its size, along each dimension."""

    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def stop(self) -> Shape:
        return tuple(map(add, self.start, self.size))

    def along(self, dim: int, start: int, size: int) -> "Box":
        """The same box, but for one dimension."""
        return Box(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.size[:dim], size, *self.size[dim + 1 :]),
        )

    def __and__(self, other: "Box") -> "Box | None":
        """The intersection, if there is one."""
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self.stop, other.stop)
        size = tuple(map(sub, stop, start))
        return Box(start, size) if min(size) > 0 else None

    def moved(self, source: "Box", target: "Box") -> "Box":
        """Where this part of `source` lands when `source` is put at `target`."""
        shift = map(sub, target.start, source.start)
        return Box(tuple(map(add, self.start, shift)), self.size)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[tuple(map(slice, self.start, self.stop))]


def weight_runs(weight: Weight) -> Iterator[tuple[Rows, Box]]:
    """Each run of Hugging Face rows, and where it lies in the weight."""
    row = 0
    for rows in weight.rows:
        yield rows, Box.whole(weight.shape).along(0, row, rows.count)
        row += rows.count


class Piece(NamedTuple):
    """The part of a shard that lies in one Hugging Face tensor."""

    name: str  # of that tensor
    box: Box  # in that tensor
    shard: "Shard"  # cut down to this part


@dataclass(frozen=True, eq=False)
class Shard:
    """The box `local` of a rank's tensor is the box `box` of `weight`."""

    weight: Weight
    box: Box
    tensor: Tensor
    local: Box
    expert_index: int | None = None  # the expert's place in the rank's stack
    first_copy: bool = True  # among the tensor and pipeline ranks that hold the same box

    def of(self, like: Tensor) -> Tensor:
        """This shard's part of the tensor, or of another of the same shape, such as its gradient."""
        return self.local.of(like if self.expert_index is None else like[self.expert_index])

    def pieces(self) -> Iterator[Piece]:
        for rows, in_weight in weight_runs(self.weight):
            if common := in_weight & self.box:
                in_hugging_face = in_weight.along(0, rows.start, rows.count)
                local = common.moved(self.box, self.local)
                shard = Shard(self.weight, common, self.tensor, local, self.expert_index)
                yield Piece(rows.name, common.moved(in_weight, in_hugging_face), shard)

    def within(self, flat: Tensor, start: int) -> Iterator[tuple[Box, Tensor]]:
        """The parts of this shard in `flat`, which is the flattened tensor from element `start` on.

        Each is a box of the weight, and a view of `flat`.
        """
        shape = tuple(self.tensor.shape[-len(self.local.size) :])  # without a stack's first dimension
        if self.expert_index is not None:
            start -= self.expert_index * prod(shape)
        stop = start + len(flat)
        for block, first_element in flat_boxes(shape, max(start, 0), min(stop, prod(shape))):
            if common := block & self.local:
                values = flat.narrow(0, first_element - start, prod(block.size)).view(block.size)
                in_block = common.moved(block, Box.whole(block.size))
                yield common.moved(self.local, self.box), in_block.of(values)


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Box, int]]:
    """Cut a range of a flattened tensor into contiguous boxes, each with its first element's index."""
    row_size = prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, row_size)
        whole_rows = (stop - start) // row_size
        if offset == 0 and whole_rows > 0:
            yield Box.whole(shape).along(0, row, whole_rows), start
            start += whole_rows * row_size
        else:  # a part of one row, which is cut in the same way
            row_start = row * row_size
            end = min(stop, row_start + row_size)
            for box, first_element in flat_boxes(shape[1:], offset, end - row_start):
                yield Box((row, *box.start), (1, *box.size)), row_start + first_element
            start = end
