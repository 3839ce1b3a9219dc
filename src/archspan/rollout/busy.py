"""When something was at work, as intervals of time."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple


class Interval(NamedTuple):
    start: float
    end: float


def union(
    intervals: Iterable[Interval], since: float = -math.inf, until: float = math.inf, gap: float = 0.0
) -> list[Interval]:
    """Disjoint intervals that cover the same time between `since` and `until`, and any pause up to `gap`."""
    joined: list[Interval] = []
    for interval in sorted(intervals):
        start, end = max(interval.start, since), min(interval.end, until)
        if end <= start:
            continue
        if joined and start <= joined[-1].end + gap:
            joined[-1] = Interval(joined[-1].start, max(end, joined[-1].end))
        else:
            joined.append(Interval(start, end))
    return joined


def without(intervals: Iterable[Interval], removed: Iterable[Interval]) -> list[Interval]:
    return _pauses([*_pauses(intervals), *removed])


def _pauses(intervals: Iterable[Interval]) -> list[Interval]:
    """All other time."""
    edges = [-math.inf, *chain.from_iterable(union(intervals)), math.inf]
    return union(map(Interval, edges[::2], edges[1::2]))


def duration(intervals: Iterable[Interval]) -> float:
    return sum(end - start for start, end in intervals)


def shifted(intervals: Iterable[Interval], seconds: float) -> list[Interval]:
    return [Interval(start + seconds, end + seconds) for start, end in intervals]


class BusyClock[K]:
    """A key is busy while anyone holds it. It is written on the event loop, and taken from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: defaultdict[K, set[object]] = defaultdict(set)
        self._since: dict[K, float] = {}
        self._intervals: defaultdict[K, list[Interval]] = defaultdict(list)

    def mark(self, key: K, holder: object, is_busy: bool) -> None:
        with self._lock:
            holders = self._holders[key]
            if is_busy:
                holders.add(holder)
                self._since.setdefault(key, time.time())
                return
            holders.discard(holder)
            if not holders and key in self._since:
                self._intervals[key].append(Interval(self._since.pop(key), time.time()))

    @contextmanager
    def holding(self, key: K) -> Iterator[None]:
        holder = object()
        self.mark(key, holder, True)
        try:
            yield
        finally:
            self.mark(key, holder, False)

    def take(self) -> tuple[dict[K, list[Interval]], float]:
        """Each key's intervals from the last call until now, and that time, on this host's wall clock."""
        with self._lock:
            now = time.time()
            for key, since in self._since.items():
                self._intervals[key].append(Interval(since, now))
            self._since = dict.fromkeys(self._since, now)
            intervals, self._intervals = self._intervals, defaultdict(list)
        return dict(intervals), now
