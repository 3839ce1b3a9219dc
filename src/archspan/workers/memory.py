"""Fits each role's memory settings to the devices that the ranks turn out to have."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from archspan.bridge import AutoBridge
from archspan.config.engine import EngineConfig
from archspan.config.rollout import ServersConfig
from archspan.config.schema import Config, RunConfig
from archspan.engine.auto import Choice, choose
from archspan.engine.memory import (
    GIB,
    USABLE,
    BuiltinSampler,
    Device,
    Footprint,
    MemoryModel,
    Model,
    Workload,
)
from archspan.types import JsonObject
from archspan.workers.roles import ACTOR, Role, RoleGroup, group_roles, require_room_on_gpus

PROCESS_BYTES = GIB  # on a GPU, for each further process: its CUDA context and NCCL's buffers
SLEEPING_SERVER_BYTES = 2 * GIB  # the same and its CUDA graphs, none of which sleep frees


@dataclass(frozen=True)
class RoleSet:
    """Roles of one group that have the same engine settings. One choice serves them all."""

    roles: list[str]
    group: RoleGroup
    engine: EngineConfig

    @property
    def name(self) -> str:
        return self.roles[0]


@dataclass(frozen=True)
class RoleChoice:
    role_set: RoleSet
    choice: Choice  # its peak counts `others`
    stages: list[Footprint]  # of these roles alone, on a rank of each pipeline stage
    others: float  # bytes that other roles keep on the same device meanwhile
    resting: float  # bytes that these roles keep there while others work


@dataclass(frozen=True)
class MemoryPlan:
    choices: list[RoleChoice]  # the actor's first

    @property
    def device(self) -> Device:
        return self.choices[0].choice.device

    @property
    def resting(self) -> float:
        """Bytes that stay on the actor's fullest device while it samples."""
        return self.choices[0].resting + self.choices[0].others

    @property
    def peak(self) -> float:
        return max(chosen.choice.peak for chosen in self.choices)

    @property
    def fits(self) -> bool:
        return all(chosen.choice.fits for chosen in self.choices)

    def engine(self, role: str) -> EngineConfig:
        """With no `auto` left."""
        return next(chosen.choice.engine for chosen in self.choices if role in chosen.role_set.roles)

    def __str__(self) -> str:
        lines = [str(self.choices[0].choice)]
        for chosen in self.choices[1:]:
            role_set = chosen.role_set
            where = "its own" if role_set.group.is_separate else "the actor's"
            lines.append(
                f"The {' and the '.join(role_set.roles)} ({role_set.engine.backend}, {role_set.group.layout}, "
                f"on {where} devices): {chosen.choice}"
            )
        return "\n".join(lines)


@dataclass(frozen=True)
class MemoryPlanner:
    config: RunConfig
    roles: dict[str, Role]
    bridges: Mapping[str, AutoBridge | Model]  # a model will do where there are no weights
    longest_row: int  # a prompt, or under SFT a whole chat
    earlier: JsonObject | None = None  # the `record` of the run that is being resumed

    @cached_property
    def models(self) -> dict[str, Model]:
        return {
            name: known if isinstance(known, Model) else Model(known.architecture, self.roles[name].is_frozen)
            for name, known in self.bridges.items()
        }

    def choose(self, device: Device, dtype: torch.dtype) -> MemoryPlan:
        if device.kind == "cuda":
            require_room_on_gpus(self.roles)
        role_sets = self._role_sets(device)
        if self.earlier and self.earlier["inputs"] == self._inputs(device, dtype):
            settings = {ACTOR: self.earlier["settings"]} | self.earlier.get("roles", {})
            role_sets = [
                replace(role_set, engine=role_set.engine.model_copy(update=settings[role_set.name]))
                for role_set in role_sets
            ]
        choices = [self._choose(role_set, [], device, dtype) for role_set in role_sets]
        if len(choices) == 1:
            return MemoryPlan(choices)
        # Each chooses again in the room that the others leave. That can only move an optimizer to the host,
        # which leaves the others more room.
        for index, role_set in enumerate(role_sets):
            choices[index] = self._choose(role_set, choices, device, dtype)
        settled = [replace(chosen.role_set, engine=chosen.choice.engine) for chosen in choices]
        return MemoryPlan([self._choose(role_set, choices, device, dtype) for role_set in settled])

    def record(self, plan: MemoryPlan, dtype: torch.dtype) -> JsonObject:
        """What a run keeps, so that it makes the same choice when it resumes, under any release."""
        actor, *others = plan.choices
        record = {"settings": actor.choice.settings, "inputs": self._inputs(plan.device, dtype)}
        if others:
            record["roles"] = {chosen.role_set.name: chosen.choice.settings for chosen in others}
        return record

    def _role_sets(self, device: Device) -> list[RoleSet]:
        role_sets: list[RoleSet] = []
        for group in group_roles(self.roles):
            by_settings: dict[str, RoleSet] = {}
            for name, role in group.roles.items():
                engine = self._engine(role, device)
                role_set = by_settings.setdefault(engine.model_dump_json(), RoleSet([], group, engine))
                role_set.roles.append(name)
            role_sets += by_settings.values()
        return role_sets

    def _engine(self, role: Role, device: Device) -> EngineConfig:
        """Servers that take turns on a role's GPUs need it to leave them."""
        if self._shares_with_servers(device) and not role.is_separate:
            return role.engine.model_copy(update={"offload": ["parameters", "gradients", "optimizer"]})
        return role.engine

    def _shares_with_servers(self, device: Device) -> bool:
        return isinstance(self.config, Config) and self.config.rollout.shares_gpus and device.kind == "cuda"

    def _choose(
        self, role_set: RoleSet, choices: list[RoleChoice], device: Device, dtype: torch.dtype
    ) -> RoleChoice:
        others = _taken_by_others(role_set, choices, device)
        has_server = self._shares_with_servers(device) and not role_set.group.is_separate
        reserved = SLEEPING_SERVER_BYTES if has_server else 0
        room = Device(device.kind, device.memory - round((others + reserved) / USABLE))
        workload = self.workload(role_set, device, dtype)
        memory = MemoryModel(workload, role_set.engine.backend, room)
        choice = choose(memory, role_set.engine)
        stages = memory.stages(choice.engine)
        resting = max(stage.resting for stage in stages)
        choice = replace(choice, device=device, peak=choice.peak + others, reserved=reserved)
        return RoleChoice(role_set, choice, stages, others, resting)

    def workload(self, role_set: RoleSet, device: Device, dtype: torch.dtype) -> Workload:
        config, prompt = self.config, self.longest_row
        models = [self.models[name] for name in role_set.roles]
        workload = Workload(models, role_set.group.layout, dtype, prompt, prompt, prompt)
        if not isinstance(config, Config):
            return workload
        rollout = config.rollout
        workload = replace(
            workload,
            longest_episode=prompt + rollout.max_new_tokens,
            longest_group=prompt + rollout.samples_per_prompt * rollout.max_new_tokens,
            later_images=bool(
                rollout.tools or rollout.environments or rollout.agent not in (None, "single_turn")
            ),
        )
        if ACTOR not in role_set.roles:
            return workload
        if rollout.backend == "builtin":
            cache_bytes = rollout.cache_gib * GIB if rollout.cache_gib else None
            return replace(workload, sampler=BuiltinSampler(rollout.tp, cache_bytes))
        if self._shares_with_servers(device):
            # They too get their weights beside the trainer's state, and their cache once that has left.
            share = served_share(rollout.servers, dtype)
            return replace(workload, sampler=BuiltinSampler(rollout.servers.tp, weight_share=share))
        return workload

    def _inputs(self, device: Device, dtype: torch.dtype) -> JsonObject:
        """All that a choice depends on, as JSON gives it back."""
        config = self.config
        actor, *others = self._role_sets(device)
        inputs = {
            "device": f"{device.kind}, {device.memory / GIB:.0f} GiB",
            "dtype": str(dtype),
            **_settings_of(actor),
            "parameters": {name: bridge.architecture.parameters for name, bridge in self.bridges.items()},
            "longest_row": self.longest_row,
        }
        if isinstance(config, Config):
            sizes = {"backend", "samples_per_prompt", "max_new_tokens", "cache_gib"}
            if config.rollout.backend == "builtin" and config.rollout.tp > 1:  # older records have no tp
                sizes.add("tp")
            inputs["rollout"] = config.rollout.model_dump(mode="json", include=sizes)
        if others:
            inputs["roles"] = [
                {"roles": other.roles, "separate": other.group.is_separate, **_settings_of(other)}
                for other in others
            ]
        return inputs


def served_share(servers: ServersConfig, dtype: torch.dtype) -> float:
    """The size of a server's weights, over that of the trainer's."""
    return 1 / dtype.itemsize if servers.quantization else 1.0


def _settings_of(role_set: RoleSet) -> dict[str, str]:
    # The engine's are text, in which `true` and 1 differ.
    engine = role_set.engine.model_dump_json(exclude_defaults=True)
    return {"layout": str(role_set.group.layout), "engine": engine}


def _taken_by_others(role_set: RoleSet, choices: list[RoleChoice], device: Device) -> float:
    """Bytes of the fullest device that these roles work on. On a CPU each process has a share of its own."""
    group = role_set.group
    taken, other_groups = 0.0, set()
    for chosen in choices:
        other = chosen.role_set
        if other.name == role_set.name:
            continue
        if other.group.name == group.name:
            taken += chosen.resting
        elif device.kind == "cuda" and not group.is_separate and not other.group.is_separate:
            taken += chosen.resting
            other_groups.add(other.group.name)
    return taken + PROCESS_BYTES * len(other_groups)
