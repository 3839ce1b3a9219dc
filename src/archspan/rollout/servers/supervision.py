"""Starts the replicas, notices their deaths, and starts them again."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from archspan.errors import RunError, UserError
from archspan.rollout.servers.commands import COMMANDS, Launch, Node
from archspan.rollout.servers.dialects import DIALECTS, Call
from archspan.rollout.servers.endpoint import HEALTH_TIMEOUT_S, Endpoint
from archspan.rollout.servers.replica import Replica, Site
from archspan.weights.transport import ReplicaFailed


class Replicas:
    def __init__(
        self, launch: Launch, sites: Sequence[Site], variables: dict[str, str], note: Callable[[str], None]
    ) -> None:
        """Every server is started with `variables` in its environment."""
        self.launch, self.sites, self.variables, self.note = launch, sites, variables, note
        self.rollout = launch.config.rollout
        self.settings, self.dialect = self.rollout.servers, DIALECTS[self.rollout.backend]
        self.restarts_left = launch.config.trainer.max_restarts
        self.serials = itertools.count()
        self.all: list[Replica] = []

    def start(self) -> None:
        self.all = [self._start(number) for number in range(len(self.sites))]

    def stop(self) -> None:
        for site in self.sites:
            for host in site.hosts:
                host.stop()

    def that_are(self, *states: str) -> list[Replica]:
        return [replica for replica in self.all if replica.state in states]

    def mark_dead(self, failures: dict[Endpoint, str]) -> None:
        """A late failure of an earlier process matches no replica, since its endpoint has another serial."""
        for replica in self.all:
            if replica.endpoint in failures:
                replica.mark_dead(failures[replica.endpoint])

    def check(self) -> None:
        """Find those that have died, and those that have become ready."""
        for replica in self.all:
            self._check_processes(replica)
            if replica.state == "starting":
                self._check_start(replica)

    def restart_dead(self) -> None:
        """No client may still have them: a successor, which has no weights, can have the same URL."""
        for replica in self.that_are("dead"):
            server = self._describe(replica)
            if self.restarts_left == 0:
                raise RunError(f"{server} failed, and trainer.max_restarts is used up. {replica.failure}")
            self.restarts_left -= 1
            self.note(f"{server} failed, and its requests go elsewhere until it is back. {replica.failure}")
            self.all[replica.number] = self._start(replica.number)

    def post(self, replicas: Sequence[Replica], calls: Callable[[Replica], Sequence[Call]]) -> None:
        """A replica that gives no answer is restarted later. One that refuses stops the run."""

        def post_all(replica: Replica) -> None:
            try:
                for call in calls(replica):
                    replica.endpoint.post(call)
            except ReplicaFailed as error:
                replica.mark_dead(str(error))

        with ThreadPoolExecutor(len(self.all)) as threads:
            list(threads.map(post_all, [replica for replica in replicas if replica.state != "dead"]))

    def _start(self, number: int) -> Replica:
        site = self.sites[number]
        url = self._launch(number) if site.hosts else self.settings.urls[number].rstrip("/")
        return Replica(
            number, site, Endpoint(url, self.launch.key, self.settings.request_timeout_s, next(self.serials))
        )

    def _launch(self, number: int) -> str:
        hosts, urls = self.sites[number].hosts, []
        for host in hosts:  # what is left of an earlier start would join the new one
            host.stop()
            host.wait_for(self.launch.model)
        address, port = hosts[0].free_port()
        for rank, host in enumerate(hosts):
            arguments, variables = COMMANDS[self.dialect.name](self.launch, Node(rank, address, port))
            name = f"{self.dialect.name}_{number}_node_{rank}" if rank else f"{self.dialect.name}_{number}"
            log = Path(self.launch.config.trainer.output_dir) / "logs" / f"{name}.log"
            urls.append(
                host.start(
                    self.settings.python, arguments + self.settings.args, self.variables | variables, log
                )
            )
        return urls[0]

    def _describe(self, replica: Replica) -> str:
        return f"The {self.dialect.name} server at {replica.endpoint.url}"

    def _check_processes(self, replica: Replica) -> None:
        for host in replica.site.hosts:
            log = host.last_words()
            if log is not None and replica.state == "starting":
                raise RunError(
                    f"{self._describe(replica)} did not start. Is it installed for rollout.servers.python?\n"
                    + log.replace(self.launch.key, "<key>")
                )
            if log is not None:
                replica.mark_dead("Its process ended.")

    def _check_start(self, replica: Replica) -> None:
        health = replica.endpoint.health()
        if health == "silent" and not replica.site.hosts:  # as SGLang is, if an earlier run left it paused
            with contextlib.suppress(ReplicaFailed):
                replace(replica.endpoint, timeout_s=HEALTH_TIMEOUT_S).post(self.dialect.resume)
        if health == "up":
            self._admit(replica)
        elif time.monotonic() > replica.started_at + self.settings.start_timeout_s:
            if replica.site.hosts or not self.that_are("live"):
                raise RunError(
                    f"{self._describe(replica)} was not ready within rollout.servers.start_timeout_s."
                )

    def _admit(self, replica: Replica) -> None:
        try:
            replica.facts = self.dialect.facts(replica.endpoint.get)
        except ReplicaFailed as error:
            replica.mark_dead(str(error))
            return
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{self._describe(replica)} does not describe itself as one does ({error!r})."
            ) from None
        if replica.facts.max_tokens + self.dialect.spare_tokens < self.launch.max_tokens:
            raise UserError(
                f"{self._describe(replica)} takes {replica.facts.max_tokens:,} tokens, and episodes here reach "
                f"{self.launch.max_tokens:,}. Raise its context or its cache (rollout.servers.memory_fraction or tp), "
                "or lower rollout.max_new_tokens."
            )
        replica.state = "ready"
