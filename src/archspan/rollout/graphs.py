"""Decoding steps of a few fixed shapes, so that a GPU can replay each as one CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, product

import torch
from torch import Tensor

from archspan.errors import RunError
from archspan.rollout.cache import Cache
from archspan.rollout.model import SamplingModel

KEY_BLOCK = 256  # a response's keys are read in multiples of this

Step = Callable[[Tensor, Tensor], Tensor]


class CudaRecorder:
    """Its graphs share their memory, so an output lasts until the next replay of any."""

    def __init__(self) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, step: Step, *inputs: Tensor) -> Step:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            step(*inputs)  # libraries set themselves up in a first call, which must not be recorded
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                output = step(*inputs)
        except RuntimeError as error:
            raise RunError(
                f"Set rollout.cuda_graphs=false: a step could not be recorded.\n{error}"
            ) from error

        def replay(*given: Tensor) -> Tensor:
            for recorded, tensor in zip(inputs, given, strict=True):
                recorded.copy_(tensor)
            graph.replay()
            return output

        return replay


class RecordedSteps:
    def __init__(self, model: SamplingModel, cache: Cache, record: Callable[..., Step]) -> None:
        self.model, self.cache, self.record = model, cache, record
        self.steps: dict[tuple[int, int], Step] = {}

    def logits(self, rows: Sequence[tuple[int, ...]], axes: Sequence[int]) -> Tensor:
        """A row is a response's slot, lane, tokens held, last token and position."""
        cache, device = self.cache, self.model.device
        size = min(1 << (len(rows) - 1).bit_length(), cache.slots * cache.lanes)
        keys = min((max(row[2] for row in rows) // KEY_BLOCK + 1) * KEY_BLOCK, cache.new_tokens)
        taken = {row[:2] for row in rows}
        idle = (place for place in product(range(cache.slots), range(cache.lanes)) if place not in taken)
        padded = [*rows, *((*place, 0, 0, 0) for place in islice(idle, size - len(rows)))]
        inputs = torch.tensor(padded, device=device), torch.tensor(cache.prompt_lengths, device=device)
        if (size, keys) not in self.steps:
            self.steps[size, keys] = self.record(partial(self._step, keys, axes), *inputs)
        return self.steps[size, keys](*inputs)[: len(rows)]

    def _step(self, keys: int, axes: Sequence[int], rows: Tensor, prompt_lengths: Tensor) -> Tensor:
        slot, lane, held, tokens, positions = rows.unbind(1)
        self.cache.decode_fixed(slot, lane, held, prompt_lengths, keys)
        return self.model.forward(tokens, positions.expand(*axes, -1))
