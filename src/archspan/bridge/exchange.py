"""Puts Hugging Face tensors together from the shards that the ranks hold."""

from collections.abc import Callable, Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.bridge.shards import Box, Shard
from archspan.bridge.state_dict_adapter import Part
from archspan.device import current_device
from archspan.errors import RunError, UserError

Values = Callable[[Shard], Tensor]  # what is taken from a shard: its weights, or their gradient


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
        if isinstance(error, UserError):
            gather_objects(error)
        else:  # it may not survive pickling
            gather_objects(RunError(f"{type(error).__name__}: {error}"))
        raise
    for failure in gather_objects(None):
        if failure is not None:
            raise failure
    return result


def _point_to_point(operation: dist.P2POp) -> None:
    """As a batch of one, for which NCCL builds no communicator of the pair's own."""
    for work in dist.batch_isend_irecv([operation]):
        work.wait()


def _send(values: Tensor, to: int | None) -> None:
    if to is None:
        dist.broadcast(values, dist.get_rank())
    else:
        _point_to_point(dist.P2POp(dist.isend, values, to))


def _receive(target: Tensor, dtype: torch.dtype, sender: int, is_broadcast: bool) -> None:
    needs_buffer = not target.is_contiguous() or target.device != current_device()
    buffer = torch.empty(target.shape, dtype=dtype, device=current_device()) if needs_buffer else target
    if is_broadcast:
        dist.broadcast(buffer, sender)
    else:
        _point_to_point(dist.P2POp(dist.irecv, buffer, sender))
    if needs_buffer:
        target.copy_(buffer)


class Exchange:
    """Knows which ranks hold each piece. Every rank must make the same calls in the same order."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        # NCCL's first call must be made by all ranks.
        dist.all_reduce(torch.zeros(1, device=current_device()))
        self.local_pieces: dict[tuple[str, Box], Shard] = {}
        for shard in shards:
            for piece in shard.pieces():
                self.local_pieces[piece.name, piece.box] = piece.shard
        self.holders: dict[str, dict[Box, list[int]]] = {}  # by tensor name and box
        for rank, pieces in enumerate(gather_objects(list(self.local_pieces))):
            for name, box in pieces:
                self.holders.setdefault(name, {}).setdefault(box, []).append(rank)

    def assemble(
        self, parts: Sequence[Part], tensor: Tensor | None, dtype: torch.dtype, values: Values, to: int | None
    ) -> None:
        """Fill `tensor` on rank `to`, or on every rank. A piece travels only if a receiver lacks it.

        Ranks that receive nothing pass None.
        """
        rank, world_size = dist.get_rank(), dist.get_world_size()
        for part in parts:
            boxes = self.holders.get(part.name, {})
            if sum(prod(box.size) for box in boxes) != prod(part.shape):
                raise UserError(f"The Megatron model has no place for {part.name}, or for a part of it.")
            for box, holders in boxes.items():
                target = None if tensor is None else box.of(part.of(tensor))
                receivers_hold_it = to in holders or len(holders) == world_size
                sender = holders[0]
                if receivers_hold_it:
                    if target is not None:
                        target.copy_(values(self.local_pieces[part.name, box]))
                elif rank == sender:
                    sent = values(self.local_pieces[part.name, box]).to(current_device(), dtype).contiguous()
                    _send(sent, to)
                    if target is not None:
                        target.copy_(sent)
                elif target is not None:
                    _receive(target, dtype, sender, is_broadcast=to is None)
