"""From scored episodes to updates of the critic and the actor. The ranks do all that has a value a token."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy

from archspan.algorithms import kl
from archspan.algorithms.covariance import COVARIANCE_LOSSES, select
from archspan.algorithms.distillation import TeacherTerm
from archspan.algorithms.losses import LOSSES
from archspan.algorithms.measures import Divergences, Numbers, SamplerKl
from archspan.algorithms.mismatch import mean_weight
from archspan.algorithms.objectives import PolicyObjective, ValueObjective
from archspan.algorithms.stored import ScoredBatch
from archspan.batch.summary import Summary, by_group, scored
from archspan.config.algorithm import TOKEN_BASELINES
from archspan.config.balancing import Balancing
from archspan.config.schema import Config, OptimConfig
from archspan.engine.protocol import Head
from archspan.errors import UserError
from archspan.trainer.job import RlJob
from archspan.trainer.logprob_guard import check_gap, policy_head
from archspan.trainer.metrics import Metrics, spread
from archspan.trainer.state import Progress
from archspan.trainer.timer import Timer
from archspan.trainer.updates import Updates
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from archspan.workers.roles import ACTOR, CRITIC, REFERENCE
from archspan.workers.whole_batch import compute_column, compute_number


class Algorithm:
    def __init__(self, job: RlJob, workers: Workers, progress: Progress, timer: Timer) -> None:
        self.job, self.config, self.settings = job, job.config, job.config.algorithm
        self.workers, self.progress, self.timer = workers, progress, timer
        self.head = policy_head(self.config.rollout)
        self.teacher = TeacherTerm(self.config.teacher) if self.config.teacher.teachers else None
        self.old_is_samplers = self.settings.old_logprobs == "sampler"
        self.importance = self.settings.importance
        if self.importance == "auto":
            differs = self.config.rollout.max_staleness or self.config.rollout.servers.quantization
            # A ratio to the sampler's log-probs corrects by itself, but `pg` has no ratio.
            is_corrected = self.old_is_samplers and self.settings.loss != "pg"
            self.importance = "token" if differs and not is_corrected else "none"
        # The actor's first pass over an episode, before any update, whether or not it has a backward pass.
        self.first_pass = Pass(
            self.head, ("ref_logprobs",), "old_logprobs", Divergences(self.settings.kl_estimator)
        )

    @property
    def kl_coef(self) -> float:
        if self.settings.kl_target:
            return self.settings.kl_coef * self.progress.kl_scale
        return self.settings.kl_coef

    def _kl_coef_in(self, place: str) -> float:
        return self.kl_coef if self.settings.kl_in == place else 0.0

    def prepare(self, episodes: Sequence[Summary], step: int) -> Metrics:
        """Give each scored episode its advantages, and all else that the losses read."""
        episodes = scored(episodes)
        if self.settings.kl_coef:
            self._add_reference_logprobs(episodes)
        if self._needs_all_old_logprobs:
            self._add_old_logprobs(episodes)
        if self.config.has_critic:
            self._forward("values", CRITIC, episodes, Pass(Head("values"), keep_as="old_values"))
        metrics = self._add_advantages(episodes)
        if not self._needs_all_old_logprobs:
            self._add_old_logprobs(self._outside_first_update(episodes, step))
        return metrics

    @property
    def _needs_all_old_logprobs(self) -> bool:
        """Whether something reads the trainer's before the first update."""
        weighs_baseline = self.settings.advantage in TOKEN_BASELINES and self.importance != "none"
        reads_them = self._kl_coef_in("reward") or weighs_baseline or self.settings.importance_normalize
        return bool(reads_them) and not self.old_is_samplers

    def _forward(self, phase: str, role: str, episodes: list[Summary], request: Pass) -> list[Numbers]:
        with self.timer(phase):
            return self.workers.forward(role, [episode.handle for episode in episodes], request)

    def _add_reference_logprobs(self, episodes: list[Summary]) -> None:
        if REFERENCE in self.workers.roles:
            role, head = REFERENCE, self.head
        else:
            role, head = ACTOR, replace(self.head, adapters=False)
        measure = SamplerKl(self.settings.kl_estimator) if self.old_is_samplers else None
        measured = self._forward(
            "reference", role, episodes, Pass(head, keep_as="ref_logprobs", measure=measure)
        )
        if measure:
            for episode, numbers in zip(episodes, measured, strict=True):
                episode.kl = numbers["kl"]

    def _add_old_logprobs(self, episodes: list[Summary]) -> None:
        if episodes:
            _note_divergences(episodes, self._forward("old_logprobs", ACTOR, episodes, self.first_pass))

    def _add_advantages(self, episodes: list[Summary]) -> Metrics:
        if self.config.is_teacher_alone:
            for episode in episodes:
                episode.handle.constants["advantages"] = 0.0
            return {}
        if self.settings.advantage in TOKEN_BASELINES:
            request = Pass(replace(self.head, output="score_norms"), keep_as="score_norms")
            self._forward("score_norms", ACTOR, episodes, request)
        kl_coef = self._kl_coef_in("reward")
        rewards = [episode.reward or 0.0 for episode in episodes]
        batch = ScoredBatch(
            handles=[episode.handle for episode in episodes],
            rewards=rewards,
            scores=[reward - kl_coef * episode.kl for reward, episode in zip(rewards, episodes, strict=True)],
            groups=[episode.group for episode in episodes],
            greedy_rewards=[episode.greedy_reward or 0.0 for episode in episodes]
            if self.config.has_greedy_baseline
            else None,
            kl_coef=kl_coef,
            kl_estimator=self.settings.kl_estimator,
            # The greedy baseline is a whole episode's score, so each token's return must be one too.
            turn_rewards=[] if self.config.has_greedy_baseline else _turn_rewards(episodes),
            reward_parts={key: _reward_part(episodes, key) for key in self.settings.gdpo_reward_keys},
            config=self.settings,
            importance="none" if self.old_is_samplers else self.importance,
        )
        with self.timer("advantages"):
            advantages = self.workers.add_advantages(batch)
        for episode, first, is_nonzero in zip(
            episodes, advantages.first.tolist(), advantages.is_nonzero.tolist(), strict=True
        ):
            episode.advantage, episode.has_advantage = first, is_nonzero
        metrics = spread("reward_with_kl", batch.scores) if kl_coef else {}
        return metrics | {
            "advantage/mean": advantages.mean,
            "advantage/min": advantages.min,
            "advantage/max": advantages.max,
        }

    def _outside_first_update(self, episodes: list[Summary], step: int) -> list[Summary]:
        """The episodes whose old log-probs need a pass of their own. The first update gives those of the rest."""
        active = with_gradient(self.config, episodes)
        first = set(next(self._minibatches(episodes, step)))
        # Once the sampler's are the old ones, later updates compare nothing.
        compared = first.intersection(active) if self.old_is_samplers else active
        if not compared or self._is_warming_up(step):  # the sampler is still checked
            return [min(episodes, key=lambda episode: episode.size.longest_sequence)]
        return [] if self.old_is_samplers else [episode for episode in active if episode not in first]

    def _is_warming_up(self, step: int) -> bool:
        return self.config.has_critic and step <= self.config.critic.warmup_steps

    def update(self, episodes: Sequence[Summary], step: int) -> Metrics:
        episodes, metrics = scored(episodes), Metrics()
        if self.config.has_critic:
            metrics |= self._update_critic(episodes, step)
        if not self._is_warming_up(step):
            metrics |= self._update_actor(episodes, step)
        compared = [episode for episode in episodes if episode.logprob_gap is not None]
        return metrics | self._check_gap(compared, step) | self._adapt_kl(compared, len(episodes))

    def _updates(self, role: str, optim: OptimConfig, step: int) -> Updates:
        aggregation, max_length = self.settings.aggregation, self.config.rollout.max_new_tokens
        return Updates(role, optim, self.job, self.workers, self.progress, step, aggregation, max_length)

    def _update_critic(self, episodes: list[Summary], step: int) -> Metrics:
        updates = self._updates(CRITIC, self.config.critic.optim, step)
        request = Pass(Head("values"), reads=("old_values", "value_targets"))
        for batch in self._minibatches(episodes, step):
            handles = [episode.handle for episode in batch]
            with self.timer(f"update_{CRITIC}"):
                updates.apply(handles, handles, request, ValueObjective(self.config.critic.clip))
        return updates.metrics()

    def _update_actor(self, episodes: list[Summary], step: int) -> Metrics:
        updates = self._updates(ACTOR, self.config.optim, step)
        objective = PolicyObjective(
            self.settings,
            self._kl_coef_in("loss"),
            self.importance,
            self._mean_weight(episodes),
            self.teacher,
        )
        for number, batch in enumerate(self._minibatches(episodes, step)):
            active = with_gradient(self.config, batch)
            reads: tuple[str, ...] = ("advantages", "ref_logprobs")
            if number and not self.old_is_samplers:  # in the first update, the ratio is exactly 1
                reads += ("old_logprobs",)
            if self.settings.loss in COVARIANCE_LOSSES:
                self._select_by_covariance(batch, "old_logprobs" in reads, (step, number))
                reads += ("selected",)
            is_first_pass = number == 0 and any(episode.logprob_gap is None for episode in active)
            request = replace(self.first_pass if is_first_pass else Pass(self.head), reads=reads)
            if self.teacher:
                head = replace(self.head, ids=self.teacher.ids)
                request = replace(request, head=head, reads=(*reads, *self.teacher.reads))
            with self.timer("update"):
                numbers = updates.apply(
                    [episode.handle for episode in batch],
                    [episode.handle for episode in active],
                    request,
                    objective,
                )
            if is_first_pass:
                _note_divergences(active, numbers)
        return updates.metrics()

    def _mean_weight(self, episodes: list[Summary]) -> float:
        if not self.settings.importance_normalize:
            return 1.0
        mean = partial(mean_weight, config=self.settings, level=self.importance)
        handles = [episode.handle for episode in episodes]
        return compute_number(self.workers, handles, ("old_logprobs", "rollout_logprobs"), mean)

    def _select_by_covariance(self, batch: list[Summary], has_old: bool, update: tuple[int, int]) -> None:
        """From the log-probs of the whole update, under the weights that it starts from."""
        self._forward("covariance", ACTOR, batch, Pass(self.head, keep_as="logprobs"))
        reads = ["logprobs", "advantages", "rollout_logprobs"]
        if has_old:
            reads.append("old_logprobs")
        choose = partial(select, config=self.settings, seed=(self.config.trainer.seed, *update))
        compute_column(self.workers, [episode.handle for episode in batch], reads, choose, "selected")

    def _minibatches(self, episodes: list[Summary], step: int) -> Iterator[list[Summary]]:
        """Whole groups. Passes after the first take them in a new order."""
        groups, trainer = by_group(episodes), self.config.trainer
        for epoch in range(trainer.epochs_per_step):
            order = numpy.arange(len(groups))
            if epoch:
                numpy.random.RandomState([trainer.seed, step, epoch]).shuffle(order)
            for part in numpy.array_split(order, min(trainer.updates_per_step, len(groups))):
                yield [episode for index in part for episode in groups[index]]

    def _check_gap(self, compared: list[Summary], step: int) -> Metrics:
        """Compare the sampler with the trainer, on the weights that the step started from."""
        if fresh := [episode for episode in compared if episode.version == step - 1]:
            check_gap(_mean_gap(fresh), step, self.config)
        return {"rollout/logprob_gap": _mean_gap(compared)}

    def _adapt_kl(self, compared: list[Summary], episodes: int) -> Metrics:
        settings = self.settings
        if not settings.kl_coef:
            return {}
        measured = sum(episode.kl for episode in compared) / _trained_tokens(compared)
        metrics = {"actor/kl": measured, "actor/kl_coef": self.kl_coef}
        if settings.kl_target:
            self.progress.kl_scale = kl.adapt(
                self.progress.kl_scale, measured, settings.kl_target, episodes, settings.kl_horizon
            )
        return metrics


def with_gradient(config: Config, episodes: Sequence[Summary]) -> list[Summary]:
    settings = config.algorithm
    has_other_terms = (
        settings.entropy_coef
        or (settings.kl_coef and settings.kl_in == "loss")
        or settings.loss in COVARIANCE_LOSSES  # every token has a covariance
        or settings.loss not in LOSSES  # a user's loss may have any
        or Balancing.from_settings(config.engine.megatron).is_on
        or config.teacher.teachers
    )
    return [episode for episode in episodes if has_other_terms or episode.has_advantage]


def _turn_rewards(episodes: list[Summary]) -> list[tuple[int, int, float]]:
    return [
        (number, index, value)
        for number, episode in enumerate(episodes)
        for index, value in episode.turn_rewards
    ]


def _reward_part(episodes: list[Summary], key: str) -> list[float]:
    parts = []
    for episode in episodes:
        given = {"score": episode.reward or 0.0} | episode.reward_metrics
        if key not in given:
            raise UserError(
                f"algorithm.gdpo_reward_keys names `{key}`, which the reward did not give for row {episode.row}. "
                f"It gave: {', '.join(given)}."
            )
        parts.append(given[key])
    return parts


def _note_divergences(episodes: list[Summary], measured: list[Numbers]) -> None:
    for episode, numbers in zip(episodes, measured, strict=True):
        episode.logprob_gap, episode.kl = numbers["logprob_gap"], numbers.get("kl", 0.0)


def _trained_tokens(episodes: list[Summary]) -> int:
    return sum(episode.size.trained_tokens for episode in episodes)


def _mean_gap(episodes: list[Summary]) -> float:
    return sum(episode.logprob_gap or 0.0 for episode in episodes) / _trained_tokens(episodes)
