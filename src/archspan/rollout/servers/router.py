"""Gives each request a replica and a socket, under whatever routing the fleet last published."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

from archspan.rollout.servers.endpoint import Endpoint, ReplicaFailed
from archspan.rollout.servers.routing import Routing
from archspan.rollout.servers.sockets import Sockets, claim_open_files
from archspan.rollout.servers.traffic import Meter


class Router:
    """`route` may be called from any thread. All else runs on one event loop."""

    def __init__(self, worker_index: int, meter: Meter) -> None:
        self.worker_index, self.meter = worker_index, meter
        self.sockets = Sockets(claim_open_files(), lambda: self.routing.concurrent_requests)
        self.leases: dict[asyncio.Timeout, Endpoint] = {}  # a lease is cancelled by making it expire
        self.rerouted = asyncio.Event()
        self.loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()  # for all below
        self.routing = Routing()
        self.failed: set[Endpoint] = set()  # avoided even before the fleet has heard of it
        self.usable: list[Endpoint] = []  # in the order that this client prefers them
        self.homes: dict[Hashable, Endpoint] = {}  # a group stays on one replica, which has its prefix

    def route(self, routing: Routing) -> None:
        """Once this returns with a closed routing, no request is begun.

        Those under way are left to the server, whose abort sends their last tokens. Dropping those tokens would
        favour responses that end.
        """
        with self._lock:
            self.routing = routing
            self.usable = []
            if routing.is_open:
                order = preference_order(routing, self.worker_index)
                self.usable = [endpoint for endpoint in order if endpoint not in self.failed]
            else:
                self.homes = {}  # the replicas are about to drop their prefixes
        if self.loop is not None and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._follow_routing)

    def _follow_routing(self) -> None:
        live = set(self.routing.endpoints)
        for lease, endpoint in list(self.leases.items()):
            if endpoint not in live:  # it may be hung
                del self.leases[lease]
                lease.reschedule(0)
        self.rerouted.set()
        self.rerouted.clear()

    @asynccontextmanager
    async def lease(self, group: Hashable) -> AsyncIterator[tuple[Endpoint, Routing]]:
        """Waits for a replica and a socket. If the replica fails or leaves the routing, the block ends quietly."""
        self.loop = asyncio.get_running_loop()
        while True:
            endpoint = self._home(group)
            if endpoint is None:
                await self.rerouted.wait()
                continue
            async with self.sockets.hold(endpoint):
                routing = self.routing_if_usable(endpoint)  # the wait may have been long
                if routing is not None:
                    async with self._until_lost(endpoint):
                        yield endpoint, routing
                    return

    def routing_if_usable(self, endpoint: Endpoint) -> Routing | None:
        with self._lock:
            return self.routing if endpoint in self.usable else None

    def _home(self, group: Hashable) -> Endpoint | None:
        """None while there is nowhere to send."""
        with self._lock:
            if not self.usable:
                return None
            if self.homes.get(group) not in self.usable:
                self.homes[group] = min(self.usable, key=self.sockets.load)
            return self.homes[group]

    @asynccontextmanager
    async def _until_lost(self, endpoint: Endpoint) -> AsyncIterator[None]:
        lease = asyncio.timeout(None)
        try:
            async with lease:
                self.leases[lease] = endpoint
                with self.meter.request(endpoint):
                    yield
        except TimeoutError:
            if not lease.expired():
                raise
        except ReplicaFailed as error:
            self._avoid(endpoint, str(error))
        finally:
            self.leases.pop(lease, None)

    def _avoid(self, endpoint: Endpoint, reason: str) -> None:
        with self._lock:
            if endpoint not in self.failed:
                self.failed.add(endpoint)
                self.usable = [other for other in self.usable if other != endpoint]
                self.meter.note_failure(endpoint, reason)


def preference_order(routing: Routing, worker_index: int) -> list[Endpoint]:
    """Breaks ties between equally busy replicas, so that clients which cannot see each other do not crowd one.

    The clients take replicas in turn, like cards that are dealt. A client that comes round to one that it already
    has moves on by one, so that in the end it uses them all.
    """
    endpoints, clients = routing.endpoints, routing.client_count
    turns_a_round = len(endpoints) // math.gcd(len(endpoints), clients)
    indices = [worker_index + turn * clients + turn // turns_a_round for turn in range(len(endpoints))]
    return [endpoints[index % len(endpoints)] for index in indices]
