"""One server: where it runs, its state, and how a transport reaches it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from archspan.rollout.servers.dialects import DIALECTS, Facts
from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.host import ServerHost
from archspan.types import JsonObject


class Site(NamedTuple):
    """Where a replica is started."""

    hosts: Sequence[ServerHost] = ()  # one for each node; none for a server that somebody else runs
    neighbours: tuple[int, ...] = ()  # the trainer's ranks whose GPUs it shares


@dataclass(frozen=True)
class ServerReceiver:
    backend: str
    endpoint: Endpoint
    processes: int
    neighbours: tuple[int, ...]

    def order(self, order: JsonObject) -> None:
        DIALECTS[self.backend].order(self.endpoint.post, order)

    def load_model(self, folder: Path) -> None:
        self.endpoint.post(DIALECTS[self.backend].load_model(folder))

    def load_adapter(self, folder: Path, name: str) -> None:
        self.endpoint.post(DIALECTS[self.backend].load_adapter(folder, name))


@dataclass
class Replica:
    """A restart makes a new one under the same number. Only a live one has current weights, and samples."""

    number: int
    site: Site
    endpoint: Endpoint
    state: Literal["starting", "ready", "live", "dead"] = "starting"
    facts: Facts = field(init=False)  # once it is ready
    is_asleep: bool = False
    has_base: bool = False  # the weights that adapters apply to
    adapter: str | None = None
    failure: str = ""
    started_at: float = field(default_factory=time.monotonic)

    def mark_dead(self, reason: str) -> None:
        if self.state != "dead":
            self.state, self.failure = "dead", reason

    def receiver(self, backend: str) -> ServerReceiver:
        return ServerReceiver(backend, self.endpoint, self.facts.processes, self.site.neighbours)
