"""A rollout worker: it turns data rows into scored episodes, and keeps their tokens from the controller."""

import asyncio
import queue
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from archspan.batch.episode import Episode, Prompt
from archspan.batch.size import Size
from archspan.batch.summary import Summary
from archspan.config.schema import Config
from archspan.data.dataset import Record, make_prompt
from archspan.data.encoder import Encoder
from archspan.errors import RunError
from archspan.rewards.signature import TrainerState
from archspan.rollout.activity import track_processes
from archspan.rollout.busy import BusyClock, Interval, shifted
from archspan.rollout.conversation import Conversation
from archspan.rollout.event_loop import EventLoop
from archspan.rollout.gateway import Gateway
from archspan.rollout.mailbox import Completions, Mailbox, Requests
from archspan.rollout.records import GroupRecords, group_records
from archspan.rollout.request import Request, Sampling
from archspan.rollout.reward_arguments import RowFacts
from archspan.rollout.reward_model_inputs import RewardModelInputs
from archspan.rollout.runner import Played, Runner
from archspan.rollout.servers.client import Client
from archspan.rollout.servers.routing import Routing
from archspan.rollout.servers.traffic import Traffic
from archspan.rollout.user_code import UserCode

BLOCKED = (
    "An agent has blocked the event loop for rollout.agent_timeout_s. "
    "Move slow work into a tool, or into asyncio.to_thread."
)


class WorkerLost(RunError):
    """It is dead or stuck, and only a new worker can go on."""


@dataclass(frozen=True)
class GroupJob:
    """A data row to be answered once for each of `samplings`."""

    ticket: int
    record: Record
    purpose: int  # training or validation, which get seeds of their own
    group: int
    samplings: tuple[Sampling, ...]
    sampler: int  # which built-in sampler gets its requests
    worker: int
    trainer_state: TrainerState = field(default_factory=TrainerState)


class FinishedGroup(NamedTuple):
    """`take` gives its episodes, followed by the reward model's input for each if the run has one."""

    ticket: int
    summaries: list[Summary]
    sizes: list[Size]  # of all that `take` gives


@dataclass(frozen=True)
class Report:
    finished: list[FinishedGroup]
    waiting: int  # requests that have no answer yet
    traffic: list[Traffic]  # to servers
    output: str  # what it has printed where nobody would see it


@dataclass(frozen=True)
class WorkerTimes:
    """When it had episodes with `tools` or with their `reward`, and when it had requests at each server."""

    own: dict[str, list[Interval]] = field(default_factory=dict)
    servers: dict[str, list[Interval]] = field(default_factory=dict)  # by URL


class RolloutWorker:
    """Its methods may be called from several threads. None waits for an agent to end."""

    def __init__(
        self,
        config: Config,
        encoder: Encoder,
        user_code: UserCode,
        banned_ids: list[int],
        reward_model: RewardModelInputs | None,
        index: int = 0,
    ) -> None:
        self.config, self.encoder, self.reward_model = config, encoder, reward_model
        self.mailbox = Mailbox()
        self.client: Client | None = None
        if config.rollout.backend != "builtin":
            self.client = Client(config.rollout.backend, banned_ids, index)
        self.generator = self.client or self.mailbox
        self.gateway = Gateway(config.rollout.gateway)
        self.runner = Runner(config.rollout, self.generator, encoder, user_code, self.gateway)
        self.ended: queue.SimpleQueue[Future[FinishedGroup]] = queue.SimpleQueue()
        self.episodes: dict[int, list[Episode]] = {}  # of finished groups, until they are taken
        self.output: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.events = EventLoop()
        track_processes()

    def submit(self, jobs: Sequence[GroupJob]) -> None:
        """Returns once every agent has run up to its first wait, so that first requests are sampled together."""
        prompts = [make_prompt(job.record, self.encoder) for job in jobs]
        started = self.events.start(self._start(jobs, prompts))
        while True:
            try:
                return started.result(timeout=1)
            except TimeoutError:
                self._check_loop()

    async def _start(self, jobs: Sequence[GroupJob], prompts: Sequence[Prompt]) -> None:
        for job, prompt in zip(jobs, prompts, strict=True):
            row = RowFacts(job.record, prompt, self.encoder, job.trainer_state)
            plays = [
                asyncio.create_task(self.runner.play(opening, row)) for opening in self._openings(job, prompt)
            ]
            self.events.start(self._finish(job, prompt, plays)).add_done_callback(self.ended.put)
        await asyncio.sleep(0)

    def _openings(self, job: GroupJob, prompt: Prompt) -> list[Request]:
        rollout = self.config.rollout
        return [
            Request(
                prompt,
                sampling,
                rollout.max_new_tokens,
                rollout.min_new_tokens,
                seed=(self.config.trainer.seed, job.purpose, job.group, prompt.row, sample),
                group=(job.purpose, job.group),
                sampler=job.sampler,
            )
            for sample, sampling in enumerate(job.samplings)
        ]

    async def _finish(
        self, job: GroupJob, prompt: Prompt, plays: list[asyncio.Task[Played]]
    ) -> FinishedGroup:
        group = await asyncio.gather(*plays)
        with self.runner.busy.holding("reward"):
            scores = await self.runner.score(group)
        conversations = [played.conversation for played in group]
        model_inputs = prompt.model_inputs()
        # An agent's first request to the gateway replaces the row's prompt.
        episodes = [
            replace(
                episode, prompt=model_inputs if episode.prompt is prompt else episode.prompt.model_inputs()
            )
            for episode in map(Conversation.episode, conversations)
        ]
        if self.reward_model:
            episodes += self.reward_model.of(conversations)
        sizes = [episode.size() for episode in episodes]
        tool_uses = list(map(Conversation.tool_use, conversations))
        summaries = [
            Summary(
                row=prompt.row,
                data_source=str(prompt.task.get("data_source")),
                group=job.group,
                sample=sample,
                size=sizes[sample],
                finish_reason=conversation.finish_reason,
                turns=conversation.turns,
                logprob_sum=float(episodes[sample].per_token["rollout_logprobs"].sum(dtype=float)),
                reward=score.value,
                reward_metrics=score.metrics,
                reward_error=score.error,
                turn_rewards=tuple(conversation.turn_rewards),
                tool_calls=tool_uses[sample].calls,
                tool_errors=tuple(tool_uses[sample].errors),
            )
            for sample, (conversation, score) in enumerate(zip(conversations, scores, strict=True))
        ]
        self.episodes[job.ticket] = episodes
        return FinishedGroup(job.ticket, summaries, sizes)

    def report(self, wait_s: float) -> Report:
        """The groups that have finished, as soon as there is one. An error that ends the run is raised here."""
        self._check_loop()
        try:
            ended = [self.ended.get(timeout=wait_s)]
        except queue.Empty:
            ended = []
        ended += [self.ended.get() for _ in range(self.ended.qsize())]
        return Report(
            finished=[group.result() for group in ended],
            waiting=self.generator.waiting,
            traffic=self.client.take_traffic() if self.client else [],
            output="".join(self.output.get() for _ in range(self.output.qsize())),
        )

    def take_times(self, now: float) -> WorkerTimes:
        """Since the last call. They are put on the caller's clock, which says `now`, since hosts' clocks differ."""

        def taken(clock: BusyClock[str]) -> dict[str, list[Interval]]:
            busy, until = clock.take()
            return {key: shifted(intervals, now - until) for key, intervals in busy.items()}

        servers = taken(self.client.meter.for_timeline) if self.client else {}
        return WorkerTimes(taken(self.runner.busy), servers)

    def _check_loop(self) -> None:
        if self.events.blocked_s > self.config.rollout.agent_timeout_s:
            raise WorkerLost(BLOCKED)

    def take(self, ticket: int) -> list[Episode]:
        return self.episodes.pop(ticket)

    def records(self, record: Record, group: Sequence[Summary]) -> GroupRecords:
        return group_records(record, group, self.encoder)

    def exchange(self, sampler: int, completions: Completions) -> Requests:
        return self.mailbox.exchange(sampler, completions)

    def route(self, routing: Routing) -> None:
        assert self.client is not None
        self.client.route(routing)

    def close(self) -> None:
        self.runner.user_code.agents.environments.close()  # while the loop and their own tasks still run
        self.events.close(self.client.close if self.client else None)
        self.gateway.close()
