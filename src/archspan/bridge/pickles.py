"""Reads the pickles in a distributed checkpoint, with no class but those that the format needs."""

import io
import pickle
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata, planner

from archspan.megatron import compat

_NEEDED: tuple[Any, ...] = (
    metadata.Metadata,
    metadata.MetadataIndex,
    metadata.StorageMeta,
    metadata.TensorProperties,
    metadata.TensorStorageMetadata,
    metadata.ChunkStorageMetadata,
    metadata.BytesStorageMetadata,
    metadata._MEM_FORMAT_ENCODING,
    filesystem._StorageInfo,
    planner.SavePlan,
    planner.WriteItem,
    planner.WriteItemType,
    planner.TensorWriteData,
    torch.Size,
    torch.serialization._get_layout,
    PosixPath,
    PurePosixPath,
)
ALLOWED = (
    {(kind.__module__, kind.__name__): kind for kind in _NEEDED}
    | {("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    # Python releases differ in the module that they record for a path.
    | {(module, "PosixPath"): PosixPath for module in ("pathlib", "pathlib._local")}
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ALLOWED:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is disallowed in a checkpoint")
        return ALLOWED[module, name]


class Reader(dcp.FileSystemReader):
    """It reads the metadata at once, since torch would hide the reason for a refusal."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self.metadata: dcp.Metadata = _Unpickler(file).load()
        for entry in self.metadata.storage_data.values():
            if Path(entry.relative_path).name != entry.relative_path:
                raise ValueError(f"it names a file outside its folder, {entry.relative_path}")

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata


class Planner(compat.torch_dist.MCoreLoadPlanner):
    """torch loads a checkpoint's tensors with `weights_only`, but its other objects without."""

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        if not isinstance(self.state_dict[key], io.BytesIO):
            raise pickle.UnpicklingError(f"{key} is a pickled object, which is disallowed for a tensor")
        try:
            self.state_dict[key] = torch.load(value, weights_only=True)
        except pickle.UnpicklingError as error:  # torch's own message advises loading it unchecked
            raise pickle.UnpicklingError(f"{key} holds a class that is disallowed in a checkpoint") from error
