"""The same AdamW with its state in host memory. Gradients stream down, and new weights stream up."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from archspan.config.schema import OptimConfig
from archspan.engine.megatron.optimizer import Optimizer, Range
from archspan.engine.streams import CopyStream, host_buffer

STAGED = 2**24  # elements at a time: large enough for a copy's full speed


class _Staging:
    """Pinned buffers for one batch of ranges on its way down and up, and the stream that carries it."""

    def __init__(self, size: int, dtypes: set[torch.dtype]) -> None:
        self.stream = CopyStream()
        self.gradients = host_buffer(size, torch.float32)
        self.weights = {dtype: host_buffer(size, dtype) for dtype in dtypes}

    def start_download(self, batch: list[Range]) -> None:
        self.stream.start((self.gradients[span], held.gradient) for held, span in _spans(batch))

    def downloaded(self, batch: list[Range]) -> list[Range]:
        """The ranges with their gradients on the host. By then the last upload has left the buffers too."""
        self.stream.synchronize()
        return [replace(held, gradient=self.gradients[span]) for held, span in _spans(batch)]

    def start_upload(self, batch: list[Range]) -> None:
        copies = []
        for held, span in _spans(batch):
            rounded = self.weights[held.weights.dtype][span].copy_(held.master)
            copies.append((held.weights, rounded))
        self.stream.start(copies)


class HostOptimizer(Optimizer):
    """While the host updates one batch, the other staging buffer uploads the last and downloads the next."""

    def __init__(self, wrapped: Sequence[Any], config: OptimConfig) -> None:
        super().__init__(wrapped, config)
        self.batches = _batches(list(self.ranges.values()))
        size = max((sum(len(held.master) for held in batch) for batch in self.batches), default=0)
        dtypes = {held.weights.dtype for held in self.ranges.values()}
        self.staging = [_Staging(size, dtypes) for _ in self.batches[:2]]

    def _master(self, weights: Tensor) -> Tensor:
        return weights.to("cpu", copy=True).float()

    def _update(self, lr: float) -> None:
        for staging, batch in zip(self.staging, self.batches, strict=False):
            staging.start_download(batch)
        for index, batch in enumerate(self.batches):
            staging = self.staging[index % 2]
            self._adamw(staging.downloaded(batch), lr)
            staging.start_upload(batch)
            if index + 2 < len(self.batches):
                staging.start_download(self.batches[index + 2])
        for staging in self.staging:
            staging.stream.wait()

    def tensors(self) -> Iterator[Tensor]:
        return iter(())


def _batches(ranges: list[Range]) -> list[list[Range]]:
    """Of up to STAGED elements each. A larger range is cut."""
    batches: list[list[Range]] = []
    room = 0
    for held in ranges:
        for first in range(0, len(held.master), STAGED):
            piece = _cut(held, slice(first, first + STAGED))
            if len(piece.master) > room:
                batches.append([])
                room = STAGED
            batches[-1].append(piece)
            room -= len(piece.master)
    return batches


def _cut(held: Range, span: slice) -> Range:
    return Range(
        start=held.start + span.start,
        weights=held.weights[span],
        gradient=held.gradient[span],
        master=held.master[span],
        exp_avg=held.exp_avg[span],
        exp_avg_sq=held.exp_avg_sq[span],
        decays=held.decays,
    )


def _spans(batch: list[Range]) -> Iterator[tuple[Range, slice]]:
    """Each range, and its place in a staging buffer."""
    first = 0
    for held in batch:
        yield held, slice(first, first + len(held.master))
        first += len(held.master)
