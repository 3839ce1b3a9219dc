"""Has rows played by the rollout workers, and waits for their scores. For training and validation alike."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

from archspan.algorithms.measures import last_value
from archspan.batch.summary import Summary, scored
from archspan.engine.protocol import Head
from archspan.errors import RunError, UserError
from archspan.rewards.signature import TrainerState
from archspan.rollout.backend import Backend, Builtin
from archspan.rollout.request import Sampling
from archspan.rollout.servers.fleet import Fleet
from archspan.rollout.worker import GroupJob, RolloutWorker
from archspan.trainer import console
from archspan.trainer.job import RlJob
from archspan.trainer.timeline import RolloutTimes
from archspan.trainer.timer import Timer
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from archspan.workers.roles import REWARD_MODEL
from archspan.workers.rollout_hosts import LocalHost, RayHost, RolloutHost
from archspan.workers.rollout_pool import RolloutPool
from archspan.workers.rollout_setup import RolloutSetup, worker_count

TRAINING, VALIDATION = 0, 1  # in a seed
VALIDATION_EPISODES = 2048  # at a time
CATCH_UP_S, CATCH_UP_POLL_S = 0.1, 0.005


@dataclass(frozen=True)
class Pending:
    """A group that is being played."""

    ticket: int
    index: int  # of its row in the Dataset
    version: int


class Collector:
    def __init__(self, job: RlJob, workers: Workers, version: int = 0) -> None:
        self.job, self.config, self.workers, self.version = job, job.config, workers, version
        self.tickets = itertools.count()
        with ExitStack() as stack:
            self.pool = _start_pool(job, workers)
            stack.callback(self.pool.close)
            self.backend = _start_backend(job, workers, self.pool, version)
            stack.callback(self.backend.close)
            self.stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def load_weights(self, version: int) -> None:
        self.backend.load_weights(version)
        self.version = version

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Servers that share the trainer's GPUs sleep meanwhile."""
        self.backend.make_room()
        yield
        self.backend.resume()

    def submit(
        self, purpose: int, rows: dict[int, int], temperatures: Sequence[float], first_turn: int = 0
    ) -> list[Pending]:
        """`rows` has each group's index in the data, under its number. It gets a sample at each temperature.

        Groups are dealt to the samplers and the rollout workers in turn, from `first_turn` on.
        """
        rollout, stop_ids = self.config.rollout, self.job.encoder.stop_ids
        if purpose == TRAINING:
            data, top_k, top_p = self.job.train, rollout.top_k, rollout.top_p
        else:
            data, top_k, top_p = self.job.val, rollout.val_top_k, rollout.val_top_p
        with_kept_ids = purpose == TRAINING and rollout.sampling_mask
        with_routes = purpose == TRAINING and rollout.router_replay
        samplings = tuple(
            Sampling(
                temperature, top_k, top_p, stop_ids, with_kept_ids=with_kept_ids, with_routes=with_routes
            )
            for temperature in temperatures
        )
        trainer_state = TrainerState(self.version, self.job.steps)
        jobs, pending = [], []
        for turn, (group, index) in enumerate(rows.items(), start=first_turn):
            ticket, sampler = next(self.tickets), turn % self.workers.samplers
            record = data.portable_record(index)
            worker = turn % self.pool.count
            jobs.append(GroupJob(ticket, record, purpose, group, samplings, sampler, worker, trainer_state))
            pending.append(Pending(ticket, index, self.version))
        self.pool.submit(jobs)
        return pending

    def is_finished(self, group: Pending) -> bool:
        return group.ticket in self.pool.finished

    def catch_up(self, groups: Collection[Pending]) -> None:
        """Learn which have finished while nobody asked. Ray actors take a few round trips to say so."""
        until = time.monotonic() + CATCH_UP_S
        self.pool.poll()
        while self.workers.ray and time.monotonic() < until and not all(map(self.is_finished, groups)):
            time.sleep(CATCH_UP_POLL_S)
            self.pool.poll()

    def wait(self, groups: Sequence[Pending], timer: Timer) -> list[Summary]:
        self.work_until(lambda: all(map(self.is_finished, groups)), timer)
        return self.take(groups, timer)

    def work_until(
        self, is_done: Callable[[], bool], timer: Timer, on_idle: Callable[[], None] = lambda: None
    ) -> None:
        """`on_idle` is called often, and may raise."""
        since = time.perf_counter()
        for was_sampling in self.backend.work(is_done):
            self.pool.poll()
            on_idle()
            now = time.perf_counter()
            timer.add("sample" if was_sampling else "reward", now - since)
            since = now

    def take_times(self, timer: Timer) -> RolloutTimes:
        return RolloutTimes(self.pool.take_times(timer.elapsed), self.backend.server_urls)

    def take(self, groups: Sequence[Pending], timer: Timer) -> list[Summary]:
        """The episodes of finished groups, by group and sample."""
        episodes = []
        for group in groups:
            for episode in self.pool.finished.pop(group.ticket):
                episode.index, episode.version = group.index, group.version
                episodes.append(episode)
        if REWARD_MODEL in self.workers.roles:
            with timer("reward_model"), self.paused():
                self._add_model_scores(scored(episodes))
        self.check_failures(episodes)
        return episodes

    def _add_model_scores(self, episodes: list[Summary]) -> None:
        inputs = [episode.reward_model_input for episode in episodes if episode.reward_model_input]
        request = Pass(Head("values", last_token_only=True), measure=last_value)
        for episode, numbers in zip(
            episodes, self.workers.forward(REWARD_MODEL, inputs, request), strict=True
        ):
            score = numbers["score"]
            if episode.reward is not None and math.isfinite(score):
                episode.reward += self.config.reward.model_weight * score
                episode.reward_metrics["model"] = score
            else:
                episode.reward, episode.reward_error = None, f"The reward model's score is {score}."

    def check_failures(self, episodes: list[Summary]) -> None:
        errors = Counter(episode.reward_error for episode in episodes if episode.reward is None)
        if errors.total() == len(episodes) or errors.total() > self.config.reward.max_failed * len(episodes):
            [(commonest, _)] = errors.most_common(1)
            row = next(episode.row for episode in episodes if episode.reward_error == commonest)
            raise RunError(
                f"The reward failed for {errors.total()} of {len(episodes)} episodes. For row {row}:\n{commonest}"
            )

    def validation(self) -> Iterator[list[Summary]]:
        rollout, rows = self.config.rollout, len(self.job.val)
        temperatures = [rollout.val_temperature] * rollout.val_samples
        rounds = math.ceil(rows * rollout.val_samples / VALIDATION_EPISODES)
        for indices in itertools.batched(range(rows), math.ceil(rows / rounds)):
            yield self.wait(
                self.submit(VALIDATION, {index: index for index in indices}, temperatures), Timer()
            )


def _start_pool(job: RlJob, workers: Workers) -> RolloutPool:
    config = job.config

    def start_here(index: int) -> RolloutHost:
        return LocalHost(
            RolloutWorker(config, job.encoder, job.user_code, job.banned_ids, job.reward_model_inputs)
        )

    def start_actor(index: int) -> RolloutHost:
        setup = RolloutSetup(
            config, workers.user_files, job.encoder.processor is not None, job.banned_ids, index
        )
        return RayHost(setup.build)

    if workers.ray is None:
        return RolloutPool(config, 1, start_here, workers, console.note)
    job.user_code.close()  # it was loaded to be checked, and each actor has its own
    count = worker_count(config, workers.samplers, workers.ray.cores())
    return RolloutPool(config, count, start_actor, workers, console.note)


def _start_backend(job: RlJob, workers: Workers, pool: RolloutPool, version: int) -> Backend:
    rollout = job.config.rollout
    if rollout.backend == "builtin":
        backend = Builtin(workers)
        backend.load_weights(version)
        return backend
    if rollout.shares_gpus and rollout.max_staleness and workers.hardware[0].device != "cpu":
        raise UserError(
            "Servers that share the GPUs cannot sample ahead. Set rollout.servers.placement=separate."
        )
    return Fleet(job.config, workers, pool, job.longest_episode, job.banned_ids, version, console.note)
