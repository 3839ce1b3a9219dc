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
        self.phases: dict[str, float] = {}  # their totals
        self.spans: dict[str, list[Interval]] = {}  # on the clock of `elapsed`

    def add(self, phase: str, seconds: float) -> None:
        """They end now."""
        self.phases[phase] = self.phases.get(phase, 0.0) + seconds
        spans, end = self.spans.setdefault(phase, []), self.elapsed()
        spans[-1:] = union([*spans[-1:], Interval(end - seconds, end)], gap=SAME_SPAN_S)

    def split(self, phase: str, part: str, during: Sequence[Interval]) -> None:
        """What lies in those intervals becomes a phase of its own."""
        spans = self.spans.get(phase, [])
        kept = without(spans, during)
        if moved := without(spans, kept):
            seconds = min(duration(moved), self.phases[phase])
            self.spans |= {phase: kept, part: moved}
            self.phases |= {phase: self.phases[phase] - seconds, part: seconds}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add(phase, time.perf_counter() - started)

    def elapsed(self) -> float:
        return time.perf_counter() - self.started
