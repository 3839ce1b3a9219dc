"""What a run's `perf/peak_memory_gib` will show, which depends on the lengths that really come."""

import math
from dataclasses import replace

import torch

from archspan.batch.planning import CPU_FILL
from archspan.config.schema import Config
from archspan.engine import sampler_memory
from archspan.engine.memory import GIB, MemoryModel
from archspan.planning.step_lengths import StepLengths
from archspan.rollout.sampler.engine import CPU_CACHE_BYTES
from archspan.workers.memory import MemoryPlan, MemoryPlanner, RoleChoice
from archspan.workers.roles import ACTOR

# Fitted to runs of `quickstart` and `quickstart-sft`.
PROCESS_BYTES = 0.9 * GIB  # Python, torch, transformers and Megatron
KEPT_ACTIVATIONS = 1.25  # the allocator keeps freed blocks, of which the next micro-batch can use only some
NEW_IN_SNAPSHOT = 0.8  # of what a save copies; the rest finds room in those blocks


def largest_microbatch(chosen: RoleChoice, lengths: StepLengths, updates: int) -> int:
    """Tokens. A replica's share of an update is divided evenly, and a group stays whole if it can."""
    layout, budget = chosen.role_set.group.layout, int(chosen.choice.engine.max_tokens_per_microbatch)
    fill = min(budget, CPU_FILL * layout.tp * layout.cp) if chosen.choice.device.kind == "cpu" else budget
    share = lengths.tokens / updates / layout.dp
    largest_group = min(budget, share, max(group.tokens for group in lengths.groups))
    longest_episode = max(group.prompt + max(group.responses) for group in lengths.groups)
    return math.ceil(max(share / math.ceil(share / fill), largest_group, longest_episode))


def training_bytes(
    planner: MemoryPlanner, chosen: RoleChoice, dtype: torch.dtype, tokens: int, kept: float = 1.0
) -> float:
    """On the fullest rank of these roles, in micro-batches of `tokens`. Activations count `kept` times."""
    role_set, device = chosen.role_set, chosen.choice.device
    workload = planner.workload(role_set, device, dtype)
    prompt = tokens * workload.longest_prompt // workload.longest_episode
    workload = replace(
        workload, longest_episode=tokens, longest_prompt=prompt, longest_group=None, sampler=None
    )
    engine = chosen.choice.engine.model_copy(update={"max_tokens_per_microbatch": tokens})
    stages = MemoryModel(workload, engine.backend, device).stages(engine)
    return chosen.others + max(stage.training + (kept - 1) * stage.activations for stage in stages)


def resident_bytes(
    planner: MemoryPlanner, plan: MemoryPlan, dtype: torch.dtype, lengths: StepLengths, has_saved: bool
) -> float:
    """Of the largest process on a CPU, where nothing that was freed goes back to the system."""
    config, peaks = planner.config, []
    for chosen in plan.choices:
        tokens = largest_microbatch(chosen, lengths, config.trainer.updates_per_step)
        peak = training_bytes(planner, chosen, dtype, tokens, KEPT_ACTIVATIONS)
        if has_saved:
            peak += NEW_IN_SNAPSHOT * max(stage.host for stage in chosen.stages)
        if (
            isinstance(config, Config)
            and config.rollout.backend == "builtin"
            and ACTOR in chosen.role_set.roles
        ):
            peak += _sampler_bytes(planner, config, dtype, lengths)
        peaks.append(PROCESS_BYTES + peak)
    return max(peaks)


def _sampler_bytes(planner: MemoryPlanner, config: Config, dtype: torch.dtype, lengths: StepLengths) -> float:
    """Its cache takes only the pages that are written."""
    architecture, rollout = planner.models[ACTOR].architecture, config.rollout
    tokens = lengths.tokens * rollout.tp / config.parallel.ranks
    written = tokens * sampler_memory.cache_bytes_per_token(architecture, dtype, rollout.tp)
    cache = rollout.cache_gib * GIB if rollout.cache_gib else CPU_CACHE_BYTES
    return sampler_memory.weight_bytes(architecture, dtype, rollout.tp) + min(cache, written)
