"""The controller's handle on the rollout workers. It deals out groups, and plays a lost worker's again."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from archspan.batch.episode import Episode
from archspan.batch.handles import Ref, handles_of
from archspan.batch.summary import Summary
from archspan.config.schema import Config
from archspan.data.dataset import Record
from archspan.errors import RunError
from archspan.rollout.records import GroupRecords
from archspan.rollout.servers.endpoint import Endpoint
from archspan.rollout.servers.routing import Routing
from archspan.rollout.worker import FinishedGroup, GroupJob, Report, RolloutWorker, WorkerLost
from archspan.workers.executor import Call
from archspan.workers.ray_executor import START_S
from archspan.workers.rollout_hosts import Caller, Host, LocalHost

POLL_S = 0.02
REPORT_S = 0.5  # the longest that a worker holds back a report with nothing in it
RECORDS_S = 60


@dataclass(eq=False)
class _Member:
    host: Host
    jobs: dict[int, GroupJob] = field(default_factory=dict)  # by ticket, until their episodes are stored
    orders: list[Future[None]] = field(default_factory=list)  # calls that it has yet to confirm
    storing: list[tuple[FinishedGroup, Future[Ref[list[Episode]]]]] = field(default_factory=list)
    report: Future[Report] | None = None
    restarts: int = 0  # of its predecessors, since one last reported
    asked_at: float = 0.0
    has_reported: bool = False
    waiting: int = 0


class RolloutPool:
    def __init__(
        self,
        config: Config,
        count: int,
        start: Callable[[int], Host],
        connect: Callable[[int, int, Caller], None],
        note: Callable[[str], None],
    ) -> None:
        """`start` gives the host of the worker with an index, and `connect` tells the samplers of it."""
        self.config, self.count, self.start, self.connect, self.note = config, count, start, connect, note
        self.finished: dict[int, list[Summary]] = {}  # by ticket
        self.losses: Counter[int] = Counter()  # of unfinished groups, by ticket
        self.routing: Routing | None = None
        self.failures: list[tuple[Endpoint, str]] = []
        self.members = [_Member(start(index)) for index in range(count)]
        for index, member in enumerate(self.members):
            member.orders.append(member.host.ready)
            self._connect(index)
        self._await_orders()

    def _connect(self, index: int) -> None:
        if self.config.rollout.backend == "builtin":
            self.connect(index, self.count, self.members[index].host.caller)

    @property
    def waiting(self) -> int:
        """Requests that had no answer at the workers' last reports."""
        return sum(member.waiting for member in self.members)

    def submit(self, jobs: Sequence[GroupJob]) -> None:
        """Returns once every episode has made its first request."""
        for index, member in enumerate(self.members):
            self._give(member, [job for job in jobs if job.worker == index])
        self._await_orders()

    def _give(self, member: _Member, jobs: list[GroupJob]) -> None:
        if jobs:
            member.jobs |= {job.ticket: job for job in jobs}
            member.orders.append(member.host.caller.call(Call(RolloutWorker.submit, jobs)))

    def route(self, routing: Routing) -> None:
        self._await_orders()  # a worker's threads could otherwise take two routings in the wrong order
        self.routing = routing
        for member in self.members:
            member.orders.append(member.host.caller.call(Call(RolloutWorker.route, routing)))
        self._await_orders()

    def take_failures(self) -> list[tuple[Endpoint, str]]:
        self.poll()
        failures, self.failures = self.failures, []
        return failures

    def _await_orders(self) -> None:
        while orders := [order for member in self.members for order in member.orders]:
            wait(orders, POLL_S)
            self.poll()

    def poll(self) -> None:
        """Take in what the workers have answered, without waiting."""
        for index, member in enumerate(self.members):
            try:
                self._hear(member)
            except WorkerLost as error:
                self._replace(index, error)

    def _hear(self, member: _Member) -> None:
        for order in [order for order in member.orders if order.done()]:
            member.orders.remove(order)
            order.result()
        if member.report is None:
            wait_s = 0.0 if isinstance(member.host, LocalHost) else REPORT_S
            member.report = member.host.caller.call(Call(RolloutWorker.report, wait_s))
            member.asked_at = time.monotonic()
        if member.report.done():
            report, member.report = member.report.result(), None
            self._read(member, report)
        elif time.monotonic() - member.asked_at > self._patience_s(member):
            raise WorkerLost("It gave no answer within rollout.agent_timeout_s.")
        while member.storing and member.storing[0][1].done():
            group, stored = member.storing.pop(0)
            self._finish(member, group, stored.result())

    def _patience_s(self, member: _Member) -> float:
        return REPORT_S + self.config.rollout.agent_timeout_s + (0 if member.has_reported else START_S)

    def _read(self, member: _Member, report: Report) -> None:
        member.has_reported, member.waiting = True, report.waiting
        self.failures += report.failures
        for group in report.finished:
            member.storing.append((group, member.host.keep(Call(RolloutWorker.take, group.ticket))))
        if report.output:
            self.note(report.output.removesuffix("\n"))

    def _finish(self, member: _Member, group: FinishedGroup, stored: Ref[list[Episode]]) -> None:
        del member.jobs[group.ticket]
        del self.losses[group.ticket]
        handles, count = handles_of(stored, group.sizes), len(group.summaries)
        for index, summary in enumerate(group.summaries):
            summary.handle = handles[index]
            if len(handles) > count:
                summary.reward_model_input = handles[count + index]
        self.finished[group.ticket] = group.summaries

    def _replace(self, index: int, error: WorkerLost) -> None:
        lost = self.members[index]
        if isinstance(lost.host, LocalHost):
            raise RunError(str(error)) from None
        lost.host.kill()
        for group, stored in lost.storing:
            if stored.done() and not stored.exception():
                self._finish(lost, group, stored.result())
        self.losses.update(lost.jobs.keys())
        most = max((self.losses[ticket] for ticket in lost.jobs), default=0)
        restarts = 1 if lost.has_reported else lost.restarts + 1
        if max(most, restarts) > self.config.trainer.max_restarts:
            raise RunError(
                f"Rollout worker {index} keeps failing, which used up trainer.max_restarts. {error}"
            )
        self.note(f"Rollout worker {index} is replaced, and its {len(lost.jobs)} groups start again. {error}")
        member = self.members[index] = _Member(self.start(index), restarts=restarts)
        member.orders.append(member.host.ready)
        if self.routing:
            member.orders.append(member.host.caller.call(Call(RolloutWorker.route, self.routing)))
        self._give(member, list(lost.jobs.values()))
        self._connect(index)

    def records(self, groups: Sequence[tuple[Record, list[Summary]]]) -> Iterator[GroupRecords | None]:
        """For the recorder's thread. None stands for a group whose worker was lost meanwhile."""
        answers = [
            self.members[number % self.count].host.caller.call(Call(RolloutWorker.records, record, group))
            for number, (record, group) in enumerate(groups)
        ]
        for answer in answers:
            has_answered = wait([answer], RECORDS_S).done and not answer.exception()
            yield answer.result() if has_answered else None

    def close(self) -> None:
        for member in self.members:
            member.host.close()
