"""GPT-OSS's attention with sinks, its router with a bias, and its clamped experts with biases."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archspan.device import current_device
from archspan.megatron import compat
from archspan.megatron.builders import Builder, Site, builder, resized
from archspan.megatron.kinds.attention import PackedAttention, attention_spec
from archspan.megatron.kinds.moe import GroupedExperts, StackedLinear, mixture_builder
from archspan.megatron.kinds.routers import Router
from archspan.megatron.view import PackView
from archspan.modeling.kinds.gpt_oss import BiasedRouter, ClampedExperts, SinkAttention
from archspan.ops.attention import attention
from archspan.ops.clamped_experts import Clamp, RoutedRows
from archspan.ops.experts import Groups

set_split = compat.tensor_parallel.set_tensor_model_parallel_attributes


class PackedSinkAttention(PackedAttention):
    def __init__(self, kind: SinkAttention, config: compat.TransformerConfig, **_: object) -> None:
        super().__init__(kind)
        heads = kind.heads // config.tensor_model_parallel_size
        self.softmax_offset = nn.Parameter(  # Megatron's name for sinks
            torch.empty(heads, dtype=config.params_dtype, device=current_device())
        )
        set_split(self.softmax_offset, True, 0, 1)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, view: PackView) -> Tensor:
        key, value = view.of_whole_pack(key), view.of_whole_pack(value)
        out = attention(query, key, value, view.plan(self.window), self.scoring, self.softmax_offset)
        return out.flatten(1).unsqueeze(1)


class RouterWithBias(Router):
    def __init__(self, config: compat.TransformerConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(resized(config, add_bias_linear=True), *args, **kwargs)


def _stacked_bias(linear: StackedLinear, size: int, stride: int) -> nn.Parameter:
    bias = nn.Parameter(linear.weight.new_empty(len(linear.weight), size))
    set_split(bias, True, 1, stride)
    vars(bias)["allreduce"] = vars(linear.weight)["allreduce"]
    vars(bias)["is_bias"] = True  # though it has two dimensions
    return bias


class GroupedClampedExperts(GroupedExperts):
    """The expert-tensor ranks' outputs are summed, so each of them holds and adds a part of the output's bias."""

    def __init__(
        self,
        experts: int,
        config: compat.TransformerConfig,
        *,
        clamp: Clamp,
        pg_collection: compat.ProcessGroupCollection,
        name: str | None = None,
    ) -> None:
        super().__init__(experts, config, pg_collection=pg_collection, name=name)
        self.clamp = clamp
        ranks = pg_collection.expt_tp
        share = math.ceil(config.hidden_size / ranks.size())
        before = ranks.rank() * share
        self.bias_padding = before, config.hidden_size - before - share  # a negative one cuts
        self.linear_fc1.bias = _stacked_bias(self.linear_fc1, self.linear_fc1.weight.shape[1], stride=2)
        self.linear_fc2.bias = _stacked_bias(self.linear_fc2, share, stride=1)

    def forward(self, tokens: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        rows = RoutedRows(weights, groups)
        activated = rows.activated(self.linear_fc1(tokens, groups), self.linear_fc1.bias, self.clamp)
        bias = functional.pad(self.linear_fc2.bias, self.bias_padding)
        return rows.add_bias_(self.linear_fc2(activated, groups), bias)


@builder.register
def _attention(kind: SinkAttention, site: Site) -> compat.ModuleSpec:
    return attention_spec(kind, site, core_attention=compat.ModuleSpec(PackedSinkAttention, {"kind": kind}))


@builder.register
def _router(kind: BiasedRouter, site: Site) -> Builder:
    return RouterWithBias


@builder.register
def _experts(kind: ClampedExperts, site: Site) -> Builder:
    experts = partial(GroupedClampedExperts, clamp=Clamp(kind.alpha, kind.limit))
    return mixture_builder(kind, site, experts=experts)
