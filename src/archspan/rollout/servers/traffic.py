"""What a client has seen of the replicas. Times are on the wall clock, the only one that hosts share."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from archspan.rollout.busy import BusyClock, Interval
from archspan.rollout.servers.endpoint import Endpoint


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
        self._busy = BusyClock[Endpoint]()
        self.for_timeline = BusyClock[str]()  # the same by URL, taken only at the end of a step

    @contextmanager
    def request(self, endpoint: Endpoint) -> Iterator[None]:
        with self._busy.holding(endpoint), self.for_timeline.holding(endpoint.url):
            yield

    def note_tokens(self, endpoint: Endpoint) -> None:
        with self._lock:
            self._traffic.last_token_at[endpoint] = time.time()

    def note_failure(self, endpoint: Endpoint, reason: str) -> None:
        with self._lock:
            self._traffic.failures.setdefault(endpoint, reason)

    def take(self) -> Traffic:
        with self._lock:
            traffic, self._traffic = self._traffic, Traffic(self._traffic.client)
            traffic.busy, traffic.until = self._busy.take()
        return traffic
