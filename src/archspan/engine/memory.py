"""The memory model: what a rank holds at its peak, from the config alone. It needs no GPU and no Megatron."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from archspan.batch.planning import CPU_FILL
from archspan.bridge.architecture import Architecture
from archspan.config.engine import EngineConfig
from archspan.config.layout import Layout
from archspan.engine import sampler_memory
from archspan.engine.activations import Activations
from archspan.engine.inventory import inventory
from archspan.engine.model_memory import FLOAT32, StateBytes, rank_memory
from archspan.engine.recompute import Recompute
from archspan.modeling.tower_recompute import recomputes_tower

GIB = 2**30
USABLE = 0.9  # of a device; the rest is left for fragmentation, NCCL and workspaces
KINDS = ("parameters", "gradients", "optimizer")


@dataclass(frozen=True)
class Device:
    kind: str  # cpu or cuda
    memory: int  # bytes for one rank

    @property
    def usable(self) -> float:
        return USABLE * self.memory


@dataclass(frozen=True)
class Model:
    """One role's model. `is_frozen` takes a weight's key."""

    architecture: Architecture
    is_frozen: Callable[[str], bool] = lambda key: False

    def trains(self, prefix: str = "") -> bool:
        keys = (weights.key for weights in inventory(self.architecture))
        return any(key.startswith(prefix) and not self.is_frozen(key) for key in keys)


@dataclass(frozen=True)
class BuiltinSampler:
    """It has its own copy of the actor's weights, and holds nothing while any role trains."""

    tp: int = 1
    cache_bytes: float | None = None  # by default it takes what is free
    weight_share: float = 1.0  # of their size in the trainer's dtype; less for servers that quantize


@dataclass(frozen=True)
class Workload:
    """What the ranks hold and compute. Lengths are in tokens."""

    models: Sequence[Model]  # the actor first
    layout: Layout
    dtype: torch.dtype
    longest_episode: int
    longest_prompt: int = 0
    longest_group: int | None = None  # a prompt and all its responses, if that is known
    sampler: BuiltinSampler | None = None
    later_images: bool = False  # whether a response can hold images too


@dataclass(frozen=True)
class Footprint:
    """Bytes on one rank. The first four are on its device together, while it trains."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    resting: float  # what stays on the device while something else works there
    sampling: float  # the most that is there during the weight sync and sampling, with the smallest cache
    host: float  # offloaded tensors, an optimizer on the host, and a save's snapshot

    @property
    def training(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations

    @property
    def peak(self) -> float:
        return max(self.training, self.sampling)


class _Role:
    """What a model takes, whatever the settings."""

    def __init__(self, model: Model, workload: Workload, backend: str) -> None:
        architecture, layout, dtype = model.architecture, workload.layout, workload.dtype
        by_rank = rank_memory(architecture, layout, backend, dtype, model.is_frozen)
        by_stage = by_rank[:: layout.ranks // layout.pp]
        self.state = [dict(zip(KINDS, sizes, strict=True)) for sizes in by_stage]
        self.activations = Activations(
            architecture, layout, backend, dtype, model.is_frozen, workload.longest_episode
        )
        self.is_trained, self.trains_tower = model.trains(), model.trains("vision.")
        self.snapshot = [0.0] * layout.pp
        if self.is_trained:
            self.snapshot = [_snapshot(sizes, backend, dtype) for sizes in by_stage]


def _with_masters(optimizer: float, dtype: torch.dtype) -> float:
    """On the device, float32 weights are their own masters. A copy adds a third tensor to the two moments."""
    return 1.5 * optimizer if dtype == torch.float32 else optimizer


def _snapshot(sizes: StateBytes, backend: str, dtype: torch.dtype) -> float:
    """What a save copies to the host, on a rank of the first replica, which also writes the frozen weights."""
    if backend == "fsdp":
        return sizes.weights + sizes.optimizer
    trained_weights = sizes.gradients / FLOAT32 * dtype.itemsize
    return _with_masters(sizes.optimizer, dtype) + sizes.weights - trained_weights


class MemoryModel:
    def __init__(self, workload: Workload, backend: str, device: Device) -> None:
        self.workload, self.device = workload, device
        self.roles = [_Role(model, workload, backend) for model in workload.models]
        self.sampler_weights = self.cache = 0.0
        self.lacking_cache = 0.0  # bytes by which a cache of a set size is too small for the longest episode
        if sampler := workload.sampler:
            actor = workload.models[0].architecture
            weights = sampler_memory.weight_bytes(actor, workload.dtype, sampler.tp)
            self.sampler_weights = sampler.weight_share * weights
            per_token = sampler_memory.cache_bytes_per_token(actor, workload.dtype, sampler.tp)
            episode = workload.longest_episode * per_token + sampler_memory.least_state_bytes(
                actor, sampler.tp
            )
            self.cache = sampler.cache_bytes or episode
            self.lacking_cache = max(0.0, episode - self.cache)

    @property
    def layers_per_chunk(self) -> int:
        return max(len(chunk) for role in self.roles for chunk in role.activations.chunks)

    def fits(self, engine: EngineConfig) -> bool:
        return self.peak(engine) <= self.device.usable

    def peak(self, engine: EngineConfig) -> float:
        return max(footprint.peak for footprint in self.stages(engine))

    def stages(self, engine: EngineConfig) -> list[Footprint]:
        """For a rank of each pipeline stage, while the role that needs the most is at work."""
        fullest = []
        for stage in range(self.workload.layout.pp):
            footprints = [self._footprint(stage, role, engine) for role in self.roles]
            fullest.append(max(footprints, key=lambda footprint: footprint.peak))
        return fullest

    def _footprint(self, stage: int, working: _Role, engine: EngineConfig) -> Footprint:
        on_device = dict.fromkeys(KINDS, 0.0)
        staying = host = 0.0
        has_host = self.device.kind == "cuda"  # a CPU has nowhere else to put anything
        for role in self.roles:
            host += role.snapshot[stage]
            for kind, size in role.state[stage].items():
                if has_host and kind == "optimizer" and engine.optimizer_on == "host":
                    host += _with_masters(size, self.workload.dtype)
                elif has_host and kind in engine.offload:
                    if role is working:
                        on_device[kind] += size
                    if kind != "gradients":  # those are dropped, not copied
                        host += size
                else:
                    on_device[kind] += size
                    staying += size
        return Footprint(
            weights=on_device["parameters"],
            gradients=on_device["gradients"],
            optimizer=on_device["optimizer"],
            activations=self._activations(stage, working, engine),
            resting=staying,
            sampling=self._sampling(stage, staying, engine),
            host=host,
        )

    def _sampling(self, stage: int, staying: float, engine: EngineConfig) -> float:
        """The actor leaves the device only after the sync, and then the cache comes."""
        if not self.workload.sampler:
            return 0.0
        leaving = set(engine.offload) if self.device.kind == "cuda" else set()
        if engine.optimizer_on == "host":
            leaving.discard("optimizer")
        actor = sum(size for kind, size in self.roles[0].state[stage].items() if kind in leaving)
        return staying + self.sampler_weights + max(actor, self.cache)

    def _activations(self, stage: int, role: _Role, engine: EngineConfig) -> float:
        tokens = self._largest_microbatch(engine)
        if not role.is_trained:
            return role.activations.forward_peak(stage, tokens)
        tower_bytes = self._saved_by_tower(role, tokens) if role.trains_tower else 0.0
        return role.activations.peak(stage, tokens, Recompute.from_setting(engine.recompute), tower_bytes)

    def _saved_by_tower(self, role: _Role, tokens: int) -> float:
        """If responses are short, a GPU's micro-batch is nearly all images. On a CPU they are taken to be long."""
        workload, is_recomputed = self.workload, recomputes_tower(self.device.kind)
        image_tokens: float = tokens
        if not (is_recomputed or workload.later_images):
            image_tokens *= workload.longest_prompt / workload.longest_episode
        return role.activations.saved_by_tower(image_tokens, is_recomputed)

    def _largest_microbatch(self, engine: EngineConfig) -> int:
        workload, layout, budget = self.workload, self.workload.layout, engine.max_tokens_per_microbatch
        assert budget != "auto", "a budget must be chosen first"
        if self.device.kind == "cpu" and workload.longest_group:  # only a single group goes past the fill
            budget = min(budget, max(CPU_FILL * layout.tp * layout.cp, workload.longest_group))
        return max(budget, workload.longest_episode)
