"""One rank of a row on the Megatron engine, with random weights and the settings that `auto` chooses."""

import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy
import torch

from archspan.algorithms.objectives import PolicyObjective
from archspan.batch.episode import Episode, Prompt
from archspan.batch.planning import plan
from archspan.bridge.architecture import Architecture
from archspan.bridge.auto import AutoBridge
from archspan.bridge.base import Chunks
from archspan.bridge.shards import Shard
from archspan.config.algorithm import AlgorithmConfig
from archspan.config.engine import EngineConfig
from archspan.config.schema import OptimConfig
from archspan.engine.auto import choose
from archspan.engine.megatron import MegatronEngine
from archspan.engine.memory import Device, MemoryModel, Model, Workload
from archspan.engine.protocol import Head
from archspan.gpu_check.configs import architecture_of
from archspan.gpu_check.rows import Row
from archspan.megatron import ranks
from archspan.workers.flops import FlopCounter

DTYPE = torch.bfloat16


class RandomBridge(AutoBridge):
    """Builds a model that has no files."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture, self.blueprint = architecture, architecture.blueprint
        self.carried, self._exchanges = set(), WeakKeyDictionary()

    def adopt(self, chunks: Chunks, shards: Sequence[Shard]) -> None:
        """Only a row for one GPU exports its weights. In others, the ranks need not know each other's shards."""
        if ranks.current_layout().ranks == 1:
            super().adopt(chunks, shards)

    @torch.no_grad()
    def load_weights(self, chunks: Chunks) -> None:
        for chunk in chunks:
            for parameter in chunk.parameters():
                parameter.normal_(mean=1.0 if parameter.dim() == 1 else 0.0, std=0.02)


def episodes_of(row: Row) -> Iterator[Episode]:
    rng, words = random.Random(0), range(row.config["vocab_size"])
    for group in row.groups:
        prompt = Prompt(rng.choices(words, k=group.prompt))
        for length in group.responses:
            ones = numpy.ones(length, numpy.float32)
            per_token = {"advantages": ones, "loss_weights": ones / length}
            yield Episode(prompt, rng.choices(words, k=length), per_token=per_token)


class Benchmark:
    def __init__(self, row: Row, device_bytes: int) -> None:
        architecture, layout = architecture_of(row.config), row.layout
        workload = Workload(
            [Model(architecture)],
            layout,
            DTYPE,
            longest_episode=max(group.prompt + max(group.responses) for group in row.groups),
            longest_prompt=max(group.prompt for group in row.groups),
            longest_group=max(group.tokens for group in row.groups),
        )
        self.memory = MemoryModel(workload, "megatron", Device("cuda", device_bytes))
        self.choice = choose(self.memory, EngineConfig())
        budget = int(self.choice.engine.max_tokens_per_microbatch)
        episodes = list(episodes_of(row))
        (planned,) = plan([episode.size() for episode in episodes], 1, budget, layout.microbatch_multiple)
        self.microbatches = [[episodes[index] for index in indices] for indices in planned]
        # The backward pass does twice the forward's work.
        self.flops = 3 * sum(map(FlopCounter(architecture), self.microbatches)) * layout.dp / layout.ranks
        self.bridge, self.layout = RandomBridge(architecture), layout

    @cached_property
    def engine(self) -> MegatronEngine:
        ranks.initialize(self.layout)
        return MegatronEngine(self.bridge, DTYPE, self.choice.engine, OptimConfig())

    def forward_backward(self, repeats: int = 1, microbatches: int | None = None) -> None:
        """On the first `microbatches`, by default all."""
        chosen = self.microbatches[:microbatches] * repeats
        self.engine.forward_backward(chosen, Head(), PolicyObjective(AlgorithmConfig()))
