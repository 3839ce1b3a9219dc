"""Puts Hugging Face tensors together from the shards that the ranks hold."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.bridge.buckets import Bucket
from archspan.bridge.routes import Holders, Message, PartsOf, Route, find_holders, plan_route
from archspan.bridge.shards import Box, Shard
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
        self.holders: Holders = find_holders(gather_objects(list(self.local_pieces)))
        self.routes: dict[Bucket, Route] = {}

    def assemble(self, bucket: Bucket, parts_of: PartsOf, buffer: Tensor | None, values: Values) -> None:
        """Fill `buffer`, which starts its storage. Ranks that receive nothing pass None."""
        if bucket not in self.routes:
            self.routes[bucket] = plan_route(bucket, parts_of, self.holders, dist.get_world_size())
        route = self.routes[bucket]
        if buffer is not None:
            for piece, region in route.copies:
                region.of(buffer).copy_(values(self.local_pieces[piece]))
        if bucket.rank is None:
            assert buffer is not None
            self._broadcast(route.messages, buffer, values)
        elif buffer is None:
            self._send(route.messages, bucket.rank, values)
        else:
            self._receive(route.messages, buffer)

    def _contents(self, message: Message, values: Values) -> Tensor:
        pieces = [values(self.local_pieces[piece]) for piece in message.pieces]
        joined = torch.cat([piece.flatten() for piece in pieces]) if len(pieces) > 1 else pieces[0]
        return joined.to(current_device(), message.region.dtype).contiguous().view(message.region.shape)

    def _broadcast(self, messages: Sequence[Message], buffer: Tensor, values: Values) -> None:
        for message in messages:
            target = message.region.of(buffer)
            staged = self._contents(message, values) if message.sender == dist.get_rank() else _staged(target)
            dist.broadcast(staged, message.sender)
            if staged is not target:
                target.copy_(staged)

    def _send(self, messages: Sequence[Message], to: int, values: Values) -> None:
        own = [message for message in messages if message.sender == dist.get_rank()]
        _run([dist.P2POp(dist.isend, self._contents(message, values), to) for message in own])

    def _receive(self, messages: Sequence[Message], buffer: Tensor) -> None:
        targets = [message.region.of(buffer) for message in messages]
        staged = [_staged(target) for target in targets]
        _run(
            [
                dist.P2POp(dist.irecv, own, message.sender)
                for own, message in zip(staged, messages, strict=True)
            ]
        )
        for target, own in zip(targets, staged, strict=True):
            if own is not target:
                target.copy_(own)


def _staged(target: Tensor) -> Tensor:
    """Where a collective can write it."""
    if target.is_contiguous() and target.device == current_device():
        return target
    return torch.empty(target.shape, dtype=target.dtype, device=current_device())


def _run(operations: list[dist.P2POp]) -> None:
    """As one batch, for which NCCL builds no communicator of a pair's own."""
    if operations:
        for work in dist.batch_isend_irecv(operations):
            work.wait()
