"""Starts and supervises the replicas, keeps their weights current, and tells the clients where to send."""

import itertools
import os
import secrets
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from archspan.config.schema import Config
from archspan.errors import RunError
from archspan.files import PARTIAL
from archspan.rollout.backend import pause_since
from archspan.rollout.request import Completion, Request
from archspan.rollout.servers import codec
from archspan.rollout.servers.dialects import DIALECTS, KEY_VARIABLE, Call, Launch
from archspan.rollout.servers.endpoint import Endpoint, ReplicaFailed, missed_update
from archspan.rollout.servers.generation import GENERATIONS
from archspan.rollout.servers.host import ServerHost
from archspan.rollout.servers.routing import Clients, Routing

CHECK_S = 1.0


class Hardware(Protocol):
    @property
    def device(self) -> str: ...

    @property
    def dtype(self) -> str: ...


class Ranks(Protocol):
    """What the fleet needs of the trainer's ranks."""

    @property
    def hardware(self) -> Sequence[Hardware]: ...

    @property
    def actor_version(self) -> int: ...

    def save_pretrained(self, folder: Path) -> None: ...

    def broadcast_weights(self, endpoints: Sequence[Endpoint]) -> dict[Endpoint, str]: ...

    def server_hosts(self) -> Sequence[ServerHost]: ...


@dataclass
class Replica:
    """One server process. A restart makes a new one under the same number."""

    number: int
    host: ServerHost | None  # None for a server that somebody else runs
    endpoint: Endpoint
    state: Literal["starting", "live", "dead"] = "starting"
    version: int = 0  # of the weights that it has acknowledged, or starts from
    failure: str = ""
    started_at: float = field(default_factory=time.monotonic)

    def mark_dead(self, reason: str) -> None:
        if self.state != "dead":
            self.state, self.failure = "dead", reason


class Fleet:
    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        clients: Clients,
        max_tokens: int,
        banned: list[int],
        version: int,
        note: Callable[[str], None],
    ) -> None:
        self.settings = config.rollout.servers
        self.dialect = DIALECTS[config.rollout.backend]
        self.ranks = ranks
        self.clients = clients
        self.banned_ids = banned
        self.note = note
        self.run_folder = Path(config.trainer.output_dir)
        self.weights_root = self.run_folder / f".weights.{uuid.uuid4().hex[:8]}{PARTIAL}"

        on_cpu = ranks.hardware[0].device == "cpu"
        self.sleeps = config.rollout.shares_gpus and not on_cpu
        # NCCL takes a GPU only once, and vLLM's collective needs vLLM's own code in the trainer.
        self.broadcasts = config.rollout.backend == "sglang" and not self.sleeps
        if self.settings.urls and not config.cluster.address:  # a local run's ranks listen on loopback only
            self.broadcasts = False

        self.hosts: Sequence[ServerHost | None]
        if self.settings.urls:
            self.hosts = [None] * len(self.settings.urls)
            key = os.environ.get(KEY_VARIABLE, "")
        else:
            self.hosts = ranks.server_hosts()
            key = secrets.token_hex(24)
        self.launch = Launch(
            config=config,
            model=self.weights_root / "0",
            dtype=ranks.hardware[0].dtype,
            on_cpu=on_cpu,
            sleeps=self.sleeps,
            max_tokens=max_tokens,
            key=key,
        )

        self.restarts_left = config.trainer.max_restarts
        self.serials = itertools.count()
        self.syncs = 0  # how often `load_weights` was called
        self.supervised_at = 0.0
        self.asleep = False
        self.is_open = False
        self.routing: Routing | None = None  # the last that the clients were given
        try:
            self.replicas = [self._start(number) for number in range(len(self.hosts))]
            self._wait_for_starts()
            self._open_routing()
        except BaseException:
            self.close()
            raise

    def work(self, is_done: Callable[[], bool]) -> Iterator[bool]:
        started = time.monotonic()
        while True:
            if time.monotonic() > self.supervised_at + CHECK_S:
                self._supervise()
                self.supervised_at = time.monotonic()
            for replica in self._live():
                if replica.version != self.ranks.actor_version:
                    raise missed_update(replica.endpoint, replica.version, self.ranks.actor_version)
            yield self.clients.waiting > 0
            if is_done():
                return
            pause_since(started)

    def probe(self, requests: Sequence[Request]) -> list[Completion]:
        """Every live replica answers every request, ahead of those that wait in the clients."""
        self._take_failures()
        with ThreadPoolExecutor(len(self.replicas) * len(requests)) as threads:
            pairs = itertools.product(self._live(), requests)
            futures = [threads.submit(self._probe, replica, request) for replica, request in pairs]
        self._publish_routing()
        completions = [future.result() for future in futures]
        return [completion for completion in completions if completion is not None]

    def make_room(self) -> None:
        if self.sleeps:
            self._wait_for_starts()  # a replica that is starting holds memory already
            self._close_routing()
            self._post(self._live(), [self.dialect.sleep])
            self.asleep = True

    def resume(self) -> None:
        if self.asleep:
            self._post(self._live(), [self.dialect.wake])
            self.asleep = False
        self._open_routing()

    def take_idle_share(self) -> float | None:
        return None

    def load_weights(self, version: int) -> None:
        self._close_routing()
        self.syncs += 1
        self._sync_weights(self._live())
        self.asleep = False
        self._open_routing()

    def close(self) -> None:
        for host in self.hosts:
            if host is not None:
                host.stop()
        shutil.rmtree(self.weights_root, ignore_errors=True)

    # Routing

    def _live(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "live"]

    def _open_routing(self) -> None:
        self.is_open = True
        self._publish_routing()

    def _close_routing(self) -> None:
        self._take_failures()
        self.is_open = False
        self._publish_routing()

    def _publish_routing(self) -> None:
        routing = Routing(
            versions=tuple((replica.endpoint, replica.version) for replica in self._live()),
            is_open=self.is_open,
            newest_version=self.ranks.actor_version,
            client_count=self.clients.count,
        )
        if routing != self.routing:
            self.clients.route(routing)
            self.routing = routing

    def _take_failures(self) -> None:
        self._mark_dead(dict(self.clients.take_failures()))

    def _mark_dead(self, failures: dict[Endpoint, str]) -> None:
        """A late failure of an earlier process matches no replica, since its endpoint has another serial."""
        for replica in self.replicas:
            if replica.endpoint in failures:
                replica.mark_dead(failures[replica.endpoint])

    # Supervision

    def _start(self, number: int) -> Replica:
        host = self.hosts[number]
        if host is None:
            url = self.settings.urls[number].rstrip("/")
        else:
            self._weights_folder(0)
            arguments, variables = self.dialect.command(self.launch)
            log = self.run_folder / "logs" / f"{self.dialect.name}_{number}.log"
            url = host.start(self.settings.python, arguments + self.settings.args, variables, log)
        endpoint = Endpoint(url, self.launch.key, self.settings.request_timeout_s, next(self.serials))
        return Replica(number, host, endpoint)

    def _wait_for_starts(self) -> None:
        while any(replica.state == "starting" for replica in self.replicas):
            self._supervise()
            time.sleep(CHECK_S / 4)

    def _supervise(self) -> None:
        self._take_failures()
        for replica in self.replicas:
            self._check_process(replica)
            if replica.state == "dead":
                self._restart(replica)
            elif replica.state == "starting":
                self._admit_if_ready(replica)
        self._publish_routing()

    def _describe(self, replica: Replica) -> str:
        return f"The {self.dialect.name} server at {replica.endpoint.url}"

    def _check_process(self, replica: Replica) -> None:
        if replica.host is None:
            return
        log = replica.host.last_words()
        if log is None:
            return
        if replica.state == "starting":
            raise RunError(
                f"{self._describe(replica)} did not start. Is it installed for rollout.servers.python?\n"
                + log.replace(self.launch.key, "<key>")
            )
        replica.mark_dead("Its process ended.")

    def _restart(self, replica: Replica) -> None:
        server = self._describe(replica)
        if self.restarts_left == 0:
            raise RunError(f"{server} failed, and trainer.max_restarts is used up. {replica.failure}")
        self.restarts_left -= 1
        self.note(f"{server} failed, and its requests go elsewhere until it is back. {replica.failure}")
        self._publish_routing()  # no client may reach its successor, which has old weights, at the same URL
        self.replicas[replica.number] = self._start(replica.number)

    def _admit_if_ready(self, replica: Replica) -> None:
        is_attached = replica.host is None
        if replica.endpoint.is_healthy():
            if self.syncs > 0 or is_attached:
                self._sync_weights([replica])
            if replica.state != "dead":
                replica.state = "live"
        elif time.monotonic() > replica.started_at + self.settings.start_timeout_s:
            if not is_attached or not self._live():
                raise RunError(
                    f"{self._describe(replica)} was not ready within rollout.servers.start_timeout_s."
                )

    # Calls to the replicas

    def _post(self, replicas: list[Replica], calls: Sequence[Call]) -> None:
        """A replica that gives no answer is restarted later. One that refuses stops the run."""

        def post_all(replica: Replica) -> None:
            if replica.state == "dead":
                return
            try:
                for call in calls:
                    replica.endpoint.post(call)
            except ReplicaFailed as error:
                replica.mark_dead(str(error))

        with ThreadPoolExecutor(max(1, len(replicas))) as threads:
            list(threads.map(post_all, replicas))

    def _probe(self, replica: Replica, request: Request) -> Completion | None:
        """None if it gives no token."""
        try:
            reply = replica.endpoint.post(
                codec.encode(GENERATIONS[self.dialect.name], request, [], self.banned_ids)
            )
        except ReplicaFailed as error:
            replica.mark_dead(str(error))
            return None
        answer = codec.decode(GENERATIONS[self.dialect.name], request, [], replica.endpoint, reply)
        return Completion(answer.ids, answer.logprobs, "length") if answer.ids else None

    def _sync_weights(self, replicas: list[Replica]) -> None:
        dialect, version = self.dialect, self.ranks.actor_version
        pause = [dialect.wake, dialect.pause] if self.asleep else [dialect.pause]
        if self.broadcasts:
            self._post(replicas, pause)
            listening = [replica.endpoint for replica in replicas if replica.state != "dead"]
            self._mark_dead(self.ranks.broadcast_weights(listening))
        else:
            folder = self._weights_folder(self.syncs)
            self._post(replicas, [*pause, dialect.load(folder, version)])
        for replica in replicas:
            replica.version = version
        self._post(replicas, [*dialect.drop_caches, dialect.resume])

    def _weights_folder(self, sync: int) -> Path:
        """Written when it is first needed. Only the first, which replicas start from, and the newest are kept."""
        folder = self.weights_root / str(sync)
        if not folder.exists():
            for old in self.weights_root.glob("[1-9]*"):
                shutil.rmtree(old)
            self.ranks.save_pretrained(folder)
        return folder
