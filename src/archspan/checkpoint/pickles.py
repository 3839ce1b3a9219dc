"""Reads the pickles in a distributed checkpoint, with no class but those that the format needs."""

import io
import pickle
from collections.abc import Callable
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata, planner

_NEEDED: tuple[Callable[..., object], ...] = (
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
    def find_class(self, module: str, name: str) -> object:
        if (module, name) not in ALLOWED:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is disallowed in a checkpoint")
        return ALLOWED[module, name]


def read_metadata(path: Path) -> metadata.Metadata:
    with path.open("rb") as file:
        found: metadata.Metadata = _Unpickler(file).load()
    for place in found.storage_data.values():
        if Path(place.relative_path).name != place.relative_path:
            raise ValueError(f"it names a file outside its folder, {place.relative_path}")
    return found


def read_object(key: str, pickled: io.BytesIO) -> Any:
    """Tensors and plain values. torch's own planner would load any class here."""
    try:
        return torch.load(pickled, weights_only=True)
    except pickle.UnpicklingError as error:  # torch's own message advises loading it unchecked
        raise pickle.UnpicklingError(f"{key} holds a class that is disallowed in a checkpoint") from error
