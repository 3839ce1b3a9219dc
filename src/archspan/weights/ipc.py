"""To replicas on the trainer's GPUs: each of their processes copies from the rank on its GPU, by CUDA IPC."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from archspan.bridge.buckets import Bucket
from archspan.bridge.exchange import gather_objects
from archspan.bridge.export import Export
from archspan.device import current_device
from archspan.plugins.archspan_link import Interrupted, Update, gpu_name, share
from archspan.stores import host_store
from archspan.weights import transport
from archspan.weights.streaming import Post, Streaming
from archspan.weights.transport import Actor, Receiver

BUFFERS = 2


class Ipc(Streaming):
    def plan(self, actor: Actor, export: Export) -> list[Bucket]:
        return export.buckets(transport.BUCKET_BYTES)

    def stream(
        self,
        update: Update,
        actor: Actor,
        export: Export,
        buckets: list[Bucket],
        receivers: Sequence[Receiver],
        post: Post,
    ) -> None:
        device, nbytes = current_device(), max(bucket.nbytes for bucket in buckets)
        buffers = [torch.empty(nbytes, dtype=torch.uint8, device=device) for _ in range(BUFFERS)]
        host = host_store("127.0.0.1")
        store = dist.PrefixStore(update.meeting.name, host)
        has_reader = any(dist.get_rank() in receiver.neighbours for receiver in receivers)
        own = {"port": host.port, "handles": [share(buffer) for buffer in buffers]} if has_reader else None
        offers = gather_objects((gpu_name(device), own))
        post([{"neighbours": dict(offers[rank] for rank in receiver.neighbours)} for receiver in receivers])

        interruption: Interrupted | None = None
        for index in range(len(buckets) + BUFFERS):
            if has_reader and index >= BUFFERS and not interruption:
                try:
                    update.wait_until(partial(store.check, [f"taken/{index - BUFFERS}"]))
                except Interrupted as error:
                    update.abort()
                    interruption = error
            if index < len(buckets):
                export.fill(buckets[index], buffers[index % BUFFERS])
                if not interruption:
                    torch.cuda.synchronize()
                    store.set(f"filled/{index}", "")
        if interruption:
            raise interruption
