"""Parks device tensors in host memory. Storages are emptied in place, so every view of them stays valid."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Parking:
    def __init__(self, keep_values: bool = True) -> None:
        self.keep_values = keep_values
        self.parked: list[tuple[Tensor, Tensor | None]] = []

    def park(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.nbytes():
                whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                self.parked.append((whole, whole.to("cpu", copy=True) if self.keep_values else None))
                storage.resize_(0)

    def restore(self) -> None:
        while self.parked:
            whole, values = self.parked.pop()
            whole.untyped_storage().resize_(whole.numel())
            whole.zero_() if values is None else whole.copy_(values)
