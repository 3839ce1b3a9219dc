"""Decoding steps of a few fixed sizes, each of which a GPU replays as one CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from archspan.ops import forms
from archspan.rollout.sampler.parallel import TensorParallel

SIZES = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512)

Forward = Callable[[Tensor], Tensor]  # from a step's inputs, with a column for each token, to its logits


class Graphs:
    """They share their memory, so logits last until the next replay of any."""

    def __init__(
        self, forward: Forward, dry_run: Callable[[Tensor], Tensor], parallel: TensorParallel
    ) -> None:
        """`dry_run` turns a step's inputs into ones that can be run any number of times."""
        self.forward, self.dry_run, self.parallel = forward, dry_run, parallel
        self.stream = torch.cuda.Stream()
        self.recorded: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self.addresses: tuple[int, ...] = ()
        self.has_failed = False
        self.recordings = 0

    @staticmethod
    def size_for(tokens: int) -> int:
        return next(size for size in SIZES if size >= tokens)

    def keep_if_at(self, addresses: tuple[int, ...]) -> None:
        """A graph holds the addresses of the weights and the cache, which may come back elsewhere.

        Recording runs the layers' collectives more than once, so if any rank must record, all do.
        """
        if not self.parallel.least(int(addresses == self.addresses)):
            self.recorded, self.addresses = {}, addresses

    def __call__(self, inputs: Tensor) -> Tensor:
        size = inputs.shape[1]
        if size not in self.recorded and not self.has_failed:
            self._record_and_check(self.dry_run(inputs))
        return self.forward(inputs) if self.has_failed else self._replay(inputs)

    def _replay(self, inputs: Tensor) -> Tensor:
        graph, recorded_inputs, logits = self.recorded[inputs.shape[1]]
        recorded_inputs.copy_(inputs)
        graph.replay()
        return logits

    def _record_and_check(self, inputs: Tensor) -> None:
        expected = self.forward(inputs)  # which also compiles, and lets libraries set themselves up
        if self._succeeds(lambda: self._record(inputs)):
            replayed = self._replay(inputs)
            if expected.isfinite().all():  # else the weights are at fault, which the caller reports
                self._succeeds(lambda: forms.require_close([replayed], [expected], expected.dtype))

    def _record(self, inputs: Tensor) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), _refusing_syncs():  # a sync in a capture would spoil the stream
            self.forward(inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        graph, recorded_inputs = torch.cuda.CUDAGraph(), torch.zeros_like(inputs)
        if not self.recorded:
            self.pool = torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            logits = self.forward(recorded_inputs)
        self.recorded[inputs.shape[1]] = graph, recorded_inputs, logits
        self.recordings += 1

    def _succeeds(self, action: Callable[[], None]) -> bool:
        """On every rank. Otherwise all go on without graphs."""
        try:
            action()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, forms.Mismatch) as error:
            forms.give_way("decoding step", "CUDA graphs", "eager steps", error)
            self.has_failed = True
        if self.parallel.least(int(not self.has_failed)) == 0:
            self.has_failed, self.recorded = True, {}
        return not self.has_failed


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)
