"""Writes a run's metrics and episodes in a thread of its own, in order, so that the loop never waits for them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

from archspan.batch.summary import Summary, by_group
from archspan.data.dataset import Dataset
from archspan.rollout.records import GroupRecords, group_records
from archspan.trainer import console
from archspan.trainer.episode_file import EpisodeFile
from archspan.trainer.job import Job
from archspan.trainer.metrics import Metrics
from archspan.trainer.run_folder import RunFolder
from archspan.trainer.trackers import Trackers
from archspan.types import JsonObject
from archspan.workers.executor import RankLost
from archspan.workers.rollout_pool import RolloutPool

MetricNames = Callable[[Metrics], Metrics]  # gives further metrics to log, from a step's own


class Recorder:
    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        trackers: Trackers,
        show_step: Callable[[int], None],
        more_metrics: MetricNames | None,
    ) -> None:
        self.job, self.folder, self.trackers = job, folder, trackers
        self.show_step, self.more_metrics = show_step, more_metrics
        self.thread = ThreadPoolExecutor(1, "recorder")
        self.pool: RolloutPool | None = None
        self.failure: Exception | None = None  # the first that `check` has yet to raise
        self.lost: RankLost | None = None

    @contextmanager
    def using(self, pool: RolloutPool) -> Iterator[None]:
        """Its workers turn episodes into text, so all that is written before the context ends."""
        self.pool = pool
        try:
            yield
        finally:
            wait([self.written()])

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        metrics = {"step": step} | metrics
        if self.more_metrics:
            metrics |= self.more_metrics(metrics)
        self._later(partial(self.folder.add_metrics, metrics))
        self.trackers.log(metrics)
        console.note(console.step_line(metrics, self.job.steps))
        self.show_step(step)

    def extend_metrics(self, step: int, metrics: Metrics) -> None:
        """Of the last step that was added."""
        metrics = {"step": step} | metrics
        self._later(partial(self.folder.extend_metrics, metrics))
        self.trackers.log(metrics)

    def add_timeline(self, step: int, make: Callable[[], JsonObject]) -> None:
        self._later(lambda: self.folder.add_timeline(step, make()))

    def add_rollouts(self, step: int, episodes: Sequence[Summary]) -> None:
        if limit := self.job.config.trainer.saved_episodes:
            with self.episode_file("rollouts", step, self.job.train) as write:
                write(_sample_of_groups(episodes, limit, self.job.config.trainer.seed))

    @contextmanager
    def episode_file(
        self, kind: str, step: int, data: Dataset
    ) -> Iterator[Callable[[Sequence[Summary]], None]]:
        """The file gets its name only if the block succeeds."""
        file = EpisodeFile(self.folder.path, kind, step)
        self._later(file.begin)
        yield lambda episodes: self._later(partial(file.append, self._records(data, episodes)))
        self._later(file.commit)

    def _records(self, data: Dataset, episodes: Sequence[Summary]) -> Iterator[GroupRecords]:
        assert self.pool is not None
        groups = [(data.portable_record(group[0].index), group) for group in by_group(episodes)]
        for (record, group), records in zip(groups, self.pool.records(groups), strict=True):
            yield records or group_records(record, group, self.job.encoder)

    def _later(self, write: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                write()
            except RankLost as error:
                self.failure = self.lost = error
            except Exception as error:
                self.failure = self.failure or error

        self.thread.submit(attempt)

    def check(self) -> None:
        """Raise what went wrong in the background, once."""
        if failure := self.failure:
            self.failure = None
            raise failure

    def written(self) -> Future[None]:
        """Done when all records so far are durable, or cannot be written. It fails if their episodes were lost."""

        def confirm() -> None:
            if self.lost:
                raise self.lost

        return self.thread.submit(confirm)

    def close(self) -> None:
        self.thread.shutdown()


def _sample_of_groups(episodes: Sequence[Summary], limit: int, seed: int) -> list[Summary]:
    """Whole ones, in their order. They are drawn by a hash of the row, so that a prompt can be followed over time."""

    def lot(group: list[Summary]) -> bytes:
        return hashlib.sha256(f"{seed} {group[0].row}".encode()).digest()

    groups, kept, count = by_group(episodes), set(), 0
    for group in sorted(groups, key=lot):
        count += len(group)
        if count > limit:
            break
        kept.add(group[0].group)
    return [episode for group in groups if group[0].group in kept for episode in group]
