"""Which block of which whole tensor each of a rank's parameters holds."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

from torch import Tensor

from archspan.bridge.mappings import Rows, Shape, Weight
from archspan.errors import UserError, some

LAYER = re.compile(r"^decoder\.layers\.(\d+)\.")
EMBEDDING = "embedding.word_embeddings.weight"


@dataclass(frozen=True)
class Box:
    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls((0,) * len(shape), tuple(shape))

    def along(self, dim: int, start: int, size: int) -> "Box":
        return Box(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.size[:dim], size, *self.size[dim + 1 :]),
        )

    def __and__(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        ends = (
            min(a + m, b + n)
            for a, m, b, n in zip(self.start, self.size, other.start, other.size, strict=True)
        )
        size = tuple(end - first for end, first in zip(ends, start, strict=True))
        return Box(start, size) if min(size) > 0 else None

    def moved(self, source: "Box", target: "Box") -> "Box":
        """Where this part of `source` lands when `source` is put at `target`."""
        start = (own - a + b for own, a, b in zip(self.start, source.start, target.start, strict=True))
        return Box(tuple(start), self.size)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[tuple(slice(first, first + n) for first, n in zip(self.start, self.size, strict=True))]


def weight_runs(weight: Weight) -> Iterator[tuple[Rows, Box]]:
    """Each run of Hugging Face rows, and where it lies in the weight."""
    row = 0
    for rows in weight.rows:
        yield rows, Box.whole(weight.shape).along(0, row, rows.count)
        row += rows.count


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

    def pieces(self) -> Iterator[tuple[str, Box, "Shard"]]:
        """The parts that lie in one Hugging Face tensor each: its name, the box in it, and the part."""
        for rows, run in weight_runs(self.weight):
            if box := run & self.box:
                part = Shard(
                    self.weight, box, self.tensor, box.moved(self.box, self.local), self.expert_index
                )
                yield rows.name, box.moved(run, run.along(0, rows.start, rows.count)), part

    def within(self, flat: Tensor, start: int) -> Iterator[tuple[Box, Tensor]]:
        """The parts of this shard in `flat`, which is the flattened tensor from element `start` on."""
        shape = tuple(self.tensor.shape[-len(self.local.size) :])
        start -= (self.expert_index or 0) * prod(shape)
        for block, first in flat_boxes(shape, max(start, 0), min(start + len(flat), prod(shape))):
            if common := block & self.local:
                values = flat[first - start : first - start + prod(block.size)].view(block.size)
                yield (
                    common.moved(self.local, self.box),
                    common.moved(block, Box.whole(block.size)).of(values),
                )


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Box, int]]:
    """Cut a range of a flattened tensor into contiguous boxes, each with its first element's index."""
    row = prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside == 0 and stop - start >= row:
            count = (stop - start) // row
            yield Box.whole(shape).along(0, index, count), start
            start += count * row
        else:
            end = min(stop, (index + 1) * row)
            for box, first in flat_boxes(shape[1:], inside, end - index * row):
                yield Box((index, *box.start), (1, *box.size)), index * row + first
            start = end


def find_tensors(chunks: Sequence[Any], weights: Sequence[Weight]) -> list[tuple[Tensor, list[Weight], bool]]:
    """Each of this rank's tensors, its weight or stack of experts, and whether it is a tied head's copy.

    A tensor can be all padding, and then has no shard.
    """
    by_key: dict[str, list[Weight]] = {}
    for weight in weights:
        by_key.setdefault(weight.key, []).append(weight)
    tensors, unfilled = [], []
    for chunk in chunks:
        for name, tensor in chunk.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor):
                continue
            if found := LAYER.match(name):
                number = chunk.decoder.layers[int(found[1])].layer_number - 1
                name = LAYER.sub(f"decoder.layers.{number}.", name)
            is_tied_copy = name == "output_layer.weight" and chunk.share_embeddings_and_output_weights
            if stack := by_key.get(EMBEDDING if is_tied_copy else name):
                tensors.append((tensor, stack, is_tied_copy))
            else:
                unfilled.append(name)
    if unfilled:
        raise UserError(f"No mapping of the family fills these Megatron parameters: {some(unfilled)}.")
    return tensors


def find_shards(chunks: Sequence[Any], weights: Sequence[Weight]) -> list[Shard]:
    return [
        shard
        for tensor, stack, is_tied_copy in find_tensors(chunks, weights)
        for shard in _split(stack, tensor, chunks[0].pg_collection, is_tied_copy)
    ]


def _split(stack: list[Weight], tensor: Any, groups: Any, is_tied_copy: bool) -> Iterator[Shard]:
    stacked = stack[0].expert is not None
    group = groups.expt_tp if stacked else groups.tp
    local = Box.whole(tensor.shape[stacked:])
    held = stack[groups.ep.rank() * len(tensor) :][: len(tensor)] if stacked else stack
    for expert_index, weight in enumerate(held):
        whole = Box.whole(weight.shape)
        is_split = getattr(tensor, "tensor_model_parallel", False)
        dim = tensor.partition_dim - stacked if is_split else 0
        reach = local.size[dim] * (group.size() if is_split else 1)
        if reach < whole.size[dim] or local.along(dim, 0, 0) != whole.along(dim, 0, 0):
            raise UserError(
                f"{weight.key} is {list(tensor.shape)} in Megatron, which does not fit {list(weight.shape)} "
                f"from {weight.rows[0].name}. The family's settings and mappings disagree."
            )
        if not is_split:
            yield Shard(weight, whole, tensor, local, first_copy=group.rank() == 0)
            continue
        # A gated MLP's two halves are split one by one, so that a rank has matching gate and up rows.
        halves = tensor.partition_stride
        length, full = local.size[dim] // halves, whole.size[dim] // halves
        for half in range(halves):
            nominal = whole.along(dim, half * full + group.rank() * length, length)
            if box := nominal & whole.along(dim, half * full, full):
                place = box.moved(nominal, local.along(dim, half * length, length))
                yield Shard(weight, box, tensor, place, expert_index if stacked else None, not is_tied_copy)
