"""Sends the bridge's stream to SGLang replicas, a bucket at a time, over a process group with each."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from archspan.bridge.writer import BUCKET_BYTES
from archspan.device import current_device, dtype_name
from archspan.errors import RunError
from archspan.rollout.servers.dialects import Call
from archspan.rollout.servers.endpoint import Endpoint
from archspan.stores import host_store

TIMEOUT = timedelta(minutes=5)

Bucket = list[tuple[str, Tensor]]


class UpdateGroup(NamedTuple):
    name: str  # by which the server knows it
    backend: "dist.ProcessGroupGloo | dist.ProcessGroupNCCL"


class Broadcaster:
    """Lives on rank 0, which the replicas can reach at `address`."""

    def __init__(self, address: str, tp: int) -> None:
        self.address, self.tp = address, tp
        self.groups: dict[Endpoint, UpdateGroup] = {}

    def send(
        self, stream: Iterable[tuple[str, Tensor]], endpoints: Sequence[Endpoint], version: int
    ) -> dict[Endpoint, str]:
        """Gives the replicas that failed, and why. The stream is read to its end, since other ranks take part."""
        failed: dict[Endpoint, str] = {}

        def on_each(action: Callable[[Endpoint], object]) -> None:
            remaining = [endpoint for endpoint in endpoints if endpoint not in failed]
            outcomes = {endpoint: threads.submit(action, endpoint) for endpoint in remaining}
            for endpoint, outcome in outcomes.items():
                try:
                    outcome.result()
                except (RunError, RuntimeError) as error:
                    failed[endpoint] = str(error)
                    self.groups.pop(endpoint, None)

        with ThreadPoolExecutor(max(1, len(endpoints))) as threads:
            on_each(self._join)
            on_each(lambda endpoint: endpoint.post(Call("/begin_weight_update", {})))
            for bucket in _buckets(stream):
                on_each(partial(self._send, bucket=bucket, version=version))
            on_each(lambda endpoint: endpoint.post(Call("/end_weight_update", {})))
        return failed

    def _join(self, endpoint: Endpoint) -> None:
        if endpoint in self.groups:
            return
        device = current_device().type
        name = f"archspan_{uuid.uuid4().hex}"
        world_size = 1 + self.tp
        tcp_store = host_store(self.address)
        body = {
            "master_address": self.address,
            "master_port": tcp_store.port,
            "rank_offset": 1,
            "world_size": world_size,
            "group_name": name,
            "backend": "gloo" if device == "cpu" else "nccl",
        }
        store: dist.Store = tcp_store
        for prefix in (name, f"{name}/", f"{device}/"):  # as the server's torch.distributed names its keys
            store = dist.PrefixStore(prefix, store)
        with ThreadPoolExecutor(1) as thread:
            answer = thread.submit(endpoint.post, Call("/init_weights_update_group", body))
            backend = dist.ProcessGroupGloo if device == "cpu" else dist.ProcessGroupNCCL
            joined = backend(store, 0, world_size, TIMEOUT)  # type: ignore[arg-type]  # torch's stubs lack this form
            self.groups[endpoint] = UpdateGroup(name, joined)
            answer.result()

    def _send(self, endpoint: Endpoint, bucket: Bucket, version: int) -> None:
        group = self.groups[endpoint]
        body = {
            "names": [name for name, _ in bucket],
            "dtypes": [dtype_name(tensor.dtype) for _, tensor in bucket],
            "shapes": [list(tensor.shape) for _, tensor in bucket],
            "group_name": group.name,
            "flush_cache": False,
            "weight_version": str(version),
        }
        sending = [group.backend.broadcast(tensor, 0) for _, tensor in bucket]  # type: ignore[union-attr]
        endpoint.post(Call("/update_weights_from_distributed", body))
        for work in sending:
            work.wait()


def _buckets(stream: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
    bucket: Bucket = []
    size = 0
    for name, tensor in stream:
        bucket.append((name, tensor))
        size += tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
