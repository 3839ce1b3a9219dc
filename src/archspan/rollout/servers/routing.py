"""All that passes between the fleet and its clients, which may be in other processes."""

from dataclasses import dataclass
from typing import Protocol

from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.experts import ExpertLayers
from archspan.rollout.servers.traffic import Traffic

CONCURRENT_REQUESTS = 1024  # to one replica, from all clients together


@dataclass(frozen=True)
class Routing:
    """The default has nowhere to send, so requests wait."""

    # The live replicas, and for each the steps trained by the weights that it acknowledged.
    versions: tuple[tuple[Endpoint, int], ...] = ()
    is_open: bool = False  # false while weights change or the replicas sleep
    newest_version: int = 0  # the trainer's. During an update, a replica has it before `versions` says so.
    client_count: int = 1
    adapter: str | None = None  # the name under which the replicas hold the LoRA adapter
    max_tokens: int | None = None  # of a prompt and its response together, which every replica takes
    expert_layers: ExpertLayers | None = None  # if the replicas give routes
    is_masking: bool = False  # whether they give the sampling mask

    @property
    def endpoints(self) -> list[Endpoint]:
        return [endpoint for endpoint, _ in self.versions]

    @property
    def concurrent_requests(self) -> int:
        """One client's share of a replica."""
        return max(1, CONCURRENT_REQUESTS // self.client_count)

    def version_of(self, endpoint: Endpoint) -> int | None:
        """None if it is not live."""
        return dict(self.versions).get(endpoint)


class Clients(Protocol):
    """All of a job's clients. One `Client` is such a set."""

    @property
    def count(self) -> int:
        """The same for the whole job."""

    @property
    def waiting(self) -> int:
        """Requests that have no answer yet."""

    def route(self, routing: Routing) -> None:
        """Blocks until all have it. It is called only for a change, so a new client must be given the last one."""

    def take_traffic(self) -> list[Traffic]:
        """What the clients have reported since the last call, oldest first. It is for one `Watch` to take."""
