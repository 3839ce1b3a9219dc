"""How long a pass or an update takes, in closed form. Every figure is modelled.

It prices what the engine runs as the simulated device does: nothing overlaps, and routing is even. The pipeline's
bubble, the rates between nodes and an optimizer on the host are beyond what that device can show.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import torch

from archspan.bridge.architecture import Architecture
from archspan.bridge.layout import chunk_layers
from archspan.bridge.mappings import EMBEDDING
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.engine.inventory import inventory
from archspan.engine.memory import Model
from archspan.engine.model_memory import FLOAT32, MOMENTS, Parameters, rank_memory, stage_parameters
from archspan.engine.recompute import Recompute
from archspan.planning.gpus import LAUNCH_SECONDS, Gpu
from archspan.planning.lengths import Batch
from archspan.planning.microbatch_time import NOTHING, Microbatch, Rank, WeighedLayer
from archspan.planning.prices import Cost, Peers, Prices, peers_of

# For each parameter: the norm reads the gradient, and AdamW reads it and rewrites the master and both moments.
OPTIMIZER_BYTES = 2 * FLOAT32 + 2 * (FLOAT32 + MOMENTS)
HOST_BANDWIDTH = 35e9  # bytes a second: a rank's eighth of its node's memory


@dataclass(frozen=True)
class Seconds:
    """On the busiest rank."""

    compute: float
    communication: float
    launch_wait: float  # for the host, where it launches kernels more slowly than the device runs them
    bubble: float
    gradients: float = 0  # zeroing them and reducing them over the replicas
    optimizer: float = 0

    @property
    def total(self) -> float:
        passes = self.compute + self.communication + self.launch_wait + self.bubble
        return passes + self.gradients + self.optimizer


@lru_cache(maxsize=8)
def _distinct_layers(architecture: Architecture) -> tuple[list[WeighedLayer], list[int]]:
    """And for each of the model's layers, which of them it is."""
    layers = [
        WeighedLayer(kind, tuple(weights for weights in inventory(architecture) if index in weights.layers))
        for index, kind in enumerate(architecture.blueprint.layers)
    ]
    distinct = list(dict.fromkeys(layers))
    return distinct, [distinct.index(layer) for layer in layers]


@lru_cache(maxsize=8)
def _fsdp_shares_prompts(architecture: Architecture) -> bool:
    from archspan.engine.fsdp.proof import may_be_packed  # which loads torch's FSDP

    return may_be_packed(architecture)


def _busy(cost: Cost) -> float:
    return max(cost.seconds, cost.launches * LAUNCH_SECONDS)


class UpdateTime:
    """Of one model in one layout. Settings must have no `auto` left."""

    def __init__(self, model: Model, layout: Layout, dtype: torch.dtype, gpu: Gpu) -> None:
        self.model, self.layout, self.dtype, self.gpu = model, layout, dtype, gpu
        architecture = model.architecture
        self.layers, kinds = _distinct_layers(architecture)
        self.chunks = [
            kinds[chunk.start : chunk.stop] for chunk in chunk_layers(architecture.blueprint, layout)
        ]
        self.prices, self.peers = Prices(gpu), peers_of(layout)
        self.parameters = cache(
            lambda backend: stage_parameters(architecture, layout, backend, model.is_frozen)
        )

    def forward(self, batch: Batch, engine: EngineConfig) -> Seconds:
        """A pass without gradients."""
        return self._schedule(*self._stages(batch, engine, None))

    def update(self, batch: Batch, engine: EngineConfig) -> Seconds:
        """The forward and backward passes, and the optimizer's step."""
        passes = self._schedule(*self._stages(batch, engine, Recompute.from_setting(engine.recompute)))
        stages = self.parameters(engine.backend)
        return replace(
            passes,
            gradients=max(self._gradients(stage) for stage in stages) if engine.backend != "fsdp" else 0,
            optimizer=max(self._optimizer(stage, engine) for stage in stages),
        )

    def offload(self, engine: EngineConfig) -> float:
        """Seconds to move out and back in what `engine.offload` names, as if nothing ran meanwhile.

        Frozen weights leave without a copy, and gradients are dropped.
        """
        model, longest = self.model, 0.0
        by_rank = rank_memory(model.architecture, self.layout, engine.backend, self.dtype, model.is_frozen)
        by_stage = by_rank[:: self.layout.ranks // self.layout.pp]
        for state, parameters in zip(by_stage, self.parameters(engine.backend), strict=True):
            moved = 0.0
            if "parameters" in engine.offload and parameters.held:
                moved += state.weights * (1 + parameters.trained / parameters.held)
            if "optimizer" in engine.offload and engine.optimizer_on != "host":
                moved += 2 * state.optimizer
            longest = max(longest, moved / self.gpu.pinned_copy)
        return longest

    def _stages(
        self, batch: Batch, engine: EngineConfig, recompute: Recompute | None
    ) -> tuple[list[Cost], int]:
        """What a micro-batch costs each stage, and how many there are. Without `recompute` it only runs forward."""
        layout, budget = self.layout, engine.max_tokens_per_microbatch
        assert budget != "auto", "a budget must be chosen first"
        is_fsdp = engine.backend == "fsdp"
        shares_prompts = not is_fsdp or _fsdp_shares_prompts(self.model.architecture)
        trees = batch.trees(budget if shares_prompts else 0, layout.dp)
        share = trees.share(budget, layout.dp, layout.microbatch_multiple)
        microbatch = Microbatch(
            Rank(self.model, layout, self.dtype, self.gpu, engine.backend), trees, share.of_batch
        )
        parts = recompute.parts if recompute and not is_fsdp else frozenset()
        layers = [microbatch.layer(layer, parts) for layer in self.layers]

        stages = [NOTHING] * layout.pp
        stages[0] += microbatch.embedding() + microbatch.tower()
        stages[-1] += microbatch.head()
        if is_fsdp:
            outside = [weights for weights in inventory(self.model.architecture) if not weights.layers]
            stages[0] += microbatch.gathering(outside, is_root=True)
            for kind, count in Counter(self.chunks[0]).items():
                stages[0] += microbatch.gathering(self.layers[kind].weights) * count
        again = [Cost()] * layout.pp
        for index, chunk in enumerate(self.chunks):
            stage = index % layout.pp
            for kind, count in Counter(chunk).items():
                stages[stage] += layers[kind] * count
            if recompute:
                for kind, count in Counter(chunk[: recompute.layers]).items():
                    spared = microbatch.spared_by_recomputation(self.layers[kind])
                    again[stage] += (layers[kind].forward - spared) * count
            if layout.pp > 1:
                stages[stage] += microbatch.between_stages()
        if recompute is None:
            return [stage.forward for stage in stages], share.microbatches
        costs = [stage.forward + stage.backward + extra for stage, extra in zip(stages, again, strict=True)]
        return costs, share.microbatches

    def _schedule(self, stages: list[Cost], microbatches: int) -> Seconds:
        """The slowest stage sets the pace. It waits for one micro-batch's way through the others' chunks."""
        slowest = max(stages, key=_busy)
        return Seconds(
            compute=microbatches * slowest.compute,
            communication=microbatches * slowest.communication,
            launch_wait=microbatches * (_busy(slowest) - slowest.seconds),
            bubble=(sum(map(_busy, stages)) - _busy(slowest)) / self.layout.vpp,
        )

    def _among_replicas(self, stage: Parameters, itemsize: int) -> Cost:
        dense = self.prices.collective(self.peers["replicas"], (stage.trained - stage.of_experts) * itemsize)
        return dense + self.prices.collective(self.peers["expert replicas"], stage.of_experts * itemsize)

    def _gradients(self, stage: Parameters) -> float:
        """Megatron's buffer. FSDP reduces in each backward pass."""
        cost = self.prices.kernels(stage.trained * FLOAT32) + self._among_replicas(stage, FLOAT32)
        architecture = self.model.architecture
        for weights in inventory(architecture):
            if self.model.is_frozen(weights.key):
                continue
            if weights.key.startswith("vision."):  # each tensor-parallel rank has a copy
                cost += self.prices.collective(self.peers["tp"], weights.size * FLOAT32)
            elif weights.key == EMBEDDING and architecture.blueprint.tied and self.layout.pp > 1:
                ends = Peers(2, self.layout.ranks - self.peers["pp"].stride)
                cost += self.prices.collective(ends, weights.size / self.layout.tp * FLOAT32)
        return cost.seconds

    def _optimizer(self, stage: Parameters, engine: EngineConfig) -> float:
        itemsize = self.dtype.itemsize
        if engine.backend == "fsdp":
            return self.prices.kernels(stage.optimized * OPTIMIZER_BYTES).seconds
        # The master is then rounded into the weight, and the replicas gather each other's.
        nbytes = stage.optimized * (OPTIMIZER_BYTES + FLOAT32 + itemsize)
        step = self.prices.kernels(nbytes).seconds
        if engine.optimizer_on == "host":
            step = max(nbytes / HOST_BANDWIDTH, stage.optimized * FLOAT32 / self.gpu.pinned_copy)
        return step + self._among_replicas(stage, itemsize).seconds
