"""The controller's handle on the rollout workers. It deals out groups, and plays a lost worker's again."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Protocol

from archspan.batch.episode import Episode
from archspan.batch.handles import Ref, handles_of
from archspan.batch.summary import Summary
from archspan.config.schema import Config
from archspan.data.dataset import Record
from archspan.errors import RunError
from archspan.rollout.records import GroupRecords
from archspan.rollout.servers.routing import Routing
from archspan.rollout.servers.traffic import Traffic
from archspan.rollout.worker import FinishedGroup, GroupJob, Report, RolloutWorker, WorkerLost, WorkerTimes
from archspan.workers.executor import Call
from archspan.workers.ray_executor import START_S
from archspan.workers.rollout_hosts import Caller, LocalHost, RolloutHost

POLL_S = 0.02
REPORT_S = 0.5  # the longest that a worker holds back a report with nothing in it
TIMES_S = 2
RECORDS_S = 60
CLOSE_S = 5


@dataclass(eq=False)
class _Member:
    host: RolloutHost
    serial: int  # tells it from the workers that had its index before
    restarts: int = 0  # of those, since one last started
    is_started: bool = False
    jobs: dict[int, GroupJob] = field(default_factory=dict)  # by ticket, until their episodes are stored
    unconfirmed: list[Future[None]] = field(default_factory=list)  # calls that it has yet to answer
    storing: list[tuple[FinishedGroup, Future[Ref[list[Episode]]]]] = field(default_factory=list)
    report: Future[Report] | None = None
    asked_at: float = field(default_factory=time.monotonic)
    waiting: int = 0

    def send(self, call: Call[RolloutWorker, None]) -> None:
        """One that is still starting is told all at once, when it has."""
        if self.is_started:
            self.unconfirmed.append(self.host.caller.call(call))


class Samplers(Protocol):
    """The built-in ones."""

    unreachable: set[int]  # the serials of workers to which a sampler's call has failed

    def connect_sampler(self, index: int, count: int, serial: int, caller: Caller) -> None: ...


class RolloutPool:
    def __init__(
        self,
        config: Config,
        count: int,
        start: Callable[[int], RolloutHost],
        samplers: Samplers,
        note: Callable[[str], None],
    ) -> None:
        """`start` gives the host of the worker with an index."""
        self.config, self.count, self.start, self.samplers, self.note = config, count, start, samplers, note
        self.finished: dict[int, list[Summary]] = {}  # by ticket
        self.losses: Counter[int] = Counter()  # of unfinished groups, by ticket
        self.routing: Routing | None = None
        self.traffic: list[Traffic] = []
        self.serials = itertools.count()
        self.members = [_Member(start(index), next(self.serials)) for index in range(count)]
        self._await_all()

    @property
    def waiting(self) -> int:
        """Requests that had no answer at the workers' last reports."""
        return sum(member.waiting for member in self.members)

    def submit(self, jobs: Sequence[GroupJob]) -> None:
        """Returns once every agent has begun."""
        for index, member in enumerate(self.members):
            if share := [job for job in jobs if job.worker == index]:
                member.jobs |= {job.ticket: job for job in share}
                member.send(Call(RolloutWorker.submit, share))
        self._await_all()

    def route(self, routing: Routing) -> None:
        self._await_all()  # a worker's threads could otherwise take two routings in the wrong order
        self.routing = routing
        for member in self.members:
            member.send(Call(RolloutWorker.route, routing))
        self._await_all()

    def take_traffic(self) -> list[Traffic]:
        self.poll()
        traffic, self.traffic = self.traffic, []
        return traffic

    def take_times(self, clock: Callable[[], float]) -> list[WorkerTimes]:
        """Each worker's, on that clock. One that is starting, stuck or lost gives none, and `poll` sees to it."""
        asked = {
            member: member.host.caller.call(Call(RolloutWorker.take_times, clock()))
            for member in self.members
            if member.is_started
        }
        answered = {answer for answer in wait(asked.values(), TIMES_S).done if not answer.exception()}
        return [
            asked[member].result() if asked.get(member) in answered else WorkerTimes()
            for member in self.members
        ]

    def _await_all(self) -> None:
        """Until every worker has started, and has answered all that it was sent."""
        while True:
            calls = [call for member in self.members for call in member.unconfirmed]
            calls += [member.host.ready for member in self.members if not member.is_started]
            if not calls:
                return
            wait(calls, POLL_S)
            self.poll()

    def poll(self) -> None:
        """Take in what the workers have answered, without waiting."""
        for index, member in enumerate(self.members):
            try:
                if member.is_started:
                    self._poll_running(member)
                else:
                    self._poll_starting(index, member)
            except WorkerLost as error:
                self._replace(index, error)

    def _poll_starting(self, index: int, member: _Member) -> None:
        if not member.host.ready.done():
            if time.monotonic() - member.asked_at > START_S:
                raise WorkerLost(f"It did not start within {START_S} s.")
            return
        member.host.ready.result()
        member.is_started = True
        if self.routing:
            member.send(Call(RolloutWorker.route, self.routing))
        if member.jobs:
            member.send(Call(RolloutWorker.submit, list(member.jobs.values())))
        if self.config.rollout.backend == "builtin":
            self.samplers.connect_sampler(index, self.count, member.serial, member.host.caller)

    def _poll_running(self, member: _Member) -> None:
        for call in [call for call in member.unconfirmed if call.done()]:
            member.unconfirmed.remove(call)
            call.result()
        if member.report is None:
            wait_s = 0.0 if isinstance(member.host, LocalHost) else REPORT_S
            member.report = member.host.caller.call(Call(RolloutWorker.report, wait_s))
            member.asked_at = time.monotonic()
        if member.report.done():
            report, member.report = member.report.result(), None
            self._read(member, report)
        elif time.monotonic() - member.asked_at > REPORT_S + self.config.rollout.agent_timeout_s:
            raise WorkerLost("It gave no answer within rollout.agent_timeout_s.")
        while member.storing and member.storing[0][1].done():
            group, stored = member.storing.pop(0)
            self._finish(member, group, stored.result())
        if member.serial in self.samplers.unreachable:
            raise WorkerLost("A sampler's call to it failed.")

    def _read(self, member: _Member, report: Report) -> None:
        member.waiting = report.waiting
        self.traffic += report.traffic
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
        restarts = 1 if lost.is_started else lost.restarts + 1
        if max(most, restarts) > self.config.trainer.max_restarts:
            raise RunError(
                f"Rollout worker {index} keeps failing, which used up trainer.max_restarts. {error}"
            )
        self.note(f"Rollout worker {index} is replaced, and its {len(lost.jobs)} groups start again. {error}")
        self.members[index] = _Member(self.start(index), next(self.serials), restarts, jobs=lost.jobs)

    def records(self, groups: Sequence[tuple[Record, list[Summary]]]) -> Iterator[GroupRecords | None]:
        """For the recorder's thread. None stands for a group whose worker was lost meanwhile.

        Each worker has one at a time, so that its samplers never wait behind them.
        """
        members, remaining = [member for member in self.members if member.is_started], deque(groups)
        while members and remaining:
            asked = [
                (member, member.host.caller.call(Call(RolloutWorker.records, *remaining.popleft())))
                for member in members[: len(remaining)]
            ]
            wait([answer for _, answer in asked], RECORDS_S)
            for member, answer in asked:
                if answer.done() and not answer.exception():
                    yield answer.result()
                else:
                    members.remove(member)
                    yield None
        yield from [None] * len(remaining)

    def close(self) -> None:
        rollout = self.config.rollout
        patience_s = CLOSE_S + (rollout.close_timeout_s if rollout.environments else 0)
        wait([member.host.close() for member in self.members], patience_s)
