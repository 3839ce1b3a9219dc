"""torch's FSDP2 around transformers' own model. It needs no family in the bridge."""

import gc
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint as recomputed

from archspan.bridge import checkpoint
from archspan.bridge.base import Bridge
from archspan.bridge.exchange import current_values
from archspan.bridge.export import Export
from archspan.bridge.shards import Shard
from archspan.bridge.state_dict_adapter import Stored
from archspan.bridge.unbridged import Unbridged
from archspan.config.schema import EngineConfig, OptimConfig
from archspan.device import current_device
from archspan.engine.fsdp.shards import ShardMap, local_part
from archspan.engine.hugging_face import PackedTransformer
from archspan.engine.microbatch import OutputCollector
from archspan.engine.packing_check import WINDOW, check_packing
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
        max_window: int | None = None,
    ) -> None:
        """`max_window` shortens the model's windows, for the start-up check."""
        architecture = bridge.architecture
        has_no_family = isinstance(architecture.family, Unbridged)
        if max_window is None and has_no_family and not bridge.blueprint.labels:
            _check_packing(bridge, config)
        self.bridge, self.dtype, self.optim = bridge, dtype, optim
        self.steps = 0  # of the optimizer
        self.saver = Saver(bridge, dtype)
        self.shard_map = ShardMap(architecture)

        # A model that is trained has float32 shards, which are their own master weights.
        self.model = PackedTransformer(architecture, torch.float32 if optim else dtype, max_window)
        self.chunks = [self.model]
        hf_model = self.model.model
        for name, parameter in hf_model.named_parameters():
            key = self.shard_map.key_of(name, parameter)
            parameter.requires_grad_(optim is not None and not is_frozen(key))
        self._apply_fsdp(Recompute.from_setting(config.recompute).layers)
        self._allocate()

        persistent = hf_model.state_dict().keys()
        buffers = {name: buffer for name, buffer in hf_model.named_buffers() if name in persistent}
        self.tensors: dict[str, Tensor] = dict(hf_model.named_parameters()) | buffers
        self.local = {name: local_part(tensor) for name, tensor in self.tensors.items()}
        self.trained = {name: self.local[name] for name in self.tensors if self.tensors[name].requires_grad}
        bridge.adopt(self.chunks, self._shards(self.local))
        bridge.load_weights(self.chunks)
        if optim:
            self.optimizer = _build_optimizer(list(self.trained.values()), optim)

    def _apply_fsdp(self, recomputed_layers: int) -> None:
        policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        mesh = dist.init_device_mesh(current_device().type, (dist.get_world_size(),))
        layer_classes = self.model.model._no_split_modules or ()
        layers = [module for module in self.model.decoder.modules() if type(module).__name__ in layer_classes]
        for layer in layers[:recomputed_layers]:
            layer.forward = partial(recomputed, layer.forward, use_reentrant=False)
        for module in (*layers, self.model):
            is_root = module is self.model
            sharded = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=not is_root)
            sharded.set_gradient_divide_factor(1.0)  # the loss is already divided
            sharded.set_force_sum_reduction_for_comms(True)

    def _allocate(self) -> None:
        """Give the shards memory on the device. Buffers keep their values, and tied weights stay tied."""
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        self.model.to_empty(device=current_device())
        if not self.bridge.blueprint.labels:
            self.model.model.tie_weights()
        for name, buffer in self.model.named_buffers():
            buffer.copy_(buffers[name])

    def _shards(self, local: dict[str, Tensor]) -> list[Shard]:
        return list(self.shard_map.shards(self.tensors, local))

    @torch.no_grad()
    def forward(self, microbatches: Microbatches, head: Head) -> Result:
        collector = OutputCollector(head, None)
        for episodes in microbatches:
            collector.apply_loss(episodes, self.model(episodes, head))
        cast(FSDPModule, self.model).reshard()
        return collector.result()

    def forward_backward(self, microbatches: Microbatches, head: Head, loss: Loss) -> Result:
        collector = OutputCollector(head, loss)
        self.drop_gradients()
        for episodes in microbatches:
            collector.apply_loss(episodes, self.model(episodes, head)).backward()
        for name, local in self.trained.items():
            gradient = self.tensors[name].grad
            local.grad = torch.zeros_like(local) if gradient is None else local_part(gradient)
        return collector.result()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        assert self.optim is not None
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
        return self.bridge.export_weights(self.chunks, self.dtype, like)

    def export(self, wanted: dict[str, Stored], merge: bool) -> Export:
        return self.bridge.export(self.chunks, wanted, merge)

    def export_gradients(self, like: dict[str, Stored]) -> Iterator[tuple[str, Tensor]]:
        gradients = {}
        for name, local in self.local.items():
            gradients[name] = torch.zeros_like(local) if local.grad is None else local.grad
        gradient_model = [torch.nn.Module()]  # the bridge exports it as if the gradients were its weights
        self.bridge.adopt(gradient_model, self._shards(gradients))
        return self.bridge.export_gradients(gradient_model, like, current_values)

    def save_pretrained(self, folder: Path, dtype: torch.dtype) -> None:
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
        blocks = (block for shard, block in self._blocks() if shard.first_copy)
        return self.saver.start(folder, blocks, self.steps, self.bridge.export_adapter(self.chunks))

    def load(self, folder: Path) -> None:
        self.steps = checkpoint.load((block for _, block in self._blocks()), folder)[STEPS_KEY]
        for state in self.optimizer.state.values():
            state["step"].fill_(self.steps)

    def start_offload(self) -> None:
        """FSDP's shards stay on the device."""

    def offload(self, keep_weights: bool = False) -> None:
        """FSDP's shards stay on the device."""


def _check_packing(bridge: Bridge, config: EngineConfig) -> None:
    """In float32 whatever the run's dtype, since bfloat16's rounding would hide a small fault."""
    engine = FsdpEngine(bridge, torch.float32, config, None, max_window=WINDOW)
    check_packing(engine.model, bridge.architecture)
    del engine
    gc.collect()  # this model goes before the run's is built


def _build_optimizer(parameters: list[Tensor], config: OptimConfig) -> torch.optim.AdamW:
    """Its state is there from the start, so that a checkpoint can be loaded into it."""
    matrices = [parameter for parameter in parameters if parameter.dim() > 1]
    vectors = [parameter for parameter in parameters if parameter.dim() <= 1]
    groups = [
        {"params": matrices, "weight_decay": config.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
    for parameter in parameters:
        state = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
        state["step"] = parameter.new_zeros(())
        optimizer.state[parameter] = state
    return optimizer
