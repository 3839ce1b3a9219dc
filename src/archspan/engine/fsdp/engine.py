"""torch's FSDP2 around transformers' own model. It needs no family in the bridge."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from archspan.batch.episode import Episode
from archspan.batch.plain import into_passes
from archspan.batch.planning import CPU_FILL
from archspan.bridge import checkpoint
from archspan.bridge.base import Bridge
from archspan.bridge.exchange import current_values, gather_objects
from archspan.bridge.export import Export
from archspan.bridge.shards import Shard
from archspan.bridge.state_dict_adapter import Stored
from archspan.config.schema import EngineConfig, OptimConfig
from archspan.device import current_device
from archspan.engine.fsdp import units
from archspan.engine.fsdp.mode import Mode
from archspan.engine.fsdp.model import FsdpModel
from archspan.engine.fsdp.proof import WINDOW, choose_mode, is_tested
from archspan.engine.fsdp.shards import ShardMap, local_part
from archspan.engine.microbatch import OutputCollector
from archspan.engine.offload import Offloaded
from archspan.engine.protocol import Head, Loss, Microbatches, Result
from archspan.engine.recompute import Recompute
from archspan.engine.saver import MOMENTS, STEPS_KEY, Saver, moment_prefix


class FsdpEngine:
    def __init__(
        self,
        bridge: Bridge,
        dtype: torch.dtype,
        config: EngineConfig,
        optim: OptimConfig | None,
        is_frozen: Callable[[str], bool] = lambda name: False,
        trial: Mode | None = None,
    ) -> None:
        """The start-up check builds engines with a `trial` mode. They have short windows, and cannot step."""
        architecture = bridge.architecture
        self.bridge, self.dtype, self.optim = bridge, dtype, optim
        self.steps = 0  # of the optimizer
        self.saver = Saver(bridge, dtype)
        self.shard_map = ShardMap(architecture)

        def build_trial(mode: Mode) -> FsdpEngine:
            gc.collect()  # an earlier one goes first
            return FsdpEngine(
                bridge, torch.float32, config.model_copy(update={"offload": []}), optim, is_frozen, mode
            )

        mode = trial or choose_mode(architecture, build_trial)
        if not trial and not is_tested(architecture):
            gc.collect()

        self.model = FsdpModel(architecture, dtype, _plain_budget(config), WINDOW if trial else None)
        self.model.use(mode)
        self.chunks = [self.model]
        self._choose_trained(is_frozen)
        units.shard(self.model, dtype, mode.in_root, Recompute.from_setting(config.recompute).layers)
        units.allocate(self.model)

        hf_model = self.model.model
        persistent = hf_model.state_dict().keys()
        buffers = {
            name: torch.atleast_1d(own) for name, own in hf_model.named_buffers() if name in persistent
        }
        self.tensors: dict[str, Tensor] = dict(hf_model.named_parameters()) | buffers
        self.local = {name: local_part(tensor) for name, tensor in self.tensors.items()}
        self.trained = {name: self.local[name] for name in self.tensors if self.tensors[name].requires_grad}
        bridge.adopt(self.chunks, self._shards(self.local))
        bridge.load_weights(self.chunks)
        state: list[Tensor] = []
        if optim and not trial:
            self.optimizer = _build_optimizer(self.trained, optim)
            state = [own[moment] for own in self.optimizer.state.values() for moment in MOMENTS]

        # A kind that is not offloaded has an empty set. Gradients last only from a backward pass to its step.
        names = self.local.keys() - buffers.keys() if "parameters" in config.offload else set()
        self.frozen_weights = Offloaded(self.local[name] for name in sorted(names - self.trained.keys()))
        self.trained_weights = Offloaded(self.local[name] for name in sorted(names & self.trained.keys()))
        self.optimizer_state = Offloaded(state if "optimizer" in config.offload else ())

    def _choose_trained(self, is_frozen: Callable[[str], bool]) -> None:
        """A model that is trained has float32 shards, which are their own master weights."""
        dtype = torch.float32 if self.optim else self.dtype
        replacements: dict[Tensor, nn.Parameter] = {}
        for name, parameter in self.model.model.named_parameters():
            is_trained = self.optim is not None and not is_frozen(self.shard_map.key_of(name, parameter))
            replacements[parameter] = nn.Parameter(parameter.detach().to(dtype), is_trained)
        self.model.replace_parameters(replacements)

    def _shards(self, local: dict[str, Tensor]) -> list[Shard]:
        return list(self.shard_map.shards(self.tensors, local))

    def _passes(self, microbatches: Microbatches, head: Head) -> list[tuple[Sequence[Episode], int]]:
        """The episodes of each pass, and its forwards. Every rank has equally many of both."""
        if self.model.mode.is_packed:
            return [(episodes, 1) for episodes in microbatches]
        passes = into_passes(list(chain.from_iterable(microbatches)), self.model.budget) or [[]]
        by_rank = gather_objects([len(self.model.batches(episodes, head)) for episodes in passes])
        forwards = [max(1, *counts) for counts in zip_longest(*by_rank, fillvalue=0)]
        return list(zip(passes + [[]] * (len(forwards) - len(passes)), forwards, strict=True))

    @torch.no_grad()
    def forward(self, microbatches: Microbatches, head: Head) -> Result:
        self._reload_weights()
        collector = OutputCollector(head, None)
        for episodes, forwards in self._passes(microbatches, head):
            collector.apply_loss(episodes, self.model(episodes, head, forwards))
        cast(FSDPModule, self.model).reshard()
        return collector.result()

    def forward_backward(self, microbatches: Microbatches, head: Head, loss: Loss) -> Result:
        self._reload_weights()
        self.optimizer_state.start_reload()  # it arrives during the passes
        collector = OutputCollector(head, loss)
        self.drop_gradients()
        for episodes, forwards in self._passes(microbatches, head):
            collector.apply_loss(episodes, self.model(episodes, head, forwards)).backward()
        for name, local in self.trained.items():
            gradient = self.tensors[name].grad
            local.grad = torch.zeros_like(local) if gradient is None else local_part(gradient)
        return collector.result()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        assert self.optim is not None
        self.trained_weights.reload(for_writing=True)
        self.optimizer_state.reload(for_writing=True)
        gradients = [local.grad for local in self.trained.values() if local.grad is not None]
        squared_norm = torch.nn.utils.get_total_norm(gradients).square()
        dist.all_reduce(squared_norm)
        norm = squared_norm.sqrt().item()
        if math.isfinite(norm):
            if 0 < self.optim.clip_grad < norm:
                for gradient in gradients:
                    gradient.mul_(self.optim.clip_grad / (norm + 1e-6))
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            self.steps += 1
        self.drop_gradients()
        return norm

    def drop_gradients(self) -> None:
        for name, local in self.trained.items():
            self.tensors[name].grad = None
            local.grad = None

    def export_weights(self, like: dict[str, Stored] | None = None) -> Iterator[tuple[str, Tensor]]:
        self._reload_weights()
        return self.bridge.export_weights(self.chunks, self.dtype, like)

    def export(self, wanted: dict[str, Stored], merge: bool) -> Export:
        self._reload_weights()
        return self.bridge.export(self.chunks, wanted, merge)

    def export_gradients(self, like: dict[str, Stored]) -> Iterator[tuple[str, Tensor]]:
        gradients = {}
        for name, local in self.local.items():
            gradients[name] = torch.zeros_like(local) if local.grad is None else local.grad
        gradient_model = [torch.nn.Module()]  # the bridge exports it as if the gradients were its weights
        self.bridge.adopt(gradient_model, self._shards(gradients))
        return self.bridge.export_gradients(gradient_model, like, current_values)

    def save_pretrained(self, folder: Path, dtype: torch.dtype) -> None:
        self._reload_weights()
        self.bridge.save_pretrained(self.chunks, folder, dtype)

    def _blocks(self) -> Iterator[tuple[Shard, checkpoint.Block]]:
        """Under the Megatron engine's keys, so that either engine resumes the other's run."""
        by_prefix = {"": self.local}
        for moment in MOMENTS:
            by_prefix[moment_prefix(moment)] = {
                name: self.optimizer.state[local][moment] for name, local in self.trained.items()
            }
        for prefix, tensors in by_prefix.items():
            for shard in (*self._shards(tensors), *self.shard_map.untargeted_adapter_rows()):
                yield shard, checkpoint.Block(shard.weight, shard.box, current_values(shard), prefix)

    def start_save(self, folder: Path) -> str:
        self._reload_weights()
        self.optimizer_state.reload()
        blocks = (block for shard, block in self._blocks() if shard.first_copy)
        return self.saver.start(folder, blocks, self.steps, self.bridge.export_adapter(self.chunks))

    def load(self, folder: Path) -> None:
        for tensors in (self.frozen_weights, self.trained_weights, self.optimizer_state):
            tensors.reload(for_writing=True)
        self.steps = checkpoint.load((block for _, block in self._blocks()), folder)[STEPS_KEY]
        for state in self.optimizer.state.values():
            state["step"].fill_(self.steps)

    def _reload_weights(self) -> None:
        self.frozen_weights.reload()
        self.trained_weights.reload()

    def start_offload(self) -> None:
        self.trained_weights.start_offload()
        self.optimizer_state.start_offload()

    def offload(self, keep_weights: bool = False) -> None:
        weights = () if keep_weights else (self.frozen_weights, self.trained_weights)
        for tensors in (*weights, self.optimizer_state):
            tensors.offload()


def _plain_budget(config: EngineConfig) -> int:
    budget = CPU_FILL if config.max_tokens_per_microbatch == "auto" else config.max_tokens_per_microbatch
    return min(budget, CPU_FILL) if current_device().type == "cpu" else budget


def _decays(name: str, parameter: Tensor, config: OptimConfig) -> bool:
    """Experts' biases have two dimensions. Sparse attention's indexer has no gradient to balance a decay."""
    is_matrix = parameter.dim() > 1 and not name.endswith("bias")
    return (is_matrix or config.decay_vectors) and ".indexer." not in name


def _build_optimizer(parameters: dict[str, Tensor], config: OptimConfig) -> torch.optim.AdamW:
    """Its state is there from the start, so that a checkpoint can be loaded into it."""
    decays = {name: _decays(name, own, config) for name, own in parameters.items()}
    groups = [
        {
            "params": [own for name, own in parameters.items() if decays[name]],
            "weight_decay": config.weight_decay,
        },
        {"params": [own for name, own in parameters.items() if not decays[name]], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
    for parameter in parameters.values():
        state = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
        state["step"] = parameter.new_zeros(())
        optimizer.state[parameter] = state
    return optimizer
