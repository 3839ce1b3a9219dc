"""Copies between the host and the device that overlap the device's work. On a CPU they are plain copies."""

from collections.abc import Iterable

import torch
from torch import Tensor

from archspan.device import current_device


def host_buffer(size: int, dtype: torch.dtype) -> Tensor:
    """Pinned, which a copy needs in order to run at full speed and in the background."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=current_device().type == "cuda")


class CopyStream:
    """The device's tensors belong to the current stream. Call `wait` before it reuses or frees them."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream() if current_device().type == "cuda" else None

    def start(self, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Copy each (target, source), after the work that the current stream has been given so far."""
        if self.stream is None:
            for target, source in copies:
                target.copy_(source)
            return
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        """Make the current stream wait for the copies. The host goes on."""
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)

    def synchronize(self) -> None:
        """Make the host wait for the copies."""
        if self.stream is not None:
            self.stream.synchronize()
