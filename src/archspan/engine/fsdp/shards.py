"""Which block of which weight a rank holds under FSDP, which gives it a run of every parameter's rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from archspan.bridge.architecture import Architecture
from archspan.bridge.mappings import Weight
from archspan.bridge.shards import Box, Shard, weight_runs
from archspan.bridge.state_dict_adapter import Part


def local_part(tensor: Tensor) -> Tensor:
    """This rank's rows of a parameter or a gradient. A buffer is whole on every rank."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_offset(tensor: Tensor) -> int:
    """The first row that this rank holds."""
    if not isinstance(tensor, DTensor):
        return 0
    rows_per_rank = math.ceil(len(tensor) / dist.get_world_size())
    return rows_per_rank * dist.get_rank()


class ShardMap:
    """Finds the bridge's weights in the tensors of transformers' model, which go by transformers' names."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.weight_of: dict[str, Weight] = {}  # by the name of a part
        for weight in architecture.weights:
            self.weight_of |= {rows.name: weight for rows in weight.rows}

    def key_of(self, name: str, parameter: Tensor) -> str:
        """That of the weight in which a parameter starts."""
        parts = self.architecture.find_parts({name: tuple(parameter.shape)})[name]
        return self.weight_of[parts[0].name].key

    def shards(self, tensors: dict[str, Tensor], local: dict[str, Tensor]) -> Iterator[Shard]:
        """`local` holds this rank's rows of some of the model's `tensors`, or of their gradients or moments."""
        parts_of = self.architecture.find_parts({name: tuple(tensors[name].shape) for name in local})
        for name, local_rows in local.items():
            offset = shard_offset(tensors[name])
            first_copy = isinstance(tensors[name], DTensor) or dist.get_rank() == 0
            for part in parts_of[name]:
                whole = Box.whole(part.shape)
                if not part.index:
                    held = whole.along(0, offset, len(local_rows))
                    yield from self._shards_of_part(part, local_rows, held, first_copy)
                    continue
                # One of a stack of experts. The stack's rows are experts, so a rank has all of it or none.
                # A scalar never comes here: the engine has given it a row.
                in_stack, rows = cast(tuple[int, slice], part.index)
                expert_index = in_stack - offset
                if 0 <= expert_index < len(local_rows):
                    expert = replace(part, index=(expert_index, rows)).of(local_rows)
                    yield from self._shards_of_part(part, expert, whole, first_copy)

    def _shards_of_part(self, part: Part, data: Tensor, held: Box, first_copy: bool) -> Iterator[Shard]:
        """`data` is the box `held` of the part."""
        weight = self.weight_of[part.name]
        for rows, in_weight in weight_runs(weight):
            if rows.name != part.name:
                continue
            in_part = in_weight.along(0, rows.start, rows.count)
            if common := in_part & held:
                in_data = common.moved(held, Box.whole(held.size))
                yield Shard(weight, common.moved(in_part, in_weight), data, in_data, first_copy=first_copy)

    def untargeted_adapter_rows(self) -> Iterator[Shard]:
        """A fused adapter has rows of zeros for the projections that are not targeted. Here they have no tensor."""
        architecture, first_copy = self.architecture, dist.get_rank() == 0
        for weight in architecture.weights:
            for rows, box in weight_runs(weight):
                if rows.name not in architecture.shapes and rows.name not in architecture.adapter_shapes:
                    yield Shard(
                        weight, box, torch.zeros(box.size), Box.whole(box.size), first_copy=first_copy
                    )
