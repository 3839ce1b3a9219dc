"""One rank of a row with random weights. `auto` chooses the settings that the row leaves open."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy
import torch
import torch.distributed as dist

from archspan.algorithms.objectives import PolicyObjective
from archspan.batch.episode import Episode, Prompt
from archspan.batch.planning import plan
from archspan.bridge.architecture import Architecture
from archspan.bridge.auto import AutoBridge
from archspan.bridge.base import Chunks
from archspan.bridge.shards import Shard
from archspan.config.algorithm import AlgorithmConfig
from archspan.config.schema import OptimConfig
from archspan.engine.auto import choose
from archspan.engine.fsdp import FsdpEngine
from archspan.engine.fsdp.shards import local_part
from archspan.engine.megatron import MegatronEngine
from archspan.engine.memory import Device, MemoryModel, Model, Workload
from archspan.engine.protocol import Head
from archspan.gpu_check.configs import architecture_of
from archspan.gpu_check.rows import Row
from archspan.megatron import ranks
from archspan.planning.lengths import Group
from archspan.workers.flops import FlopCounter

DTYPE = torch.bfloat16


class RandomBridge(AutoBridge):
    """Builds a model that has no files."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture, self.blueprint = architecture, architecture.blueprint
        self.carried, self._exchanges = set(), WeakKeyDictionary()

    def adopt(self, chunks: Chunks, shards: Sequence[Shard]) -> None:
        """Only a row for one GPU exports its weights. In others, the ranks need not know each other's shards."""
        if dist.get_world_size() == 1:
            super().adopt(chunks, shards)

    @torch.no_grad()
    def load_weights(self, chunks: Chunks) -> None:
        for chunk in chunks:
            for parameter in chunk.parameters():
                local_part(parameter).normal_(mean=1.0 if parameter.dim() == 1 else 0.0, std=0.02)


def episodes_of(row: Row) -> Iterator[Episode]:
    rng, words = random.Random(0), range(row.config.get("text_config", row.config)["vocab_size"])
    for group in row.groups:
        if group.image_tokens:
            prompt = _prompt_with_image(group, architecture_of(row.config), rng)
            words = range(int(prompt.ids[0]))  # the special tokens come last
        else:
            prompt = Prompt(rng.choices(words, k=group.prompt))
        for length in group.responses:
            ones = numpy.ones(length, numpy.float32)
            per_token = {"advantages": ones, "loss_weights": ones / length}
            yield Episode(prompt, rng.choices(words, k=length), per_token=per_token)


def _prompt_with_image(group: Group, architecture: Architecture, rng: random.Random) -> Prompt:
    """One square image, as Qwen's models take it, and then text."""
    config, tower = architecture.config, architecture.config.vision_config
    side = math.isqrt(group.image_tokens) * tower.spatial_merge_size
    ids = [config.vision_start_token_id, *[config.image_token_id] * group.image_tokens]
    ids.append(config.vision_end_token_id)
    ids += rng.choices(range(config.vision_start_token_id), k=group.prompt - len(ids))
    pixels = torch.full((side**2, 3 * tower.temporal_patch_size * tower.patch_size**2), rng.random())
    return Prompt(ids, {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, side, side]])})


def workload_of(row: Row) -> Workload:
    return Workload(
        [Model(architecture_of(row.config, row.lora), row.is_frozen)],
        row.layout,
        DTYPE,
        longest_episode=max(group.prompt + max(group.responses) for group in row.groups),
        longest_prompt=max(group.prompt for group in row.groups),
        longest_group=max(group.tokens for group in row.groups),
    )


class Benchmark:
    def __init__(self, row: Row, device_bytes: int) -> None:
        workload = workload_of(row)
        architecture, layout = workload.models[0].architecture, row.layout
        self.memory = MemoryModel(workload, row.engine.backend, Device("cuda", device_bytes))
        self.choice = choose(self.memory, row.engine)
        budget = int(self.choice.engine.max_tokens_per_microbatch)
        episodes = list(episodes_of(row))
        (planned,) = plan([episode.size() for episode in episodes], 1, budget, layout.microbatch_multiple)
        self.microbatches = [[episodes[index] for index in indices] for indices in planned]
        # The backward pass does twice the forward's work.
        self.flops = 3 * sum(map(FlopCounter(architecture), self.microbatches)) * layout.dp / layout.ranks
        self.bridge, self.layout, self.is_frozen = RandomBridge(architecture), layout, row.is_frozen

    @cached_property
    def engine(self) -> MegatronEngine | FsdpEngine:
        settings = self.choice.engine
        if settings.backend == "fsdp":
            return FsdpEngine(self.bridge, DTYPE, settings, OptimConfig(), self.is_frozen)
        ranks.initialize(self.layout)
        return MegatronEngine(self.bridge, DTYPE, settings, OptimConfig(), self.is_frozen)

    def forward_backward(self, repeats: int = 1, microbatches: int | None = None) -> None:
        """On the first `microbatches`, by default all."""
        chosen = self.microbatches[:microbatches] * repeats
        self.engine.forward_backward(chosen, Head(), PolicyObjective(AlgorithmConfig()))
