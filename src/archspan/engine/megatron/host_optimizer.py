"""The same AdamW with its state in host memory. Gradients stream down, and new weights stream up."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from archspan.config.schema import OptimConfig
from archspan.engine.megatron.optimizer import Optimizer, Range
from archspan.engine.streams import CopyStream, host_buffer
from archspan.megatron import compat

STAGED = 2**24  # elements at a time: large enough for a copy's full speed


class _Staging:
    """Pinned buffers for one batch of ranges on its way down and up, and the stream that carries it."""

    def __init__(self, size: int, dtypes: set[torch.dtype]) -> None:
        self.stream = CopyStream()
        self.gradients = host_buffer(size, torch.float32)
        self.weights = {dtype: host_buffer(size, dtype) for dtype in dtypes}

    def start_download(self, batch: list[Range]) -> None:
        self.stream.start((self.gradients[span], param_range.gradient) for param_range, span in _spans(batch))

    def downloaded(self, batch: list[Range]) -> list[Range]:
        """The ranges with their gradients on the host. By then the last upload has left the buffers too."""
        self.stream.synchronize()
        return [replace(param_range, gradient=self.gradients[span]) for param_range, span in _spans(batch)]

    def start_upload(self, batch: list[Range]) -> None:
        copies = []
        for param_range, span in _spans(batch):
            rounded = self.weights[param_range.weights.dtype][span].copy_(param_range.master)
            copies.append((param_range.weights, rounded))
        self.stream.start(copies)


class HostOptimizer(Optimizer):
    """While the host updates one batch, the other staging buffer uploads the last and downloads the next."""

    def __init__(self, wrapped: Sequence[compat.DistributedDataParallel], config: OptimConfig) -> None:
        super().__init__(wrapped, config)
        self.batches = _batches(list(self.ranges.values()))
        size = max(map(_element_count, self.batches), default=0)
        dtypes = {param_range.weights.dtype for param_range in self.ranges.values()}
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


def _element_count(batch: list[Range]) -> int:
    return sum(len(param_range.master) for param_range in batch)


def _batches(ranges: list[Range]) -> list[list[Range]]:
    """Of up to STAGED elements each. A larger range is cut."""
    batches: list[list[Range]] = []
    room = 0
    for param_range in ranges:
        for first in range(0, len(param_range.master), STAGED):
            piece = _cut(param_range, slice(first, first + STAGED))
            if len(piece.master) > room:
                batches.append([])
                room = STAGED
            batches[-1].append(piece)
            room -= len(piece.master)
    return batches


def _cut(param_range: Range, span: slice) -> Range:
    return Range(
        start=param_range.start + span.start,
        weights=param_range.weights[span],
        gradient=param_range.gradient[span],
        master=param_range.master[span],
        exp_avg=param_range.exp_avg[span],
        exp_avg_sq=param_range.exp_avg_sq[span],
        decays=param_range.decays,
    )


def _spans(batch: list[Range]) -> Iterator[tuple[Range, slice]]:
    """Each range, and its place in a staging buffer."""
    first = 0
    for param_range in batch:
        yield param_range, slice(first, first + len(param_range.master))
        first += len(param_range.master)
