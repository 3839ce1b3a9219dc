"""Gives each step its episodes. Sampling runs `max_staleness` batches ahead; with none, it is synchronous."""

from collections import deque

from archspan.batch.episode import Episode, by_group
from archspan.errors import UserError, suggest
from archspan.trainer import console
from archspan.trainer.collector import TRAINING, Collector, Pending
from archspan.trainer.job import RlJob
from archspan.trainer.logprob_guard import check_gap, probe_gaps
from archspan.trainer.metrics import Metrics, Scores, episode_metrics, lower_floors
from archspan.trainer.run import Run
from archspan.workers.group import Workers


class Rollout(Collector):
    def __init__(self, job: RlJob, workers: Workers, run: Run) -> None:
        super().__init__(job, workers, run.progress.step)
        self.run = run
        # Only batches that were trained on count as consumed, so a resumed run samples the others again.
        self.in_flight: deque[Pending] = deque()
        self.reported_failure = False
        self.longest: Episode | None = None  # of the last step

    def collect(self, step: int) -> tuple[list[Episode], Metrics]:
        if self.in_flight:  # this step's batch was begun under older weights
            self._probe_sampler(step)
        algorithm, wanted = self.config.algorithm, self.config.trainer.prompts_per_step
        groups: list[list[Episode]] = []
        sampled = []
        for _ in range(algorithm.max_sampling_rounds if algorithm.dynamic_sampling else 1):
            sampled.append(self._next_batch(step))
            groups += filter(self._is_kept, by_group(sampled[-1]))
            if len(groups) >= wanted:
                break
        self.backend.make_room()
        episodes = [episode for group in groups[:wanted] for episode in group] or sampled[-1]
        metrics = episode_metrics([episode for batch in sampled for episode in batch])
        metrics["rollout/staleness"] = max(self.version - episode.version for episode in episodes)
        if algorithm.dynamic_sampling:
            metrics |= {"rollout/rounds": len(sampled), "rollout/kept_groups": min(len(groups), wanted)}
        self.longest = max(episodes, key=lambda episode: len(episode.prompt.ids) + len(episode.response_ids))
        return episodes, metrics

    def _probe_sampler(self, step: int) -> None:
        assert self.longest is not None
        with self.run.timer("probe"):
            gaps = probe_gaps(
                self.longest, self.backend, self.workers, self.config, self.job.encoder.stop_ids
            )
        check_gap(gaps, step, self.config)

    def _next_batch(self, step: int) -> list[Episode]:
        run, rollout, count = self.run, self.config.rollout, self.config.trainer.prompts_per_step
        needs_greedy = self.config.algorithm.advantage == "remax"
        temperatures = [rollout.temperature] * rollout.samples_per_prompt + [0.0] * needs_greedy
        with run.timer("data"):
            while len(self.in_flight) <= min(rollout.max_staleness, self.job.steps - step):
                first = run.progress.position + count * len(self.in_flight)
                prompts = {
                    first + n: self.job.train.prompt(index) for n, index in enumerate(self.job.rows_at(first))
                }
                self.in_flight.append(self.submit(prompts, TRAINING, temperatures))
        episodes = self.wait(self.in_flight.popleft(), run.timer, run.signals.raise_if_received)
        run.progress.position += count
        self._report_first_failure(episodes)
        lower_floors(run.progress.floors, episodes)
        for episode in episodes:
            self._penalise_length(episode)
        if needs_greedy:
            self._check_failures(episodes := _with_greedy_baselines(episodes))
        return episodes

    def _report_first_failure(self, episodes: list[Episode]) -> None:
        failed = next((episode for episode in episodes if episode.reward is None), None)
        if failed and not self.reported_failure:
            self.reported_failure = True
            console.note(
                f"The reward failed for row {failed.prompt.row}. Such episodes are left out, and counted in "
                f"reward/failed.\n{failed.reward_error}"
            )

    def _penalise_length(self, episode: Episode) -> None:
        """DAPO's soft limit (Yu et al. 2025)."""
        algorithm = self.config.algorithm
        if algorithm.overlong_buffer and episode.reward is not None:
            excess = len(episode.response_ids) - (
                self.config.rollout.max_new_tokens - algorithm.overlong_buffer
            )
            penalty = algorithm.overlong_penalty * max(0, excess) / algorithm.overlong_buffer
            episode.reward_metrics.setdefault("score", episode.reward)
            episode.reward -= penalty

    def _is_kept(self, group: list[Episode]) -> bool:
        key = self.config.algorithm.dynamic_sampling
        if key is None:
            return True
        values = [{"score": e.reward} | e.reward_metrics for e in group if e.reward is not None]
        if lacking := [numbers for numbers in values if key not in numbers]:
            raise UserError(
                f"algorithm.dynamic_sampling: the reward gives no {key}. {suggest(key, lacking[0])}"
            )
        return len({numbers[key] for numbers in values}) > 1

    def load_weights(self, version: int) -> None:
        with self.run.timer("sync"):
            self.backend.load_weights()
        self.version = version

    def validate(self, step: int) -> Metrics:
        scores = Scores(
            self.config.rollout.val_samples, self.job.val.overlong_by_source, self.run.progress.floors
        )
        with self.run.folder.episode_file("validation", step) as write:
            for episodes in self.validation():
                scores.add(episodes)
                write(episodes)
        self._rescore_best(step, scores)
        return scores.metrics()

    def _rescore_best(self, step: int, scores: Scores) -> None:
        """The best validation so far and this one are compared with their unscored samples at the same floor."""
        progress, floor = self.run.progress, scores.floors["reward"]
        best = str(progress.best_step)
        shares = {str(step): scores.unscored_share()}
        if progress.best_score is not None and best in progress.unscored_shares:
            shares[best] = progress.unscored_shares[best]
            progress.best_score += shares[best] * (floor - progress.best_score_floor)
        progress.unscored_shares, progress.best_score_floor = shares, floor


def _with_greedy_baselines(episodes: list[Episode]) -> list[Episode]:
    """Each group's last episode is its greedy one, which is not trained on."""
    for *sampled, greedy in by_group(episodes):
        for episode in sampled:
            episode.greedy_reward = greedy.reward
            if greedy.reward is None:
                episode.reward, episode.reward_error = None, greedy.reward_error
    return [episode for group in by_group(episodes) for episode in group[:-1]]
