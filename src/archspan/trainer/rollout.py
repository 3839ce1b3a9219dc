"""Gives each step its episodes. Sampling runs up to `max_staleness` steps ahead; with 0, it is synchronous."""

import itertools
from collections.abc import Callable
from numbers import Real

import numpy

from archspan.batch.summary import Summary, by_group, scored
from archspan.errors import UserError, suggest
from archspan.trainer import console
from archspan.trainer.collector import TRAINING, Collector, Pending
from archspan.trainer.groups import groups_of
from archspan.trainer.logprob_guard import probe_sampler
from archspan.trainer.lookahead import Lookahead
from archspan.trainer.metrics import Metrics, episode_metrics, lower_floors, source_metrics, without_rewards
from archspan.trainer.row_order import RowOrder
from archspan.trainer.state import Progress
from archspan.trainer.timer import Timer


class Rollout:
    def __init__(
        self, collector: Collector, progress: Progress, timer: Timer, on_idle: Callable[[], None]
    ) -> None:
        """`on_idle` is called often while episodes are awaited, and may raise."""
        self.collector, self.job, self.config = collector, collector.job, collector.config
        self.progress, self.timer, self.on_idle = progress, timer, on_idle
        self.lookahead = Lookahead(
            self.config.trainer.prompts_per_step, self.config.rollout.max_staleness, self.job.steps
        )
        # Only groups that a step took count as consumed, so a resumed run samples the others again.
        self.places = progress.unconsumed()
        self.order = RowOrder(self.job, progress)
        self.in_flight: dict[int, Pending] = {}  # by place
        self.has_reported_failure = False
        self.longest: Summary | None = None  # of the last step

    def collect(self, step: int) -> tuple[list[Summary], Metrics]:
        """There are no episodes if the user's filter has passed none."""
        if self.in_flight and self.longest:  # this step may get only groups begun under older weights
            with self.timer("probe"):
                probe_sampler(self.longest, step, self.job, self.collector.backend, self.collector.workers)
        algorithm, wanted = self.config.algorithm, self.config.trainer.prompts_per_step
        refills = algorithm.dynamic_sampling or self.job.hooks.filter
        rounds = 0
        sampled: list[Summary] = []
        kept: list[list[Summary]] = []
        while len(kept) < wanted and rounds < (algorithm.max_sampling_rounds if refills else 1):
            batch = self._next_batch(step)
            rounds += 1
            sampled += batch
            passed = list(filter(self._passes_filter, by_group(batch)))
            kept += filter(self._differs, passed)
        episodes = [episode for group in kept[:wanted] or passed for episode in group]
        metrics = episode_metrics(sampled)
        if len(self.job.train.indices_by_source) > 1:
            metrics |= source_metrics(sampled)
        if not self.config.has_reward:
            metrics = without_rewards(metrics)
        if refills:
            metrics |= {"rollout/rounds": rounds, "rollout/kept_groups": min(len(kept), wanted)}
        if not episodes:
            console.note(
                f"trainer.group_filter left step {step} no group in {rounds} rounds. It makes no update."
            )
            return [], metrics
        metrics["rollout/staleness"] = max(self.collector.version - episode.version for episode in episodes)
        self.longest = max(episodes, key=lambda episode: episode.size.longest_sequence)
        return episodes, metrics

    def _next_batch(self, step: int) -> list[Summary]:
        collector, lookahead = self.collector, self.lookahead
        with self.timer("data"):
            if self.config.rollout.max_staleness > 1:  # or there is no choice in how many to start
                collector.catch_up(self.in_flight.values())
            if count := lookahead.wanted(step, self._finished()):
                self._submit(step, count)
        collector.work_until(
            lambda: lookahead.choose(step, self._finished()) is not None, self.timer, self.on_idle
        )
        places = lookahead.choose(step, self._finished())
        assert places is not None
        lookahead.take(step, places)
        episodes = collector.take([self.in_flight.pop(place) for place in places], self.timer)
        self._report_first_failure(episodes)
        lower_floors(self.progress.floors, episodes)
        for episode in episodes:
            self._penalise_length(episode)
        if self.config.has_greedy_baseline:
            episodes = _with_greedy_baselines(episodes)
            self.collector.check_failures(episodes)
        self.order.finish(places, groups_of(episodes) if self.order.sampler else ())
        return episodes

    def _finished(self) -> list[int]:
        return [place for place, group in self.in_flight.items() if self.collector.is_finished(group)]

    def _submit(self, step: int, count: int) -> None:
        """A group's number is its row's place in the run."""
        rollout = self.config.rollout
        temperatures = [rollout.temperature] * rollout.samples_per_prompt
        if self.config.has_greedy_baseline:
            temperatures.append(0.0)
        places = list(itertools.islice(self.places, count))
        rows = dict(zip(places, self.order.rows(places, step), strict=True))
        # Batches that are in flight together must not all begin at the first sampler.
        first_turn = places[0] if rollout.max_staleness else 0
        groups = self.collector.submit(TRAINING, rows, temperatures, first_turn)
        self.in_flight.update(zip(places, groups, strict=True))
        self.lookahead.start(step, places)

    def _report_first_failure(self, episodes: list[Summary]) -> None:
        failed = next((episode for episode in episodes if episode.reward is None), None)
        if failed and not self.has_reported_failure:
            self.has_reported_failure = True
            console.note(
                f"The reward failed for row {failed.row}. Such episodes are left out, and counted in "
                f"reward/failed.\n{failed.reward_error}"
            )

    def _penalise_length(self, episode: Summary) -> None:
        if self.config.algorithm.overlong_buffer and episode.reward is not None:
            episode.reward_metrics.setdefault("score", episode.reward)
            episode.reward -= self.config.length_penalty(episode.size.response_tokens)

    def _passes_filter(self, episodes: list[Summary]) -> bool:
        hook = self.job.hooks.filter
        if hook is None:
            return True
        if not scored(episodes):
            return False
        [group] = groups_of(episodes)
        verdict = hook.call("__call__", group)
        if not isinstance(verdict, Real | numpy.bool_):
            raise UserError(
                f"{hook.name} must return True to keep a group, or False, and gave {verdict!r:.60}."
            )
        return bool(verdict)

    def _differs(self, group: list[Summary]) -> bool:
        key = self.config.algorithm.dynamic_sampling
        if key is None:
            return True
        values = [{"score": episode.reward} | episode.reward_metrics for episode in scored(group)]
        if lacking := [numbers for numbers in values if key not in numbers]:
            raise UserError(
                f"algorithm.dynamic_sampling: the reward gives no {key}. {suggest(key, lacking[0])}"
            )
        return len({numbers[key] for numbers in values}) > 1


def _with_greedy_baselines(episodes: list[Summary]) -> list[Summary]:
    """Each group's last episode is its greedy one, which is not trained on."""
    kept = []
    for *sampled, greedy in by_group(episodes):
        for episode in sampled:
            episode.greedy_reward = greedy.reward
            if greedy.reward is None:
                episode.reward, episode.reward_error = None, greedy.reward_error
        kept += sampled
    return kept
