"""The FSDP engine: torch's FSDP2 around transformers' own model. It needs no family in the bridge."""

import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint as recomputed

from archspan.bridge import checkpoint
from archspan.bridge.base import Bridge
from archspan.bridge.exchange import current_values
from archspan.bridge.shards import Box, Shard, weight_runs
from archspan.bridge.state_dict_adapter import Stored
from archspan.bridge.unbridged import Unbridged
from archspan.config.schema import EngineConfig, OptimConfig
from archspan.device import current_device
from archspan.engine.hugging_face import PackedTransformer
from archspan.engine.microbatch import Collector
from archspan.engine.packing_check import WINDOW, check_packing
from archspan.engine.protocol import Head, Loss, Microbatches, Result
from archspan.engine.recompute import Recompute
from archspan.engine.saver import MOMENTS, STEPS_KEY, Saver, moment_prefix


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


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
        if max_window is None and isinstance(architecture.family, Unbridged) and not bridge.blueprint.labels:
            # In float32 whatever the run's dtype, since bfloat16's rounding would hide a small fault.
            check_packing(
                FsdpEngine(bridge, torch.float32, config, None, max_window=WINDOW).model, architecture
            )
            gc.collect()  # that model goes before this one is built
        self.bridge, self.dtype, self.optim, self.steps = bridge, dtype, optim, 0
        self.saver = Saver(bridge, dtype)
        self.weight_of = {rows.name: weight for weight in bridge.architecture.weights for rows in weight.rows}
        self.model: Any = PackedTransformer(
            bridge.architecture, torch.float32 if optim else dtype, max_window
        )
        self.chunks, inner = [self.model], self.model.model
        for name, parameter in inner.named_parameters():
            first_part = bridge.architecture.find_parts({name: tuple(parameter.shape)})[name][0]
            parameter.requires_grad_(optim is not None and not is_frozen(self.weight_of[first_part.name].key))
        self._shard(Recompute.from_setting(config.recompute).layers)

        persistent = inner.state_dict().keys()
        buffers = {name: buffer for name, buffer in inner.named_buffers() if name in persistent}
        self.tensors: dict[str, Any] = dict(inner.named_parameters()) | buffers
        self.local = {name: _local(tensor) for name, tensor in self.tensors.items()}
        bridge.adopt(self.chunks, list(self._shards(self.local)))
        bridge.load_weights(self.chunks)
        self.trained = {
            name: self.local[name] for name, tensor in self.tensors.items() if tensor.requires_grad
        }
        if optim:
            self._build_optimizer(optim)

    def _shard(self, recomputed_layers: int) -> None:
        policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        mesh = dist.init_device_mesh(current_device().type, (dist.get_world_size(),))
        kinds = self.model.model._no_split_modules or ()
        layers = [module for module in self.model.decoder.modules() if type(module).__name__ in kinds]
        for layer in layers[:recomputed_layers]:
            layer.forward = partial(recomputed, layer.forward, use_reentrant=False)
        for module in (*layers, self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not self.model)
            module.set_gradient_divide_factor(1.0)  # the loss is already divided
            module.set_force_sum_reduction_for_comms(True)
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        self.model.to_empty(device=current_device())
        if not self.bridge.blueprint.labels:
            self.model.model.tie_weights()
        for name, buffer in self.model.named_buffers():
            buffer.copy_(buffers[name])

    def _shards(self, local: dict[str, Tensor]) -> Iterator[Shard]:
        """FSDP gives each rank a run of every parameter's first axis. `local` holds such runs, by name."""
        parts_of = self.bridge.architecture.find_parts(
            {name: tuple(self.tensors[name].shape) for name in local}
        )
        for name, own in local.items():
            is_split = hasattr(self.tensors[name], "to_local")
            first = -(-len(self.tensors[name]) // dist.get_world_size()) * dist.get_rank() * is_split
            for part in parts_of[name]:
                view, held = own, Box.whole(part.shape).along(0, first, len(own))
                if part.index:  # one of a stack of experts
                    if not 0 <= (expert_index := part.index[0] - first) < len(own):
                        continue
                    view, held = (
                        replace(part, index=(expert_index, *part.index[1:])).of(own),
                        Box.whole(part.shape),
                    )
                weight = self.weight_of[part.name]
                for rows, in_weight in weight_runs(weight):
                    run = in_weight.along(0, rows.start, rows.count)
                    if rows.name == part.name and (box := run & held):
                        local_box, first_copy = (
                            box.moved(held, Box.whole(held.size)),
                            is_split or dist.get_rank() == 0,
                        )
                        yield Shard(weight, box.moved(run, in_weight), view, local_box, first_copy=first_copy)

    def _build_optimizer(self, config: OptimConfig) -> None:
        groups = [
            {
                "params": [own for own in self.trained.values() if (own.dim() > 1) == decays],
                "weight_decay": config.weight_decay * decays,
            }
            for decays in (True, False)
        ]
        self.optimizer = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
        for own in self.trained.values():
            self.optimizer.state[own] = {name: torch.zeros_like(own) for name in MOMENTS} | {
                "step": own.new_zeros(())
            }

    @torch.no_grad()
    def forward(self, microbatches: Microbatches, head: Head) -> Result:
        collector = Collector(head, None)
        for episodes in microbatches:
            collector.apply_loss(episodes, self.model(episodes, head))
        self.model.reshard()
        return collector.result()

    def forward_backward(self, microbatches: Microbatches, head: Head, loss: Loss) -> Result:
        collector = Collector(head, loss)
        self.drop_gradients()
        for episodes in microbatches:
            collector.apply_loss(episodes, self.model(episodes, head)).backward()
        for name, own in self.trained.items():
            own.grad = (
                torch.zeros_like(own) if self.tensors[name].grad is None else _local(self.tensors[name].grad)
            )
        return collector.result()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        assert self.optim is not None
        gradients: list[Any] = [own.grad for own in self.trained.values()]
        squared = torch.nn.utils.get_total_norm(gradients).square()
        dist.all_reduce(squared)
        if math.isfinite(norm := squared.sqrt().item()):
            for gradient in gradients if 0 < self.optim.clip_grad < norm else ():
                gradient.mul_(self.optim.clip_grad / (norm + 1e-6))
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            self.steps += 1
        self.drop_gradients()
        return norm

    def drop_gradients(self) -> None:
        for name, own in self.trained.items():
            self.tensors[name].grad = own.grad = None

    def export_weights(self, like: dict[str, Stored] | None = None) -> Iterator[tuple[str, Tensor]]:
        return self.bridge.export_weights(self.chunks, self.dtype, like)

    def export_gradients(self, like: dict[str, Stored]) -> Iterator[tuple[str, Tensor]]:
        gradients = {
            name: torch.zeros_like(own) if own.grad is None else own.grad for name, own in self.local.items()
        }
        self.bridge.adopt(stand_in := [torch.nn.Module()], list(self._shards(gradients)))
        return self.bridge.export_gradients(stand_in, like, current_values)

    def save_pretrained(self, folder: Path, dtype: torch.dtype) -> None:
        self.bridge.save_pretrained(self.chunks, folder, dtype)

    def _blocks(self) -> Iterator[tuple[Shard, checkpoint.Block]]:
        """Under the Megatron engine's keys, so that either engine resumes the other's run."""
        sets = {
            moment_prefix(moment): {
                name: self.optimizer.state[own][moment] for name, own in self.trained.items()
            }
            for moment in MOMENTS
        }
        for prefix, local in ({"": self.local} | sets).items():
            for shard in (*self._shards(local), *self._untargeted()):
                yield shard, checkpoint.Block(shard.weight, shard.box, current_values(shard), prefix)

    def _untargeted(self) -> Iterator[Shard]:
        """A fused adapter has rows of zeros for the projections that are not targeted. Here they have no tensor."""
        architecture = self.bridge.architecture
        for weight in architecture.weights:
            for rows, box in weight_runs(weight):
                if rows.name not in architecture.shapes and rows.name not in architecture.adapter_shapes:
                    yield Shard(
                        weight,
                        box,
                        torch.zeros(box.size),
                        Box.whole(box.size),
                        first_copy=dist.get_rank() == 0,
                    )

    def start_save(self, folder: Path) -> str:
        blocks = (block for shard, block in self._blocks() if shard.first_copy)
        return self.saver.start(folder, blocks, self.steps, self.bridge.export_adapter(self.chunks))

    def load(self, folder: Path) -> None:
        self.steps = checkpoint.load((block for _, block in self._blocks()), folder)[STEPS_KEY]
        for state in self.optimizer.state.values():
            state["step"].fill_(self.steps)

    def start_offload(self) -> None:
        """FSDP's shards stay on the device."""

    def offload(self) -> None:
        """FSDP's shards stay on the device."""
