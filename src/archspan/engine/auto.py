"""Resolves the engine's `auto` settings to the fastest choice that the memory model says will fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from archspan.batch.planning import CPU_FILL
from archspan.bridge.architecture import Architecture
from archspan.config.engine import CHEAP_PARTS, EngineConfig, RecomputeSetting
from archspan.config.layout import Layout
from archspan.engine.memory import GIB, Device, MemoryModel, Model, Workload

AUTOMATIC = ("max_tokens_per_microbatch", "recompute", "optimizer_on")

# Tokens on one rank in a micro-batch.
SATURATING = 16384  # more are no faster on a GPU
PIPELINED = 8192  # nearly as fast, and twice as many micro-batches halve a pipeline's bubble
EFFICIENT = 4096  # with fewer, matmuls lose more than recomputation costs

CPU_BUDGET = 4096
BUDGET_STEP = 512
PROMPTS_PER_BUDGET = 16  # at which repeating a split group's prompt costs about 6%


@dataclass(frozen=True)
class Choice:
    engine: EngineConfig  # with no `auto` left
    device: Device
    peak: float  # bytes on the fullest rank, modelled
    lacking_cache: float = 0  # bytes by which rollout.cache_gib is too small for the longest episode
    reserved: float = 0  # bytes of the device that a sleeping server holds, beside the peak

    @property
    def usable(self) -> float:
        return self.device.usable - self.reserved

    @property
    def fits(self) -> bool:
        return self.peak <= self.usable and not self.lacking_cache

    @property
    def settings(self) -> dict[str, Any]:
        return self.engine.model_dump(mode="json", include=set(AUTOMATIC))

    def __str__(self) -> str:
        engine = self.engine
        recompute = str(engine.recompute).lower().replace("'", "").replace(" ", "")
        line = (
            f"engine.max_tokens_per_microbatch={engine.max_tokens_per_microbatch} engine.recompute={recompute} "
            f"engine.optimizer_on={engine.optimizer_on}: a modelled peak of {self.peak / GIB:.1f} GiB of a "
            f"rank's {self.device.memory / GIB:.1f}."
        )
        if self.lacking_cache:
            line += (
                "\nThe sampler's cache cannot hold the longest episode. Raise rollout.cache_gib by "
                f"{math.ceil(100 * self.lacking_cache / GIB) / 100:g} or more."
            )
        if self.peak <= self.usable:
            return line
        return (
            f"{line}\nThat may not fit. Leave these settings at `auto`, use more ranks or shorter episodes, "
            "or set engine.offload or model.lora.rank. `archspan plan` finds a layout that fits."
        )


def choose_for_model(
    architecture: Architecture,
    layout: Layout,
    dtype: torch.dtype,
    longest_episode: int,
    device_bytes: int,
    engine: EngineConfig | None = None,
) -> Choice:
    """For one model that is trained in full, alone on its GPUs."""
    engine = engine or EngineConfig()
    workload = Workload([Model(architecture)], layout, dtype, longest_episode)
    return choose(MemoryModel(workload, engine.backend, Device("cuda", device_bytes)), engine)


def choose(memory: MemoryModel, engine: EngineConfig) -> Choice:
    """Settings that are not `auto` stay as they are. If nothing fits, it gives the choice that needs least."""
    candidates = list(_candidates(memory, engine))
    chosen = next(filter(memory.fits, candidates), None)
    if chosen is None:
        chosen = min(candidates, key=memory.peak)
    elif engine.max_tokens_per_microbatch == "auto":
        chosen = _with_largest_budget(memory, chosen)
    return Choice(chosen, memory.device, memory.peak(chosen), memory.lacking_cache)


def _candidates(memory: MemoryModel, engine: EngineConfig) -> Iterator[EngineConfig]:
    """Fastest first, each with the smallest budget that is worth having."""
    for optimizer_on in _optimizer_places(memory, engine):
        for budget in _smallest_budgets(memory, engine):
            for recompute in _recompute_ladder(memory, engine):
                settings = {
                    "max_tokens_per_microbatch": budget,
                    "recompute": recompute,
                    "optimizer_on": optimizer_on,
                }
                yield engine.model_copy(update=settings)


def _optimizer_places(memory: MemoryModel, engine: EngineConfig) -> list[str]:
    if engine.optimizer_on != "auto":
        return [engine.optimizer_on]
    if memory.device.kind == "cuda" and engine.backend == "megatron":
        return ["device", "host"]
    return ["device"]


def _smallest_budgets(memory: MemoryModel, engine: EngineConfig) -> list[int]:
    """An efficient one, and then ever smaller ones. No budget splits an episode."""
    if engine.max_tokens_per_microbatch != "auto":
        return [engine.max_tokens_per_microbatch]
    layout, longest = memory.workload.layout, memory.workload.longest_episode
    efficient = EFFICIENT * layout.cp if memory.device.kind == "cuda" else CPU_FILL * layout.tp * layout.cp
    budgets = []
    for divisor in (1, 2, 4):
        budget = min(max(longest, efficient // divisor), _preferred_budget(memory))
        if budget not in budgets:
            budgets.append(budget)
    return budgets


def _preferred_budget(memory: MemoryModel) -> int:
    workload, layout = memory.workload, memory.workload.layout
    if memory.device.kind == "cpu":
        return CPU_BUDGET
    saturating = (PIPELINED if layout.pp > 1 else SATURATING) * layout.cp
    shared_prompt = min(workload.longest_group or 0, PROMPTS_PER_BUDGET * workload.longest_prompt)
    return max(saturating, workload.longest_episode, shared_prompt)


def _recompute_ladder(memory: MemoryModel, engine: EngineConfig) -> list[RecomputeSetting]:
    if engine.recompute != "auto":
        return [engine.recompute]
    if "recompute_granularity" in engine.megatron:  # the user has told Megatron already
        return [engine.megatron["recompute_granularity"] == "full"]
    layers = memory.layers_per_chunk
    if engine.backend == "fsdp":
        return [False, *range(1, layers), True]
    parts = [list(CHEAP_PARTS[:count]) for count in range(1, len(CHEAP_PARTS) + 1)]
    # The last also drops the cheap parts of the layer that is being recomputed.
    return [False, *parts, *range(1, layers), True, layers]


def _with_largest_budget(memory: MemoryModel, engine: EngineConfig) -> EngineConfig:
    preferred, smallest = _preferred_budget(memory), int(engine.max_tokens_per_microbatch)
    rounded_down = preferred - preferred % BUDGET_STEP
    for budget in (preferred, *range(rounded_down, smallest, -BUDGET_STEP)):
        larger = engine.model_copy(update={"max_tokens_per_microbatch": budget})
        if memory.fits(larger):
            return larger
    return engine
