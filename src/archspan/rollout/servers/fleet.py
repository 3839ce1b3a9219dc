"""Keeps the replicas' weights current, and tells the clients where to send."""

import os
import secrets
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal, Protocol

from archspan.bridge.architecture import Architecture
from archspan.bridge.lora import Lora
from archspan.config.schema import Config
from archspan.files import PARTIAL
from archspan.rollout.backend import pause_since
from archspan.rollout.request import Completion, Request
from archspan.rollout.servers import client
from archspan.rollout.servers.choice import (
    choose_transport,
    require_quantizable,
    require_reloadable,
    why_merged,
)
from archspan.rollout.servers.commands import KEY_VARIABLE, Launch
from archspan.rollout.servers.dialects import DIALECTS, Call
from archspan.rollout.servers.endpoint import missed_update
from archspan.rollout.servers.experts import ExpertLayers
from archspan.rollout.servers.replica import Replica, Site
from archspan.rollout.servers.routing import Clients, Routing
from archspan.rollout.servers.supervision import Replicas
from archspan.rollout.servers.watch import Watch
from archspan.weights.transport import Failures, Parcel, Receiver, ReplicaFailed, Transport

CHECK_S = 1.0
MERGED = "The servers get the whole model with the adapter merged in"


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
    def architectures(self) -> Mapping[str, Architecture]: ...

    @property
    def actor_version(self) -> int: ...

    @property
    def address(self) -> str: ...

    def server_sites(self) -> Sequence[Site]: ...

    def nccl_settings(self) -> dict[str, str]: ...

    def save_for_servers(self, folder: Path, with_weights: bool) -> None: ...

    def use_transport(self, transport: Transport) -> None: ...

    def send_weights(self, parcel: Parcel, receivers: Sequence[Receiver]) -> Failures: ...

    def yield_to_servers(self, keep_weights: bool = False) -> None: ...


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
        self.ranks, self.clients, self.note = ranks, clients, note
        self.banned_ids, self.version = banned, version
        settings, hardware = config.rollout.servers, ranks.hardware[0]
        self.dialect = DIALECTS[config.rollout.backend]
        self.watch = Watch(clients, settings.request_timeout_s)
        self.id = uuid.uuid4().hex[:8]
        self.scratch = Path(config.trainer.output_dir) / f".weights.{self.id}{PARTIAL}"
        on_cpu = hardware.device == "cpu"
        self.sleeps = config.rollout.shares_gpus and not on_cpu
        require_quantizable(ranks.architectures["actor"], settings)
        self.is_masking = config.rollout.sampling_mask
        self.expert_layers = (
            ExpertLayers.of(ranks.architectures["actor"]) if config.rollout.router_replay else None
        )
        self.lora = self._served_lora(ranks.architectures["actor"], hardware)
        key = os.environ.get(KEY_VARIABLE, "") if settings.urls else secrets.token_hex(24)
        model = self.scratch / "model"
        launch = Launch(config, model, hardware.dtype, on_cpu, self.sleeps, self.lora, max_tokens, key)
        nccl = ranks.nccl_settings()
        sites = [Site() for _ in settings.urls] if settings.urls else ranks.server_sites()
        self.replicas = Replicas(
            launch, sites, {name: nccl[name] for name in nccl if name != "version"}, note
        )

        self.syncs = 0
        self.updates_sent = ranks.actor_version  # the actor's, when the replicas last got its weights
        self.supervised_at = 0.0
        self.is_open = False
        self.routing: Routing | None = None  # the last that the clients were given
        try:
            if not settings.urls:
                ranks.save_for_servers(model, with_weights=settings.weights == "folder")
            ranks.yield_to_servers()
            self.replicas.start()
            self._wait_for_starts()
            self._choose_transport(launch, nccl)
            self.load_weights(version)
            if settings.urls:
                for replica in self.replicas.that_are("live"):
                    self.dialect.check_logprobs(replica.endpoint.post, config.rollout)
        except BaseException:
            self.close()
            raise

    def _served_lora(self, architecture: Architecture, hardware: Hardware) -> Lora | None:
        if architecture.lora is None:
            return None
        if reason := why_merged(architecture, self.dialect.name, hardware.dtype, hardware.device == "cpu"):
            self.note(f"{MERGED}, since {reason}.")
            return None
        return replace(architecture.lora, targets=architecture.adapted_projections)

    def _choose_transport(self, launch: Launch, nccl: dict[str, str]) -> None:
        ready = self.replicas.that_are("ready")
        is_attached = bool(launch.config.rollout.servers.urls)
        if is_attached and self.lora and any((own.facts.lora_rank or 0) < self.lora.rank for own in ready):
            self.note(f"{MERGED}, since they do not say that they take LoRA of rank {self.lora.rank}.")
            self.lora = None
        receivers = [replica.receiver(self.dialect.name) for replica in ready]
        transport, reason = choose_transport(launch, receivers, self.ranks.address, nccl, self.scratch)
        if not self.lora:
            require_reloadable(self.ranks.architectures["actor"], self.dialect.name, transport)
        self.ranks.use_transport(transport)
        self.note(f"The servers get {'the adapter alone' if self.lora else 'their weights'} {reason}.")

    def work(self, is_done: Callable[[], bool]) -> Iterator[bool]:
        started = time.monotonic()
        while True:
            if self.updates_sent != self.ranks.actor_version:
                raise missed_update(
                    self.replicas.all[0].endpoint, self.updates_sent, self.ranks.actor_version
                )
            if time.monotonic() > self.supervised_at + CHECK_S:
                self._supervise()
                if self.replicas.that_are("ready"):
                    self.load_weights(self.version)
                self.supervised_at = time.monotonic()
            yield self.clients.waiting > 0
            if is_done():
                return
            pause_since(started)

    def probe(self, requests: Sequence[Request]) -> list[Completion]:
        """Every live replica answers every request, ahead of those that wait in the clients."""

        def ask(replica: Replica) -> list[Completion]:
            try:
                return client.probe(self.dialect.name, self.banned_ids, self._routing([replica]), requests)
            except ReplicaFailed as error:
                replica.mark_dead(str(error))
                return []

        self.replicas.mark_dead(self.watch.failures())
        with ThreadPoolExecutor(len(self.replicas.all)) as threads:
            answers = list(threads.map(ask, self.replicas.that_are("live")))
        self._publish_routing()
        return [completion for completions in answers for completion in completions]

    def make_room(self) -> None:
        if not self.sleeps:
            return
        self._close_routing()
        self._wait_for_starts()  # a replica that is starting holds memory already
        awake = [replica for replica in self.replicas.that_are("ready", "live") if not replica.is_asleep]
        self._post(awake, self.dialect.pause, self.dialect.sleep(keep_weights=self.lora is not None))
        for replica in awake:
            replica.is_asleep = True
        for replica in self.replicas.that_are("dead"):  # it may be hung, with its memory
            for host in replica.site.hosts:
                host.stop()

    def resume(self) -> None:
        if self.sleeps:  # sleep discards their weights
            self.load_weights(self.version)

    def load_weights(self, version: int) -> None:
        """A replica is out of the routing from before its weights change until it has all of the new ones."""
        self.syncs += 1
        self._close_routing()
        self.version = version
        if self.sleeps:
            self._wake_weights()
        replicas = self.replicas.that_are("ready", "live")
        self._post(replicas, self.dialect.pause)
        if self.lora:
            self._send("base", [replica for replica in replicas if not replica.has_base])
            self.replicas.post(replicas, self._unloading)
            self._send("adapter", replicas)
        else:
            self._send("merged", replicas)
        if self.sleeps:
            self.ranks.yield_to_servers()
            self._post(replicas, self.dialect.wake_cache)
        self._post(replicas, self.dialect.label(version), *self.dialect.drop_caches, self.dialect.resume)
        for replica in self.replicas.that_are("ready", "live"):
            replica.state, replica.is_asleep, replica.has_base = "live", False, True
            replica.adapter = self._parcel_name if self.lora else None
        self.updates_sent = self.ranks.actor_version
        self.is_open = True
        self._publish_routing()
        self.watch.restart_clocks()

    @property
    def server_urls(self) -> list[str]:
        return [replica.endpoint.url for replica in self.replicas.all]

    def take_idle_share(self) -> float | None:
        share = self.watch.take_idle_share([replica.endpoint for replica in self.replicas.all])
        return None if self.sleeps else share

    def close(self) -> None:
        self.replicas.stop()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _wake_weights(self) -> None:
        """Without their cache, so that they fit beside the actor's weights."""
        if not all(replica.is_asleep for replica in self.replicas.that_are("starting", "ready", "live")):
            self.make_room()
        self.ranks.yield_to_servers(keep_weights=True)
        self._post(self.replicas.that_are("ready", "live"), self.dialect.wake_weights)

    @property
    def _parcel_name(self) -> str:
        """New at each update, so that a replica that missed an adapter refuses the requests that name it."""
        return f"archspan_{self.id}_{self.syncs}"

    def _unloading(self, replica: Replica) -> list[Call]:
        return [self.dialect.unload_adapter(replica.adapter)] if replica.adapter else []

    def _send(self, contents: Literal["merged", "base", "adapter"], replicas: list[Replica]) -> None:
        receivers: dict[Receiver, Replica] = {
            replica.receiver(self.dialect.name): replica for replica in replicas if replica.state != "dead"
        }
        if receivers:
            parcel = Parcel(contents, self._parcel_name, self.dialect.wants_tied_head)
            for receiver, reason in self.ranks.send_weights(parcel, list(receivers)).items():
                receivers[receiver].mark_dead(reason)

    def _post(self, replicas: list[Replica], *calls: Call) -> None:
        self.replicas.post(replicas, lambda _: calls)

    def _wait_for_starts(self) -> None:
        while self.replicas.that_are("starting"):
            time.sleep(CHECK_S / 4)
            self._supervise()

    def _supervise(self) -> None:
        self.replicas.mark_dead(self.watch.failures())
        self.replicas.check()
        self._publish_routing()
        self.replicas.restart_dead()

    def _close_routing(self) -> None:
        self.replicas.mark_dead(self.watch.failures())
        self.is_open = False
        self._publish_routing()

    def _routing(self, live: list[Replica]) -> Routing:
        return Routing(
            versions=tuple((replica.endpoint, self.version) for replica in live),
            is_open=self.is_open,
            # A request that slips in as the routing closes is answered after the update.
            newest_version=self.version if self.is_open else self.version + 1,
            client_count=self.clients.count,
            adapter=self._parcel_name if self.lora else None,
            max_tokens=min((replica.facts.max_tokens for replica in live), default=None),
            expert_layers=self.expert_layers,
            is_masking=self.is_masking,
        )

    def _publish_routing(self) -> None:
        routing = self._routing(self.replicas.that_are("live"))
        if routing != self.routing:
            self.clients.route(routing)
            self.routing = routing
