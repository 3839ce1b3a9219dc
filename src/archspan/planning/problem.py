"""A job to be planned, and what one choice of its settings comes to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from archspan.bridge.layout import megatron_settings
from archspan.config.layout import fewest_replicas
from archspan.config.load import Override, Setting
from archspan.config.preferences import PairConfig
from archspan.config.schema import Config, RunConfig
from archspan.engine.memory import GIB, USABLE, Device
from archspan.errors import UserError
from archspan.planning.estimate import Estimator, Phases, step_seconds
from archspan.planning.machine import Machine
from archspan.planning.overrides import PREFIXES, Settings, without_layout
from archspan.planning.resident import resident_bytes
from archspan.planning.space import require_servable
from archspan.planning.step_lengths import StepLengths
from archspan.rollout.sampler.model import require_splittable
from archspan.workers.memory import MemoryPlan, MemoryPlanner
from archspan.workers.roles import ACTOR, Catalog, group_roles, roles_of

Load = Callable[[Sequence[Override]], RunConfig]  # the user's config and overrides, and then these
LengthsFor = Callable[[RunConfig, int], StepLengths]  # of a config and its longest row


class Trial(NamedTuple):
    planner: MemoryPlanner
    memory: MemoryPlan

    @property
    def config(self) -> RunConfig:
        return self.planner.config


@dataclass(frozen=True)
class Plan:
    """Memory is in bytes."""

    settings: Settings
    trial: Trial
    gpus: int  # that it uses
    peak: float
    memory: Phases
    host: float  # on the fullest node
    seconds: Phases
    shortfall: str | None  # why its memory does not fit

    @property
    def step_seconds(self) -> float:
        return step_seconds(self.trial.config, self.seconds)


class Problem:
    def __init__(
        self,
        load: Load,
        fixed: Settings,
        given: set[str],
        machine: Machine,
        lengths_for: LengthsFor,
        catalog: Catalog,
        keeps_cluster: bool = True,
    ) -> None:
        """`given` has the keys that the file or the overrides set, and `fixed` those that must stay.

        Without `keeps_cluster`, a plan for one node drops `cluster.address`.
        """
        self.load, self.fixed, self.given, self.machine = load, fixed, given, machine
        self.catalog, self.keeps_cluster = catalog, keeps_cluster
        self.one_rank = without_layout(given)
        self.config = self.configured(self.one_rank)
        self.roles = roles_of(self.config, catalog=self.catalog)
        self.models = {name: self.catalog.model(role) for name, role in self.roles.items()}
        self.dtype = machine.dtype(self.config.model.dtype)
        self.estimator = Estimator(self.models[ACTOR], self.dtype, machine.gpu)

        new_tokens = self.config.rollout.max_new_tokens if isinstance(self.config, Config) else 0
        self.row_limit = self._row_limit(new_tokens)
        self.lengths = lengths_for(self.config, self.row_limit)
        sides = 2 if isinstance(self.config, PairConfig) else 1  # both responses are in one pack
        self.longest_row = self.lengths.longest_row or sides * self.row_limit
        self.longest_episode = self.longest_row + new_tokens

    def _row_limit(self, new_tokens: int) -> int:
        """A run refuses data whose episodes could pass a model's last position."""
        limits = {name: model.architecture.max_positions for name, model in self.models.items()}
        if new_tokens:  # a cache cannot follow a RoPE scaling that moves earlier positions
            limits[ACTOR] = min(limits[ACTOR], self.models[ACTOR].architecture.fixed_up_to)
        name = min(limits, key=limits.__getitem__)
        positions = limits[name]
        if new_tokens >= positions:
            raise UserError(
                f"rollout.max_new_tokens is {new_tokens:,}, but the {name} ({self.roles[name].path}) has "
                f"{positions:,.0f} positions for a prompt and its response together. Lower it."
            )
        return int(min(self.config.data.max_prompt_tokens, positions - new_tokens))

    def configured(self, settings: Settings) -> RunConfig:
        return self.load([Setting(key, value) for key, value in settings.items()])

    def attempt(self, settings: Settings) -> Trial:
        """Raises `UserError` for settings that a run would refuse."""
        config = self.configured(settings)
        roles = roles_of(config, catalog=self.catalog)
        models = {name: self.catalog.model(role) for name, role in roles.items()}
        for name, role in roles.items():
            if role.engine.backend == "megatron":
                megatron_settings(
                    models[name].architecture.blueprint, role.layout, self.dtype, role.engine.megatron
                )
        if isinstance(config, Config):
            self._check_samplers(config)
        planner = MemoryPlanner(config, roles, models, self.longest_row)
        return Trial(planner, planner.choose(self._device(planner), self.dtype))

    def sampling_ahead(self) -> "Problem | None":
        """The same job on separate servers with a staleness of 1, if the user has left that open."""
        config, placement = self.config, "rollout.servers.placement"
        if not isinstance(config, Config) or self.machine.gpu.is_cpu or self.fixed.get(placement) == "shared":
            return None
        if config.rollout.backend == "builtin" or config.rollout.servers.urls or config.rollout.max_staleness:
            return None
        return Problem(
            lambda more: self.load([Setting("rollout.max_staleness", 1), *more]),
            self.fixed,
            self.given,
            self.machine,
            lambda config, longest_row: self.lengths,
            self.catalog,
            self.keeps_cluster,
        )

    def check_fixed(self) -> None:
        """Refuses what no search could mend: the settings that must stay, on the fewest ranks that they allow."""
        settings = self.one_rank | self.fixed
        for prefix in PREFIXES:
            sizes = {name: settings.get(f"{prefix}parallel.{name}", 1) for name in ("tp", "cp", "ep", "etp")}
            is_given = any(key.startswith(f"{prefix}parallel.") for key in self.fixed)
            if f"{prefix}parallel.dp" not in self.fixed and (is_given or not prefix):
                sampler = 1 if prefix else self.fixed.get("rollout.tp", 1)
                settings[f"{prefix}parallel.dp"] = fewest_replicas(**sizes) * sampler
            if settings.get(f"{prefix}parallel.vpp", 1) > 1:
                settings[f"{prefix}parallel.pp"] = self.fixed.get(f"{prefix}parallel.pp", 2)
        try:
            config = self.configured(settings)
        except UserError:  # sizes that are left to the search may still make these agree
            return
        if config.engine.backend == "megatron":
            blueprint = self.models[ACTOR].architecture.blueprint
            megatron_settings(blueprint, config.parallel, self.dtype, config.engine.megatron)
        if isinstance(config, Config):
            self._check_samplers(config, is_placed="rollout.servers.placement" in self.fixed)

    def _check_samplers(self, config: Config, is_placed: bool = True) -> None:
        rollout, architecture = config.rollout, self.models[ACTOR].architecture
        require_splittable(architecture.skeleton, rollout.tp)
        if rollout.backend != "builtin" and not rollout.servers.urls:
            require_servable(architecture, rollout)
        if not (is_placed and rollout.shares_gpus) or self.machine.gpu.is_cpu:
            return
        if rollout.max_staleness:
            raise UserError(
                "Servers that share the GPUs cannot sample ahead. Set rollout.servers.placement=separate."
            )
        if (fraction := rollout.servers.memory_fraction) and fraction > USABLE:
            raise UserError(
                f"rollout.servers.memory_fraction={fraction:g} leaves the ranks on the same GPUs no room for their "
                f"CUDA context and NCCL's buffers. Lower it to {USABLE:g} or less."
            )

    def _device(self, planner: MemoryPlanner) -> Device:
        device = self.machine.device
        if device.kind == "cuda":
            return device
        return Device(device.kind, device.memory * self.machine.gpu.per_node // _processes(planner))

    def gpus_of(self, planner: MemoryPlanner) -> int:
        config = planner.config
        gpus = sum(group.layout.ranks for group in group_roles(planner.roles) if group.reserves_devices)
        if not isinstance(config, Config) or self.machine.gpu.is_cpu:
            return gpus
        rollout, servers = config.rollout, config.rollout.servers
        if rollout.backend == "builtin" or servers.urls:
            return gpus
        served = (servers.replicas or 1) * servers.tp
        return gpus + (max(0, served - config.parallel.ranks) if rollout.shares_gpus else served)

    def has_cache(self, config: RunConfig, resting: float) -> bool:
        """Whether the samplers can hold the longest episode."""
        samplers = self.estimator.samplers(config, resting)
        if samplers is None:
            return True
        sampling = self.estimator.sampling
        return samplers.cache_bytes >= sampling.cache_bytes(
            self.longest_episode, samplers.tp, samplers.is_builtin
        )

    def may_fit(self, trial: Trial) -> bool:
        """By what is quick to tell. A plan's `shortfall` has the last word."""
        if not trial.memory.fits or self.machine.gpu.is_cpu:
            return trial.memory.fits
        return self.estimator.host_bytes(trial.config, trial.memory) <= self.machine.usable_host

    def plan(self, settings: Settings, trial: Trial) -> Plan:
        planner, chosen = trial
        estimator, peak, host = self.estimator, chosen.peak, 0.0
        if self.machine.gpu.is_cpu:
            memory = {
                phase: resident_bytes(planner, chosen, self.dtype, self.lengths, has_saved)
                for phase, has_saved in (("update", False), ("save", True))
            }
            trainer = trial.config.trainer
            saves_early = 0 < trainer.save_every < trainer.steps or trainer.keep_best or trainer.epochs
            peak, host = memory["save" if saves_early else "update"], _processes(planner) * memory["save"]
        else:
            memory, host = (
                estimator.device_bytes(planner, chosen),
                estimator.host_bytes(planner.config, chosen),
            )
        seconds = estimator.seconds(planner, chosen, self.lengths)
        shortfall = self._shortfall(trial, host)
        return Plan(settings, trial, self.gpus_of(planner), peak, memory, host, seconds, shortfall)

    def _shortfall(self, trial: Trial, host: float) -> str | None:
        memory, config = trial.memory, trial.config
        for choice in (chosen.choice for chosen in memory.choices):
            if choice.peak > choice.usable:
                return _lacks(choice.peak, "on a rank", choice.usable)
        if not memory.fits or not self.has_cache(config, memory.resting):
            return "the sampler's cache cannot hold the longest episode"
        if host > self.machine.usable_host:
            return _lacks(host, "of a node's host memory", self.machine.usable_host)
        return None


def _lacks(needed: float, where: str, usable: float) -> str:
    return f"it needs {needed / GIB:,.1f} GiB {where}, and {usable / GIB:,.1f} can be used"


def _processes(planner: MemoryPlanner) -> int:
    return sum(group.layout.ranks for group in group_roles(planner.roles))
