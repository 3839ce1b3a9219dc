"""Where a step's time goes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from archspan.rollout.busy import Interval, duration, union, without

SAME_SPAN_S = 1e-3


class Timer:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.started = time.perf_counter()
        self.stopped: float | None = None
        self.phases: dict[str, float] = {}  # their totals
        self.spans: dict[str, list[Interval]] = {}  # on the clock of `elapsed`

    def add(self, phase: str, seconds: float) -> None:
        """They end now."""
        self.phases[phase] = self.phases.get(phase, 0.0) + seconds
        spans, end = self.spans.setdefault(phase, []), self.elapsed()
        spans[-1:] = union([*spans[-1:], Interval(end - seconds, end)], gap=SAME_SPAN_S)

    def move(self, source: str, target: str, during: Sequence[Interval]) -> None:
        """What of one phase lies in those intervals goes to another."""
        spans = self.spans.get(source, [])
        kept = without(spans, during)
        if moved := without(spans, kept):
            seconds = min(duration(moved), self.phases[source])
            self.spans |= {source: kept, target: union([*self.spans.get(target, ()), *moved])}
            self.phases[source] -= seconds
            self.phases[target] = self.phases.get(target, 0.0) + seconds

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add(phase, time.perf_counter() - started)

    def stop(self) -> None:
        self.stopped = time.perf_counter()

    def elapsed(self) -> float:
        return (self.stopped or time.perf_counter()) - self.started
