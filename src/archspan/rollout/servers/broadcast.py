"""Sends the bridge's stream to SGLang replicas, a bucket at a time, over a process group with each."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from archspan.bridge.writer import BUCKET_BYTES
from archspan.device import current_device, dtype_name
from archspan.errors import RunError
from archspan.rollout.servers.replica import Endpoint
from archspan.stores import host_store

TIMEOUT = timedelta(minutes=5)

Bucket = list[tuple[str, Tensor]]


class Broadcaster:
    """Lives on rank 0, which the replicas can reach at `address`."""

    def __init__(self, address: str, tp: int) -> None:
        self.address, self.tp = address, tp
        self.groups: dict[Endpoint, tuple[str, Any]] = {}

    def send(
        self, stream: Iterable[tuple[str, Tensor]], endpoints: Sequence[Endpoint], version: int
    ) -> dict[Endpoint, str]:
        """Gives the replicas that failed, and why. The stream is read to its end, since other ranks take part."""
        failed: dict[Endpoint, str] = {}

        def on_each(action: Any, *arguments: Any) -> None:
            remaining = [endpoint for endpoint in endpoints if endpoint not in failed]
            for endpoint, outcome in [(one, threads.submit(action, one, *arguments)) for one in remaining]:
                try:
                    outcome.result()
                except (RunError, RuntimeError) as error:
                    failed[endpoint] = str(error)
                    self.groups.pop(endpoint, None)

        with ThreadPoolExecutor(max(1, len(endpoints))) as threads:
            on_each(self._join)
            on_each(Endpoint.post, ("/begin_weight_update", {}))
            for bucket in _buckets(stream):
                on_each(self._send, bucket, version)
            on_each(Endpoint.post, ("/end_weight_update", {}))
        return failed

    def _join(self, endpoint: Endpoint) -> None:
        if endpoint in self.groups:
            return
        device, name, size = current_device().type, f"archspan_{uuid.uuid4().hex}", 1 + self.tp
        host = host_store(self.address)
        place = {
            "master_address": self.address,
            "master_port": host.port,
            "rank_offset": 1,
            "world_size": size,
        }
        body = place | {"group_name": name, "backend": "gloo" if device == "cpu" else "nccl"}
        store: dist.Store = host
        for prefix in (name, f"{name}/", f"{device}/"):  # as the server's torch.distributed names its keys
            store = dist.PrefixStore(prefix, store)
        with ThreadPoolExecutor(1) as thread:
            answer = thread.submit(endpoint.post, ("/init_weights_update_group", body))
            kind: Any = dist.ProcessGroupGloo if device == "cpu" else dist.ProcessGroupNCCL
            self.groups[endpoint] = name, kind(store, 0, size, TIMEOUT)
            answer.result()

    def _send(self, endpoint: Endpoint, bucket: Bucket, version: int) -> None:
        name, group = self.groups[endpoint]
        body = {
            "names": [name for name, _ in bucket],
            "dtypes": [dtype_name(tensor.dtype) for _, tensor in bucket],
            "shapes": [list(tensor.shape) for _, tensor in bucket],
            "group_name": name,
            "flush_cache": False,
            "weight_version": str(version),
        }
        sending = [group.broadcast(tensor, 0) for _, tensor in bucket]
        endpoint.post(("/update_weights_from_distributed", body))
        for work in sending:
            work.wait()


def _buckets(stream: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
    bucket: Bucket = []
    size = 0
    for name, tensor in stream:
        bucket.append((name, tensor))
        if (size := size + tensor.nbytes) >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
