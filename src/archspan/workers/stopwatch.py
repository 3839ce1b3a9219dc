"""When a rank's device worked during a step. Nothing waits for the device until the step has ended."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from archspan.device import current_device
from archspan.rollout.busy import Interval, duration, union

PASSES = "passes"
RESOLUTION = 1000  # parts of a step. A shorter pause is not kept


class _Mark:
    """The moment at which the device reaches this point of its queue."""

    def __init__(self) -> None:
        self.at, self.event = time.perf_counter(), None
        if current_device().type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def since(self, earlier: "_Mark") -> float:
        if self.event and earlier.event:
            return float(earlier.event.elapsed_time(self.event)) / 1000
        return self.at - earlier.at

    def wait(self) -> None:
        if self.event:
            self.event.synchronize()


class _Span(NamedTuple):
    activity: str
    start: _Mark
    end: _Mark


@dataclass(frozen=True)
class RankTimes:
    busy: dict[str, list[Interval]]  # by activity, in seconds from the step's start
    passes_s: float


class Stopwatch:
    """A rank's time in a call says little, since all wait for the slowest. So the model's forward passes are
    timed too: they hold no wait for another pipeline stage, nor for another replica's gradients.
    """

    def __init__(self) -> None:
        self._origin: _Mark | None = None  # None outside a step, when nothing is kept
        self._spans: list[_Span] = []
        self._pass_began: _Mark | None = None

    def start(self) -> None:
        self._origin, self._spans = _Mark(), []

    def mark(self) -> _Mark | None:
        return _Mark() if self._origin else None

    def add(self, activity: str, start: _Mark | None) -> None:
        """It ends now."""
        if start:
            self._spans.append(_Span(activity, start, _Mark()))

    @contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        start = self.mark()
        yield
        self.add(activity, start)

    def time_passes(self, model: torch.nn.Module) -> None:
        def begin(*_: object) -> None:
            self._pass_began = self.mark()

        model.register_forward_pre_hook(begin)
        model.register_forward_hook(lambda *_: self.add(PASSES, self._pass_began))

    def stop(self) -> RankTimes:
        origin, spans, end = self._origin, self._spans, _Mark()
        assert origin is not None
        self._origin, self._spans = None, []
        end.wait()
        busy = defaultdict(list)
        for span in spans:
            busy[span.activity].append(Interval(span.start.since(origin), span.end.since(origin)))
        gap = end.since(origin) / RESOLUTION
        joined = {activity: union(intervals, gap=gap) for activity, intervals in busy.items()}
        return RankTimes(joined, duration(busy.get(PASSES, ())))
