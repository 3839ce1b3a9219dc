"""A rank's part of one role's checkpoint: a snapshot in host memory, which a thread then writes."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.bridge.base import Bridge
from archspan.bridge.checkpoint import Block
from archspan.bridge.lora import Adapter
from archspan.checkpoint import manifest, reports, torch_dist
from archspan.device import current_device
from archspan.engine.offload import block_sizes
from archspan.engine.streams import host_buffer
from archspan.files import make_shared_folder, sync

MOMENTS = ("exp_avg", "exp_avg_sq")
STEPS_KEY = "optimizer_steps"


def moment_prefix(moment: str) -> str:
    return f"optimizer.state.{moment}."


@dataclass(frozen=True)
class _Pinned:
    """A device tensor's copy, in flat pieces. The chunk's own data is on the meta device."""

    chunk: torch_dist.Chunk
    pieces: list[Tensor]

    def joined(self) -> torch_dist.Chunk:
        return self.chunk._replace(data=torch.cat(self.pieces).view(self.chunk.data.shape))


Snapshot = deque[torch_dist.Chunk | _Pinned]


class Saver:
    """The thread uses no process group and no device, and reads nothing that training changes.

    Pinned buffers are slow to allocate, so they are kept for the next save. Other copies go as they are written.
    """

    def __init__(self, bridge: Bridge, dtype: torch.dtype) -> None:
        self.bridge, self.dtype = bridge, dtype
        self.pinned: dict[tuple[str, tuple[int, ...]], list[Tensor]] = {}  # by a chunk's key and offset
        self.thread: threading.Thread | None = None

    @torch.no_grad()
    def start(
        self, folder: Path, blocks: Iterable[Block], optimizer_steps: int, adapter: Adapter | None
    ) -> str:
        """Returns once the blocks may change, with the name under which this rank will report."""
        if self.thread is not None:
            self.thread.join()  # it reads the pinned buffers
        rank = dist.get_rank()
        snapshot: Snapshot = deque(self._copy_to_host(block.as_chunk()) for block in blocks)
        if current_device().type == "cuda":
            torch.cuda.current_stream().synchronize()
        if adapter is not None and rank == 0:
            factors = {name: tensor.cpu() for name, tensor in adapter.tensors.items()}
            adapter = Adapter(adapter.rank, adapter.alpha, factors)
        else:
            adapter = None
        name = f"{folder.name}_rank_{rank}"
        make_shared_folder(folder)
        write = partial(self._write, folder, rank, snapshot, optimizer_steps, adapter)
        self.thread = reports.start_writer(folder.parent, name, write)
        return name

    def _copy_to_host(self, chunk: torch_dist.Chunk) -> torch_dist.Chunk | _Pinned:
        """On the current stream, so after the last update, and before anything reuses the device's memory."""
        data = chunk.data
        if data.is_cpu:
            return chunk._replace(data=data.clone(memory_format=torch.contiguous_format))
        lengths = [size // data.itemsize for size in block_sizes(data.nbytes)]
        place = (chunk.key, chunk.offset)
        if place not in self.pinned:
            self.pinned[place] = [host_buffer(length, data.dtype) for length in lengths]
        for target, source in zip(self.pinned[place], data.reshape(-1).split(lengths), strict=True):
            target.copy_(source, non_blocking=True)
        described = chunk._replace(data=torch.empty(data.shape, dtype=data.dtype, device="meta"))
        return _Pinned(described, self.pinned[place])

    def _write(
        self, folder: Path, rank: int, snapshot: Snapshot, optimizer_steps: int, adapter: Adapter | None
    ) -> reports.Report:
        files: dict[str, manifest.FileRecord] = {}
        common = None
        if rank == 0:
            files |= self._write_hf_files(folder, adapter)
            common = {STEPS_KEY: optimizer_steps}
        name = torch_dist.data_file(rank)
        entries, files[name] = torch_dist.write_chunks(folder / name, _drain(snapshot), common)
        return reports.Report(folder.name, entries, files)

    def _write_hf_files(self, folder: Path, adapter: Adapter | None) -> dict[str, manifest.FileRecord]:
        self.bridge.save_hf_files(folder, self.dtype, adapter)
        files = {}
        for path in folder.rglob("*"):
            if path.is_file() and path.suffix != torch_dist.DATA_SUFFIX:
                sync(path)
                files[str(path.relative_to(folder))] = manifest.measure(path)
        return files


def _drain(snapshot: Snapshot) -> Iterator[torch_dist.Chunk]:
    while snapshot:
        copy = snapshot.popleft()
        yield copy.joined() if isinstance(copy, _Pinned) else copy
