"""Tells from all clients' traffic which replicas have failed, and how long they stood idle."""

import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from archspan.rollout.busy import Interval, duration, union
from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.routing import Clients


class Watch:
    """It goes by what the clients have reported, so a late report is never held against a replica."""

    def __init__(self, clients: Clients, timeout_s: float) -> None:
        self.clients, self.timeout_s = clients, timeout_s
        self.failed: dict[Endpoint, str] = {}
        self.restarted_at = time.time()
        self.last_token_at: dict[Endpoint, float] = {}
        self.silent: defaultdict[Endpoint, list[Interval]] = defaultdict(list)  # busy since its last token
        self.measured_until = self.restarted_at
        self.busy: defaultdict[Endpoint, list[Interval]] = defaultdict(list)  # since `measured_until`
        self.reported_until: dict[int, float] = {}  # by client
        self.idle_share = 1.0

    def failures(self) -> dict[Endpoint, str]:
        """The replicas that failed a request or fell silent since the last call, and why."""
        self._poll()
        for endpoint, intervals in list(self.silent.items()):
            since = max(self.restarted_at, self.last_token_at.get(endpoint, 0.0))
            self.silent[endpoint] = union(intervals, since)
            if duration(self.silent[endpoint]) > self.timeout_s:
                reason = f"It had requests, but gave no token for {self.timeout_s:g} s."
                self.failed.setdefault(endpoint, reason)
                del self.silent[endpoint]
        failed, self.failed = self.failed, {}
        return failed

    def restart_clocks(self) -> None:
        """Forgives the silence so far, such as that of a pause."""
        self.restarted_at = time.time()

    def take_idle_share(self, endpoints: Sequence[Endpoint]) -> float:
        """The mean share of the time since the last call in which a replica had no request from any client.

        Time on which some client has yet to report is left to the next call.
        """
        self._poll()
        start = self.measured_until
        end = min(self.reported_until.get(client, start) for client in range(self.clients.count))
        if end > start and endpoints:
            busy_s = fmean(duration(union(self.busy[endpoint], start, end)) for endpoint in endpoints)
            self.idle_share = max(0.0, 1 - busy_s / (end - start))
            self.busy = defaultdict(list, {key: union(busy, end) for key, busy in self.busy.items()})
            self.measured_until = end
        return self.idle_share

    def _poll(self) -> None:
        for traffic in self.clients.take_traffic():
            self.reported_until[traffic.client] = traffic.until
            self.failed = traffic.failures | self.failed
            for endpoint, at in traffic.last_token_at.items():
                self.last_token_at[endpoint] = max(at, self.last_token_at.get(endpoint, at))
            for endpoint, intervals in traffic.busy.items():
                self.silent[endpoint] += intervals
                self.busy[endpoint] += intervals
