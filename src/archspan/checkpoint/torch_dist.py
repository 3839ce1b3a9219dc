"""Megatron's `torch_dist` format, which is torch.distributed.checkpoint's. Nothing here is a collective.

Each writer has one file, in which every chunk is a `torch.save`. `.metadata` says where each chunk lies.
"""

import io
import json
import os
import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import IO, NamedTuple, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from archspan.checkpoint import pickles
from archspan.checkpoint.manifest import FileRecord
from archspan.device import dtype_name
from archspan.errors import RunError

METADATA = ".metadata"
BACKEND_FILE = "metadata.json"  # by which Megatron recognizes the format
DATA_SUFFIX = ".distcp"
COMMON_KEY = "common_state/shard_0_1"  # where Megatron keeps what is not a tensor

Common = dict[str, int]


class Chunk(NamedTuple):
    """`data` is the part of the tensor `key` that starts at `offset`."""

    key: str
    global_shape: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor


class Entry(NamedTuple):
    """Where a chunk was written, in values that JSON can hold. The common values have no dtype."""

    key: str
    file: str
    first_byte: int
    nbytes: int
    dtype: str | None = None
    global_shape: tuple[int, ...] = ()
    offset: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()


class _ChecksummedFile:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = 0
        self.crc32 = 0

    def write(self, data: bytes) -> int:
        self.crc32 = zlib.crc32(data, self.crc32)
        written = self.file.write(data)
        self.size += written
        return written

    def flush(self) -> None:
        self.file.flush()

    def append(self, value: object) -> tuple[int, int]:
        """Gives its first byte and its length."""
        first_byte = self.size
        torch.save(value, cast(IO[bytes], self))
        return first_byte, self.size - first_byte


def data_file(rank: int) -> str:
    return f"__{rank}_0{DATA_SUFFIX}"


def write_chunks(
    path: Path, chunks: Iterable[Chunk], common: Common | None = None
) -> tuple[list[Entry], FileRecord]:
    """Durably, holding one chunk at a time. One of a folder's writers must give `common`."""
    entries = []
    with path.open("wb") as raw_file:
        file = _ChecksummedFile(raw_file)
        if common is not None:
            entries.append(Entry(COMMON_KEY, path.name, *file.append([common])))
        for key, global_shape, offset, data in chunks:
            if data.untyped_storage().nbytes() != data.nbytes:  # torch saves all of a view's storage
                data = data.clone()
            first_byte, nbytes = file.append(data)
            dtype, shape = dtype_name(data.dtype), tuple(data.shape)
            entries.append(Entry(key, path.name, first_byte, nbytes, dtype, global_shape, offset, shape))
        file.flush()
        os.fsync(raw_file.fileno())
    return entries, {"bytes": file.size, "crc32": file.crc32}


def write_metadata(folder: Path, entries: Iterable[Entry]) -> None:
    """From the entries of all the folder's writers, which between them must give each element once."""
    tensors: dict[str, dcp.TensorStorageMetadata] = {}
    places: dict[MetadataIndex, _StorageInfo] = {}
    for entry in entries:
        place = _StorageInfo(entry.file, entry.first_byte, entry.nbytes)
        if entry.dtype is None:
            places[MetadataIndex(entry.key)] = place
            continue
        if entry.key not in tensors:
            properties = TensorProperties(getattr(torch, entry.dtype))
            tensors[entry.key] = dcp.TensorStorageMetadata(properties, torch.Size(entry.global_shape), [])
        chunks = tensors[entry.key].chunks
        index = MetadataIndex(entry.key, entry.offset, len(chunks))
        if index in places:
            raise RunError(f"Two ranks wrote the same part of {entry.key}.")
        places[index] = place
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(entry.offset), torch.Size(entry.shape)))
    for key, tensor in tensors.items():
        written = sum(prod(chunk.sizes) for chunk in tensor.chunks)
        if written != prod(tensor.size):
            raise RunError(f"The ranks wrote {written} elements of {key}, which has {prod(tensor.size)}.")
    metadata = dcp.Metadata(
        {**tensors, COMMON_KEY: dcp.BytesStorageMetadata()},
        storage_data=places,
        storage_meta=StorageMeta(),
        version=CURRENT_DCP_VERSION,
    )
    (folder / METADATA).write_bytes(pickle.dumps(metadata))
    backend = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    (folder / BACKEND_FILE).write_text(json.dumps(backend))


def load(chunks: Iterable[Chunk], folder: Path) -> Common:
    """Fill each chunk, whatever the layout that saved it, and give the common values. This runs no code."""
    planner = _Planner(chunks)
    try:
        metadata = pickles.read_metadata(folder / METADATA)
        reader = dcp.FileSystemReader(folder)
        reader.set_up_storage_reader(metadata, is_coordinator=True)
        reader.read_data(planner.plan(metadata), planner).wait()
    except Exception as error:  # a bad pickle raises many kinds
        raise RunError(f"{folder} could not be loaded: {error}") from error
    return planner.common


class _Planner(dcp.DefaultLoadPlanner):
    """Tells torch's reader what to read, and where to put it."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        super().__init__()
        self.common: Common = {}
        self.wanted: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self.wanted[chunk.key].append(chunk)

    def plan(self, metadata: dcp.Metadata) -> dcp.LoadPlan:
        common, nothing = MetadataIndex(COMMON_KEY), torch.Size([0])
        items = [dcp.ReadItem(LoadItemType.BYTE_IO, common, nothing, common, nothing, nothing)]
        for key, chunks in self.wanted.items():
            stored = metadata.state_dict_metadata.get(key)
            if not isinstance(stored, dcp.TensorStorageMetadata):
                raise ValueError(f"it has no tensor {key}")
            if tuple(stored.size) != chunks[0].global_shape:
                raise ValueError(f"its {key} is {list(stored.size)}, not {list(chunks[0].global_shape)}")
            boxes = [dcp.ChunkStorageMetadata(torch.Size(chunk.offset), chunk.data.shape) for chunk in chunks]
            items += create_read_items_for_chunk_list(key, stored, boxes)
        return dcp.LoadPlan(items)

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.common = pickles.read_object(COMMON_KEY, value)[0]

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        index = read_item.dest_index
        assert index.index is not None
        return self.transform_tensor(read_item, self.wanted[index.fqn][index.index].data)
