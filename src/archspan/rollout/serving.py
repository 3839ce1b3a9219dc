"""A rank's side of the built-in back end: it fetches requests from rollout workers, and brings them the answers."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import groupby

from archspan.batch.episode import Episode
from archspan.rollout.backend import pause_since
from archspan.rollout.mailbox import Completions, Requests
from archspan.rollout.request import Completion, Request
from archspan.rollout.sampler import Sampler

ROUND_S = 0.2  # how long one call from the controller lasts
EXCHANGE_S = 0.05

Exchange = Callable[[Completions], Future[Requests]]  # calls one rollout worker's mailbox


@dataclass(eq=False)
class Connection:
    """The connection to one rollout worker. One that is dead or stuck holds up no other."""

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


@dataclass(frozen=True)
class Served:
    has_sampled: bool
    has_more: bool
    flops: float
    unreachable: list[int]  # the serials of rollout workers


class SamplingLoop:
    def __init__(
        self, sampler: Sampler, count_flops: Callable[[list[Episode]], float], patience_s: float
    ) -> None:
        self.sampler, self.count_flops, self.patience_s = sampler, count_flops, patience_s
        self.connections: dict[int, Connection] = {}  # by rollout worker
        self.queued: list[tuple[Connection, int, Request]] = []
        self.running: list[tuple[Connection, int, Request]] = []
        self.steps: Iterator[list[tuple[int, Completion]]] | None = None
        self.episodes: dict[int, Episode] = {}
        self.last_busy = time.monotonic()

    def connect(self, index: int, serial: int, exchange: Exchange) -> None:
        """A worker that replaces another has request ids of its own, so it gets none of that one's answers."""
        if earlier := self.connections.get(index):
            earlier.is_dead = True
        self.connections[index] = Connection(serial, exchange)

    @property
    def is_busy(self) -> bool:
        return bool(self.queued) or self.steps is not None

    def serve(self, before_sampling: Callable[[], None], shortest_s: float) -> Served:
        """Sample for a moment. With nothing to do, pause instead. No call takes under `shortest_s`."""
        self._exchange()
        if not self.is_busy:
            time.sleep(shortest_s)
            pause_since(self.last_busy)
            return Served(has_sampled=False, has_more=False, flops=0.0, unreachable=self._unreachable())
        before_sampling()
        finished, until = [], time.monotonic() + ROUND_S + 4 * shortest_s
        while self.is_busy and time.monotonic() < until:
            finished += self._sample(time.monotonic() + EXCHANGE_S)
            self._exchange()
        self.last_busy = time.monotonic()
        groups = groupby(finished, lambda episode: episode.prompt)
        flops = sum(self.count_flops(list(group)) for _, group in groups)
        return Served(has_sampled=True, has_more=self.is_busy, flops=flops, unreachable=self._unreachable())

    def _unreachable(self) -> list[int]:
        return [connection.serial for connection in self.connections.values() if connection.is_dead]

    def _exchange(self) -> None:
        """An idle sampler waits for every worker. So a step's first batch is the same in every run."""
        patience_s = 0.0 if self.is_busy else self.patience_s
        self._receive(patience_s)
        for connection in self.connections.values():
            connection.send()
        self._receive(patience_s)

    def _receive(self, patience_s: float) -> None:
        for connection in self.connections.values():
            self.queued += [
                (connection, request_id, request) for request_id, request in connection.receive(patience_s)
            ]

    def _sample(self, until: float) -> list[Episode]:
        if self.steps is None:
            self.running, self.queued = sorted(self.queued, key=lambda entry: _order(entry[2])), []
            self.steps = self.sampler.generate([request for _, _, request in self.running])
        for ended in self.steps:
            for index, completion in ended:
                connection, request_id, request = self.running[index]
                connection.outbox.append((request_id, completion))
                self.episodes[index] = Episode(request.prompt, completion.ids)
            if time.monotonic() > until:
                return []
        finished = [self.episodes[index] for index in sorted(self.episodes)]
        self.steps, self.running, self.episodes = None, [], {}
        return finished


def _order(request: Request) -> tuple[float, Sequence[int]]:
    """The sampler batches neighbours that are alike."""
    return -request.sampling.temperature, request.seed
