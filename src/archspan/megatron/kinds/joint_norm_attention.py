"""Attention whose query and key norms span the tensor-parallel ranks, which exchange two numbers a token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from archspan.megatron import compat
from archspan.megatron.builders import Site, builder
from archspan.megatron.kinds.attention import SelfAttention, attention_spec
from archspan.megatron.layers import RMSNorm
from archspan.megatron.view import PackView
from archspan.modeling.kinds.joint_norm_attention import JointNormAttention
from archspan.ops.joint_norm import norm_and_rotate, sum_squares

mappings = compat.tensor_parallel.mappings


class JointNormSelfAttention(SelfAttention):
    """Every rank holds the norms' whole weights."""

    def __init__(self, *args: Any, kind: JointNormAttention, **kwargs: Any) -> None:
        super().__init__(*args, kind=kind, **kwargs)
        self.normed_key_heads = kind.normed_key_heads
        key_features = kind.normed_key_heads * kind.head_dim
        query_features = key_features * kind.heads // kind.key_heads
        self.q_layernorm = RMSNorm(self.config, query_features, self.config.layernorm_epsilon)
        self.k_layernorm = RMSNorm(self.config, key_features, self.config.layernorm_epsilon)

    def rotated(self, qkv: Tensor, view: PackView) -> tuple[Tensor, Tensor, Tensor]:
        norms, group = (self.q_layernorm, self.k_layernorm), self.tp_group
        # Each rank uses the total for its own heads, so its gradient is summed too.
        sums = mappings.reduce_from_tensor_model_parallel_region(sum_squares(qkv, 1).clone(), group)
        sums = mappings.copy_to_tensor_model_parallel_region(sums, group)
        counts = [len(norm.weight) * self.ranks_per_key_head for norm in norms]
        means = torch.stack([total / count for total, count in zip(sums.unbind(1), counts, strict=True)], 1)
        weights = [self._of_own_key_heads(norm.weight, qkv.shape[1]) for norm in norms]
        angles = view.angles(self.kind.rope)
        return norm_and_rotate(qkv, means, *angles, *weights, self.config.layernorm_epsilon)

    def _of_own_key_heads(self, weight: Tensor, count: int) -> Tensor:
        by_key_head = weight.view(self.normed_key_heads, -1, self.kind.head_dim)
        padded = functional.pad(by_key_head, (0, 0, 0, 0, 0, self.kind.key_heads - self.normed_key_heads))
        return padded.split(count)[self.tp_group.rank() // self.ranks_per_key_head]


@builder.register
def _(kind: JointNormAttention, site: Site) -> compat.ModuleSpec:
    return attention_spec(kind, site, JointNormSelfAttention)
