"""CUDA IPC, between threads that stand for processes. A handle has the fields and the types of torch's."""

import itertools
import weakref

import torch
import torch.cuda.nccl

from simulated import memory

_shared = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _share(storage: torch.UntypedStorage) -> tuple:
    handle = next(_numbers).to_bytes(64)
    _shared[handle] = storage.allocation
    return 0, handle, storage.nbytes(), 0, b"/torch_counter", 0, bytes(64), True


def _open(device: int, handle: bytes, nbytes: int, *fields: object) -> torch.UntypedStorage:
    assert [type(field) for field in fields] == [int, bytes, int, bytes, bool]
    if handle not in _shared:
        raise RuntimeError("CUDA error: invalid resource handle")
    layout = {"dtype": torch.uint8, "size": [nbytes], "stride": [1], "storage_offset": 0}
    return memory.tensor_in(_shared[handle], layout).untyped_storage()


def install() -> None:
    torch.UntypedStorage._share_cuda_ = _share
    torch.UntypedStorage._new_shared_cuda = staticmethod(_open)
    torch.cuda.ipc_collect = lambda: None
    torch.cuda.nccl.version = lambda: (2, 28, 9)
