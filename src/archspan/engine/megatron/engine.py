"""Megatron's pipeline schedules and DistributedDataParallel, with a sharded optimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from archspan.batch.pack import Pack
from archspan.batch.replay import check_routes
from archspan.bridge import AutoBridge, checkpoint
from archspan.bridge.exchange import current_values
from archspan.bridge.export import Export
from archspan.bridge.megatron_shards import find_tensors
from archspan.bridge.shards import Shard
from archspan.bridge.state_dict_adapter import Stored
from archspan.config.balancing import BALANCING_SETTINGS, Balancing
from archspan.config.engine import EngineConfig
from archspan.config.schema import OptimConfig
from archspan.device import current_device
from archspan.engine.megatron.host_optimizer import HostOptimizer
from archspan.engine.megatron.optimizer import Optimizer, gradient_buffers
from archspan.engine.microbatch import OutputCollector
from archspan.engine.offload import Offloaded
from archspan.engine.protocol import Head, Loss, Microbatches, Result, Tensors
from archspan.engine.recompute import Recompute
from archspan.engine.saver import STEPS_KEY, Saver
from archspan.megatron import compat
from archspan.megatron.balancer import Balancer
from archspan.megatron.compat.overrides import finalize_gradients
from archspan.megatron.compat.pipeline import KnownShapes
from archspan.megatron.kinds.routers import Router

# What Megatron's schedules call on the last stage. It gives the loss, a token count and values to log.
LossFunc = Callable[[Tensors], tuple[Tensor, int, None]]


class MegatronEngine:
    """Without `optim` it only runs forward, and holds nothing but the weights."""

    def __init__(
        self,
        bridge: AutoBridge,
        dtype: torch.dtype,
        config: EngineConfig,
        optim: OptimConfig | None,
        is_frozen: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.bridge, self.dtype = bridge, dtype
        self.saver = Saver(bridge, dtype)
        recompute = Recompute.from_setting(config.recompute)
        settings = {name: value for name, value in config.megatron.items() if name not in BALANCING_SETTINGS}
        self.chunks = bridge.build_model(dtype, **recompute.megatron_settings() | settings)
        self.routers = [
            module for chunk in self.chunks for module in chunk.modules() if isinstance(module, Router)
        ]
        self.balancing = Balancing.from_settings(config.megatron)
        self.balancer: Balancer | None = None  # the last backward pass's
        for chunk in self.chunks:
            chunk.recomputed_parts = recompute.parts
        bridge.load_weights(self.chunks)
        for tensor, (weight, *_), _ in find_tensors(self.chunks, bridge.architecture.weights):
            if optim is None or is_frozen(weight.key):
                tensor.requires_grad_(False)
        self.groups = self.chunks[0].pg_collection
        self.wrapped = list(self.chunks)
        if optim is not None:
            self._distribute()
            optimizer_class = HostOptimizer if config.optimizer_on == "host" else Optimizer
            self.optimizer = optimizer_class(self.wrapped, optim)
        self._prepare_offload(config.offload, is_trained=optim is not None)

    def _distribute(self) -> None:
        config = self.chunks[0].config
        tower = getattr(self.chunks[0], "vision", None)
        trains_tower = tower is not None and any(parameter.requires_grad for parameter in tower.parameters())
        # A bucket is reduced as soon as all of it has a gradient, which a tower without an image never has.
        overlap = self.groups.dp_cp.size() > 1 and not trains_tower
        settings = compat.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=overlap
        )
        with compat.constructing():
            self.wrapped = [compat.DistributedDataParallel(config, settings, chunk) for chunk in self.chunks]
        if overlap:
            no_syncs = [chunk.no_sync for chunk in self.wrapped]
            config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]
        config.finalize_model_grads_func = finalize_gradients

    def _prepare_offload(self, kinds: Sequence[str], is_trained: bool) -> None:
        """A kind that is not offloaded has an empty set, which every call leaves alone."""
        parameters: list[Tensor] = []
        gradients: list[Tensor] = []
        state: list[Tensor] = []
        if "parameters" in kinds:
            for chunk in self.chunks:
                parameters += chunk.parameters()
        if "gradients" in kinds and is_trained:
            gradients = [buffer.grad_data for buffer in gradient_buffers(self.wrapped)]
        if "optimizer" in kinds and is_trained:
            state = list(self.optimizer.tensors())
        self.frozen_weights = Offloaded(parameter for parameter in parameters if not parameter.requires_grad)
        self.trained_weights = Offloaded(parameter for parameter in parameters if parameter.requires_grad)
        self.gradients = Offloaded(gradients, keep_values=False)
        self.optimizer_state = Offloaded(state)

    def _reload_weights(self) -> None:
        self.frozen_weights.reload()
        self.trained_weights.reload()

    def start_offload(self) -> None:
        self.trained_weights.start_offload()
        self.optimizer_state.start_offload()

    def offload(self, keep_weights: bool = False) -> None:
        weights = () if keep_weights else (self.frozen_weights, self.trained_weights)
        for tensors in (*weights, self.gradients, self.optimizer_state):
            tensors.offload()

    @torch.no_grad()
    def forward(self, microbatches: Microbatches, head: Head) -> Result:
        self._reload_weights()
        return self._run(microbatches, self._pack(microbatches, head), head, None)

    def forward_backward(self, microbatches: Microbatches, head: Head, loss: Loss) -> Result:
        self._reload_weights()
        self.gradients.reload()
        self.optimizer_state.start_reload()  # it arrives during the passes
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()
        packs = self._pack(microbatches, head)
        if any(self.bridge.blueprint.sparse) and (self.balancing.is_on or head.replay_routes):
            return self._run_with_balancer(microbatches, packs, head, loss)
        return self._run(microbatches, packs, head, loss)

    def _pack(self, microbatches: Microbatches, head: Head) -> list[Pack]:
        model = self.chunks[0]
        packs = [model.pack(episodes, head.last_token_only, head.replay_routes) for episodes in microbatches]
        for pack in packs:
            if pack.routes is not None:
                layers, config = sum(model.blueprint.sparse), model.config
                check_routes(pack.routes, layers, config.moe_router_topk, config.num_moe_experts)
        return packs

    def _run_with_balancer(
        self, microbatches: Microbatches, packs: list[Pack], head: Head, loss: Loss
    ) -> Result:
        config, layers = self.chunks[0].config, sum(self.bridge.blueprint.sparse)
        balancer = Balancer(self.balancing, config, layers, packs, self.groups.dp, self.groups.tp_cp)
        for router in self.routers:
            router.balancer = balancer
        try:
            if balancer.is_counting:
                self._run_without_outputs(packs, head)
                balancer.end_counting()
            result = self._run(microbatches, packs, head, loss)
        finally:
            for router in self.routers:
                router.balancer = None
        self.balancer = balancer
        metrics = balancer.finish(head.replay_routes)
        # The controller divides these by the tokens of all replicas and updates.
        if tokens := result.sums.get("tokens"):
            result.sums |= {f"mean/{name}": value * tokens for name, value in metrics.items()}
        return result

    @torch.no_grad()
    def _run_without_outputs(self, packs: list[Pack], head: Head) -> None:
        bare = [replace(pack, sources=pack.sources[:0], targets=pack.targets[:0]) for pack in packs]
        self._run([[] for _ in packs], bare, Head(head.output, adapters=head.adapters), None)

    def _run(self, microbatches: Microbatches, packs: list[Pack], head: Head, loss: Loss | None) -> Result:
        collector = OutputCollector(head, loss)
        for chunk in self.chunks:
            chunk.adapters.on = head.adapters
        lengths = [len(pack.tokens) for pack in packs]
        config = self.chunks[0].config

        def forward_step(
            remaining: Iterator[int], model: torch.nn.Module
        ) -> tuple[Tensor | Tensors, LossFunc]:
            index = next(remaining)

            def loss_func(outputs: Tensors) -> tuple[Tensor, int, None]:
                return collector.apply_loss(microbatches[index], outputs), 0, None

            return model(
                packs[index], head.output, head.temperature, head.extras(microbatches[index])
            ), loss_func

        compat.get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(range(len(packs))) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=len(packs),
            seq_length=max(lengths),
            micro_batch_size=1,
            forward_only=loss is None,
            p2p_communicator=KnownShapes(self.groups.pp, config, lengths),
            pg_collection=self.groups,
        )
        return collector.result() if self.groups.tp_cp.rank() == 0 else Result()

    def step(self, lr: float) -> float:
        assert self.gradients.is_on_device, "offloading drops the gradients, so the step must come first"
        self.trained_weights.reload(for_writing=True)
        self.optimizer_state.reload(for_writing=True)
        norm = self.optimizer.step(lr)
        if self.balancer is not None and self.balancing.bias_rate and math.isfinite(norm):
            for router in self.routers:
                router.expert_bias += self.balancer.bias_change(router.expert_layer)
        return norm

    def drop_gradients(self) -> None:
        """Their buffers stay, and each pass starts by zeroing them."""

    def export_weights(self, like: dict[str, Stored] | None = None) -> Iterator[tuple[str, Tensor]]:
        self._reload_weights()
        return self.bridge.export_weights(self.chunks, self.dtype, like)

    def export(self, wanted: dict[str, Stored], merge: bool) -> Export:
        self._reload_weights()
        return self.bridge.export(self.chunks, wanted, merge)

    def export_gradients(self, like: dict[str, Stored]) -> Iterator[tuple[str, Tensor]]:
        """The gradient that the optimizer would apply, between `forward_backward` and `step`."""
        for buffer in gradient_buffers(self.wrapped):  # each replica holds the sum for its own range only
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                ranges = list(bucket.grad_data.chunk(group.size()))
                dist.all_gather(ranges, ranges[group.rank()].clone(), group)

        def gradient(shard: Shard) -> Tensor:
            main_grad = getattr(shard.tensor, "main_grad", None)
            if main_grad is None:  # frozen
                return torch.zeros(shard.box.size, device=current_device())
            return shard.of(main_grad)

        return self.bridge.export_gradients(self.chunks, like, gradient)

    def save_pretrained(self, folder: Path, dtype: torch.dtype) -> None:
        self._reload_weights()
        self.bridge.save_pretrained(self.chunks, folder, dtype)

    def start_save(self, folder: Path) -> str:
        self._reload_weights()
        self.optimizer_state.reload()
        adapter = self.bridge.export_adapter(self.chunks)
        return self.saver.start(folder, self._blocks_to_save(), self.optimizer.steps, adapter)

    def _blocks_to_save(self) -> Iterator[checkpoint.Block]:
        """Trained weights are saved once, as the float32 masters, each rank writing the range it owns."""
        for shard in self.bridge.shards(self.chunks):
            if not shard.first_copy:
                continue
            replicas = self.groups.dp_cp if shard.expert_index is None else self.groups.expt_dp
            if shard.tensor.requires_grad:
                yield from self.optimizer.blocks(shard)
            elif replicas.rank() == 0:
                yield checkpoint.Block(shard.weight, shard.box, current_values(shard))

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        for tensors in (self.frozen_weights, self.trained_weights, self.optimizer_state):
            tensors.reload(for_writing=True)
        blocks = []
        for shard in self.bridge.shards(self.chunks):
            blocks.append(checkpoint.Block(shard.weight, shard.box, current_values(shard)))
            blocks += self.optimizer.blocks(shard)
        self.optimizer.steps = checkpoint.load(blocks, folder)[STEPS_KEY]
