"""The ways to divide GPUs between the actor and its samplers, and the samplers that each allows."""

from collections.abc import Iterator
from typing import NamedTuple

from archspan.config.layout import Layout
from archspan.config.schema import Config, RunConfig
from archspan.planning import space
from archspan.planning.estimate import Phases
from archspan.planning.overrides import Settings, layout_settings
from archspan.planning.problem import Problem
from archspan.workers.roles import ACTOR

WORTHWHILE = 0.99  # a choice that takes more memory or more copying must cut the time to this share
TRAINER_SHARES = (7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4, 1 / 8)  # of the GPUs, beside separate servers


class Split(NamedTuple):
    ranks: int  # the actor's
    samplers: list[Settings]  # the choices, those that ask for least first
    servers: str | None = None  # their placement, if the plan gives GPUs to any


class Splits:
    def __init__(self, problem: Problem, layouts: space.Layouts, gpus: int) -> None:
        """`layouts` are the actor's, and `gpus` those that no other role has to itself."""
        self.problem, self.fixed, self.layouts, self.gpus = problem, problem.fixed, layouts, gpus
        self.architecture, self.per_node = problem.models[ACTOR].architecture, problem.machine.gpu.per_node
        self._configs: dict[tuple[object, ...], RunConfig] = {}

    def __iter__(self) -> Iterator[Split]:
        if self.gpus < 1:
            return
        config, counts = self.problem.config, self.layouts.rank_counts(self.gpus)
        if not isinstance(config, Config) or config.rollout.servers.urls:
            yield from (Split(ranks, [{}]) for ranks in counts)
        elif config.rollout.backend == "builtin":
            for ranks in counts:
                if sizes := space.builtin_sizes(self.architecture, ranks, self.per_node, self.fixed):
                    yield Split(ranks, [{"rollout.tp": tp} for tp in sizes])
        elif self.problem.machine.gpu.is_cpu:  # where servers take no device
            yield from (Split(ranks, [{}]) for ranks in counts)
        else:
            yield from (split for split in self._with_servers(config) if split.samplers)

    def _with_servers(self, config: Config) -> Iterator[Split]:
        def split(ranks: int, placement: str, held: range) -> Split:
            servers = config.rollout.servers.model_copy(update={"placement": placement})
            rollout = config.rollout.model_copy(update={"servers": servers})
            choices = space.server_settings(self.architecture, rollout, held, self.per_node, self.fixed)
            return Split(ranks, list(choices), placement)

        placement = self.fixed.get("rollout.servers.placement")
        if placement != "separate" and not config.rollout.max_staleness:
            for ranks in self.layouts.rank_counts(self.gpus):
                yield split(ranks, "shared", range(ranks))
        if placement != "shared":
            for ranks in self._ranks_beside_servers():
                yield split(ranks, "separate", range(ranks, self.gpus))

    def _ranks_beside_servers(self) -> list[int]:
        """The most first."""
        gpus, rank_counts = self.gpus, self.layouts.rank_counts
        served = self.fixed.get("rollout.servers.tp", 1) * (self.fixed.get("rollout.servers.replicas") or 1)
        most = max(0, gpus - served)
        # Large jobs are divided between whole nodes.
        unit = self.per_node if gpus >= 4 * self.per_node else 1
        targets = {min(most, max(1, int(share * gpus / unit)) * unit) for share in TRAINER_SHARES}
        counts = {ranks for target in targets for ranks in rank_counts(target)[:1]}
        return sorted(counts | set(rank_counts(most)[-1:]), reverse=True)

    def samplers_by_time(self, split: Split, resting: float = 0.0) -> list[tuple[Phases, Settings]]:
        """Those whose cache holds an episode. One that asks for more comes first only if that is worthwhile."""
        timed, problem = [], self.problem
        for settings in split.samplers:
            key = (split.ranks, *settings.items())
            if key not in self._configs:
                replicas = problem.one_rank | layout_settings(Layout(dp=split.ranks))
                self._configs[key] = problem.configured(replicas | settings)
            if problem.has_cache(config := self._configs[key], resting):
                timed.append((problem.estimator.sampling_seconds(config, resting, problem.lengths), settings))
        least = min((sum(phases.values()) for phases, _ in timed), default=0.0)
        return sorted(timed, key=lambda entry: max(least / WORTHWHILE, sum(entry[0].values())))

    def has_samplers(self) -> bool:
        """False if the GPUs can be divided, and in no way that leaves a sampler room for an episode."""
        splits = list(self)
        return not splits or any(map(self.samplers_by_time, splits))
