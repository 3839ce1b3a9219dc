"""From scored episodes to updates of the critic and the actor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy
import torch
from torch import Tensor

from archspan.algorithms import kl
from archspan.algorithms.advantages import Rollouts
from archspan.algorithms.estimation import estimate
from archspan.algorithms.losses import LOSSES
from archspan.algorithms.objectives import PolicyObjective, ValueObjective
from archspan.batch.episode import Episode, by_group
from archspan.config.schema import Config
from archspan.engine.protocol import Head
from archspan.trainer.logprob_guard import check_gap
from archspan.trainer.metrics import Metrics, spread
from archspan.trainer.run import Run
from archspan.trainer.updates import Updates
from archspan.workers.group import Workers
from archspan.workers.roles import ACTOR, CRITIC, REFERENCE


class Algorithm:
    def __init__(self, config: Config, workers: Workers, run: Run) -> None:
        self.config, self.settings, self.workers, self.run = config, config.algorithm, workers, run
        self.head = Head(temperature=config.rollout.temperature)
        self.importance = self.settings.importance
        if self.importance == "auto":
            self.importance = "token" if config.rollout.max_staleness else "none"

    @property
    def kl_coef(self) -> float:
        return self.settings.kl_coef * (self.run.progress.kl_scale if self.settings.kl_target else 1)

    def prepare(self, episodes: Sequence[Episode]) -> Metrics:
        """Give each scored episode its advantages, and all else that the losses read."""
        scored, settings, metrics = _scored(episodes), self.settings, Metrics()
        rewards = [torch.zeros(len(e.response_ids), dtype=torch.float64) for e in scored]
        for episode, own in zip(scored, rewards, strict=True):
            own[-1] = episode.reward or 0.0
        if settings.kl_coef:
            role, head = (
                (ACTOR, replace(self.head, adapters=False))
                if REFERENCE not in self.workers.roles
                else (REFERENCE, self.head)
            )
            self._annotate(scored, "ref_logprobs", "reference", role, head)
        if settings.kl_coef and settings.kl_in == "reward":
            self._annotate(scored, "old_logprobs", "old_logprobs", ACTOR, self.head)
            penalties = [self._kl(episode, "old_logprobs") for episode in scored]
            rewards = [own - self.kl_coef * penalty for own, penalty in zip(rewards, penalties, strict=True)]
            metrics |= spread("reward_with_kl", [own.sum().item() for own in rewards])
        if self.config.has_critic:
            self._annotate(scored, "old_values", "values", CRITIC, Head("values"))

        advantages = estimate(_rollouts(scored, rewards), settings)
        if advantages.per_episode is not None:
            for episode, advantage in zip(scored, advantages.per_episode, strict=True):
                episode.per_token["advantages"] = advantage * _mask(episode)
        _split(scored, "advantages", advantages.per_token)
        _split(scored, "value_targets", advantages.value_targets)

        if "old_logprobs" not in scored[0].per_token:
            self._annotate(self._scored_ahead(scored), "old_logprobs", "old_logprobs", ACTOR, self.head)
        return metrics | {f"advantage/{name}": getattr(advantages, name) for name in ("mean", "min", "max")}

    def _scored_ahead(self, scored: list[Episode]) -> list[Episode]:
        """The episodes whose old log-probs need a pass of their own. The first update gives those of the rest."""
        first = set(next(self._minibatches(scored, 0)))
        active = list(filter(self._has_gradient, scored))
        if not active or self._is_warming_up(self.run.progress.step + 1):  # the sampler is still checked
            return [min(scored, key=lambda episode: len(episode.prompt.ids) + len(episode.response_ids))]
        return [episode for episode in active if episode not in first]

    def _is_warming_up(self, step: int) -> bool:
        return self.config.has_critic and step <= self.config.critic.warmup_steps

    def _annotate(self, episodes: list[Episode], name: str, phase: str, role: str, head: Head) -> None:
        if episodes:
            with self.run.timer(phase):
                for episode, output in zip(episodes, self.workers.forward(role, episodes, head), strict=True):
                    episode.per_token[name] = output[head.output].flatten().numpy()

    def _kl(self, episode: Episode, name: str) -> Tensor:
        own = {key: torch.tensor(episode.per_token[key]) for key in (name, "ref_logprobs")}
        return kl.estimate(own[name], own["ref_logprobs"], self.settings.kl_estimator) * _mask(episode)

    def _has_gradient(self, episode: Episode) -> bool:
        """A user's loss may have terms of its own, so under it every episode counts."""
        settings = self.settings
        beyond_advantage = (
            settings.entropy_coef
            or (settings.kl_coef and settings.kl_in == "loss")
            or settings.loss not in LOSSES
        )
        return bool(
            beyond_advantage
            or any(name.endswith("_loss_coeff") for name in self.config.engine.megatron)
            or episode.per_token["advantages"].any()
        )

    def update(self, episodes: Sequence[Episode], step: int) -> Metrics:
        config, scored, metrics = self.config, _scored(episodes), Metrics()
        limit = config.rollout.max_new_tokens
        if config.has_critic:
            critic = Updates(
                CRITIC, config.critic.optim, self.workers, self.run, step, self.settings.aggregation, limit
            )
            for batch in self._minibatches(scored, step):
                inputs = [_for_critic(episode) for episode in batch]
                critic.apply(inputs, inputs, Head("values"), ValueObjective(config.critic.clip))
            metrics |= critic.metrics()

        if not self._is_warming_up(step):
            objective = PolicyObjective(
                self.settings, self.kl_coef * (self.settings.kl_in == "loss"), self.importance
            )
            actor = Updates(
                ACTOR, config.optim, self.workers, self.run, step, self.settings.aggregation, limit
            )
            for batch in self._minibatches(scored, step):
                active = list(filter(self._has_gradient, batch))
                for episode, output in zip(
                    active, actor.apply(batch, active, self.head, objective), strict=True
                ):
                    episode.per_token.setdefault("old_logprobs", output["logprobs"].numpy())
            metrics |= actor.metrics()
        return metrics | self._check_gap(scored, step) | self._adapt_kl(scored)

    def _minibatches(self, scored: list[Episode], step: int) -> Iterator[list[Episode]]:
        """Whole groups. Passes after the first take them in a new order."""
        groups, trainer = by_group(scored), self.config.trainer
        for epoch in range(trainer.epochs_per_step):
            order = numpy.arange(len(groups))
            if epoch:
                numpy.random.RandomState([trainer.seed, step, epoch]).shuffle(order)
            for part in numpy.array_split(order, min(trainer.updates_per_step, len(groups))):
                yield [episode for index in part for episode in groups[index]]

    def _check_gap(self, scored: list[Episode], step: int) -> Metrics:
        """Compare the sampler with the trainer, on the weights that the step started from."""
        compared = [episode for episode in scored if "old_logprobs" in episode.per_token]
        gaps = [
            torch.tensor(e.per_token["old_logprobs"] - e.per_token["rollout_logprobs"]).abs()[_mask(e) > 0]
            for e in compared
        ]
        fresh = [gap for gap, episode in zip(gaps, compared, strict=True) if episode.version == step - 1]
        check_gap(fresh, step, self.config)
        return {"rollout/logprob_gap": torch.cat(gaps).mean().item()}

    def _adapt_kl(self, scored: list[Episode]) -> Metrics:
        settings, compared = (
            self.settings,
            [episode for episode in scored if "old_logprobs" in episode.per_token],
        )
        if not settings.kl_coef:
            return {}
        measured = sum(self._kl(e, "old_logprobs").sum().item() for e in compared) / sum(
            int(e.response_mask.sum()) for e in compared
        )
        metrics = {"actor/kl": measured, "actor/kl_coef": self.kl_coef}
        if settings.kl_target:
            progress = self.run.progress
            progress.kl_scale = kl.adapt(
                progress.kl_scale, measured, settings.kl_target, len(scored), settings.kl_horizon
            )
        return metrics


def _scored(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.reward is not None]


def _for_critic(episode: Episode) -> Episode:
    """Without the actor's columns, which only some episodes have before its first update."""
    return replace(
        episode, per_token={name: episode.per_token[name] for name in ("old_values", "value_targets")}
    )


def _mask(episode: Episode) -> Tensor:
    return torch.tensor(episode.response_mask).long()


def _rollouts(episodes: list[Episode], rewards: list[Tensor]) -> Rollouts:
    first = episodes[0]
    return Rollouts(
        scores=torch.stack([row.sum() for row in rewards]),
        lengths=torch.tensor([len(row) for row in rewards]),
        trained_tokens=torch.stack([_mask(episode).sum() for episode in episodes]),
        groups=torch.tensor([episode.group for episode in episodes]),
        greedy_scores=None
        if first.greedy_reward is None
        else torch.tensor([e.greedy_reward for e in episodes], dtype=torch.float64),
        load_rewards=lambda: torch.cat(rewards),
        load_mask=lambda: torch.cat([_mask(episode) for episode in episodes]),
        load_values=(lambda: torch.cat([torch.as_tensor(e.per_token["old_values"]) for e in episodes]))
        if "old_values" in first.per_token
        else None,
    )


def _split(episodes: list[Episode], name: str, flat: Tensor | None) -> None:
    if flat is not None:
        for episode, row in zip(episodes, flat.split([len(e.response_ids) for e in episodes]), strict=True):
            episode.per_token[name] = row.clone()
