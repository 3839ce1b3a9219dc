"""Puts Hugging Face tensors together from the shards that the ranks hold."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.bridge.shards import Box, Shard
from archspan.bridge.state_dict_adapter import Part
from archspan.device import current_device
from archspan.errors import RunError, UserError

Values = Callable[[Shard], Tensor]


def current_values(shard: Shard) -> Tensor:
    return shard.of(shard.tensor.detach())


def gather_objects[T](value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def together[T](action: Callable[[], T]) -> T:
    """Run a step on every rank. If it fails on one, it fails on all, so that none is left waiting."""
    try:
        result = action()
    except Exception as error:
        gather_objects(
            error if isinstance(error, UserError) else RunError(f"{type(error).__name__}: {error}")
        )
        raise
    for failure in gather_objects(None):
        if failure is not None:
            raise failure
    return result


def _exchange(operation: Callable[..., Any], piece: Tensor, peer: int) -> None:
    """As a batch of one, for which NCCL builds no communicator of the pair's own."""
    for work in dist.batch_isend_irecv([dist.P2POp(operation, piece, peer)]):
        work.wait()


class Exchange:
    """Knows which ranks hold each piece. Every rank must make the same calls in the same order."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        dist.all_reduce(
            torch.zeros(1, device=current_device())
        )  # NCCL's first call must be made by all ranks
        self.own = {(name, box): piece for shard in shards for name, box, piece in shard.pieces()}
        self.holders: dict[str, dict[Box, list[int]]] = {}
        for rank, pieces in enumerate(gather_objects(list(self.own))):
            for name, box in pieces:
                self.holders.setdefault(name, {}).setdefault(box, []).append(rank)

    def assemble(
        self, parts: Sequence[Part], tensor: Tensor | None, dtype: torch.dtype, values: Values, to: int | None
    ) -> None:
        """Fill `tensor` on rank `to`, or on every rank. A piece travels only if a receiver lacks it."""
        rank, ranks = dist.get_rank(), dist.get_world_size()
        for part in parts:
            boxes = self.holders.get(part.name, {})
            if sum(prod(box.size) for box in boxes) != prod(part.shape):
                raise UserError(f"The Megatron model has no place for {part.name}, or for a part of it.")
            for box, holders in boxes.items():
                target = None if tensor is None else box.of(part.of(tensor))
                if to in holders or len(holders) == ranks:
                    if target is not None:
                        target.copy_(values(self.own[part.name, box]))
                elif rank == holders[0]:
                    piece = values(self.own[part.name, box]).to(current_device(), dtype).contiguous()
                    dist.broadcast(piece, rank) if to is None else _exchange(dist.isend, piece, to)
                    if target is not None:
                        target.copy_(piece)
                elif target is not None:
                    direct = target.is_contiguous() and target.device == current_device()
                    piece = target if direct else torch.empty(box.size, dtype=dtype, device=current_device())
                    dist.broadcast(piece, holders[0]) if to is None else _exchange(
                        dist.irecv, piece, holders[0]
                    )
                    if not direct:
                        target.copy_(piece)
