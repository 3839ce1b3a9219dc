"""Some of a model's tensors on their way out of the ranks: as buckets, as a stream or as files."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.bridge.architecture import Architecture
from archspan.bridge.buckets import Bucket, runs_within
from archspan.bridge.exchange import Exchange, Values
from archspan.bridge.expert_lora import Stack, merged_values
from archspan.bridge.lora import Adapter, Lora
from archspan.bridge.routes import Holders, PartsOf
from archspan.bridge.state_dict_adapter import Part, Stored
from archspan.bridge.writer import write_weights
from archspan.device import current_device


@dataclass
class Export:
    """Every rank makes every call. Take a new one once the weights have changed."""

    wanted: dict[str, Stored]
    architecture: Architecture
    exchange: Exchange
    values: Values
    adapter: Adapter | None  # to be merged in by the ranks that receive
    carried: Mapping[str, Callable[[], Tensor]]  # reads each tensor that no rank holds

    @cached_property
    def _parts(self) -> dict[str, list[Part]]:
        held = {name: stored.shape for name, stored in self.wanted.items() if name not in self.carried}
        return self.architecture.find_parts(held)

    def _parts_of(self, name: str) -> list[Part]:
        return self._parts.get(name, [])

    def merge_experts(self, stacks: Sequence[Stack], lora: Lora) -> None:
        """From now on, these stacks leave their ranks with their adapters merged in."""
        if stacks:
            local = {name: shard for (name, _), shard in self.exchange.local_pieces.items()}
            dtypes = {
                part.name: self.wanted[name].dtype for name, parts in self._parts.items() for part in parts
            }
            self.values = merged_values(self.values, stacks, lora.scale, local, dtypes)

    def buckets(self, limit: int, leaders: Sequence[int] | None = None) -> list[Bucket]:
        """They serve any later export of the same tensors."""
        return plan_buckets(self.wanted, self._parts_of, self.exchange.holders, limit, leaders)

    @torch.no_grad()
    def fill(self, bucket: Bucket, buffer: Tensor | None) -> None:
        """Ranks that do not receive the bucket pass None."""
        self.exchange.assemble(bucket, self._parts_of, buffer, self.values)
        if buffer is None or not (self.carried or self.adapter):
            return
        for name, tensor in bucket.tensors(buffer):
            if name in self.carried:
                tensor.copy_(self.carried[name]())
            elif self.adapter:
                self.adapter.merge_(self._parts_of(name), tensor)

    def tensors(self, bucket_bytes: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Whole, on every rank. Those of a bucket share their memory."""
        for bucket in self.buckets(bucket_bytes):
            buffer = torch.empty(bucket.nbytes, dtype=torch.uint8, device=current_device())
            self.fill(bucket, buffer)
            yield from bucket.tensors(buffer)

    def gather(self, names: list[str], rank: int) -> dict[str, Tensor]:
        """Whole, in the host memory of one rank. The others get nothing."""
        tensors: dict[str, Tensor] = {}
        for name in names:
            bucket = Bucket.holding({name: self.wanted[name]}, rank)
            buffer = torch.empty(bucket.nbytes, dtype=torch.uint8) if dist.get_rank() == rank else None
            self.fill(bucket, buffer)
            if buffer is not None:
                tensors.update(bucket.tensors(buffer))
        return tensors

    def write(self, folder: Path, file_bytes: int) -> None:
        write_weights(folder, self.wanted, self.gather, file_bytes)


def plan_buckets(
    wanted: dict[str, Stored], parts_of: PartsOf, holders: Holders, limit: int, leaders: Sequence[int] | None
) -> list[Bucket]:
    """For every rank; or else each on the leader of the ranks that hold it, which `leaders` gives for each rank."""

    def leader(name: str) -> int | None:
        if leaders is None:
            return None
        first_holders, *_ = holders[parts_of(name)[0].name].values()
        return leaders[first_holders[0]]

    buckets = []
    for rank, names in itertools.groupby(wanted, leader):
        for run in runs_within({name: wanted[name] for name in names}, limit):
            buckets.append(Bucket.holding({name: wanted[name] for name in run}, rank))
    return buckets
