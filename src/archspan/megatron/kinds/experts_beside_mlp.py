"""Gemma 4's experts and their router."""

from typing import Any

import torch
from torch import Tensor, nn

from archspan.device import current_device
from archspan.megatron.builders import Builder, Site, builder
from archspan.megatron.kinds.moe import MoELayer, mixture_builder
from archspan.megatron.kinds.routers import Router
from archspan.megatron.layers import RMSNorm
from archspan.megatron.view import PackView
from archspan.modeling.kinds import sandwich as kinds
from archspan.ops.norm import rms_norm
from archspan.ops.sandwich import add_normed


class NormedRouter(Router):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.scale = self._ones(self.config.hidden_size)
        self.per_expert_scale = self._ones(self.config.num_moe_experts)

    def _ones(self, size: int) -> nn.Parameter:
        parameter = nn.Parameter(torch.ones(size, dtype=self.config.params_dtype, device=current_device()))
        vars(parameter)["sequence_parallel"] = self.config.sequence_parallel
        return parameter

    def forward(self, hidden: Tensor, view: PackView) -> tuple[Tensor, Tensor]:
        scale = self.scale.float() * self.config.hidden_size**-0.5
        return super().forward(rms_norm(hidden, scale, self.config.layernorm_epsilon), view)

    def weigh(self, logits: Tensor, choices: Tensor) -> Tensor:
        # Indexing's backward pass would queue all of an expert's tokens on one address.
        scales = self.per_expert_scale.float().expand_as(logits).gather(1, choices)
        return super().weigh(logits, choices) * scales


class ExpertsBesideMlp(MoELayer):
    """Called as a module it is the dense MLP, as transformers' `mlp` is."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        norm = self.config, self.config.hidden_size, self.config.layernorm_epsilon
        self.pre_experts_layernorm = RMSNorm(*norm)
        self.post_experts_layernorm = RMSNorm(*norm)
        self.post_shared_layernorm = RMSNorm(*norm)

    def forward(self, hidden: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, None]:
        return self.shared_experts(hidden), None

    def with_experts(self, dense: Tensor, residual: Tensor, view: PackView) -> Tensor:
        """`dense` is the MLP's output, and `residual` its input before the norm."""
        routed = self.through_experts(self.pre_experts_layernorm(residual), *self.router(residual, view))
        norm = self.post_experts_layernorm
        return add_normed(self.post_shared_layernorm(dense), routed, norm.scale, norm.eps, None)


@builder.register
def _router(kind: kinds.NormedRouter, site: Site) -> Builder:
    return NormedRouter


@builder.register
def _experts(kind: kinds.ExpertsBesideMlp, site: Site) -> Builder:
    return mixture_builder(kind, site, ExpertsBesideMlp)
