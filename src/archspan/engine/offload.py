"""Moves an engine's tensors between the device and pinned host memory, on a stream of their own."""

from collections.abc import Iterable

import torch
from torch import Tensor

from archspan.engine.streams import CopyStream, host_buffer

LARGEST_BLOCK, SMALLEST_BLOCK = 2**28, 2**16  # bytes


def block_sizes(size: int) -> list[int]:
    """Powers of two and a small rest, since torch rounds each pinned allocation up to a power of two."""
    sizes = []
    while size >= SMALLEST_BLOCK:
        sizes.append(min(LARGEST_BLOCK, 2 ** (size.bit_length() - 1)))
        size -= sizes[-1]
    if size:
        sizes.append(size)
    return sizes


class Offloaded:
    """Tensors that come and go together. Their storages are emptied in place, so every view stays valid.

    The host's copy is allocated once and kept, so tensors that have not changed leave without a copy.
    """

    def __init__(self, tensors: Iterable[Tensor] = (), keep_values: bool = True) -> None:
        """Without `keep_values` the tensors come back uninitialised."""
        by_address = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors if tensor.numel()}
        self.storages = [_bytes_of(tensor) for tensor in by_address.values()]
        self.blocks: list[tuple[Tensor, Tensor]] = []  # on the device, and on the host
        if keep_values:
            for storage in self.storages:
                for block in storage.split(block_sizes(len(storage))):
                    self.blocks.append((block, host_buffer(len(block), torch.uint8)))
        self.stream = CopyStream()
        self.is_on_device = True  # or on their way there
        self.is_arriving = False
        self.host_is_current = False  # or will be, when the stream's copies are done

    def start_offload(self) -> None:
        """Bring the host's copy up to date in the background. The tensors can still be read."""
        if self.is_on_device and not self.host_is_current:
            self.stream.start((host, device) for device, host in self.blocks)
            self.host_is_current = True

    def offload(self) -> None:
        if self.is_on_device:
            self.start_offload()
            self.stream.wait()  # whatever is given this memory next runs after the copies
            for storage in self.storages:
                storage.untyped_storage().resize_(0)
            self.is_on_device = False

    def start_reload(self) -> None:
        """Copy to the device in the background. The tensors must not be used until `reload`."""
        if not self.is_on_device:
            for storage in self.storages:
                storage.untyped_storage().resize_(len(storage))
            self.stream.start(self.blocks)
            self.is_on_device = self.is_arriving = True

    def reload(self, for_writing: bool = False) -> None:
        self.start_reload()
        if self.is_arriving or for_writing:  # a reader need not wait for copies to the host
            self.stream.wait()
            self.is_arriving = False
        if for_writing:
            self.host_is_current = False


def _bytes_of(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
