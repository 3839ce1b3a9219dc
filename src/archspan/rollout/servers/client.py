"""Sends requests to whichever replicas are live, and sees them through deaths and weight updates."""

import asyncio
import math
import threading
from collections.abc import Hashable
from dataclasses import replace

import httpx

from archspan.errors import RunError
from archspan.rollout.request import Completion, Request
from archspan.rollout.servers import codec
from archspan.rollout.servers.dialects import Call
from archspan.rollout.servers.endpoint import Endpoint, ReplicaFailed, checked_json, missed_update
from archspan.rollout.servers.generation import GENERATIONS, Answer
from archspan.rollout.servers.routing import Routing
from archspan.types import JsonValue

POLL_S = 0.05
MAX_EMPTY_ANSWERS = 20  # in a row


class Connection:
    """One client's requests to one replica."""

    def __init__(self, endpoint: Endpoint, concurrent_requests: int) -> None:
        self.endpoint = endpoint
        self.semaphore = asyncio.Semaphore(concurrent_requests)
        self.outstanding = 0  # sent, or waiting for the semaphore
        self.has_failed = False
        self.http = httpx.AsyncClient(
            base_url=endpoint.url,
            headers=endpoint.headers,
            timeout=endpoint.timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),  # servers drop idle ones
            trust_env=False,
        )

    async def post(self, call: Call) -> JsonValue:
        try:
            return checked_json(await self.http.post(call.path, json=call.body))
        except httpx.HTTPError as error:
            raise ReplicaFailed(f"{self.endpoint.url} gave no answer: {error!r}") from None


class Client:
    """`generate` runs on one event loop. `route` and `take_failures` may be called from any thread."""

    count = 1  # as `Clients`

    def __init__(self, backend_name: str, banned_ids: list[int], worker_index: int = 0) -> None:
        self.dialect = GENERATIONS[backend_name]
        self.banned_ids = banned_ids
        self.worker_index = worker_index
        self.waiting = 0  # requests without their completion
        self._lock = threading.Lock()  # for all below
        self.routing = Routing()
        self.connections: dict[Endpoint, Connection] = {}  # in the order that this client prefers them
        self.homes: dict[Hashable, Connection] = {}  # a group stays on one replica, which has its prefix
        self._failures: list[tuple[Endpoint, str]] = []

    def route(self, routing: Routing) -> None:
        """Once this returns with a closed routing, no request is begun. Those under way are left to the server."""
        with self._lock:
            connections = {}
            for endpoint in _preference_order(routing, self.worker_index):
                if endpoint in self.connections:
                    connections[endpoint] = self.connections[endpoint]
                else:
                    connections[endpoint] = Connection(endpoint, routing.concurrent_requests)
            self.routing, self.connections = routing, connections
            if not routing.is_open:  # the replicas are about to drop their prefixes
                self.homes = {}

    def take_failures(self) -> list[tuple[Endpoint, str]]:
        with self._lock:
            failures, self._failures = self._failures, []
        return failures

    async def generate(self, request: Request) -> Completion:
        """A response that an update cuts short goes on from where it was, under the new weights."""
        ids: list[int] = []
        logprobs: list[float] = []
        empty_answers = 0
        self.waiting += 1
        try:
            while len(ids) < request.max_new_tokens:
                answer = await self._continue(request, ids)
                ids += answer.ids
                logprobs += answer.logprobs
                if ids and ids[-1] in request.sampling.stop_ids:
                    return Completion(ids, logprobs, "stop")
                empty_answers = 0 if answer.ids else empty_answers + 1
                if empty_answers > MAX_EMPTY_ANSWERS:
                    raise RunError(f"The server keeps giving up on row {request.prompt.row}. See its log.")
        finally:
            self.waiting -= 1
        return Completion(ids, logprobs, "length")

    async def _continue(self, request: Request, sampled_ids: list[int]) -> Answer:
        done = len(sampled_ids)
        rest = replace(
            request,
            max_new_tokens=request.max_new_tokens - done,
            min_new_tokens=max(0, request.min_new_tokens - done),
            seed=(*request.seed, done),
        )
        call = codec.encode(self.dialect, rest, sampled_ids, self.banned_ids)
        endpoint, version, reply = await self._send(call, request.group)
        answer = codec.decode(self.dialect, rest, sampled_ids, endpoint, reply)
        self._check_version(endpoint, version, answer)
        return answer

    async def _send(self, call: Call, group: Hashable) -> tuple[Endpoint, int, JsonValue]:
        """Tries until a replica answers. Gives that replica, its version when it was asked, and its reply."""
        while True:
            connection = self._home(group)
            if connection is None:
                await asyncio.sleep(POLL_S)
                continue
            connection.outstanding += 1
            try:
                async with connection.semaphore:
                    version = self._version_if_usable(connection)  # the wait may have been long
                    if version is not None:
                        return connection.endpoint, version, await connection.post(call)
            except ReplicaFailed as error:
                self._report_failure(connection, str(error))
            finally:
                connection.outstanding -= 1

    def _home(self, group: Hashable) -> Connection | None:
        """None while there is nowhere to send."""
        with self._lock:
            usable = [connection for connection in self.connections.values() if not connection.has_failed]
            if not self.routing.is_open or not usable:
                return None
            if self.homes.get(group) not in usable:
                self.homes[group] = min(usable, key=lambda connection: connection.outstanding)
            return self.homes[group]

    def _version_if_usable(self, connection: Connection) -> int | None:
        with self._lock:
            if not self.routing.is_open or connection.has_failed:
                return None
            return self.routing.version_of(connection.endpoint)

    def _report_failure(self, connection: Connection, reason: str) -> None:
        with self._lock:
            if not connection.has_failed:
                connection.has_failed = True
                self._failures.append((connection.endpoint, reason))

    def _check_version(self, endpoint: Endpoint, version_when_asked: int, answer: Answer) -> None:
        if version_when_asked == 0 or answer.version is None:
            return  # until its first update, a server has a label of its own
        routing = self.routing
        if endpoint not in routing.endpoints:
            return  # its successor at the same URL may have answered
        possible = range(version_when_asked, routing.newest_version + 1)  # an update may have come since
        if answer.version not in map(str, possible):
            raise missed_update(endpoint, answer.version, routing.newest_version)


def _preference_order(routing: Routing, worker_index: int) -> list[Endpoint]:
    """Breaks ties between equally busy replicas, so that clients which cannot see each other do not crowd one.

    The clients take replicas in turn, like cards that are dealt. A client that comes round to one that it already
    has moves on by one, so that in the end it uses them all.
    """
    endpoints, clients = routing.endpoints, routing.client_count
    turns_a_round = len(endpoints) // math.gcd(len(endpoints), clients)
    indices = [worker_index + turn * clients + turn // turns_a_round for turn in range(len(endpoints))]
    return [endpoints[index % len(endpoints)] for index in indices]
