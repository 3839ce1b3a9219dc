"""AdamW over Megatron's gradient buffers. Each data-parallel rank updates the range that it reduced."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from archspan.bridge.checkpoint import Block
from archspan.bridge.shards import Shard
from archspan.config.schema import OptimConfig
from archspan.device import current_device
from archspan.engine.saver import moment_prefix
from archspan.megatron import compat


@dataclass(frozen=True)
class Range:
    """A flat run of a parameter, with its gradient and its float32 state."""

    start: int  # in the flattened parameter
    weights: Tensor
    gradient: Tensor
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    decays: bool


def gradient_buffers(wrapped: Sequence[compat.DistributedDataParallel]) -> list[compat.ParamAndGradBuffer]:
    buffers = []
    for chunk in wrapped:
        buffers += chunk.buffers + chunk.expert_parallel_buffers
    return buffers


def _reduced_here(buffer: compat.ParamAndGradBuffer) -> Iterator[tuple[Tensor, slice]]:
    """Megatron's reduce-scatter leaves each rank the sum for an equal part of every bucket."""
    group = buffer.data_parallel_group
    for parameter, (parameter_start, parameter_stop, bucket_index) in buffer.param_index_map.items():
        bucket = buffer.buckets[bucket_index]
        size_per_rank = bucket.grad_data.numel() // group.size()
        rank_start = bucket.offset + size_per_rank * group.rank()
        start = max(parameter_start, rank_start)
        stop = min(parameter_stop, rank_start + size_per_rank)
        if start < stop:
            yield parameter, slice(start - parameter_start, stop - parameter_start)


def _counts_in_norm(parameter: Tensor) -> bool:
    """Of the copies on several tensor-parallel ranks or pipeline stages, only one counts."""
    is_tied_copy = getattr(parameter, "shared", False)
    is_expert = not getattr(parameter, "allreduce", True)
    group = compat.parallel_state.get_expert_tensor_parallel_group() if is_expert else None
    return not is_tied_copy and compat.tensor_parallel.param_is_not_tensor_parallel_duplicate(
        parameter, group
    )


class Optimizer:
    """Build it after the weights are loaded: it takes its float32 master copy from them."""

    def __init__(self, wrapped: Sequence[compat.DistributedDataParallel], config: OptimConfig) -> None:
        self.wrapped, self.config, self.steps = wrapped, config, 0
        self.ranges: dict[Tensor, Range] = {}  # by parameter
        self.in_norm: list[Tensor] = []  # the gradients that count in the norm
        for buffer in gradient_buffers(wrapped):
            for parameter, span in _reduced_here(buffer):
                self.ranges[parameter] = self._range(parameter, span)
                if _counts_in_norm(parameter):
                    self.in_norm.append(self.ranges[parameter].gradient)

    def _range(self, parameter: Tensor, span: slice) -> Range:
        main_grad: Tensor = vars(parameter)["main_grad"]  # Megatron's view of its gradient buffer
        weights = parameter.detach().view(-1)[span]
        master = self._master(weights)
        is_matrix = parameter.dim() > 1 and not getattr(parameter, "is_bias", False)
        return Range(
            start=span.start,
            weights=weights,
            gradient=main_grad.view(-1)[span],
            master=master,
            exp_avg=torch.zeros_like(master),
            exp_avg_sq=torch.zeros_like(master),
            decays=is_matrix or self.config.decay_vectors,
        )

    def _master(self, weights: Tensor) -> Tensor:
        return weights.float()  # float32 weights are their own master

    @torch.no_grad()
    def step(self, lr: float) -> float:
        norm = self._gradient_norm()
        if math.isfinite(norm):
            if 0 < self.config.clip_grad < norm:
                for param_range in self.ranges.values():
                    param_range.gradient.mul_(self.config.clip_grad / (norm + 1e-6))
            self._update(lr)
            self.steps += 1
            for chunk in self.wrapped:
                chunk.start_param_sync()  # gathers the other ranks' ranges, in the current stream's order
        return norm

    def _gradient_norm(self) -> float:
        squared = torch.nn.utils.get_total_norm(self.in_norm).square().to(current_device())
        dist.all_reduce(squared)
        return math.sqrt(squared.item())

    def _update(self, lr: float) -> None:
        self._adamw(list(self.ranges.values()), lr)
        for param_range in self.ranges.values():
            if param_range.master is not param_range.weights:
                param_range.weights.copy_(param_range.master)

    def _adamw(self, ranges: Sequence[Range], lr: float) -> None:
        """Update the masters and moments, on the device that holds them."""
        config = self.config
        for decays in (True, False):
            group = [param_range for param_range in ranges if param_range.decays == decays]
            if not group:
                continue
            steps = torch.full((len(group),), self.steps, dtype=torch.float32, device=group[0].master.device)
            adamw(
                params=[param_range.master for param_range in group],
                grads=[param_range.gradient for param_range in group],
                exp_avgs=[param_range.exp_avg for param_range in group],
                exp_avg_sqs=[param_range.exp_avg_sq for param_range in group],
                max_exp_avg_sqs=[],
                state_steps=list(steps.unbind()),  # one each, since it advances them all
                fused=True,
                amsgrad=False,
                beta1=config.betas[0],
                beta2=config.betas[1],
                lr=lr,
                weight_decay=config.weight_decay if decays else 0.0,
                eps=config.eps,
                maximize=False,
            )

    def blocks(self, shard: Shard) -> Iterator[Block]:
        """This rank's part of a shard's master weights, under the weight's own key, and of its moments."""
        param_range = self.ranges.get(shard.tensor)
        if param_range is None:
            return
        by_prefix = {
            "": param_range.master,
            moment_prefix("exp_avg"): param_range.exp_avg,
            moment_prefix("exp_avg_sq"): param_range.exp_avg_sq,
        }
        for prefix, flat in by_prefix.items():
            for box, data in shard.within(flat, param_range.start):
                yield Block(shard.weight, box, data, prefix)

    def tensors(self) -> Iterator[Tensor]:
        """The device memory that is the optimizer's alone."""
        for param_range in self.ranges.values():
            yield from (param_range.exp_avg, param_range.exp_avg_sq)
            if param_range.master is not param_range.weights:
                yield param_range.master
