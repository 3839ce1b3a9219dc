"""The server back end: starts and supervises the replicas, and keeps their weights current."""

import os
import secrets
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from archspan.config.schema import Config
from archspan.errors import RunError
from archspan.files import PARTIAL
from archspan.rollout.request import Completion, Request
from archspan.rollout.servers.client import Client
from archspan.rollout.servers.dialects import DIALECTS, KEY_VARIABLE, Call, Launch
from archspan.rollout.servers.replica import Endpoint, Replica, ReplicaFailed, missed_update

CHECK_S = 1.0


class Ranks(Protocol):
    hardware: list[Any]
    actor_version: int

    def save_pretrained(self, folder: Path) -> None: ...

    def broadcast_weights(self, endpoints: Sequence[Endpoint]) -> dict[Endpoint, str]: ...

    def server_hosts(self) -> list[Any]: ...


class Fleet:
    def __init__(
        self, config: Config, ranks: Ranks, max_tokens: int, banned: list[int], note: Callable[[str], None]
    ) -> None:
        self.settings, self.ranks, self.note = config.rollout.servers, ranks, note
        self.dialect, self.root = DIALECTS[config.rollout.backend], Path(config.trainer.output_dir)
        self.restarts_left = config.trainer.max_restarts
        on_cpu = ranks.hardware[0].device == "cpu"
        self.sleeps = config.rollout.shares_gpus and not on_cpu
        # NCCL takes a GPU only once, and vLLM's collective needs vLLM's own code in the trainer.
        self.broadcasts = config.rollout.backend == "sglang" and not self.sleeps
        if self.settings.urls and not config.cluster.address:  # a local run's ranks listen on loopback only
            self.broadcasts = False
        self.scratch = self.root / f".weights.{uuid.uuid4().hex[:8]}{PARTIAL}"
        self.version, self.checked, self.asleep = 0, 0.0, False
        key = os.environ.get(KEY_VARIABLE, "") if self.settings.urls else secrets.token_hex(24)
        self.launch = Launch(
            config, self.scratch / "0", ranks.hardware[0].dtype, on_cpu, self.sleeps, max_tokens, key
        )
        self.replicas = [Replica() for _ in self.settings.urls] or [
            Replica(host) for host in ranks.server_hosts()
        ]
        self.client = Client(self.dialect, self.replicas, banned)
        self.generate = self.client.generate
        with ExitStack() as stack:
            stack.callback(self.close)
            for replica in self.replicas:
                self._start(replica)
            while any(replica.state == "starting" for replica in self.replicas):
                self._supervise()
                time.sleep(CHECK_S / 4)
            stack.pop_all()
        self.client.open.set()

    @property
    def busy(self) -> bool:
        return self.client.waiting > 0

    def _folder(self, version: int) -> Path:
        """Written when it is first needed. Only the first, which replicas start from, and the newest are kept."""
        folder = self.scratch / str(version)
        if not folder.exists():
            for old in self.scratch.glob("[1-9]*"):
                shutil.rmtree(old)
            self.ranks.save_pretrained(folder)
        return folder

    def _start(self, replica: Replica) -> None:
        number = self.replicas.index(replica)
        if replica.host:
            self._folder(0)
            arguments, variables = self.dialect.command(self.launch)
            log = self.root / "logs" / f"{self.dialect.module}_{number}.log"
            url = replica.host.start(self.settings.python, arguments + self.settings.args, variables, log)
        else:
            url = self.settings.urls[number].rstrip("/")
        replica.await_start(Endpoint(url, self.launch.key, self.settings.request_timeout_s))

    def work(self) -> Iterator[None]:
        if time.monotonic() > self.checked + CHECK_S:
            self._supervise()
            self.checked = time.monotonic()
        for replica in self._live():
            if replica.version != self.ranks.actor_version:
                raise missed_update(replica.endpoint, replica.version, self.ranks.actor_version)
        return iter(())

    def probe(self, requests: Sequence[Request]) -> list[Completion]:
        """Every live replica answers every request."""
        with ThreadPoolExecutor(len(self.replicas) * len(requests)) as threads:
            asked = [
                threads.submit(self.client.probe, replica, request)
                for replica in self._live()
                for request in requests
            ]
        return [completion for future in asked if (completion := future.result())]

    def _supervise(self) -> None:
        for replica in self.replicas:
            name = f"The {self.dialect.module} server at {replica.endpoint.url}"
            if replica.host and (last_words := replica.host.last_words()) is not None:
                last_words = last_words.replace(self.launch.key, "<key>")
                if replica.state == "starting":
                    raise RunError(
                        f"{name} did not start. Is it installed for rollout.servers.python?\n{last_words}"
                    )
                replica.mark_dead(replica.endpoint, "Its process ended.")
            if replica.state == "dead":
                if (left := self.restarts_left) == 0:
                    raise RunError(f"{name} failed, and trainer.max_restarts is used up. {replica.failure}")
                self.restarts_left = left - 1
                self.note(f"{name} failed, and its requests go elsewhere until it is back. {replica.failure}")
                self._start(replica)
            elif replica.state == "starting" and replica.endpoint.is_healthy():
                if self.version or not replica.host:
                    self._update([replica])
                replica.state = "live" if replica.state == "starting" else replica.state
            elif (
                replica.state == "starting"
                and time.monotonic() > replica.since + self.settings.start_timeout_s
            ):
                if replica.host or not self._live():
                    raise RunError(f"{name} was not ready within rollout.servers.start_timeout_s.")

    def _live(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "live"]

    def _tell(self, replicas: list[Replica], *calls: Call) -> None:
        """A replica that gives no answer is restarted later. One that refuses stops the run."""

        def tell(replica: Replica) -> None:
            try:
                for call in calls if replica.state != "dead" else ():
                    replica.endpoint.post(call)
            except ReplicaFailed as error:
                replica.mark_dead(replica.endpoint, error)

        with ThreadPoolExecutor(max(1, len(replicas))) as threads:
            list(threads.map(tell, replicas))

    def _update(self, replicas: list[Replica]) -> None:
        dialect, version = self.dialect, self.ranks.actor_version
        loading = [] if self.broadcasts else [dialect.load(self._folder(self.version), version)]
        self._tell(replicas, *[dialect.wake] * self.asleep, dialect.pause, *loading)
        if self.broadcasts:
            listening = {replica.endpoint: replica for replica in replicas if replica.state != "dead"}
            for endpoint, reason in self.ranks.broadcast_weights(list(listening)).items():
                listening[endpoint].mark_dead(listening[endpoint].endpoint, reason)
        for replica in replicas:
            replica.version = version
        self._tell(replicas, *dialect.drop_caches, dialect.resume)

    def make_room(self) -> None:
        if self.sleeps:
            while any(replica.state == "starting" for replica in self.replicas):  # it holds memory already
                self._supervise()
                time.sleep(CHECK_S)
            self.client.open.clear()
            self._tell(self._live(), self.dialect.sleep)
            self.asleep = True

    def resume(self) -> None:
        self._tell(self._live(), *[self.dialect.wake] * self.asleep)
        self.asleep = False
        self.client.open.set()

    def load_weights(self) -> None:
        self.client.open.clear()
        self.version += 1
        self._update(self._live())
        self.asleep, self.client.homes = False, {}
        self.client.open.set()

    def close(self) -> None:
        for replica in self.replicas:
            if replica.host:
                replica.host.stop()
        shutil.rmtree(self.scratch, ignore_errors=True)
