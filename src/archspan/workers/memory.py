"""Fits a run's memory settings to the devices that its ranks turn out to have."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from archspan.bridge import AutoBridge
from archspan.config.schema import Config, EngineConfig, RunConfig
from archspan.engine.auto import Choice, choose
from archspan.engine.memory import GIB, Device, MemoryModel, Model, Workload
from archspan.workers.roles import Role


@dataclass(frozen=True)
class MemoryPlanner:
    config: RunConfig
    roles: dict[str, Role]
    bridges: dict[str, AutoBridge]
    longest_row: int  # a prompt, or under SFT a whole chat
    earlier: dict[str, Any] | None = None  # the `record` of the run that is being resumed

    def model(self, device: Device, dtype: torch.dtype) -> MemoryModel:
        config, prompt = self.config, self.longest_row
        models = [Model(self.bridges[name].architecture, role.is_frozen) for name, role in self.roles.items()]
        workload = Workload(models, config.parallel, dtype, prompt, prompt, prompt)
        if isinstance(config, Config):
            rollout = config.rollout
            is_builtin = rollout.backend == "builtin"
            workload = replace(
                workload,
                longest_episode=prompt + rollout.max_new_tokens,
                longest_group=prompt + rollout.samples_per_prompt * rollout.max_new_tokens,
                has_sampler=is_builtin,
                cache_bytes=(rollout.cache_gib or 0) * GIB if is_builtin else 0,
            )
        return MemoryModel(workload, config.engine.backend, device)

    def choose(self, device: Device, dtype: torch.dtype) -> Choice:
        engine = self._engine(device)
        if self.earlier and self.earlier["inputs"] == self._inputs(device, dtype):
            engine = engine.model_copy(update=self.earlier["settings"])
        return choose(self.model(device, dtype), engine)

    def record(self, choice: Choice, dtype: torch.dtype) -> dict[str, Any]:
        """What a run keeps, so that it makes the same choice when it resumes, under any release."""
        return {"settings": choice.settings, "inputs": self._inputs(choice.device, dtype)}

    def _engine(self, device: Device) -> EngineConfig:
        config = self.config
        shares_gpus = isinstance(config, Config) and config.rollout.shares_gpus and device.kind == "cuda"
        if shares_gpus and config.engine.backend == "megatron":
            return config.engine.model_copy(update={"offload": ["parameters", "gradients", "optimizer"]})
        return config.engine

    def _inputs(self, device: Device, dtype: torch.dtype) -> dict[str, Any]:
        """All that a choice depends on, as JSON gives it back."""
        config, engine = self.config, self._engine(device)
        inputs = {
            "device": f"{device.kind}, {device.memory / GIB:.0f} GiB",
            "dtype": str(dtype),
            "layout": str(config.parallel),
            # As text, in which `true` and 1 differ.
            "engine": engine.model_dump_json(exclude_defaults=True),
            "parameters": {name: bridge.architecture.parameters for name, bridge in self.bridges.items()},
            "longest_row": self.longest_row,
        }
        if isinstance(config, Config):
            sizes = {"backend", "samples_per_prompt", "max_new_tokens", "cache_gib"}
            inputs["rollout"] = config.rollout.model_dump(mode="json", include=sizes)
        return inputs
