"""Megatron's distributed optimizer, and its state as blocks that any layout can load."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from archspan.bridge.checkpoint import Block
from archspan.bridge.shards import Shard
from archspan.config.schema import OptimConfig
from archspan.megatron import core

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Build it after the weights are loaded: it takes its float32 master copy from them."""

    def __init__(self, wrapped: Sequence[Any], config: OptimConfig, dtype: torch.dtype) -> None:
        self.clip = config.clip_grad
        settings = core.OptimizerConfig(
            lr=config.lr,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            weight_decay=config.weight_decay,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
        )
        with core.constructing():
            self.megatron = core.get_megatron_optimizer(
                settings, list(wrapped), use_gloo_process_groups=False
            )
        self.parts = [part for part in self.megatron.chained_optimizers if not part.is_stub_optimizer]
        self.steps = 0
        # For each parameter: this rank's flat range of it as master weights and moments, and where it starts.
        self.ranges: dict[Tensor, tuple[Tensor, dict[str, Tensor], int]] = {}
        for part in self.parts:
            self._use_fused_adam(part, config)

    def _use_fused_adam(self, part: Any, config: OptimConfig) -> None:
        """The same optimizer with or without Transformer Engine, and its state there from the start."""
        groups = [
            {"params": group["params"], "weight_decay": config.weight_decay * group["wd_mult"]}
            for group in part.optimizer.param_groups
        ]
        part.optimizer = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
        for parameter, (group, order) in part.model_param_group_index_map.items():
            master = part.optimizer.param_groups[group]["params"][order]
            state = {name: torch.zeros_like(master) for name in MOMENTS}
            part.optimizer.state[master] = state
            state["step"] = torch.zeros((), device=master.device)  # one each: Adam advances them one by one
            self.ranges[parameter] = master, state, part._get_model_param_range_map(parameter)["param"].start

    @torch.no_grad()
    def step(self, lr: float) -> float:
        self.megatron.prepare_grads()
        norm = float(self.megatron.get_grad_norm())
        if math.isfinite(norm):
            if 0 < self.clip < norm:
                for master, _, _ in self.ranges.values():
                    master.grad.mul_(self.clip / (norm + 1e-6))  # type: ignore[union-attr]
            for part in self.parts:
                for group in part.optimizer.param_groups:
                    group["lr"] = lr
            self.megatron.step_with_ready_grads()
            self.steps += 1
        return norm

    def set_steps(self, steps: int) -> None:
        self.steps = steps
        for _, state, _ in self.ranges.values():
            state["step"].fill_(steps)

    def blocks(self, shard: Shard) -> Iterator[Block]:
        """This rank's part of a shard's master weights, under the weight's own key, and of its moments."""
        if shard.tensor in self.ranges:
            master, state, start = self.ranges[shard.tensor]
            for prefix, flat in {"": master, **{f"optimizer.state.{n}.": state[n] for n in MOMENTS}}.items():
                for box, data in shard.within(flat.detach(), start):
                    yield Block(shard.weight, box, data, prefix)

    def tensors(self) -> Iterator[Tensor]:
        """The memory that is the optimizer's alone."""
        for parameter, (master, state, _) in self.ranges.items():
            yield from (state[name] for name in MOMENTS)
            if parameter.dtype != torch.float32:
                yield master
