"""A whole step's memory and modelled time, by phase, for the settings that the memory planner has chosen."""

from functools import cached_property

import torch

from archspan.config.preferences import DpoConfig
from archspan.config.schema import Config, RunConfig
from archspan.engine.memory import GIB, Model
from archspan.planning.gpus import Gpu
from archspan.planning.sampling_time import Samplers, SamplingTime
from archspan.planning.step_lengths import StepLengths
from archspan.planning.sync_time import SyncTime
from archspan.planning.update_time import UpdateTime
from archspan.rollout.sampler.engine import CPU_CACHE_BYTES, gpu_cache_bytes
from archspan.rollout.sampler.settings import LIMITS
from archspan.rollout.servers.commands import memory_fraction
from archspan.workers.memory import MemoryPlan, MemoryPlanner, served_share
from archspan.workers.roles import ACTOR, CRITIC, REFERENCE, REWARD_MODEL, TEACHER

SERVER_WORKSPACE = 3 * GIB  # of a server's share of a GPU: its activations and CUDA graphs

Phases = dict[str, float]  # in a step's order. Times have the names of a run's `timing_s/` metrics.


class Estimator:
    """For one actor on one kind of device, in any layout."""

    def __init__(self, actor: Model, dtype: torch.dtype, gpu: Gpu) -> None:
        self.actor, self.dtype, self.gpu = actor, dtype, gpu

    @cached_property
    def sampling(self) -> SamplingTime:
        return SamplingTime(self.actor.architecture, self.dtype, self.gpu)

    @cached_property
    def sync(self) -> SyncTime:
        return SyncTime(self.actor.architecture, self.dtype, self.gpu)

    def samplers(self, config: RunConfig, resting: float) -> Samplers | None:
        """`resting` bytes stay on the actor's devices meanwhile. None if the job has no samplers of its own."""
        if not isinstance(config, Config) or config.rollout.servers.urls:
            return None
        rollout, servers, ranks = config.rollout, config.rollout.servers, config.parallel.ranks
        if self.gpu.is_cpu:
            cache = rollout.cache_gib * GIB if rollout.cache_gib else CPU_CACHE_BYTES
            if rollout.backend != "builtin":
                return Samplers(servers.replicas or 1, servers.tp, cache, is_builtin=False)
            return Samplers(ranks // rollout.tp, rollout.tp, cache)
        if rollout.backend == "builtin":
            free = self.gpu.memory - resting - self.sampling.weight_bytes(rollout.tp)
            longest = config.data.max_prompt_tokens + rollout.max_new_tokens
            useful = LIMITS["cuda"].sequences * self.sampling.cache_bytes(longest, rollout.tp)
            cache = rollout.cache_gib * GIB if rollout.cache_gib else gpu_cache_bytes(round(free))
            return Samplers(ranks // rollout.tp, rollout.tp, min(cache, useful))
        share = served_share(servers, self.dtype)
        allowed = memory_fraction(servers, rollout.shares_gpus) * self.gpu.memory
        cache = allowed - SERVER_WORKSPACE - share * self.sampling.weight_bytes(servers.tp)
        replicas = servers.replicas or (ranks // servers.tp if rollout.shares_gpus else 1)
        return Samplers(replicas, servers.tp, cache, is_builtin=False, weight_share=share)

    def sampling_seconds(self, config: RunConfig, resting: float, lengths: StepLengths) -> Phases:
        """The phases that depend on the samplers."""
        if not isinstance(config, Config):
            return {}
        phases = {}
        if samplers := self.samplers(config, resting):
            batches = config.rollout.max_staleness + 1
            phases["sample"] = self.sampling.seconds(lengths, samplers, batches).total
        return phases | {"sync": self.sync.seconds(config)}

    def seconds(
        self, planner: MemoryPlanner, plan: MemoryPlan, lengths: StepLengths, trained_share: float = 1.0
    ) -> Phases:
        """`trained_share` of the tokens have a gradient. Rewards and tools are left out."""
        sampling = self.sampling_seconds(planner.config, plan.resting, lengths)
        first = {name: seconds for name, seconds in sampling.items() if name == "sample"}
        return first | self._passes(planner, plan, lengths, trained_share) | sampling

    def _passes(
        self, planner: MemoryPlanner, plan: MemoryPlan, lengths: StepLengths, trained_share: float
    ) -> Phases:
        config, roles, trainer = planner.config, planner.roles, planner.config.trainer
        parts = trainer.updates_per_step
        times = {
            name: UpdateTime(planner.models[name], role.layout, self.dtype, self.gpu)
            for name, role in roles.items()
        }

        def forward(role: str) -> float:
            return times[role].forward(lengths.batch(), plan.engine(role)).total

        def update(role: str) -> float:
            one = times[role].update(lengths.batch(parts), plan.engine(role)).total
            return parts * trainer.epochs_per_step * one

        def moving(role: str) -> float:
            takes_turns = isinstance(config, Config) or len(roles) > 1
            if self.gpu.is_cpu or roles[role].is_separate or not takes_turns:
                return 0.0
            return times[role].offload(plan.engine(role))

        phases = {}
        if REWARD_MODEL in roles:
            phases["reward_model"] = forward(REWARD_MODEL) + moving(REWARD_MODEL)
        if teachers := [name for name, role in roles.items() if role.section == TEACHER]:
            # Each is taken to score an equal share of the episodes.
            phases["teacher"] = sum(forward(name) / len(teachers) + moving(name) for name in teachers)
        if REFERENCE in roles:
            phases["reference"] = forward(REFERENCE) + moving(REFERENCE)
        elif isinstance(config, DpoConfig) or (isinstance(config, Config) and config.algorithm.kl_coef):
            phases["reference"] = forward(ACTOR)
        if share := _share_with_old_logprobs(config, trained_share):
            phases["old_logprobs"] = share * forward(ACTOR)
        if CRITIC in roles:
            phases["values"] = forward(CRITIC)
            phases["update_critic"] = update(CRITIC) + moving(CRITIC)
        return phases | {"update": trained_share * update(ACTOR) + moving(ACTOR)}

    def device_bytes(self, planner: MemoryPlanner, plan: MemoryPlan) -> Phases:
        """On the fullest GPU. While it samples, the cache has all that it may take."""
        config, (actor, *others) = planner.config, plan.choices
        phases = {}
        if (samplers := self.samplers(config, plan.resting)) and isinstance(config, Config):
            weights = samplers.weight_share * self.sampling.weight_bytes(samplers.tp)
            beside = plan.resting if samplers.is_builtin else SERVER_WORKSPACE
            phases["sample"] = beside + weights + samplers.cache_bytes
        for chosen in others:
            phases[chosen.role_set.name] = chosen.choice.peak
        phases["update"] = actor.others + max(stage.training for stage in actor.stages)
        if sync := max(stage.sampling for stage in actor.stages):
            phases["sync"] = actor.others + sync
        return phases

    def host_bytes(self, config: RunConfig, plan: MemoryPlan) -> float:
        """On the fullest node."""
        total = 0.0
        for chosen in plan.choices:
            layout = chosen.role_set.group.layout
            by_rank = [stage.host for stage in chosen.stages for _ in range(layout.ranks // layout.pp)]
            node = self.gpu.per_node
            total += max(sum(by_rank[first : first + node]) for first in range(0, layout.ranks, node))
        # Under LoRA a sleeping server keeps its weights there.
        if isinstance(config, Config) and config.rollout.shares_gpus and self.actor.architecture.lora:
            servers = config.rollout.servers
            weights = served_share(servers, self.dtype) * self.sampling.weight_bytes(servers.tp)
            total += weights * min(self.gpu.per_node, config.parallel.ranks)
        return total


def step_seconds(config: RunConfig, phases: Phases) -> float:
    """Servers that sample ahead do so while the ranks train."""
    total = sum(phases.values())
    if (
        not (isinstance(config, Config) and config.rollout.max_staleness)
        or config.rollout.backend == "builtin"
    ):
        return total
    sample, sync = phases.get("sample", 0.0), phases["sync"]
    return max(sample, total - sample - sync) + sync


def _share_with_old_logprobs(config: RunConfig, trained_share: float) -> float:
    """Of the episodes, those whose old log-probs take a pass of their own."""
    if not isinstance(config, Config) or config.algorithm.old_logprobs == "sampler":
        return 0.0
    algorithm = config.algorithm
    if algorithm.importance_normalize or (algorithm.kl_coef and algorithm.kl_in == "reward"):
        return 1.0
    return trained_share * (1 - 1 / config.trainer.updates_per_step)
