"""To replicas on GPUs of their own: one process group of all their processes and each pipeline stage's first rank."""

import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.bridge.buckets import Bucket
from archspan.bridge.export import Export
from archspan.device import current_device
from archspan.plugins.archspan_link import Group, Interrupted, Update, finish
from archspan.weights import transport
from archspan.weights.streaming import Post, Streaming
from archspan.weights.transport import Actor, Receiver


class Collective(Streaming):
    def __init__(self, address: str, timeout_s: float, backend: str) -> None:
        super().__init__(address, timeout_s)
        self.backend = backend
        self.members: list[Receiver] = []
        self.name = ""  # that of the update in which the group was formed
        self.group: Group | None = None

    def plan(self, actor: Actor, export: Export) -> list[Bucket]:
        return export.buckets(transport.BUCKET_BYTES, actor.leaders)

    def forget_replicas(self) -> None:
        if self.group:
            self.group.close()
        self.members, self.group = [], None

    def stream(
        self,
        update: Update,
        actor: Actor,
        export: Export,
        buckets: list[Bucket],
        receivers: Sequence[Receiver],
        post: Post,
    ) -> None:
        if list(receivers) != self.members:
            self.forget_replicas()
            self.members, self.name = list(receivers), update.meeting.name
        senders = sorted(set(actor.leaders))
        *first_ranks, size = itertools.accumulate((own.processes for own in receivers), initial=len(senders))
        group = {"name": self.name, "backend": self.backend, "size": size}
        post([{"group": group | {"first_rank": first}} for first in first_ranks])

        gathered = _gather(export, buckets)
        try:
            if dist.get_rank() in senders:
                rank = senders.index(dist.get_rank())
                self.group = self.group or Group(update, self.backend, rank, size, current_device())
                _broadcast(update, self.group, gathered, senders)
        except Interrupted:
            update.abort()
            self.forget_replicas()  # at once, since a stuck kernel could hold up the gathers
            _exhaust(gathered)
            raise
        _exhaust(gathered)


def _new_buffer(bucket: Bucket) -> Tensor:
    return torch.empty(bucket.nbytes, dtype=torch.uint8, device=current_device())


def _gather(export: Export, buckets: list[Bucket]) -> Iterator[tuple[Bucket, Tensor | None]]:
    for bucket in buckets:
        buffer = _new_buffer(bucket) if bucket.rank == dist.get_rank() else None
        export.fill(bucket, buffer)
        yield bucket, buffer


def _exhaust(gathered: Iterator[object]) -> None:
    """Other ranks take part in every gather."""
    for _ in gathered:
        pass


def _broadcast(
    update: Update, group: Group, gathered: Iterator[tuple[Bucket, Tensor | None]], senders: list[int]
) -> None:
    """Each bucket is gathered while the one before is sent."""
    sending = None
    for bucket, buffer in gathered:
        assert bucket.rank is not None
        work = group.broadcast(_new_buffer(bucket) if buffer is None else buffer, senders.index(bucket.rank))
        if sending:
            finish(update, sending)
        sending = work
    if sending:
        finish(update, sending)
