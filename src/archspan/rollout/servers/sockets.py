"""Shares out the sockets that a process may open among the replicas."""

import asyncio
import resource
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from archspan.rollout.servers.endpoint import Endpoint

RESERVED_FILES = 256  # for tools, rewards, logs and Ray


def claim_open_files() -> int:
    """Raises the process's limit as far as it may go, and gives how many sockets requests can have."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # a kernel may refuse a hard limit of "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(limit - RESERVED_FILES, limit // 2)


class Sockets:
    """A free one goes to the replica that has the fewest, and there to the request that has waited longest."""

    def __init__(self, total: int, most_per_replica: Callable[[], int]) -> None:
        self.free = total
        self.most_per_replica = most_per_replica
        self.held: Counter[Endpoint] = Counter()
        self.queues: dict[Endpoint, deque[asyncio.Future[None]]] = {}  # none is empty

    def load(self, endpoint: Endpoint) -> int:
        """Requests that hold a socket to it, or wait for one."""
        return self.held[endpoint] + len(self.queues.get(endpoint, ()))

    @asynccontextmanager
    async def hold(self, endpoint: Endpoint) -> AsyncIterator[None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.queues.setdefault(endpoint, deque()).append(turn)
        self._grant()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self.held[endpoint] -= 1
                self.free += 1
                self._grant()

    def _grant(self) -> None:
        while self.free and self.queues:
            endpoint = min(self.queues, key=self.held.__getitem__)
            if self.held[endpoint] >= self.most_per_replica():
                return
            turn = self.queues[endpoint].popleft()
            if not self.queues[endpoint]:
                del self.queues[endpoint]
            if not turn.cancelled():
                self.held[endpoint] += 1
                self.free -= 1
                turn.set_result(None)
