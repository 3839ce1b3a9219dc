"""What a client has seen of the replicas. Times are on the wall clock, the only one that hosts share."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from archspan.rollout.servers.endpoint import Endpoint


class Interval(NamedTuple):
    start: float
    end: float


@dataclass
class Traffic:
    """Of one client, from its last report to `until`."""

    client: int
    until: float = 0.0
    busy: dict[Endpoint, list[Interval]] = field(default_factory=dict)  # when it had a request there
    last_token_at: dict[Endpoint, float] = field(default_factory=dict)
    failures: dict[Endpoint, str] = field(default_factory=dict)


class Meter:
    """Written on the event loop, and taken from any thread."""

    def __init__(self, client: int) -> None:
        self._lock = threading.Lock()
        self._traffic = Traffic(client)
        self._requests: Counter[Endpoint] = Counter()
        self._busy_since: dict[Endpoint, float] = {}

    @contextmanager
    def request(self, endpoint: Endpoint) -> Iterator[None]:
        with self._lock:
            self._requests[endpoint] += 1
            self._busy_since.setdefault(endpoint, time.time())
        try:
            yield
        finally:
            with self._lock:
                self._requests[endpoint] -= 1
                if not self._requests[endpoint]:
                    self._add_busy(endpoint, self._busy_since.pop(endpoint), time.time())

    def note_tokens(self, endpoint: Endpoint) -> None:
        with self._lock:
            self._traffic.last_token_at[endpoint] = time.time()

    def note_failure(self, endpoint: Endpoint, reason: str) -> None:
        with self._lock:
            self._traffic.failures.setdefault(endpoint, reason)

    def take(self) -> Traffic:
        with self._lock:
            now = time.time()
            for endpoint, since in self._busy_since.items():
                self._add_busy(endpoint, since, now)
            self._busy_since = dict.fromkeys(self._busy_since, now)
            traffic, self._traffic = self._traffic, Traffic(self._traffic.client)
        traffic.until = now
        return traffic

    def _add_busy(self, endpoint: Endpoint, start: float, end: float) -> None:
        self._traffic.busy.setdefault(endpoint, []).append(Interval(start, end))
