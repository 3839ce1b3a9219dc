"""Waits for scored episodes, for training and validation alike."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from typing import Self

from archspan.batch.episode import Episode, Prompt
from archspan.errors import RunError, UserError
from archspan.rollout.backend import Backend, Builtin
from archspan.rollout.request import Completion, Request, Sampling
from archspan.rollout.runner import Runner
from archspan.rollout.servers.client import Client
from archspan.rollout.servers.fleet import Fleet
from archspan.trainer import console
from archspan.trainer.job import RlJob
from archspan.trainer.timer import Timer
from archspan.workers.group import Workers

TRAINING, VALIDATION = 0, 1  # in a seed
VALIDATION_EPISODES = 2048  # at a time
POLL_S = 0.002


@dataclass(frozen=True)
class Pending:
    future: Future[list[Episode]]
    places: list[tuple[int, int]]  # each episode's group and sample
    version: int


class Collector:
    def __init__(self, job: RlJob, workers: Workers, version: int = 0) -> None:
        self.job, self.config, self.workers, self.version = job, job.config, workers, version
        self.backend = _backend(job, workers)
        self.runner = Runner(job.config.rollout, self.backend, job.encoder, job.agents, job.rewards)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.events.close()
        self.backend.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Servers that share the trainer's GPUs sleep meanwhile."""
        self.backend.make_room()
        yield
        self.workers.yield_to_servers()
        self.backend.resume()

    def submit(self, prompts: dict[int, Prompt], purpose: int, temperatures: Sequence[float]) -> Pending:
        """A group for each prompt, under its number, with one sample at each temperature."""
        rollout, seed, stop_ids = self.config.rollout, self.config.trainer.seed, self.job.encoder.stop_ids
        truncation = (
            (rollout.top_k, rollout.top_p) if purpose == TRAINING else (rollout.val_top_k, rollout.val_top_p)
        )
        requests = {}
        for temperature in dict.fromkeys(temperatures):  # the sampler batches neighbours that are alike
            sampling = Sampling(temperature, *truncation, stop_ids)
            for group, prompt in prompts.items():
                for sample in (n for n, own in enumerate(temperatures) if own == temperature):
                    seeds = (seed, purpose, group, prompt.row, sample)
                    requests[group, sample] = Request(
                        prompt,
                        sampling,
                        rollout.max_new_tokens,
                        rollout.min_new_tokens,
                        seeds,
                        (purpose, group),
                    )
        return Pending(self.runner.submit(list(requests.values())), list(requests), self.version)

    def wait(
        self, pending: Pending, timer: Timer, on_idle: Callable[[], None] = lambda: None
    ) -> list[Episode]:
        """The episodes, by group and sample. `on_idle` is called often, and may raise."""
        checked = time.monotonic()
        while True:
            with timer("sample" if self.backend.busy else "reward"):
                for _ in self.backend.work():
                    on_idle()
                if wait([pending.future], POLL_S).done:
                    break
                on_idle()
                if time.monotonic() > checked + 1:
                    self.runner.check_alive()
                    checked = time.monotonic()
        episodes = pending.future.result()
        for episode, place in zip(episodes, pending.places, strict=True):
            (episode.group, episode.sample), episode.version = place, pending.version
        episodes.sort(key=lambda episode: (episode.group, episode.sample))
        if self.job.reward_model:
            with timer("reward_model"), self.paused():
                self.job.reward_model.add_scores(episodes, self.workers)
        self._check_failures(episodes)
        return episodes

    def _check_failures(self, episodes: list[Episode]) -> None:
        errors = Counter(episode.reward_error for episode in episodes if episode.reward is None)
        if errors.total() == len(episodes) or errors.total() > self.config.reward.max_failed * len(episodes):
            [(commonest, _)] = errors.most_common(1)
            row = next(episode.prompt.row for episode in episodes if episode.reward_error == commonest)
            raise RunError(
                f"The reward failed for {errors.total()} of {len(episodes)} episodes. For row {row}:\n{commonest}"
            )

    def validation(self) -> Iterator[list[Episode]]:
        rollout, data = self.config.rollout, self.job.val
        temperatures = [rollout.val_temperature] * rollout.val_samples
        rounds = -(-len(data) * rollout.val_samples // VALIDATION_EPISODES)
        for indices in batched(range(len(data)), -(-len(data) // rounds)):
            yield self.wait(
                self.submit({n: data.prompt(n) for n in indices}, VALIDATION, temperatures), Timer()
            )


class _Servers(Fleet):
    """With one client, in this process."""

    def __init__(self, job: RlJob, workers: Workers) -> None:
        self.client = Client(job.config.rollout.backend, job.banned_ids)
        super().__init__(job.config, workers, self.client, job.longest_episode, job.banned_ids, console.note)

    async def generate(self, request: Request) -> Completion:
        return await self.client.generate(request)

    @property
    def busy(self) -> bool:
        return self.client.waiting > 0


def _backend(job: RlJob, workers: Workers) -> Backend:
    rollout = job.config.rollout
    if rollout.backend != "builtin":
        if rollout.shares_gpus and rollout.max_staleness and workers.hardware[0].device != "cpu":
            raise UserError(
                "Servers that share the GPUs cannot sample ahead. Set rollout.servers.placement=separate."
            )
        return _Servers(job, workers)
    backend = Builtin(workers)
    backend.load_weights()
    return backend
