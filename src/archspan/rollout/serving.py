"""A rank's side of the built-in back end: it fetches requests from rollout workers, and brings them the answers."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from archspan.rollout.backend import pause_since
from archspan.rollout.mailbox import Completions, Requests
from archspan.rollout.request import Request
from archspan.rollout.sampler import Sampler
from archspan.rollout.sampler.engine import Computed

ROUND_S = 0.2  # how long one call from the controller lasts
EXCHANGE_S = 0.05

Exchange = Callable[[Completions], Future[Requests]]  # calls one rollout worker's mailbox


@dataclass(eq=False)
class Connection:
    """To one rollout worker. One that is dead or stuck holds up no other."""

    serial: int  # the worker's
    exchange: Exchange
    outbox: Completions = field(default_factory=list)
    call: Future[Requests] | None = None
    called_at: float = 0.0
    is_dead: bool = False

    def send(self) -> None:
        if self.call is None and not self.is_dead:
            self.call, self.called_at, self.outbox = self.exchange(self.outbox), time.monotonic(), []

    def receive(self, patience_s: float) -> Requests:
        """Waits until the call is `patience_s` old."""
        if self.call is None:
            return []
        if not wait([self.call], max(0.0, self.called_at + patience_s - time.monotonic())).done:
            return []
        call, self.call = self.call, None
        if call.exception():  # requests may be lost, so the controller replaces the worker
            self.is_dead = True
            return []
        return call.result()


class _Arrival(NamedTuple):
    connection: Connection
    request_id: int
    request: Request


@dataclass(frozen=True)
class Served:
    has_sampled: bool
    has_more: bool
    flops: float
    unreachable: list[int]  # the serials of rollout workers


class SamplingLoop:
    """Of the ranks that hold one sampler, the first has the connections, and tells the others what it hears."""

    def __init__(
        self, sampler: Sampler, count_flops: Callable[[list[Computed]], float], patience_s: float
    ) -> None:
        self.sampler, self.count_flops, self.patience_s = sampler, count_flops, patience_s
        self.parallel = sampler.model.parallel
        self.connections: dict[int, Connection] = {}  # by rollout worker
        self.senders: dict[int, tuple[Connection, int]] = {}  # and request ids, by the sampler's number
        self.last_busy = self.last_exchange = time.monotonic()

    def connect(self, index: int, serial: int, exchange: Exchange) -> None:
        """A worker that replaces another has request ids of its own, so it gets none of that one's answers."""
        self.connections[index] = Connection(serial, exchange)

    def serve(self, before_sampling: Callable[[], None], shortest_s: float) -> Served:
        """Sample for a moment. With nothing to do, pause instead. No call takes under `shortest_s`."""
        until, has_sampled = time.monotonic() + ROUND_S + 4 * shortest_s, False
        while self._take_requests(until, has_sampled):
            if not has_sampled:
                before_sampling()
            has_sampled = True
            for number, completion in self.sampler.step():
                if sender := self.senders.pop(number, None):
                    connection, request_id = sender
                    connection.outbox.append((request_id, completion))
        if has_sampled:
            self.sampler.count_unfinished()
            self.last_busy = time.monotonic()
        else:
            time.sleep(shortest_s)
            pause_since(self.last_busy)
        return Served(
            has_sampled=has_sampled,
            has_more=self.sampler.is_busy,
            flops=self.count_flops(self.sampler.take_computed()) / self.parallel.size,
            unreachable=[connection.serial for connection in self.connections.values() if connection.is_dead],
        )

    def _take_requests(self, until: float, has_sampled: bool) -> bool:
        """Says whether to take another step."""
        now, arrivals = time.monotonic(), []
        has_time = now < until or not has_sampled
        if not has_time:  # the next call may come only after an update, and rewards can run meanwhile
            arrivals = self._deliver()
        if not self.sampler.is_busy or now > self.last_exchange + EXCHANGE_S:
            arrivals += self._exchange()
            self.last_exchange = time.monotonic()
        arrivals.sort(key=lambda arrival: arrival.request.seed)
        requests, has_time = self.parallel.first_object(([arrival.request for arrival in arrivals], has_time))
        numbers = [self.sampler.add(request) for request in requests]
        for number, arrival in zip(numbers, arrivals, strict=False):
            self.senders[number] = arrival.connection, arrival.request_id
        return has_time and self.sampler.is_busy

    def _deliver(self) -> list[_Arrival]:
        """Empty the outboxes. A worker takes one call at a time, so an earlier one is given a moment to end."""
        arrivals = []
        for connection in self.connections.values():
            if connection.outbox:
                arrivals += [_Arrival(connection, *asked) for asked in connection.receive(EXCHANGE_S)]
                connection.send()
        return arrivals

    def _exchange(self) -> list[_Arrival]:
        """An idle sampler waits for every worker. So a step's first batch is the same in every run."""
        patience_s = 0.0 if self.sampler.is_busy else self.patience_s
        arrivals = self._receive(patience_s)
        for connection in self.connections.values():
            connection.send()
        return arrivals + self._receive(patience_s)

    def _receive(self, patience_s: float) -> list[_Arrival]:
        return [
            _Arrival(connection, request_id, request)
            for connection in self.connections.values()
            for request_id, request in connection.receive(patience_s)
        ]
